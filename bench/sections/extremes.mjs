/** Runs pathological inputs under a small memory budget. Each expected result is computed from a formula. */
import { deepStrictEqual } from 'node:assert';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { formatBytes, formatSeconds, formatTargetStatus } from '../harness/measurements.mjs';
import { resolveProjectPath } from '../harness/paths.mjs';
import { watchWorkers } from '../harness/peak-memory.mjs';
import { runProcess } from '../harness/process.mjs';

const BUDGET = 'worker.memory=512MB';
const MAX_PEAK_BYTES = 768 * 2 ** 20;

const sumRange = (size) => (size * (size - 1)) / 2;
const getExpectedKeyTotals = (size) => [{ keys: size, sum: sumRange(size) }];
const getExpectedOrderTotals = (size) => [{ records: size, outOfOrder: 0 }];

const manyKeys = { job: 'many-keys', size: 20_000_000 };
/** Each record exceeds 200 bytes, so the source is more than 100 times the size of these buffers. */
const fork = { job: 'fork', size: 4_200_000, settings: ['sink.max-buffer-size=8MB', 'exchange.max-buffer-size=8MB'] };
const hotKey = { job: 'hot-key', size: 20_000_000 };

export const EXTREMES = [
  { ...manyKeys, operator: 'aggregateBy', getExpected: getExpectedKeyTotals },
  { ...manyKeys, operator: 'distinct', getExpected: getExpectedKeyTotals },
  { ...manyKeys, operator: 'countDistinct', getExpected: (size) => [{ keys: size }] },
  { ...fork, operator: 'join', getExpected: (size) => [{ pairs: size - 1, sum: sumRange(size) }] },
  {
    ...fork,
    operator: 'two consumers',
    getExpected: (size) => new Array(2).fill({ records: size, sum: sumRange(size) }),
  },
  { ...hotKey, operator: 'join', getExpected: (size) => [{ pairs: size, sum: sumRange(size) }] },
  { ...hotKey, operator: 'sortBy', getExpected: getExpectedOrderTotals },
  { ...hotKey, operator: 'perKey', getExpected: getExpectedOrderTotals },
];

/** Runs one case and verifies its result against `getExpected`. */
export async function runExtreme({ job, operator, size, settings = [], getExpected }, tempDirectory, budget = BUDGET) {
  const summaryFile = join(tempDirectory, 'summary.json');
  const args = [
    ...['run', resolveProjectPath(`bench/extra-jobs/${job}.ts`), '--summary', summaryFile],
    ...['-p', `operator=${operator}`, '-p', `size=${size}`],
    ...[budget, ...settings].flatMap((setting) => ['--set', setting]),
  ];
  let peakBytes = null;
  const { seconds, stdout } = await runProcess(process.execPath, [resolveProjectPath('dist/cli.cjs'), ...args], {
    cwd: tempDirectory,
    onSpawn: (child) =>
      watchWorkers(child, (bytes) => {
        peakBytes = bytes;
      }),
  });
  deepStrictEqual(
    stdout
      .trim()
      .split('\n')
      .map((line) => JSON.parse(line)),
    getExpected(size),
  );
  const { spilledBytes } = JSON.parse(readFileSync(summaryFile, 'utf8'));
  return {
    size,
    seconds,
    peakBytes,
    spilledBytes,
    isMemoryMet: peakBytes === null ? null : peakBytes <= MAX_PEAK_BYTES,
  };
}

export async function runExtremesSection({ scale, tempDirectory }) {
  const rows = [];
  for (const extreme of EXTREMES) {
    const name = `${extreme.job}, ${extreme.operator}`;
    const size = Math.max(1, Math.round(extreme.size * scale));
    console.error(`Timing ${name}`);
    rows.push({
      name,
      ...(await runExtreme({ ...extreme, size }, tempDirectory).catch((error) => ({ error: error.message }))),
    });
  }
  const columns = {
    Case: (row) => row.name,
    Size: (row) => row.size.toLocaleString('en-US'),
    Time: (row) => formatSeconds(row.seconds),
    'Peak memory': (row) => formatBytes(row.peakBytes),
    [`At most ${formatBytes(MAX_PEAK_BYTES)}`]: (row) => formatTargetStatus(row.isMemoryMet),
    Spilled: (row) => formatBytes(row.spilledBytes),
  };
  return { title: `one checked run of each with ${BUDGET}`, columns, rows };
}
