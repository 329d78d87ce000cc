import * as fc from 'fast-check';
import { batch, flatMap, from, perPartition, range, take } from 'millrace';
import { checkPipeline, collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, onTestFinished, test, vi } from 'vitest';
import { collectObservable, createArray, keys, rows, SEED, toMultiset } from '../../../support/keyed-records.ts';

const optionsArbitrary = fc.record({
  partitions: fc.integer({ min: 1, max: 4 }),
  splitSize: fc.constantFrom(undefined, 1, 17),
});

test('batches contain every record in order, and none is empty or too large', () =>
  fc.assert(
    fc.property(rows, fc.integer({ min: 1, max: 20 }), optionsArbitrary, async (records, size, options) => {
      const batches = await collect(from(records).pipe(batch(size)), options);
      expect(batches.flat()).toEqual(records);
      expect(batches.filter(({ length }) => length === 0 || length > size)).toEqual([]);
      expect(await collectObservable(rx.from(records).pipe(batch(size)))).toEqual(
        await collectObservable(rx.from(records).pipe(rx.bufferCount(size))),
      );
    }),
    { seed: SEED, numRuns: 30 },
  ));

test('batching and flattening changes nothing, even under faults', () =>
  checkPipeline(
    keys,
    rx.pipe(
      batch(7),
      flatMap((records) => records),
    ),
    { reference: (records) => records, seed: SEED, numRuns: 10 },
  ));

test('maxWait counts from the first record of each batch', () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const input = new rx.Subject<number>();
  const batches: number[][] = [];
  const subscription = input.pipe(batch(3, { maxWait: '1s' })).subscribe((records) => batches.push(records));
  input.next(1);
  vi.advanceTimersByTime(999);
  input.next(2);
  expect(batches).toEqual([]);
  vi.advanceTimersByTime(1);
  expect(batches).toEqual([[1, 2]]);
  input.next(3);
  subscription.unsubscribe();
  expect(vi.getTimerCount()).toBe(0);
});

test('maxWait flushes a batch when the source is idle', async () => {
  const flow = from(rx.concat(rx.of(1), rx.NEVER)).pipe(batch(10, { maxWait: '5ms' }), take(1));
  expect(await collect(flow)).toEqual([[1]]);
});

test('perPartition of a per-record operator equals that operator', () =>
  fc.assert(
    fc.property(rows, optionsArbitrary, async (records, options) => {
      const doubled = perPartition(rx.mergeMap((record: unknown) => [record, record]));
      const expected = toMultiset([...records, ...records]);
      expect(toMultiset(await collect(from(records).pipe(doubled), options))).toEqual(expected);
      expect(toMultiset(await collectObservable(rx.from(records).pipe(doubled)))).toEqual(expected);
    }),
    { seed: SEED, numRuns: 30 },
  ));

test('perPartition runs once in each task, on its records in order', async () => {
  const partitions = await collect(range(0, 900).pipe(perPartition(rx.toArray())), { partitions: 3, splitSize: 50 });
  const sortAscending = (numbers: number[]) => numbers.toSorted((a, b) => a - b);
  expect(partitions).toHaveLength(3);
  expect(partitions).toEqual(partitions.map(sortAscending));
  expect(sortAscending(partitions.flat())).toEqual(createArray(900, Number));
});
