import { join } from 'node:path';
import { map, range, run } from 'millrace';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { createJobSource } from '../../support/cli.ts';
import { createTempDirectory } from '../../support/files.ts';
import { createThrowingMapper } from '../../support/records.ts';

const writeJobFile = (flow: string, fields?: string) =>
  join(createTempDirectory({ 'job.ts': createJobSource(flow, fields) }), 'job.ts');
const collectResults = <T>(results: AsyncIterable<T>) => rx.lastValueFrom(rx.from(results).pipe(rx.toArray()));

test('a job file returns its results as values, with progress and a summary', async () => {
  const file = writeJobFile(
    'm.range(0, 2).pipe(m.map((n) => new Map([[BigInt(n), params.day]])))',
    'params: { day: Date },',
  );
  const { results, progress$, summary } = run(file, { params: { day: new Date(5) }, workers: 2 });
  expect(await collectResults(results)).toEqual([new Map([[0n, new Date(5)]]), new Map([[1n, new Date(5)]])]);
  expect((await summary).state).toBe('succeeded');
  expect((await rx.lastValueFrom(progress$)).state).toBe('succeeded');
});

test("a job's error keeps its class and fields, in the results and the summary", async () => {
  const { results, summary } = run(
    writeJobFile(
      "m.range(0, 1).pipe(m.map(() => { throw Object.assign(new RangeError('out of range'), { id: 7 }); }))",
    ),
  );
  await expect(collectResults(results)).rejects.toBeInstanceOf(RangeError);
  await expect(summary).rejects.toMatchObject({ message: 'out of range', id: 7 });
});

test('a Flow runs in the calling thread, and its summary resolves before the results are read', async () => {
  const { results, summary } = run(range(0, 3));
  expect((await summary).stages[0].recordsIn).toBe(3);
  expect(await collectResults(results)).toEqual([0, 1, 2]);
});

test('ending iteration of the results cancels the run', async () => {
  const { results, summary } = run(range(0, Infinity));
  for await (const _ of results) break;
  await expect(summary).rejects.toMatchObject({ code: 'CANCELLED' });
});

test('closing the results iterator before the first read cancels the run', async () => {
  const { results, summary } = run(range(0, Infinity));
  await results[Symbol.asyncIterator]().return?.();
  await expect(summary).rejects.toMatchObject({ code: 'CANCELLED' });
});

test('an aborted run rejects with CANCELLED', async () => {
  const controller = new AbortController();
  const readResults = async () => {
    for await (const _ of run(range(0, Infinity), { signal: controller.signal }).results) controller.abort();
  };
  await expect(readResults()).rejects.toMatchObject({ code: 'CANCELLED' });
  await expect(collectResults(run(range(0, 1), { signal: controller.signal }).results)).rejects.toMatchObject({
    code: 'CANCELLED',
  });
});

test('invalid options are rejected', async () => {
  expect(() => run(range(0, 1), { workers: 2 })).toThrow('For a Flow, workers cannot be 2.');
  await expect(run(range(0, 1), { settings: { unknown: 1 } as never }).summary).rejects.toMatchObject({
    code: 'BAD_SETTING',
    message: expect.stringContaining('no setting named unknown'),
  });
});

test('workers and settings apply to the run of a job file', async () => {
  const file = writeJobFile('m.range(0, 1).pipe(m.eachWorker(() => process.pid))');
  expect(new Set(await collectResults(run(file, { workers: 3 }).results)).size).toBe(3);
  const { summary } = run(writeJobFile('m.range(0, 1e6).pipe(m.filter(() => false))'), {
    settings: { 'worker.threads': 3, 'worker.memory': '1GB' },
  });
  expect((await summary).stages[0].tasks).toBe(3);
});

test("a job may return several flows, which receive the run's id and time", async () => {
  const source = createJobSource('[m.from([run.id]), m.from([run.scheduledAt])]').replace('(params)', '(_, run)');
  const startedAt = new Date();
  const results = await collectResults(run(join(createTempDirectory({ 'job.ts': source }), 'job.ts')).results);
  expect(results).toHaveLength(2);
  expect(results).toContainEqual(expect.stringMatching(/^\w{8,}$/));
  expect(results).toContainEqual(expect.toSatisfy((value) => value instanceof Date && value >= startedAt));
});

test("the summary reports a stage's attempt count and the run's duration", async () => {
  let callCount = 0;
  const flow = range(0, 1).pipe(map(() => createThrowingMapper(1)(++callCount)));
  const settings = { 'task.retries': 1, 'task.retry-interval': '50ms' } as const;
  const { stages, durationMs } = await run(flow, { settings }).summary;
  expect(stages[0]).toMatchObject({ tasks: 1, attempts: 2 });
  expect(durationMs).toBeGreaterThanOrEqual(45);
});
