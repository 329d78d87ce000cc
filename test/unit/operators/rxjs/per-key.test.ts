import { desc, from, perKey, range, take } from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { compareDescending, formatKey, groupRecords } from '../../../support/keyed-model.ts';
import {
  collectObservable,
  collectWithSummary,
  createArray,
  expectMatchesModel,
  getKey,
  getValue,
  KB,
  type Row,
  rows,
  toMultiset,
} from '../../../support/keyed-records.ts';

const getExpectedIds = (group: Row[]) => [formatKey(group[0].key), group.map(({ id }) => id)];
const collectIds = (rows$: rx.Observable<Row>, key: Row['key']) =>
  rows$.pipe(
    rx.map(({ id }) => id),
    rx.toArray(),
    rx.map((list) => [formatKey(key), list]),
  );

test("each key's pipeline receives its records in source order", () =>
  expectMatchesModel(rows, {
    buildPipeline: (source, records) => source(records).pipe(perKey(getKey, collectIds)),
    computeExpected: (records) => groupRecords(records, getKey).map(getExpectedIds),
  }));

test("orderBy sorts each key's records, and ties keep source order", () =>
  expectMatchesModel(rows, {
    buildPipeline: (source, records) => source(records).pipe(perKey(getKey, collectIds, { orderBy: [desc(getValue)] })),
    computeExpected: (records) =>
      groupRecords(records, getKey).map((group) =>
        getExpectedIds(group.sort((a, b) => compareDescending(a.value, b.value))),
      ),
  }));

test('a pipeline may be asynchronous, and may end early', () =>
  expectMatchesModel(rows, {
    buildPipeline: (source, records) =>
      source(records).pipe(
        perKey(getKey, (rows$) =>
          rows$.pipe(
            rx.take(2),
            rx.concatMap(async ({ id }) => id),
          ),
        ),
      ),
    computeExpected: (records) =>
      groupRecords(records, getKey).flatMap((group) => group.slice(0, 2).map(({ id }) => id)),
  }));

test('all asynchronous pipelines finish when their number exceeds the concurrency limit', async () => {
  const flow = range(0, 2000).pipe(perKey(Number, (numbers$) => numbers$.pipe(rx.delay(1))));
  expect(toMultiset(await collect(flow))).toEqual(toMultiset(createArray(2000, Number)));
});

test.each([10, 50_000])('a group of %i records can be read twice', async (count) => {
  const subscribeTwice = (numbers$: rx.Observable<number>) =>
    rx.concat(numbers$.pipe(rx.count()), numbers$.pipe(rx.last()));
  const flow = range(0, count).pipe(perKey(() => 'all', subscribeTwice));
  expect(await collect(flow, { stateBytes: 64 * KB })).toEqual([count, count - 1]);
});

test('reading of a large group stops early when its pipeline completes', async () => {
  const flow = range(0, 60_000).pipe(
    perKey(
      (number) => number % 3,
      (numbers$) => numbers$.pipe(rx.first()),
    ),
  );
  const { results, spilledBytes } = await collectWithSummary(flow, { stateBytes: 64 * KB });
  expect(results.toSorted()).toEqual([0, 1, 2]);
  expect(spilledBytes).toBeGreaterThan(0);
});

test('unbounded input has a long-lived pipeline for each key', async () => {
  const selectThirdPerKey = perKey(
    (number: number) => number % 2,
    (numbers$) => numbers$.pipe(rx.elementAt(2)),
  );
  expect((await collect(range(0, Infinity).pipe(selectThirdPerKey, take(2)))).toSorted()).toEqual([4, 5]);
  expect(await collectObservable(rx.interval(0).pipe(selectThirdPerKey, rx.take(2)))).toEqual([4, 5]);
});

test('a long-lived pipeline that resubscribes fails instead of skipping records', async () => {
  const resubscribingOperator = perKey(Number, (numbers$) => numbers$.pipe(rx.take(1), rx.repeat(2)));
  await expect(collectObservable(rx.of(1, 1, 1).pipe(resubscribingOperator))).rejects.toThrow(
    /perKey's pipeline for the key 1 subscribed after its first record/,
  );
});

test("a pipeline's error fails the run, whether it is thrown or emitted", async () => {
  const throwError = () => {
    throw new Error('bad key');
  };
  for (const pipeline of [throwError, () => rx.throwError(() => new Error('bad key'))]) {
    await expect(collect(from([1, 2]).pipe(perKey(Number, pipeline)))).rejects.toThrow('bad key');
    await expect(collectObservable(rx.of(1, 2).pipe(perKey(Number, pipeline)))).rejects.toThrow('bad key');
  }
});
