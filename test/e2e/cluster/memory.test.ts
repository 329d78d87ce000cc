import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { run } from 'millrace';
import { expect, test } from 'vitest';
import { createJobSource, createProject } from '../../support/cli.ts';
import { createTempDirectory, splitLines } from '../../support/files.ts';

const MB = 2 ** 20;
const SMALL_WORKER = ['--set', 'worker.memory=128MB'];

test('a slow reader applies backpressure to an unbounded source, in constant memory', async () => {
  const record =
    '(n) => ({ n, createdAtMs: performance.timeOrigin + performance.now(), rss: n % 1000 || process.memoryUsage.rss(), text: String(n).padEnd(2000) })';
  const file = join(
    createTempDirectory({ 'job.ts': createJobSource(`m.range(0, Infinity).pipe(m.map(${record}))`) }),
    'job.ts',
  );
  const settings = { 'worker.threads': 2, 'sink.max-buffer-size': '2MB', 'exchange.max-buffer-size': '2MB' };
  const residentBytes: number[] = [];
  let resumedAtMs = Infinity;
  let producedWhileStalled = 0;
  for await (const { n, createdAtMs, rss } of run<{ n: number; createdAtMs: number; rss: number }>(file, { settings })
    .results) {
    if (n === 0) {
      await sleep(1500);
      resumedAtMs = performance.timeOrigin + performance.now();
    }
    if (createdAtMs < resumedAtMs) producedWhileStalled++;
    if (n % 1000 === 0) residentBytes.push(rss);
    if (n === 250_000) break;
  }
  expect(producedWhileStalled).toBeLessThan(25_000);
  // 400MB of records are processed between the two measurements.
  expect(Math.max(...residentBytes) - Math.max(...residentBytes.slice(0, 50))).toBeLessThan(150 * MB);
});

test('keys and min/max values sliced from large strings do not retain those strings', async () => {
  const flow = `m.range(0, 600).pipe(
    m.map((n) => Buffer.alloc(2 ** 19, n + ' is the number of this key;').toString().slice(0, 24)),
    m.aggregateBy((key) => key, { last: m.agg.max((key) => key) }))`;
  const { code, stdout, stderr } = await createProject({ 'job.ts': createJobSource(flow) }).runJob(SMALL_WORKER);
  expect(code, stderr).toBe(0);
  expect(splitLines(stdout)).toHaveLength(600);
});

test('an RxJS operator that buffers all its input fails the run with an error that names it', async () => {
  const flow = 'm.range(0, Infinity).pipe(m.map((n) => new Array(100).fill(n)), rx.toArray())';
  const { code, stderr } = await createProject({ 'job.ts': createJobSource(flow) }).runJob(SMALL_WORKER);
  expect(stderr).toMatch(/rx\.toArray at job\.ts:5 retains too many records/);
  expect(code).toBe(1);
});
