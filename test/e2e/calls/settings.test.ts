import { setTimeout as sleep } from 'node:timers/promises';
import * as m from 'millrace';
import { describe, expect, test } from 'vitest';
import {
  ASYNC_OPERATORS,
  createLoggingProject,
  runInThread,
  sortNumbers,
  toClusterArgs,
  toSettingArgs,
} from '../../support/call-jobs.ts';
import { createRange, createThrowingMapper } from '../../support/records.ts';

test.each([
  ['subtasks', {}, {}, 5],
  ['subtasks', { 'task.per-worker-concurrency': 2 }, {}, 2],
  ['subtasks', { 'task.global-concurrency': 3 }, {}, 3],
  ['subtasks', {}, { global: 8 }, 8],
  ['subtasks', { 'task.per-worker-concurrency': 2 }, { perWorker: 4 }, 4],
  ['mergeMap', { 'task.global-concurrency': 7 }, {}, 7],
] as const)(
  '%s with the settings %j and the limits %j runs %i calls concurrently',
  async (name, settings, limits, expected) => {
    let runningCount = 0;
    let peakConcurrency = 0;
    async function trackConcurrency() {
      peakConcurrency = Math.max(peakConcurrency, ++runningCount);
      for (let pollCount = 0; pollCount < 100 && peakConcurrency < expected; pollCount++) await sleep(10);
      await sleep(5);
      runningCount--;
    }
    await runInThread(m.range(0, 20).pipe(ASYNC_OPERATORS[name](trackConcurrency, limits)), settings);
    expect(peakConcurrency).toBe(expected);
  },
);

describe.each(['mergeMap', 'subtasks'] as const)('in %s', (name) => {
  const createCallOperator = ASYNC_OPERATORS[name];

  test('task.rate limits the rate of call starts', async () => {
    const startedAtMs = performance.now();
    const elapsedOperator = createCallOperator(async () => performance.now() - startedAtMs);
    const { records } = await runInThread(m.range(0, 4).pipe(elapsedOperator), { 'task.rate': '5/s' });
    expect(records).toHaveLength(4);
    for (const [i, elapsedMs] of sortNumbers(records).entries()) expect(elapsedMs).toBeGreaterThanOrEqual(i * 200);
  });

  test('task.retries and task.retry-interval set the retry count and delay of a call', async () => {
    const startsMs: number[] = [];
    const failingOperator = createCallOperator(() =>
      Promise.reject(new Error(`attempt ${startsMs.push(performance.now())}`)),
    );
    const { error } = await runInThread(m.range(0, 1).pipe(failingOperator), {
      'task.retries': 2,
      'task.retry-interval': '150ms',
    });
    expect(error?.message).toContain('attempt 3');
    expect(startsMs[2] - startsMs[0]).toBeGreaterThanOrEqual(295);
  });

  test('task.timeout aborts the signal', async () => {
    const slowOperator = createCallOperator((_, { signal }) => sleep(5000, 0, { signal }));
    const { error } = await runInThread(m.range(0, 1).pipe(slowOperator), { 'task.timeout': '30ms' });
    expect(error?.message).toContain('timed out after 30ms');
  });
});

test('task.retries and task.retry-interval also apply to a stage', async () => {
  const startsMs: number[] = [];
  const flow = m.range(0, 1).pipe(m.map(() => createThrowingMapper(1)(startsMs.push(performance.now()))));
  expect((await runInThread(flow, { 'task.retries': 1, 'task.retry-interval': '200ms' })).records).toEqual([2]);
  expect(startsMs[1] - startsMs[0]).toBeGreaterThanOrEqual(195);
});

describe('of 60 subtasks, a worker that stalls', () => {
  /** Worker 0 stalls until worker 1 has run `60 - expectedCount` subtasks, plus 100 ms in which it could run more. */
  async function countStalledWorkerSubtasks(expectedCount: number, ...settings: string[]): Promise<number> {
    const job = createLoggingProject(`m.once(() => Array(60).fill(0)).pipe(m.subtasks(async (_, { worker }) => {
      logEntry(worker);
      if (worker === 0 && isFirstCall('stalled')) {
        for (let pollCount = 0; pollCount < 500 && fs.statSync('log.ndjson').size / 2 <= ${60 - expectedCount}; pollCount++) await sleep(10);
        await sleep(100);
      }
      return worker;
    }, { perWorker: 1 }))`);
    return (await job.collectResults([...toClusterArgs(2), ...toSettingArgs(...settings)])).filter(
      (worker) => worker === 0,
    ).length;
  }

  test('receives half under round-robin', async () => expect(await countStalledWorkerSubtasks(30)).toBe(30));

  test('receives at most 5 under worker-load', async () =>
    expect(await countStalledWorkerSubtasks(5, 'task.policy=worker-load')).toBeLessThanOrEqual(5));

  test('pulls 14 with task.pull-size=7 and task.queue-capacity=16', async () =>
    expect(
      await countStalledWorkerSubtasks(14, 'task.distribution=pull', 'task.pull-size=7', 'task.queue-capacity=16'),
    ).toBe(14));
});

test.each([
  ['a subtask', 'm.subtasks'],
  ['a stage', 'm.map'],
])('one job retry and two task retries run %s six times', async (_, operator) => {
  const job = createLoggingProject(
    `m.range(0, 1).pipe(${operator}(() => { logEntry(Date.now()); throw new Error('injected failure'); }))`,
  );
  const { code, stderr } = await job.runJob([
    ...toClusterArgs(1),
    ...toSettingArgs('job.retries=1', 'job.retry-interval=1s', 'task.retries=2'),
  ]);
  const startsMs = job.readLogEntries();
  expect(stderr).toContain('injected failure');
  expect([code, startsMs.length]).toEqual([1, 6]);
  expect(startsMs[3] - startsMs[2]).toBeGreaterThanOrEqual(995);
});

test('a job retry repeats no finished subtask and no result', async () => {
  const startedInputs: number[] = [];
  const subtasksOperator = m.subtasks((n: number) => createThrowingMapper(4)(startedInputs.push(n)) && n, {
    global: 1,
  });
  const { records } = await runInThread(m.range(0, 6).pipe(subtasksOperator), {
    'job.retries': 1,
    'job.retry-interval': '0s',
  });
  expect(sortNumbers(records)).toEqual(createRange(6));
  expect(sortNumbers(startedInputs)).toEqual([0, 1, 2, 3, 3, 4, 5]);
});

test('job.timeout ends a run, which is then not retried', async () => {
  const flow = m.once(({ signal }) => sleep(10_000, 0, { signal }));
  const { error } = await runInThread(flow, { 'job.timeout': '100ms', 'job.retries': 1 });
  expect(error?.message).toBe('The run timed out after 100ms.');
});
