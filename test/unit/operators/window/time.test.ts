import { setTimeout as sleep } from 'node:timers/promises';
import {
  agg,
  aggregateBy,
  concatMap,
  eventTime,
  type Flow,
  from,
  map,
  merge,
  mergeMap,
  run,
  session,
  sliding,
  tumbling,
} from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test, vi } from 'vitest';
import { runInThread } from '../../../support/call-jobs.ts';
import { createTempDirectory, parseNdjson, readText } from '../../../support/files.ts';
import { createRange } from '../../../support/records.ts';

const DAY_MS = 86_400_000;
const assignEventTime = (idle?: number) => eventTime((time: number) => time, { lateness: 0, idle });
const countPerWindow = (window = tumbling(10)) => aggregateBy((_: unknown) => 0, { n: agg.count() }, { window });
const readRejectedRecords = (path = '') => parseNdjson<{ record: unknown }>(readText(path)).map(({ record }) => record);

/** Runs a flow whose input the test pushes manually, and records each window as `start:count`. */
function startAndRecordWindows(flow: Flow<{ start: number; n: number }>) {
  const { results, summary } = run(flow, { settings: { 'state.dir': createTempDirectory(), 'worker.threads': 2 } });
  const emittedWindows: string[] = [];
  const completion = (async () => {
    for await (const { start, n } of results) emittedWindows.push(`${start}:${n}`);
    return summary;
  })();
  return { emittedWindows, completion };
}

function createManualSource(...times: number[]) {
  const subject = new rx.ReplaySubject<number>();
  const sendTimes = (...newTimes: number[]) => {
    for (const time of newTimes) subject.next(time);
  };
  sendTimes(...times);
  return { flow: from(subject), sendTimes, end: () => subject.complete() };
}

test('windows work on a plain Observable', async () => {
  const windows = rx.of(1, 2, 11).pipe(
    map((ms) => new Date(ms)),
    eventTime((date) => date, { lateness: 0 }),
    countPerWindow(),
    rx.toArray(),
  );
  const results = await rx.lastValueFrom(windows);
  expect(results).toEqual([
    { key: 0, start: 0, end: 10, n: 2 },
    { key: 0, start: 10, end: 20, n: 1 },
  ]);
});

test('a late record is rejected in the form that the window received', async () => {
  const flow = from([1, 25, 3]).pipe(
    assignEventTime(),
    map((time) => ({ timestampMs: time })),
    countPerWindow(),
  );
  const { summary } = await runInThread(flow, { 'execution.mode': 'streaming' });
  expect(readRejectedRecords(summary?.rejectsFile)).toEqual([{ timestampMs: 3 }]);
});

test('chained windows emit results before the input ends', async () => {
  const input = createManualSource(1, 2, 12);
  const { emittedWindows, completion } = startAndRecordWindows(
    input.flow.pipe(
      assignEventTime(),
      countPerWindow(sliding(10, 5)),
      map(({ n }) => n),
      countPerWindow(tumbling(12)),
    ),
  );
  await expect.poll(() => emittedWindows).toContain('0:2');
  input.end();
  await completion;
});

test('a session closes as soon as its gap has passed', async () => {
  const input = createManualSource(1, 4, 14);
  const { emittedWindows, completion } = startAndRecordWindows(
    input.flow.pipe(assignEventTime(), countPerWindow(session(10))),
  );
  await expect.poll(() => emittedWindows).toContain('1:2');
  input.end();
  await completion;
});

test.each([0, 1, 5])('a far-future time at index %i makes no record late', async (index) => {
  const times = createRange(30).toSpliced(index, 0, 9000 * DAY_MS);
  const { records, summary } = await runInThread(from(times).pipe(assignEventTime(), countPerWindow()), {
    'execution.mode': 'streaming',
  });
  expect([records.map(({ n }) => n), summary?.rejects]).toEqual([[10, 10, 10, 1], 0]);
});

const captureStderr = () => vi.spyOn(console, 'error').mockImplementation(() => {});

test.each([
  ['five hours ahead', [18_000_000], 0],
  ['repeatedly ahead of the wall clock', createRange(20).map((n) => 1e15 + n), 3],
])('times %s make no record late, at any index', async (_, outlierTimes, noticeCount) => {
  using errorSpy = captureStderr();
  for (const index of [0, 1, 2]) {
    const flow = from([1000, 2000, 3000, 4000].toSpliced(index, 0, ...outlierTimes)).pipe(
      assignEventTime(),
      countPerWindow(tumbling('1m')),
    );
    const { records, summary } = await runInThread(flow, { 'execution.mode': 'streaming' });
    expect([records.map(({ n }) => n), summary?.rejects]).toEqual([[4, outlierTimes.length], 0]);
  }
  expect(errorSpy).toHaveBeenCalledTimes(noticeCount);
});

test('input with only future times emits its windows when it ends', async () => {
  using errorSpy = captureStderr();
  const flow = from(createRange(30).map((n) => 1e14 + n)).pipe(assignEventTime(), countPerWindow());
  const { records } = await runInThread(flow, { 'execution.mode': 'streaming' });
  expect(records.map(({ n }) => n)).toEqual([10, 10, 10]);
  expect(errorSpy).toHaveBeenCalledExactlyOnceWith(expect.stringContaining("ahead of this worker's clock"));
});

