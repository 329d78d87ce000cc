import * as fc from 'fast-check';
import { agg, aggregate, flatMap, from, join, map, range, take } from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { describe, expect, test } from 'vitest';
import { computeNestedLoopJoin, JOIN_TYPES, STRATEGIES } from '../../../support/keyed-model.ts';
import {
  collectObservable,
  collectWithSummary,
  createArray,
  expectMatchesModel,
  getKey,
  KB,
  rows,
  toMultiset,
} from '../../../support/keyed-records.ts';

const identity = (number: number) => number;

describe.each(JOIN_TYPES)('%s join', (type) => {
  test.each(STRATEGIES)('under the %s strategy equals a nested loop', (strategy) =>
    expectMatchesModel(fc.tuple(rows, rows), {
      buildPipeline: (source, [leftRecords, rightRecords]) =>
        source(leftRecords).pipe(join(source(rightRecords), { on: [getKey, getKey], type, strategy })),
      computeExpected: ([leftRecords, rightRecords]) => computeNestedLoopJoin(type, leftRecords, rightRecords),
      numRuns: 10,
    }),
  );

  test('handles an empty side', async () => {
    const records = createArray(3, (key) => ({ key }));
    for (const strategy of STRATEGIES) {
      for (const [leftRecords, rightRecords] of [
        [records, []],
        [[], records],
        [[], []],
      ]) {
        const results = await collect(
          from(leftRecords).pipe(join(from(rightRecords), { on: [getKey, getKey], type, strategy })),
        );
        expect(toMultiset(results)).toEqual(toMultiset(computeNestedLoopJoin(type, leftRecords, rightRecords)));
      }
    }
  });

  test('handles a single right key whose rows exceed the memory budget', async () => {
    const leftRecords = createArray(40, (id) => ({ id, key: id < 2 ? 0 : 2 * id }));
    const rightRecords = createArray(4000, (id) => ({ id, key: id % 10 === 0 ? id : 0, padding: 'x'.repeat(40) }));
    const flow = from(leftRecords).pipe(join(from(rightRecords), { on: [getKey, getKey], type }));
    const { results, spilledBytes } = await collectWithSummary(flow, { stateBytes: 16 * KB });
    expect(toMultiset(results)).toEqual(toMultiset(computeNestedLoopJoin(type, leftRecords, rightRecords)));
    expect(spilledBytes).toBeGreaterThan(0);
  });
});

test('the auto strategy handles a right side far larger than its estimate', async () => {
  const rightRecords = from([0]).pipe(flatMap(() => createArray(60_000, (key) => ({ key, half: key / 2 }))));
  const flow = range(0, 100_000).pipe(
    join(rightRecords, { on: [identity, getKey] }),
    aggregate({ pairs: agg.count(), mismatchCount: agg.sum(([left, right]) => Number(left !== 2 * right.half)) }),
  );
  const { results, stages, spilledBytes } = await collectWithSummary(flow, { stateBytes: 256 * KB });
  expect(stages.flatMap(({ steps }) => steps)).toContain('inner join broadcast');
  expect(results).toEqual([{ pairs: 60_000, mismatchCount: 0 }]);
  expect(spilledBytes).toBeGreaterThan(0);
});

test.each(STRATEGIES)('one source far larger than the buffers feeds both sides of a join (%s)', async (strategy) => {
  const records = range(0, 40_000).pipe(map((key) => ({ key, padding: String(key).padEnd(50) })));
  const flow = records.pipe(
    join(records, { on: [(left) => left.key + 1, getKey], strategy }),
    aggregate({ pairs: agg.count(), keyDifferenceSum: agg.sum(([left, right]) => right.key - left.key) }),
  );
  const settings = {
    'sink.max-buffer-size': '16KB',
    'sink.max-broadcast-buffer-size': '16KB',
    'exchange.max-buffer-size': '16KB',
  };
  for (const workers of [1, 2]) {
    const { results, spilledBytes } = await collectWithSummary(flow, { workers, settings, splitSize: 5000 });
    expect(results).toEqual([{ pairs: 39_999, keyDifferenceSum: 39_999 }]);
    expect(spilledBytes).toBeGreaterThan(0);
  }
});

test('pairs are generated only as fast as they are consumed', async () => {
  const flow = range(0, 100_000).pipe(join(range(0, 100_000), { on: [() => 1, () => 1] }), take(3));
  expect(await collect(flow)).toHaveLength(3);
});

test('a join on plain Observables waits for a slow right side and preserves object identity', async () => {
  const [left, right] = createArray(2, () => ({ key: 1 }));
  const [pair] = await collectObservable(
    rx.of(left).pipe(join(rx.of(right).pipe(rx.delay(1)), { on: [getKey, getKey] })),
  );
  expect(pair[0]).toBe(left);
  expect(pair[1]).toBe(right);
});

test.each(STRATEGIES)('an error on the right side fails the join (%s)', async (strategy) => {
  const failingSource = rx.concat(
    rx.of(1),
    rx.throwError(() => new Error('right side failure')),
  );
  const joinOperator = join(failingSource, { on: [identity, identity], strategy });
  await expect(collect(range(0, 10).pipe(joinOperator))).rejects.toThrow('right side failure');
  await expect(collectObservable(rx.range(0, 10).pipe(joinOperator))).rejects.toThrow('right side failure');
});
