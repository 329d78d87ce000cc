import {
  agg,
  aggregate,
  aggregateBy,
  batch,
  desc,
  distinct,
  from,
  join,
  map,
  perKey,
  perPartition,
  range,
  sortBy,
  take,
} from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { describe, expect, test } from 'vitest';
import { collectObservable, createArray } from '../../support/keyed-records.ts';

type KeyedOperatorFactory = (getKey: (number: number) => number) => rx.OperatorFunction<number, unknown>;
const identity = (numbers$: rx.Observable<number>) => numbers$;

const KEYED_OPERATORS: [name: string, variant: string, createOperator: KeyedOperatorFactory][] = [
  ['join', 'left key', (getKey) => join(rx.range(0, 100), { on: [getKey, Number] })],
  ['join', 'right key', (getKey) => join(rx.range(0, 100), { on: [Number, getKey], strategy: 'broadcast' })],
  ['sortBy', 'full sort', (getKey) => sortBy(Number, desc(getKey))],
  ['sortBy', 'top-N', (getKey) => rx.pipe(sortBy(getKey), take(3))],
  ['perKey', 'key', (getKey) => perKey(getKey, identity)],
  ['perKey', 'orderBy', (getKey) => perKey(Number, identity, { orderBy: getKey })],
  ['distinct', 'key', (getKey) => distinct(getKey)],
  ['aggregateBy', 'key', (getKey) => aggregateBy(getKey, { records: agg.count() })],
  ['agg.top', 'selector', (getKey) => aggregateBy(Number, { top: agg.top(2, getKey) })],
  ['agg.countDistinct', 'selector', (getKey) => aggregateBy(Number, { distinctCount: agg.countDistinct(getKey) })],
  ['agg.approxDistinct', 'selector', (getKey) => aggregateBy(Number, { distinctCount: agg.approxDistinct(getKey) })],
];

function throwOnSeventy(number: number): number {
  if (number === 70) throw new Error('invalid record 70');
  return number;
}

const createRunners = (operator: rx.OperatorFunction<number, unknown>, recordCount = 100) => [
  () => collect(range(0, recordCount).pipe(operator), { partitions: 3, splitSize: 10 }),
  () => collect(range(0, recordCount).pipe(operator), { partitions: 1 }),
  () => collectObservable(rx.range(0, recordCount).pipe(operator)),
];

/** Uses two `pipe` calls, because a composed operator would be treated as an RxJS operator and run in one task. */
const appendCatchError =
  (operator: rx.OperatorFunction<number, unknown>, fallback: rx.Observable<unknown>) =>
  (source: rx.Observable<number>) =>
    source.pipe(operator).pipe(rx.catchError(() => fallback));

describe.each(KEYED_OPERATORS)('%s (%s)', (name, _variant, createOperator) => {
  test.each([
    [{ id: 7 }, /id: 7/],
    [[1, { id: 7 }], /id: 7/],
    [Math.abs, /abs/],
  ])('reports the operator name and the invalid key %o', async (invalidKey, expectedPattern) => {
    for (const run of createRunners(createOperator((number) => (number === 70 ? (invalidKey as never) : number)))) {
      const error = await run().catch((error) => error);
      expect(error).toMatchObject({ code: 'BAD_KEY', message: expect.stringContaining(name) });
      expect(error.message).toMatch(expectedPattern);
    }
  });

  test("propagates its callback's error, which catchError can catch", async () => {
    for (const run of createRunners(createOperator(throwOnSeventy)))
      await expect(run()).rejects.toThrow('invalid record 70');
    const catchingOperator = appendCatchError(createOperator(throwOnSeventy), rx.of('caught'));
    for (const run of createRunners(catchingOperator)) expect((await run()).at(-1)).toBe('caught');
  });
});

describe.each<(typeof KEYED_OPERATORS)[number]>([
  ...KEYED_OPERATORS,
  ['batch', 'of 8', () => batch(8)],
  ['perPartition', 'identity', () => perPartition(identity)],
])('%s (%s)', (_name, _variant, createOperator) => {
  test('propagates an upstream error', async () => {
    for (const run of createRunners(rx.pipe(map(throwOnSeventy), createOperator(Number))))
      await expect(run()).rejects.toThrow('invalid record 70');
  });

  test('emits nothing for empty input', async () => {
    for (const run of createRunners(createOperator(Number), 0)) expect(await run()).toEqual([]);
  });

  test('unsubscribes from a plain source when its subscriber unsubscribes', () => {
    const source = new rx.Subject<number>();
    const subscription = source.pipe(createOperator(Number)).subscribe();
    source.next(1);
    subscription.unsubscribe();
    expect(source.observed).toBe(false);
  });
});

test.each<[RegExp, () => unknown]>([
  [/join's on/, () => join(from([1]), { on: [Number] as never })],
  [/join's type/, () => join(from([1]), { on: [Number, Number], type: 'outer' as never })],
  [/join's strategy/, () => join(from([1]), { on: [Number, Number], strategy: 'hash' as never })],
  [/key of sortBy/, () => sortBy('name' as never)],
  [/key of sortBy/, () => (sortBy as () => unknown)()],
  [/key of desc/, () => desc('name' as never)],
  [/perKey has no option named orderby/, () => perKey(Number, identity, { orderby: Number } as never)],
  [/key of distinct/, () => distinct('id' as never)],
  [/size of batch/, () => batch(0)],
  [/argument of perPartition/, () => perPartition(undefined as never)],
  [/size of agg.top/, () => aggregate({ top: agg.top(0, Number) })],
  [/q of agg.quantile/, () => agg.quantile(95, Number)],
  [/selector of agg.quantile/, () => agg.quantile(0.5, 'ms' as never)],
])('an invalid argument throws immediately: %s', (message, createOperator) => expect(createOperator).toThrow(message));

test.each([
  ['sortBy', sortBy(throwOnSeventy)],
  ['sortBy then take', rx.pipe(sortBy(throwOnSeventy), take(3))],
  ['sortBy after map', rx.pipe(map(throwOnSeventy), sortBy(Number))],
])('%s emits nothing before an error in its input', async (_name, operator) => {
  for (const run of createRunners(appendCatchError(operator, rx.of('caught')))) expect(await run()).toEqual(['caught']);
});

test('full batches arrive before an error', async () => {
  const operator = appendCatchError(rx.pipe(map(throwOnSeventy), batch(10)), rx.EMPTY);
  for (const run of createRunners(operator)) expect((await run()).flat()).toEqual(createArray(70, Number));
});
