// Helpers for the exchange benchmarks: access to internal engine modules, timing and tables.
import { pathToFileURL } from 'node:url';
import { summarizeTimings } from '../harness/measurements.mjs';
import { resolveProjectPath } from '../harness/paths.mjs';

export const MB = 2 ** 20;

const ENGINE_FILE = resolveProjectPath('bench/.work/exchange-engine.mjs');
const MODULES = [
  'base/codecs',
  'base/settings/settings',
  'exchange/client',
  'exchange/endpoint',
  'exchange/fetch-slots',
  'exchange/http-connection',
  'exchange/protocol',
  'exchange/output-buffer',
  'exchange/transport',
  'page/frame',
  'page/page',
  'page/page-encoder',
];

/** The package does not export these modules, so they are bundled from source. */
export async function bundleEngine() {
  const { build } = await import('esbuild');
  const contents = MODULES.map((name) => `export * from './${name}.ts';`).join('\n');
  await build({
    stdin: { contents, resolveDir: resolveProjectPath('src') },
    bundle: true,
    platform: 'node',
    format: 'esm',
    packages: 'external',
    outfile: ENGINE_FILE,
  });
}

export const loadEngine = () => import(pathToFileURL(ENGINE_FILE).href);

/** Returns each candidate's median time in seconds. Runs are interleaved to cancel drift, after one warm-up round. */
export async function measureMedianSeconds(candidates, roundCount) {
  const seconds = candidates.map(() => []);
  for (let round = 0; round <= roundCount; round++) {
    for (const [index, runCandidate] of candidates.entries()) {
      const startedMs = performance.now();
      await runCandidate();
      if (round > 0) seconds[index].push((performance.now() - startedMs) / 1000);
    }
  }
  return seconds.map((samples) => summarizeTimings(samples).medianSeconds);
}

/** Creates a report table from `rows`, each an array of cells. */
export const createTable = (title, header, rows) => ({
  title,
  columns: Object.fromEntries(header.map((heading) => [heading, (row) => row[heading]])),
  rows: rows.map((cells) => Object.fromEntries(header.map((heading, i) => [heading, cells[i]]))),
});
