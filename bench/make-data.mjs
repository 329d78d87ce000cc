#!/usr/bin/env node
// Generates the benchmark inputs. The output is deterministic for a given scale and seed.
// Usage: make-data.mjs DIR [SCALE=1] [SEED=1]
import { closeSync, mkdirSync, openSync, writeSync } from 'node:fs';
import { join } from 'node:path';

const [dir, scaleArg = '1', seedArg = '1'] = process.argv.slice(2);
if (!dir) {
  console.error('usage: make-data.mjs DIR [SCALE=1] [SEED=1]');
  process.exit(2);
}
const scaleCount = (n) => Math.max(1, Math.round(n * Number(scaleArg)));

let state = Number(seedArg) >>> 0;
function nextRandom() {
  state = (state + 0x9e3779b9) | 0;
  let z = Math.imul(state ^ (state >>> 16), 0x21f0aaad);
  z = Math.imul(z ^ (z >>> 15), 0x735a2d97);
  return ((z ^ (z >>> 15)) >>> 0) / 2 ** 32;
}
const nextInt = (n) => Math.floor(nextRandom() * n);
const pickOne = (list) => list[nextInt(list.length)];
/** Returns a log-uniform rank: a few very frequent values and a long tail, like word and user frequencies. */
const nextSkewedRank = (n) => Math.floor(n ** nextRandom()) - 1;

function writeDataFile(name, header, lineCount, createLine) {
  const fd = openSync(join(dir, name), 'w');
  let text = header ? `${header}\n` : '';
  for (let i = 0; i < lineCount; i++) {
    text += `${createLine(i)}\n`;
    if (text.length > 1 << 20) {
      writeSync(fd, text);
      text = '';
    }
  }
  writeSync(fd, text);
  closeSync(fd);
}

const letters = [...'eeeettaaooiinnsshhrrdlcumwfgypbvkjxqz'];
const createWord = (length) => Array.from({ length }, () => pickOne(letters)).join('');
const vocabulary = Array.from(
  { length: 200_000 },
  (_, rank) => createWord(2 + Math.floor(Math.log10(rank + 1)) + nextInt(4)) + (rank % 500 === 499 ? 'é' : ''),
);
const countries = 'US DE ID RU BR IN JP FR GB NG MX CN CA AU ES IT KR TR PL VN'.split(' ');
const statuses = ['paid', 'paid', 'paid', 'shipped', 'shipped', 'refunded', 'cancelled'];
const agents = ['Firefox/140.0', 'Chrome/141.0.7390', 'Safari/605.1.15', 'curl/8.9.1', 'Googlebot/2.1'];
const startMs = Date.UTC(2026, 0, 1);
const customerCount = scaleCount(500_000);

mkdirSync(dir, { recursive: true });
writeDataFile('words.txt', '', scaleCount(2_000_000), () =>
  Array.from({ length: 5 + nextInt(16) }, () => vocabulary[nextSkewedRank(vocabulary.length)]).join(' '),
);
writeDataFile('customers.csv', 'customer_id,name,country,segment', customerCount, (i) => {
  const name = i % 50 === 0 ? `"${createWord(7)}, ${createWord(5)}"` : `${createWord(5)} ${createWord(7)}`;
  return `${i},${name},${pickOne(countries)},${pickOne(['retail', 'smb', 'enterprise'])}`;
});
writeDataFile('orders.csv', 'order_id,customer_id,sku,quantity,cents,status,day', scaleCount(5_000_000), (i) => {
  const day = new Date(startMs + nextInt(365) * 86_400_000).toISOString().slice(0, 10);
  return `${i},${nextInt(customerCount)},sku-${nextSkewedRank(50_000)},${1 + nextInt(9)},${99 + nextInt(50_000)},${pickOne(statuses)},${day}`;
});
writeDataFile('events.ndjson', '', scaleCount(2_000_000), (i) =>
  JSON.stringify({
    id: i,
    ts: startMs + i * 40 + nextInt(2_000),
    user: `u${nextRandom() < 0.2 ? nextSkewedRank(scaleCount(200_000)) + 1 : nextInt(scaleCount(200_000))}`,
    url: `/${vocabulary[nextSkewedRank(300)]}/${vocabulary[nextSkewedRank(20_000)]}?ref=${pickOne(['ads', 'mail', 'none'])}`,
    status: pickOne([200, 200, 200, 200, 200, 200, 304, 404, 500]),
    bytes: nextInt(100_000),
    client: { agent: pickOne(agents), country: pickOne(countries) },
  }),
);
