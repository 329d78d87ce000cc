// Exchange benchmarks: throughput against plain HTTP, page encoding against msgpackr, and codecs at two link speeds.
// Usage: node bench/exchange/main.mjs [SCALE=1] [http|pages|codecs]...   Build dist/ first.

import { formatMarkdownTable } from '../harness/table.mjs';
import { compareCodecs } from './codecs.mjs';
import { compareWithHttp } from './http.mjs';
import { comparePages } from './pages.mjs';
import { bundleEngine } from './shared.mjs';

const PARTS = { http: compareWithHttp, pages: comparePages, codecs: compareCodecs };

export async function runExchangeBenchmarks({ scale = 1, parts = Object.keys(PARTS) } = {}) {
  await bundleEngine();
  const tables = [];
  for (const part of parts) tables.push(await PARTS[part](scale));
  return tables.flat();
}

if (import.meta.main) {
  const [scale = '1', ...parts] = process.argv.slice(2);
  if (!(Number(scale) > 0) || parts.some((part) => !Object.hasOwn(PARTS, part))) {
    console.error(`usage: bench/exchange/main.mjs [SCALE=1] [${Object.keys(PARTS).join('|')}]...`);
    process.exit(2);
  }
  const tables = await runExchangeBenchmarks({ scale: Number(scale), parts: parts.length > 0 ? parts : undefined });
  for (const table of tables) console.log(`### ${table.title}\n\n${formatMarkdownTable(table)}\n`);
}
