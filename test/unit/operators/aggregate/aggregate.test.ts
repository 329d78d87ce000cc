import * as fc from 'fast-check';
import { agg, aggregate, aggregateBy, from, map, range, type Summary } from 'millrace';
import { checkPipeline, collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { anyKey, anyText, formatKey, seed } from '../../../support/arbitraries.ts';
import { toMultiset } from '../../../support/records.ts';

interface Row {
  group: number;
  value: number | null | undefined;
  bigintValue: bigint;
  text: string;
}

const rowArbitrary: fc.Arbitrary<Row> = fc.record({
  group: fc.nat(6),
  value: fc.oneof(fc.integer(), fc.constantFrom(null, undefined)),
  bigintValue: fc.bigInt(),
  text: anyText,
});

const unorderedAggregators = {
  count: agg.count(),
  sum: agg.sum((row: Row) => row.value),
  min: agg.min((row: Row) => row.value),
  max: agg.max((row: Row) => row.value),
  mean: agg.mean((row: Row) => row.value),
  bigintSum: agg.sum((row: Row) => row.bigintValue),
  maxText: agg.max((row: Row) => row.text),
};

function computeUnorderedReference(rows: Row[]) {
  const values = rows.flatMap(({ value }) => value ?? []);
  const sum = values.reduce((total, value) => total + value, 0);
  const nullifyIfEmpty = (value: number) => (values.length > 0 ? value : null);
  return {
    count: rows.length,
    sum,
    min: nullifyIfEmpty(Math.min(...values)),
    max: nullifyIfEmpty(Math.max(...values)),
    mean: nullifyIfEmpty(sum / values.length),
    bigintSum: rows.length > 0 ? rows.reduce((total, { bigintValue }) => total + bigintValue, 0n) : 0,
    maxText:
      rows
        .map(({ text }) => text)
        .sort()
        .at(-1) ?? null,
  };
}

const orderedAggregators = {
  count: agg.count(),
  joined: agg.custom({
    seed: (): string[] => [],
    add: (texts, row: Row) => [...texts, row.text],
    merge: (texts, next) => [...texts, ...next],
    result: (texts) => texts.join('|'),
  }),
};

const computeOrderedReference = (rows: Row[]) => ({
  count: rows.length,
  joined: rows.map(({ text }) => text).join('|'),
});

function groupByKey<T>(records: T[], getKey: (record: T) => unknown): T[][] {
  const groups = new Map<unknown, T[]>();
  for (const record of records) groups.set(getKey(record), [...(groups.get(getKey(record)) ?? []), record]);
  return [...groups.values()];
}

const AGGREGATOR_CASES = [
  ['the built-in aggregators', unorderedAggregators, computeUnorderedReference],
  ['a custom aggregator that depends on order', orderedAggregators, computeOrderedReference],
] as const;

test.each(AGGREGATOR_CASES)(
  'aggregate with %s matches the reference implementation',
  (_, aggregators, computeReference) =>
    checkPipeline<Row, unknown>(rowArbitrary, aggregate(aggregators), {
      seed,
      numRuns: 20,
      reference: (rows) => [computeReference(rows)],
    }),
);

test.each(AGGREGATOR_CASES)(
  'aggregateBy with %s matches the reference implementation',
  (_, aggregators, computeReference) =>
    checkPipeline<Row, unknown>(
      rowArbitrary,
      aggregateBy((row: Row) => row.group, aggregators),
      {
        seed,
        numRuns: 20,
        reference: (rows) =>
          groupByKey(rows, (row) => row.group).map((group) => ({ key: group[0].group, ...computeReference(group) })),
      },
    ),
);

test('keys of every type are compared by value', () =>
  checkPipeline(
    anyKey,
    rx.pipe(
      aggregateBy((key) => key, { count: agg.count() }),
      map(({ key, count }) => [formatKey(key), count]),
    ),
    {
      seed,
      numRuns: 20,
      reference: (keys) => groupByKey(keys, formatKey).map((equalKeys) => [formatKey(equalKeys[0]), equalKeys.length]),
    },
  ));

test('min and max preserve infinities and Dates', async () => {
  const collectExtremes = <T extends number | Date>(values: T[]) =>
    collect(from(values).pipe(aggregate({ min: agg.min((value: T) => value), max: agg.max((value: T) => value) })));
  expect(await collectExtremes([1, Infinity, -Infinity])).toEqual([{ min: -Infinity, max: Infinity }]);
  expect(await collectExtremes([Infinity])).toEqual([{ min: Infinity, max: Infinity }]);
  expect(await collectExtremes([new Date(2), new Date(1)])).toEqual([{ min: new Date(1), max: new Date(2) }]);
});

test('state that exceeds the memory budget spills without changing the result', async () => {
  let summary: Summary | undefined;
  const flow = range(0, 30_000).pipe(aggregateBy((n) => `key ${n % 10_000}`, { sum: agg.sum((n) => n) }));
  const results = await collect(flow, { stateBytes: 100_000, onSummary: (runSummary) => (summary = runSummary) });
  const expected = Array.from({ length: 10_000 }, (_, n) => ({ key: `key ${n}`, sum: 3 * n + 30_000 }));
  expect(toMultiset(results)).toEqual(toMultiset(expected));
  expect(summary?.spilledBytes).toBeGreaterThan(0);
});

test('records are combined before the exchange', async () => {
  let summary: Summary | undefined;
  await collect(range(0, 100_000).pipe(aggregateBy((n) => n % 5, { count: agg.count() })), {
    onSummary: (runSummary) => (summary = runSummary),
  });
  expect(summary?.stages[0].recordsIn).toBe(100_000);
  expect(summary?.stages[1].recordsIn).toBeLessThan(100);
});

test('an object key and a sum of strings are rejected', async () => {
  const objectKeyFlow = from([{}]).pipe(aggregateBy((key) => key as never, { count: agg.count() }));
  await expect(collect(objectKeyFlow)).rejects.toMatchObject({ code: 'BAD_KEY' });
  const stringSumFlow = from(['1']).pipe(aggregate({ sum: agg.sum((text) => text as never) }));
  await expect(collect(stringSumFlow)).rejects.toMatchObject({ code: 'BAD_VALUE' });
});
