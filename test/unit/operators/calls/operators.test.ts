import { setTimeout as sleep } from 'node:timers/promises';
import * as fc from 'fast-check';
import * as m from 'millrace';
import * as rx from 'rxjs';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { seed } from '../../../support/arbitraries.ts';
import { ASYNC_OPERATORS, runInThread, sortNumbers } from '../../../support/call-jobs.ts';
import { createTempDirectory } from '../../../support/files.ts';
import {
  collectOutcome,
  createRange,
  createThrowingMapper,
  runWithRxjs,
  toMultiset,
  waitUntilStable,
} from '../../../support/records.ts';

const INNER_FACTORIES: ((n: number) => rx.ObservableInput<unknown>)[] = [
  (n) => [n, -n],
  () => [],
  async (n) => [n],
  (n) => `${n}!`,
  (n) => new Set([n]),
  (n) => rx.of(n, n),
  (n) => rx.of(n, n + 1).pipe(rx.observeOn(rx.asapScheduler)),
  async function* (n) {
    yield n;
  },
];
const createInner = (n: number) => INNER_FACTORIES[n % INNER_FACTORIES.length](n);

describe.each([
  ['a plain Observable', (records: number[]) => rx.from(records)],
  ['a Flow', (records: number[]) => m.from(records) as rx.Observable<number>],
])('on %s', (_, createSource) => {
  test('mergeMap and concatMap match RxJS', () =>
    fc.assert(
      fc.property(fc.array(fc.nat(99), { maxLength: 30 }), fc.integer({ min: 1, max: 4 }), async (records, n) => {
        const expected = await runWithRxjs(records, rx.concatMap(createInner));
        expect(await collectOutcome(createSource(records).pipe(m.concatMap(createInner)))).toEqual({
          records: expected,
        });
        expect(
          toMultiset((await collectOutcome(createSource(records).pipe(m.mergeMap(createInner, n)))).records),
        ).toEqual(toMultiset(expected));
      }),
      { seed, numRuns: 25 },
    ));

  test("a call's error follows the records before it", async () => {
    const error = new Error('bad');
    const outcome = await collectOutcome(
      createSource(createRange(9)).pipe(m.concatMap(async (n) => createThrowingMapper(3, error)(n))),
    );
    expect(outcome.records).toEqual([0, 1, 2]);
    expect(outcome.error).toBe(error);
  });

  test('concatMap preserves order across retries', async () => {
    const failOnceOperator = m.concatMap(
      async (n: number, { attempt }) => (attempt > 1 ? n : createThrowingMapper(1)(n)),
      { retries: 1 },
    );
    expect(await collectOutcome(createSource(createRange(4)).pipe(failOnceOperator))).toEqual({
      records: createRange(4),
    });
  });

  test('unsubscribing aborts running calls and starts no new calls', async () => {
    const signals: AbortSignal[] = [];
    const hangingOperator = m.mergeMap((_: number, { signal }) => {
      signals.push(signal);
      return rx.NEVER;
    }, 3);
    const subscription = createSource(createRange(9)).pipe(hangingOperator).subscribe();
    await expect.poll(() => signals.length).toBe(3);
    subscription.unsubscribe();
    await expect.poll(() => signals.map(({ aborted }) => aborted)).toEqual([true, true, true]);
  });
});

test('a slow mergeMap applies backpressure to an unbounded source', async () => {
  let readCount = 0;
  function* generateUnboundedInput() {
    for (;;) yield readCount++;
  }
  const subscription = m
    .from(generateUnboundedInput())
    .pipe(m.mergeMap(() => rx.NEVER, 1))
    .subscribe();
  await expect.poll(() => readCount).toBeGreaterThan(0);
  expect(await waitUntilStable(() => readCount)).toBeLessThan(20_000);
  subscription.unsubscribe();
});

describe('RxJS operators across a task retry', () => {
  test.each<[string, rx.OperatorFunction<number, unknown>]>([
    ['retry', rx.retry(1)],
    ['shareReplay', rx.shareReplay(1)],
    ['endWith', rx.endWith(-1)],
    ['subscribeOn', rx.subscribeOn(rx.asyncScheduler)],
    [
      'groupBy',
      rx.pipe(
        rx.groupBy((n: number) => n % 3),
        rx.mergeMap(rx.count()),
      ),
    ],
  ])('%s matches RxJS', async (_, operator) => {
    const expected = await runWithRxjs(createRange(3000), operator);
    let seenCount = 0;
    const failOnce = m.tap(() => createThrowingMapper(Math.floor(expected.length / 2))(seenCount++));
    const { records, error } = await runInThread(m.range(0, 3000).pipe(operator, failOnce), { 'task.retries': 1 });
    expect({ records, error }).toEqual({ records: expected });
    expect(seenCount).toBeGreaterThan(expected.length);
  });
});

