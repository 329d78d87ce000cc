import * as fc from 'fast-check';
import { desc, filter, from, map, perPartition, range, sortBy, take } from 'millrace';
import { checkPipeline, collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { compareDescending, compareKeys } from '../../../support/keyed-model.ts';
import {
  collectWithSummary,
  createArray,
  expectMatchesModel,
  getKey,
  getValue,
  hashIndex,
  KB,
  keys,
  rows,
  SEED,
} from '../../../support/keyed-records.ts';

test('sortBy equals a stable array sort', () =>
  expectMatchesModel(rows, {
    buildPipeline: (source, records) => source(records).pipe(sortBy(getKey)),
    computeExpected: (records) => records.toSorted((a, b) => compareKeys(a.key, b.key)),
    isOrdered: true,
  }));

test('later keys break ties, and desc sorts null last', () =>
  expectMatchesModel(rows, {
    buildPipeline: (source, records) => source(records).pipe(sortBy(desc(getKey), getValue)),
    computeExpected: (records) =>
      records.toSorted((a, b) => compareDescending(a.key, b.key) || compareKeys(a.value, b.value)),
    isOrdered: true,
  }));

test('sortBy then take equals the prefix of the stable sort', () =>
  expectMatchesModel(fc.tuple(rows, fc.nat(40)), {
    buildPipeline: (source, [records, count]) => source(records).pipe(sortBy(desc(getKey)), take(count)),
    computeExpected: ([records, count]) => records.toSorted((a, b) => compareDescending(a.key, b.key)).slice(0, count),
    isOrdered: true,
    numRuns: 60,
  }));

test('network faults and small buffers do not change the order', () =>
  checkPipeline(fc.record({ key: keys, value: fc.nat() }), sortBy(getKey), {
    reference: (records) => records.toSorted((a, b) => compareKeys(a.key, b.key)),
    seed: SEED,
    numRuns: 10,
  }));

const RECORD_COUNT = 200_000;
const findFirstDifference = (actual: number[], expected: number[]) =>
  actual.length === expected.length ? actual.findIndex((number, i) => number !== expected[i]) : 'length mismatch';

test.each([
  { partitions: 3, splitSize: 7000 },
  { partitions: 2, splitSize: 7000, workers: 2 },
  { partitions: 2, stateBytes: 256 * KB },
])('ties in a large input keep source order with %o', async (options) => {
  const getKey = (number: number) => hashIndex(number) % 101;
  const expected = createArray(RECORD_COUNT, Number).sort((a, b) => getKey(a) - getKey(b));
  expect(findFirstDifference(await collect(range(0, RECORD_COUNT).pipe(sortBy(getKey)), options), expected)).toBe(-1);
  const top = await collectWithSummary(range(0, RECORD_COUNT).pipe(sortBy(getKey), take(3000)), options);
  expect(findFirstDifference(top.results, expected.slice(0, 3000))).toBe(-1);
  expect(top.stages.flatMap(({ steps }) => steps)).toContain('top(3000)');
});

test.each([1, 2])('consecutive sorts preserve all record fields, in %i partitions', async (partitions) => {
  const records = Array.from({ length: 40_000 }, (_, id) => ({ id, rank: (id * 7919) % 100, name: `n${id}` }));
  const flow = from(records).pipe(
    sortBy((record) => -record.id),
    sortBy((record) => record.rank),
  );
  const expected = records.toReversed().sort((a, b) => a.rank - b.rank);
  expect(JSON.stringify(await collect(flow, { partitions }))).toBe(JSON.stringify(expected));
});

test('a task with few records loses none when another ends the sampling', async () => {
  const isSelected = (number: number) => number < RECORD_COUNT / 2 || number % 1000 === 0;
  const flow = range(0, RECORD_COUNT).pipe(filter(isSelected), map(hashIndex), sortBy(Number));
  const expected = createArray(RECORD_COUNT, Number)
    .filter(isSelected)
    .map(hashIndex)
    .sort((a, b) => a - b);
  expect(findFirstDifference(await collect(flow, { splitSize: RECORD_COUNT / 2 }), expected)).toBe(-1);
});

test.each([
  ['sorted', (number: number) => number],
  ['reversed', (number: number) => -number],
  ['shuffled', hashIndex],
])('%s input is distributed evenly over the tasks', async (_name, getKey) => {
  const flow = range(0, RECORD_COUNT).pipe(sortBy(getKey), perPartition(rx.count()));
  const sizes = await collect(flow, { partitions: 4 });
  expect(sizes).toHaveLength(4);
  for (const size of sizes) expect(Math.abs(size / RECORD_COUNT - 0.25)).toBeLessThan(0.05);
});

test('keys of different types have a fixed order', async () => {
  const sorted = [
    -Infinity,
    2,
    Infinity,
    Number.NaN,
    1n,
    new Date(0),
    '',
    'Z',
    'a',
    false,
    true,
    [],
    [1],
    [1, 0],
    null,
  ];
  expect(await collect(from(sorted.toReversed()).pipe(sortBy((key) => key)))).toEqual(sorted);
});