test('a stream with only future times warns before it ends, and not for each batch', async () => {
  using errorSpy = captureStderr();
  const input = createManualSource(1e14);
  const { completion } = startAndRecordWindows(input.flow.pipe(assignEventTime(), countPerWindow()));
  await expect.poll(() => errorSpy.mock.calls.length).toBeGreaterThan(0);
  input.sendTimes(1e14 + 1, 1e14 + 20);
  input.end();
  await completion;
  await runInThread(from([1, Date.now() + DAY_MS / 2]).pipe(assignEventTime(), countPerWindow()), {
    'execution.mode': 'streaming',
  });
  expect(errorSpy.mock.calls).toEqual([
    [expect.stringMatching(/5138-11-16.*ahead of.*do not advance the watermark.*epoch milliseconds/)],
  ]);
});

test('one record in the next minute closes a window', async () => {
  const input = createManualSource(1000, 2000, 70_000);
  const timedFlow = input.flow.pipe(eventTime((time) => time, { lateness: '5s' }));
  const { emittedWindows, completion } = startAndRecordWindows(timedFlow.pipe(countPerWindow(tumbling('1m'))));
  await expect.poll(() => emittedWindows).toContain('0:2');
  input.end();
  await completion;
});

test('a confirmed gap closes windows', async () => {
  const input = createManualSource(1, 2, DAY_MS, DAY_MS, DAY_MS + 1);
  const { emittedWindows, completion } = startAndRecordWindows(input.flow.pipe(assignEventTime(), countPerWindow()));
  await expect.poll(() => emittedWindows).toContain('0:2');
  input.end();
  await completion;
});

test.each([undefined, '12', Number.NaN, Infinity, new Date('no')])(
  '%s is an invalid event time',
  async (invalidTime) => {
    const createFlow = (onError?: 'reject') =>
      from([1, invalidTime, 2]).pipe(
        eventTime((time) => time as number, { lateness: 0, onError }),
        countPerWindow(),
      );
    await expect(collect(createFlow())).rejects.toMatchObject({ code: 'BAD_RECORD' });
    const { records, summary } = await runInThread(createFlow('reject'));
    expect([records[0].n, summary?.rejects]).toEqual([2, 1]);
  },
);

test('the reject for a date string states the expected type', async () => {
  const timedFlow = from<unknown>(['2026-01-01']).pipe(
    eventTime((time) => time as number, { lateness: 0, onError: 'reject' }),
  );
  const { summary } = await runInThread(timedFlow.pipe(countPerWindow()));
  expect(readText(summary?.rejectsFile ?? '')).toContain('epoch milliseconds or a Date');
});

test('an idle input does not stall the watermark, and its late records are rejected intact', async () => {
  const [idleInput, activeInput] = [createManualSource(), createManualSource(1, 2, 25)];
  const { emittedWindows, completion } = startAndRecordWindows(
    merge(idleInput.flow.pipe(assignEventTime(20)), activeInput.flow.pipe(assignEventTime(20))).pipe(countPerWindow()),
  );
  await expect.poll(() => emittedWindows).toContain('0:2');
  await sleep(200);
  idleInput.sendTimes(3, 4, 26, 31);
  await expect.poll(() => emittedWindows).toContain('20:2');
  for (const input of [idleInput, activeInput]) input.end();
  expect(readRejectedRecords((await completion).rejectsFile).sort()).toEqual([3, 4]);
  expect(emittedWindows).toEqual(['0:2', '20:2', '30:1']);
});

test('an input blocked by backpressure for longer than its idle timeout has no late records', async () => {
  const slow = from(createRange(30)).pipe(
    assignEventTime(10),
    concatMap((time) => sleep(time === 5 ? 300 : 0, time)),
  );
  const fast = from([100, 200]).pipe(assignEventTime(10));
  const { records, summary } = await runInThread(merge(slow, fast).pipe(countPerWindow()), {
    'execution.mode': 'streaming',
  });
  expect([records.map(({ n }) => n), summary?.rejects]).toEqual([[10, 10, 10, 1, 1], 0]);
});

test('mergeMap starts later calls while a watermark waits for an earlier one', async () => {
  const input = createManualSource(1, 15);
  const startedTimes: number[] = [];
  const processRecord = async (time: number) => {
    startedTimes.push(time);
    if (time === 1) await expect.poll(() => startedTimes).toContain(35);
  };
  const { emittedWindows, completion } = startAndRecordWindows(
    input.flow.pipe(assignEventTime(), mergeMap(processRecord), countPerWindow()),
  );
  await expect.poll(() => startedTimes).toContain(15);
  input.sendTimes(35);
  await expect.poll(() => emittedWindows).toContain('10:1');
  input.end();
  expect([(await completion).rejects, emittedWindows]).toEqual([0, ['0:1', '10:1', '30:1']]);
});

test('an unsupported configuration is rejected with a hint', () => {
  expect(() => from([1]).pipe(assignEventTime(), rx.delay(1), countPerWindow())).toThrow(
    expect.objectContaining({ hint: expect.stringContaining('Put eventTime before aggregateBy') }),
  );
  expect(() => sliding('1d', '1s')).toThrow('The step of sliding');
  expect(() => sliding('1s', '1m')).toThrow('The step of sliding');
  expect(() => tumbling(0)).toThrow('The size of tumbling');
  expect(() => aggregateBy(() => 0, { end: agg.count() }, { window: tumbling(1) })).toThrow(
    'An aggregator name of aggregateBy',
  );
});