describe('subtasks', () => {
  test('three levels of spawn finish under a limit of one, and a retried parent spawns once', async () => {
    const operator = m.subtasks(
      (path: string, ctx) => {
        if (path.length < 4) for (const suffix of 'ab') ctx.spawn(path + suffix);
        if (path.length < 3 && ctx.attempt === 1) throw new Error('transient failure');
        return path;
      },
      { global: 1, retries: 1 },
    );
    const { records } = await runInThread(m.from(['/']).pipe(operator));
    expect(records).toHaveLength(15);
    expect(new Set(records).size).toBe(15);
  });

  test('unique runs each key once, among inputs and children', async () => {
    const crawl = m.subtasks(
      (n: number, ctx) => {
        for (const next of [n + 1, n * 2]) ctx.spawn(next % 20);
        return n;
      },
      { unique: (n) => n },
    );
    expect(sortNumbers((await runInThread(m.from([1, 1, 2]).pipe(crawl))).records)).toEqual(createRange(20));
  });

  test('an undefined result emits nothing, and empty input produces no results', async () => {
    const selectOdd = m.subtasks((n: number) => (n % 2 ? n : undefined));
    expect(sortNumbers((await runInThread(m.range(0, 4).pipe(selectOdd))).records)).toEqual([1, 3]);
    expect(await runInThread(m.range(0, 0).pipe(selectOdd))).toMatchObject({ records: [], error: undefined });
  });

  test('take ends a run with unbounded input', async () => {
    const unboundedFlow = m.range(0, 2 ** 40).pipe(
      m.subtasks((n) => n),
      m.take(3),
    );
    expect((await runInThread(unboundedFlow)).records).toHaveLength(3);
  });

  test('subtasks operators can be chained, and an upstream error follows their results', async () => {
    const createIdentitySubtasks = () => m.subtasks((n: number) => n);
    const flow = m.range(0, 9).pipe(
      m.map(createThrowingMapper(5)),
      createIdentitySubtasks(),
      createIdentitySubtasks(),
      rx.catchError(() => rx.of(99)),
    );
    expect(sortNumbers((await runInThread(flow)).records)).toEqual([0, 1, 2, 3, 4, 99]);
  });

  test('a retry has the same idempotency key and a higher epoch', async () => {
    const attempts: { key: string; epoch: number }[] = [];
    const processRecord = (_: number, ctx: { idempotencyKey: string; epoch: number }) =>
      createThrowingMapper(1)(attempts.push({ key: ctx.idempotencyKey, epoch: ctx.epoch }));
    await runInThread(m.range(0, 1).pipe(m.subtasks(processRecord, { retries: 1 })));
    expect(attempts[1].key).toBe(attempts[0].key);
    expect(attempts[1].epoch).toBeGreaterThan(attempts[0].epoch);
  });
});

describe.each(['mergeMap', 'subtasks'] as const)('%s', (name) => {
  const createOperator = ASYNC_OPERATORS[name];

  test('leaks no permit when calls throw, reject, time out or have an invalid key', async () => {
    const processRecord = (n: number, { signal }: m.Context) => {
      if (n % 5 === 0) throw new Error('synchronous failure');
      return n % 5 === 1 ? Promise.reject(new Error('asynchronous failure')) : sleep(n === 2 ? 1e6 : 0, n, { signal });
    };
    const getKey = (n: number) => (n % 5 === 3 ? createThrowingMapper(n)(n) : 0);
    const limits = {
      global: 1,
      perKey: { key: getKey, limit: 1 },
      retries: 1,
      timeout: '400ms',
      onFailure: 'reject',
    } as const;
    const { records, summary } = await runInThread(m.range(0, 15).pipe(createOperator(processRecord, limits)));
    expect(sortNumbers(records)).toEqual([4, 7, 9, 12, 14]);
    expect(summary?.rejects).toBe(10);
  });

  test('keeps the permit of a call that ends after its timeout, and discards its result', async () => {
    const events: string[] = [];
    const processRecord = async (_: number, { attempt, signal }: m.Context) => {
      events.push(`start ${attempt}`);
      if (attempt === 1) await rx.firstValueFrom(rx.fromEvent(signal, 'abort').pipe(rx.delay(50)));
      events.push(`end ${attempt}`);
      return attempt;
    };
    const { records } = await runInThread(
      m.range(0, 1).pipe(createOperator(processRecord, { global: 1, retries: 1, timeout: '300ms' })),
    );
    expect({ records, events }).toEqual({ records: [2], events: ['start 1', 'end 1', 'start 2', 'end 2'] });
  });

  test('stops retrying when retryInterval returns false, and does not retry the task', async () => {
    let callCount = 0;
    const getRetryInterval = (_: unknown, attempt: number) => attempt < 2 && 0;
    const failingOperator = createOperator(() => Promise.reject(new Error(`attempt ${++callCount}`)), {
      retries: 5,
      retryInterval: getRetryInterval,
    });
    expect((await runInThread(m.range(0, 1).pipe(failingOperator), { 'task.retries': 3 })).error?.message).toContain(
      'attempt 2',
    );
    expect(callCount).toBe(2);
  });

  test('does not fire a 40-day timeout or retry delay early, and holds no permit during the delay', async () => {
    const started: number[] = [];
    const processRecord = async (n: number) => {
      started.push(n);
      return sleep(50, createThrowingMapper(0)(n));
    };
    const limits = { global: 1, retries: 1, retryInterval: '960h', timeout: '960h' } as const;
    const flow = m.range(0, 3).pipe(createOperator(processRecord, limits), m.take(2));
    expect((await runInThread(flow, { 'job.timeout': '960h' })).records).toEqual([1, 2]);
    expect(started).toEqual([0, 1, 2]);
  });
});

