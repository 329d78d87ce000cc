import {
  agg,
  aggregate,
  aggregateBy,
  Flow,
  filter,
  flatMap,
  from,
  map,
  merge,
  range,
  repartition,
  take,
  tap,
} from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { describe, expect, test } from 'vitest';
import {
  collectOutcome,
  createRange,
  createThrowingMapper,
  toMultiset,
  waitUntilStable,
} from '../../support/records.ts';

type Operator = rx.OperatorFunction<number, unknown>;

/** Each of these operators forwards its input. */
const STREAMING_OPERATORS: Record<string, Operator> = {
  map: map((n) => n),
  filter: filter(() => true),
  tap: tap(() => {}),
  flatMap: flatMap((n) => [n]),
  take: take(1e12),
  repartition: repartition(3),
  merge: (input) => merge(input, from([])),
  'an RxJS operator': rx.map((n) => n),
};

const ALL_OPERATORS: Record<string, Operator> = {
  ...STREAMING_OPERATORS,
  aggregate: aggregate({ count: agg.count() }),
  aggregateBy: aggregateBy((n) => n % 3, { count: agg.count() }),
};

describe.each(Object.entries(ALL_OPERATORS))('%s', (name, operator) => {
  test('completes on empty input', async () => {
    const expected = name === 'aggregate' ? [{ count: 0 }] : [];
    expect(await collect(from<number>([]).pipe(operator))).toEqual(expected);
    expect(await collectOutcome(rx.EMPTY.pipe(operator))).toEqual({ records: expected });
  });

  test('propagates the same error object that was thrown', async () => {
    const error = new RangeError('bad');
    await expect(collect(range(0, 50).pipe(map(createThrowingMapper(20, error)), operator))).rejects.toBe(error);
    expect((await collectOutcome(rx.throwError(() => error).pipe(operator))).error).toBe(error);
  });

  test('emits the same records on a plain Observable', async () => {
    const { records } = await collectOutcome(rx.range(0, 50).pipe(operator));
    expect(toMultiset(records)).toEqual(toMultiset(await collect(range(0, 50).pipe(operator))));
  });

  test('closes its source when it is cancelled', async () => {
    let state = 'new';
    function* generateUnboundedInput() {
      try {
        for (state = 'open'; ;) yield 1;
      } finally {
        state = 'closed';
      }
    }
    const subscription = from(generateUnboundedInput()).pipe(operator).subscribe();
    await expect.poll(() => state).toBe('open');
    subscription.unsubscribe();
    await expect.poll(() => state).toBe('closed');
  });
});

test.each(Object.entries(STREAMING_OPERATORS))(
  '%s applies backpressure to its source for a slow consumer',
  async (_, operator) => {
    let readCount = 0;
    function* generateUnboundedInput() {
      for (;;) yield `${readCount++}`.padEnd(1000) as never;
    }
    const results = from(generateUnboundedInput()).pipe(operator)[Symbol.asyncIterator]();
    await results.next();
    expect(await waitUntilStable(() => readCount)).toBeLessThan(300_000);
    await results.return?.();
  },
);

describe('on a plain Observable', () => {
  test('an operator is synchronous and does not return a Flow', () => {
    const seen: number[] = [];
    const doubled = rx.of(1, 2).pipe(map((n) => 2 * n));
    doubled.subscribe((n) => seen.push(n));
    expect(seen).toEqual([2, 4]);
    expect(doubled).not.toBeInstanceOf(Flow);
  });

  test('take stops an unbounded synchronous source immediately', async () => {
    let readCount = 0;
    const flow = rx.range(0, Infinity).pipe(
      tap(() => readCount++),
      take(3),
    );
    expect(await collectOutcome(flow)).toEqual({ records: [0, 1, 2] });
    expect(readCount).toBe(3);
  });

  test('each subscription has its own state', async () => {
    const countFlow = rx.of(1, 2).pipe(aggregate({ count: agg.count() }));
    expect((await collectOutcome(rx.concat(countFlow, countFlow))).records).toEqual([{ count: 2 }, { count: 2 }]);
  });
});

test('take ends an unbounded range and an unbounded flatMap', async () => {
  function* repeatForever(n: number) {
    for (;;) yield n;
  }
  expect(await collect(range(0, Infinity).pipe(take(5)), { partitions: 3 })).toEqual(createRange(5));
  expect(await collect(range(7, 9).pipe(flatMap(repeatForever), take(2)), { partitions: 3 })).toEqual([7, 7]);
});

test('tap receives each record, and its return value is ignored', async () => {
  const seen: number[] = [];
  expect(await collect(range(0, 5).pipe(tap((n) => seen.push(n))))).toEqual(createRange(5));
  expect(toMultiset(seen)).toEqual(toMultiset(createRange(5)));
});

test('callbacks receive no index', async () => {
  expect(await collect(range(0, 2).pipe(map((...args) => args.length)))).toEqual([1, 1]);
});

test('the records before an error arrive first, in order', async () => {
  const { records, error } = await collectOutcome(range(0, 20_000).pipe(map(createThrowingMapper(15_000))));
  expect(records).toEqual(createRange(15_000));
  expect(error).toMatchObject({ message: 'bad 15000' });
});

test.each([undefined, null, 'text', { code: 7 }])('a thrown %j reaches catchError unchanged', async (thrown) => {
  const throwValue = () => {
    throw thrown;
  };
  const flow = range(0, 9).pipe(
    map(throwValue),
    rx.catchError((error) => rx.of({ error })),
  );
  expect(await collect(flow, { workers: 2 })).toEqual([{ error: thrown }]);
});
