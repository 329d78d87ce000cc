import * as fc from 'fast-check';
import { agg, aggregate, aggregateBy, from, map, range } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { compareKeys, formatKey, groupRecords } from '../../../support/keyed-model.ts';
import {
  collectWithSummary,
  createArray,
  expectMatchesModel,
  getKey,
  getValue,
  hashIndex,
  type Row,
  rows,
} from '../../../support/keyed-records.ts';

const dropNullValues = (group: Row[]) => group.filter(({ value }) => value != null);
const formatResultKeys = map(({ key, result }: { key: Row['key']; result: unknown }) => [formatKey(key), result]);
const mapGroups = (records: Row[], computeResult: (group: Row[]) => unknown) =>
  groupRecords(records, getKey).map((group) => [formatKey(group[0].key), computeResult(dropNullValues(group))]);

test.each(['countDistinct', 'approxDistinct'] as const)('%s of few values equals the size of a set', (name) =>
  expectMatchesModel(rows, {
    buildPipeline: (source, records) =>
      source(records).pipe(aggregateBy(getKey, { result: agg[name]<Row>(getValue) }), formatResultKeys),
    computeExpected: (records) => mapGroups(records, (group) => groupRecords(group, getValue).length),
  }),
);

test('top equals the prefix of a stable descending sort', () =>
  expectMatchesModel(fc.tuple(rows, fc.integer({ min: 1, max: 3 })), {
    buildPipeline: (source, [records, size]) =>
      source(records).pipe(aggregateBy(getKey, { result: agg.top<Row>(size, getValue) }), formatResultKeys),
    computeExpected: ([records, size]) =>
      mapGroups(records, (group) => group.sort((a, b) => compareKeys(b.value, a.value)).slice(0, size)),
  }));

test('top breaks ties in favour of the earliest records', async () => {
  const flow = range(0, 50_000).pipe(aggregate({ top: agg.top(4, (number) => number % 1000) }));
  expect(await collect(flow, { partitions: 4, splitSize: 700 })).toEqual([{ top: [999, 1999, 2999, 3999] }]);
});

test('quantile of few values equals the nearest rank', () => {
  const getScore = ({ id, value }: Row) => (value == null ? null : (hashIndex(id) % 50) - 24.5);
  return expectMatchesModel(fc.tuple(rows, fc.nat(8)), {
    buildPipeline: (source, [records, eighths]) =>
      source(records).pipe(aggregateBy(getKey, { result: agg.quantile(eighths / 8, getScore) }), formatResultKeys),
    computeExpected: ([records, eighths]) =>
      mapGroups(records, (group) => {
        const sorted = group.map((row) => getScore(row) as number).sort((a, b) => a - b);
        return sorted[Math.max(0, Math.ceil((eighths * sorted.length) / 8) - 1)] ?? null;
      }),
  });
});

const percentiles = Object.fromEntries(createArray(100, (i) => [i + 1, agg.quantile<number>((i + 1) / 100, Number)]));

test('the nth percentile of 1 to 100 is n, although 0.07 × 100 exceeds 7 in floating point', async () => {
  const [result] = await collect(range(1, 100).pipe(aggregate(percentiles)));
  expect(Object.values(result)).toEqual(createArray(100, (i) => i + 1));
});

test.each([
  ['uniform', (fraction: number) => fraction * 1000],
  ['signed', (fraction: number) => fraction - 0.5],
  ['long-tailed', (fraction: number) => 10 ** (40 * fraction - 20)],
  ['narrow', (fraction: number) => 1.7e12 + fraction * 1e6],
])('quantiles of %s values are within the documented error for any partitioning', async (_name, distribution) => {
  const values = createArray(20_000, (i) => distribution(hashIndex(i) / 2 ** 32));
  const sorted = values.toSorted((a, b) => a - b);
  const quantiles = [0, 1 / 64, 0.25, 0.5, 0.75, 63 / 64, 1];
  const flow = from(values).pipe(
    aggregate(Object.fromEntries(quantiles.map((q) => [q, agg.quantile<number>(q, Number)]))),
  );
  const [result] = await collect(flow, { partitions: 4, splitSize: 900 });
  for (const q of quantiles) {
    const exact = sorted[Math.max(0, Math.ceil(q * values.length) - 1)];
    expect(Math.abs(result[q] - exact)).toBeLessThanOrEqual(q === 0 || q === 1 ? 0 : 0.004 * Math.abs(exact));
  }
  expect(await collect(flow, { partitions: 1 })).toEqual([result]);
});

test('quantile is exact for 2,048 distinct values, and approxDistinct for 1,024', async () => {
  const flow = range(0, 4096).pipe(
    aggregate({
      median: agg.quantile(0.5, (number) => Math.sqrt(number % 2048)),
      distinctCount: agg.approxDistinct((number) => number % 1024),
    }),
  );
  expect(await collect(flow, { splitSize: 300 })).toEqual([{ median: Math.sqrt(1023), distinctCount: 1024 }]);
});

test.each([
  ['numbers', 2000, Number],
  ['numbers', 60_000, Number],
  ['strings', 30_000, (number: number) => `user-${number}`],
])('approxDistinct of %s has the stated standard error at %i values', async (_name, valueCount, getValue) => {
  const trialCount = 24;
  const flow = range(0, trialCount * valueCount).pipe(
    aggregateBy((number) => number % trialCount, { estimate: agg.approxDistinct<number>(getValue) }),
  );
  const errors = (await collect(flow)).map(({ estimate }) => estimate / valueCount - 1);
  // Over 24 trials, the measured standard error itself varies by about 14%.
  expect(Math.hypot(...errors) / Math.sqrt(trialCount)).toBeLessThan(0.011);
  expect(Math.max(...errors.map(Math.abs))).toBeLessThan(0.03);
});

test('for empty input, the aggregators return 0, an empty array and null', async () => {
  const flow = range(0, 0).pipe(
    aggregate({
      exact: agg.countDistinct(Number),
      approximate: agg.approxDistinct(Number),
      top: agg.top(3, Number),
      median: agg.quantile(0.5, Number),
    }),
  );
  expect(await collect(flow)).toEqual([{ exact: 0, approximate: 0, top: [], median: null }]);
});

test.each(['7', Number.NaN, 7n])('quantile rejects %o', (value) =>
  expect(
    collect(from([value as number]).pipe(aggregate({ median: agg.quantile(0.5, (number) => number) }))),
  ).rejects.toThrow(/selector of agg\.quantile returned ('7'|NaN|7n), expected a number/),
);

test('the combiner is bypassed when keys rarely repeat, and the counts remain correct', async () => {
  const countByKey = (getKey: (number: number) => number) =>
    collectWithSummary(
      range(0, 600_000).pipe(
        aggregateBy(getKey, { records: agg.count() }),
        aggregate({ keys: agg.count(), records: agg.sum(({ records }) => records) }),
      ),
      { splitSize: 300_000 },
    );
  const repeating = await countByKey((number) => number % 1000);
  expect(repeating.results).toEqual([{ keys: 1000, records: 600_000 }]);
  expect(repeating.stages[0].recordsOut).toBeLessThanOrEqual(2000);
  // Each task starts with 150,000 unique keys. Without the bypass, the remaining records would be sent as one row.
  const unique = await countByKey((number) => (number % 300_000 < 150_000 ? number : -1));
  expect(unique.results).toEqual([{ keys: 300_001, records: 600_000 }]);
  expect(unique.stages[0].recordsOut).toBeGreaterThan(400_000);
});