test.each<[string, (callback: (ctx: m.Context) => Promise<unknown[]>) => m.Flow<unknown>]>([
  ['once', (callback) => m.once(callback)],
  ['source', (callback) => m.source({ splits: () => [0], read: (_, ctx) => callback(ctx) })],
  ['mergeMap', (callback) => m.range(0, 1).pipe(m.mergeMap((_, ctx) => callback(ctx)))],
  ['concatMap', (callback) => m.range(0, 1).pipe(m.concatMap((_, ctx) => callback(ctx)))],
  ['eachWorker', (callback) => m.range(0, 1).pipe(m.eachWorker((_, ctx) => callback(ctx)))],
  ['subtasks', (callback) => m.range(0, 1).pipe(m.subtasks((_, ctx) => callback(ctx)))],
])('in %s, ctx counts attempts and epochs, logs, and signals the end', async (_, createFlow) => {
  const errorSpy = vi.spyOn(console, 'error').mockImplementation(() => {});
  onTestFinished(() => errorSpy.mockRestore());
  const abortController = new AbortController();
  const contexts: m.Context[] = [];
  const callback = async (ctx: m.Context) => {
    const { attempt, epoch, worker, signal } = ctx;
    if (contexts.push({ attempt, epoch, worker, signal } as m.Context) === 1) throw new Error('transient failure');
    ctx.log('item %d', 7);
    abortController.abort();
    return sleep(60_000, [], { signal });
  };
  const settings = { 'task.retries': 1, 'state.dir': createTempDirectory() };
  await expect(m.run(createFlow(callback), { settings, signal: abortController.signal }).summary).rejects.toThrow(
    'cancelled',
  );
  expect(contexts).toMatchObject([1, 2].map((attempt) => ({ attempt, worker: 0 })));
  expect(contexts[1].epoch).toBeGreaterThan(contexts[0].epoch);
  expect(contexts[1].signal.aborted).toBe(true);
  expect(errorSpy).toHaveBeenCalledWith(expect.stringContaining('item 7'));
});

test("a rate may be per minute, and onFailure: 'fail' ends the run", async () => {
  const startedAtMs = performance.now();
  const operator = m.mergeMap(async (n: number) => createThrowingMapper(2)(n), { rate: '600/min', onFailure: 'fail' });
  const { records, error } = await runInThread(m.range(0, 3).pipe(operator));
  expect([sortNumbers(records), error]).toEqual([[0, 1], new Error('bad 2')]);
  expect(performance.now() - startedAtMs).toBeGreaterThanOrEqual(195);
});

test('once flattens its result, except for strings', async () => {
  const collectOnce = async (value: unknown) => (await runInThread(m.once(async () => value))).records;
  expect(await collectOnce('ab')).toEqual(['ab']);
  expect(await collectOnce(undefined)).toEqual([undefined]);
  for (const value of [[1, 2], new Set([1, 2]), rx.of(1, 2), m.range(1, 2)])
    expect(await collectOnce(value)).toEqual([1, 2]);
});

test('shards accepts a count or a list', async () => {
  expect((await runInThread(m.shards(2))).records).toEqual([0, 1].map((id) => ({ id, total: 2 })));
  expect((await runInThread(m.shards('3=a, 1=b=c'))).records).toEqual([
    { id: 3, param: 'a', total: 2 },
    { id: 1, param: 'b=c', total: 2 },
  ]);
});

test('source emits its splits in order for every return type of read', async () => {
  const readers = [
    () => [0],
    async () => new Set([1]),
    () => rx.of(2),
    () => INNER_FACTORIES[7](3) as AsyncIterable<number>,
  ];
  const flow = m.source<number, number>({ splits: async () => createRange(4), read: (split) => readers[split]() });
  expect((await runInThread(flow)).records).toEqual(createRange(4));
});

test.each([true, false])('a resource is opened once and closed (the run succeeds: %s)', async (succeeds) => {
  const events: string[] = [];
  const getPool = m.resource(
    async () => events.push('open'),
    () => events.push('close'),
  );
  const { error } = await runInThread(
    m.range(0, 5).pipe(m.mergeMap(async (n) => createThrowingMapper(succeeds ? -1 : 3)(n * (await getPool())))),
  );
  expect(error?.message).toBe(succeeds ? undefined : 'bad 3');
  expect(events).toEqual(['open', 'close']);
});
