import { setTimeout as sleep } from 'node:timers/promises';
import { from, map, range, repartition, resource, run, sink, tap } from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { createJobSource, createProject } from '../../../support/cli.ts';
import { readText, splitLines } from '../../../support/files.ts';
import { createRange, createThrowingMapper, waitUntilStable } from '../../../support/records.ts';

/** Creates a sink that logs each step, and throws in the specified step. */
function createLoggingSink(name: string, log: string[], failingStep?: string) {
  const createStep = (stepName: string) => () => {
    log.push(`${name} ${stepName}`);
    if (stepName === failingStep) throw new Error(`${stepName} failed`);
  };
  return sink({
    open: createStep('open'),
    write() {},
    prepare: createStep('prepare'),
    commit: createStep('commit'),
    abort: createStep('abort'),
  });
}

const getOutcomes = (log: string[]) => log.filter((line) => /commit|abort/.test(line)).sort();

test.each([0, 5000])(
  'one writer receives %i records in order, and commit receives that writer',
  async (recordCount) => {
    const committed: number[][] = [];
    const userSink = sink({
      open: async () => ({ rows: [] as number[] }),
      write: async (writer, records: number[]) => writer.rows.push(...(await sleep(0, records))),
      commit: (writer) => committed.push(writer.rows),
    });
    expect(await collect(range(recordCount).pipe(userSink), { partitions: 4, workers: 2, splitSize: 100 })).toEqual([]);
    expect(committed).toEqual([createRange(recordCount)]);
  },
);

test('a parallel sink commits once, with what each writer prepared', async () => {
  const commits: { key: string; rows: number[] }[][] = [];
  const userSink = sink({
    parallel: true,
    open: () => [] as number[],
    write: (rows, records: number[]) => rows.push(...records),
    prepare: (rows, ctx) => ({ key: ctx.idempotencyKey, rows }),
    commit: (parts) => commits.push(parts),
  });
  await collect(range(1000).pipe(userSink), { partitions: 3, splitSize: 10 });
  expect(commits).toHaveLength(1);
  expect(new Set(commits[0].map(({ key }) => key)).size).toBe(3);
  expect(commits[0].flatMap(({ rows }) => rows).sort((a, b) => a - b)).toEqual(createRange(1000));
});

test.each([
  ['prepare', ['a abort', 'b abort', 'c abort']],
  ['commit', ['a commit', 'b abort', 'b commit', 'c abort']],
])("when one sink's %s throws, those that have not committed are aborted", async (step, expected) => {
  const log: string[] = [];
  const flows = ['a', 'b', 'c'].map((name) =>
    range(10).pipe(createLoggingSink(name, log, name === 'b' ? step : undefined)),
  );
  await expect(collect(flows)).rejects.toThrow(`${step} failed`);
  expect(getOutcomes(log)).toEqual(expected);
});

test('a sink whose error is caught is aborted, and the others commit', async () => {
  const log: string[] = [];
  const failingFlow = range(10).pipe(
    map(createThrowingMapper(5)),
    createLoggingSink('a', log),
    rx.catchError(() => rx.EMPTY),
  );
  await collect([failingFlow, range(10).pipe(createLoggingSink('b', log))]);
  expect(getOutcomes(log)).toEqual(['a abort', 'b commit']);
});

test("a previous attempt's prepared data is aborted before the next attempt opens", async () => {
  const log: string[] = [];
  let attemptCount = 0;
  const delayedFlow = from([1]).pipe(
    rx.delay(50),
    tap(() => attemptCount++ === 0 && createThrowingMapper(1)(1)),
  );
  await collect([range(10).pipe(createLoggingSink('a', log)), delayedFlow], {
    settings: { 'task.retries': 1, 'task.retry-interval': '1ms' },
  });
  expect(log).toEqual(['a open', 'a prepare', 'a abort', 'a open', 'a prepare', 'a commit']);
});

test('a slow write slows the source, and cancelling signals it and aborts', async () => {
  let readCount = 0;
  const log: string[] = [];
  const controller = new AbortController();
  const userSink = sink({
    open: () => 'writer',
    write: (_writer, _records, { signal }) => sleep(1e8, undefined, { signal }).catch(() => log.push('signalled')),
    abort: (writer) => log.push(`abort ${writer}`),
  });
  const { summary } = run(
    range(Infinity).pipe(
      tap(() => readCount++),
      userSink,
    ),
    { signal: controller.signal },
  );
  await expect.poll(() => readCount).toBeGreaterThan(0);
  expect(await waitUntilStable(() => readCount)).toBeLessThan(100_000);
  controller.abort();
  await expect(summary).rejects.toMatchObject({ code: 'CANCELLED' });
  expect(log).toEqual(['signalled', 'abort writer']);
});

test('a resource is still open in commit', async () => {
  const log: string[] = [];
  const getPool = resource(
    () => log.push('open'),
    () => log.push('close'),
  );
  await collect(range(3).pipe(sink({ open: getPool, write() {}, commit: () => getPool() && log.push('commit') })));
  expect(log).toEqual(['open', 'commit', 'close']);
});

test('an invalid definition is rejected', async () => {
  const baseDefinition = { open() {}, write() {} };
  expect(() => sink({ ...baseDefinition, comit() {} } as never)).toThrow('no option named comit');
  expect(() => sink({ ...baseDefinition, parallel: true, commit() {} })).toThrow('requires prepare');
  const flow = range(3).pipe(repartition(), sink({ ...baseDefinition, prepare: () => ({ end() {} }) }));
  await expect(collect(flow)).rejects.toThrow('the field end as a function');
});

const LOG_PRELUDE = "import * as fs from 'node:fs'; const log = (line) => fs.appendFileSync('log', line + '\\n');";

test('a live writer reaches commit when the run has several workers', async () => {
  const userSink =
    'm.sink({ open: () => new Set(), write: (set, records) => records.forEach((n) => set.add(n)), commit: (set) => log(set.size) })';
  const flow = `[m.range(5), m.range(1000).pipe(m.repartition(), ${userSink})]`;
  const { directory, runJob } = createProject({ 'job.ts': createJobSource(flow, '', LOG_PRELUDE) });
  expect(await runJob(['--workers', '2'])).toMatchObject({ code: 0 });
  expect(readText(directory, 'log')).toBe('1000\n');
});

test("another process retries a crashed worker's commit with the same data and key", async () => {
  const userSink = `m.sink({ open() {}, write() {}, prepare: () => 'part', commit(part, ctx) {
    const isFirst = !fs.existsSync('log');
    log(part + ctx.idempotencyKey);
    if (isFirst) process.kill(process.pid, 'SIGKILL');
  } })`;
  const { directory, runJob } = createProject({
    'job.ts': createJobSource(`m.range(3).pipe(${userSink})`, '', LOG_PRELUDE),
  });
  expect(await runJob()).toMatchObject({ code: 0 });
  const [first, ...rest] = splitLines(readText(directory, 'log'));
  expect(rest).toEqual([first]);
});

test('another process aborts the data prepared by a crashed worker', async () => {
  const userSink = "m.sink({ open() {}, write() {}, prepare: () => 'part', abort: log })";
  const crashingFlow = "m.from([1]).pipe(rx.delay(500), m.tap(() => process.kill(process.pid, 'SIGKILL')))";
  const { directory, runJob } = createProject({
    'job.ts': createJobSource(`[m.range(3).pipe(${userSink}), ${crashingFlow}]`, '', LOG_PRELUDE),
  });
  expect(await runJob(['--set', 'task.failover=false'])).toMatchObject({ code: 1 });
  expect(readText(directory, 'log')).toBe('part\n');
});
