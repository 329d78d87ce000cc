import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { agg, aggregate, Flow, filter, from, map, merge, range, readCsv, take, tap, writeCsv } from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { collectOutcome, createRange, toMultiset } from '../../support/records.ts';

test('a Flow is an Observable, and remains a Flow after an RxJS operator', () => {
  expect(range(0, 1)).toBeInstanceOf(rx.Observable);
  expect(range(0, 1).pipe(rx.skip(1))).toBeInstanceOf(Flow);
});

test('a Flow can be piped to a Node stream', async () => {
  expect(await text(Readable.from(range(1, 3).pipe(map(String))))).toBe('123');
});

test.each<[string, () => Flow<number>]>([
  ['an array', () => from([0, 1, 2])],
  ['a Set', () => from(new Set([0, 1, 2]))],
  ['an async iterable', () => from(Readable.from([0, 1, 2])[Symbol.asyncIterator]())],
  ['a Readable', () => from(Readable.from([0, 1, 2]))],
  ['an Observable', () => from(rx.interval(1).pipe(rx.take(3)))],
])('from reads %s', async (_, createFlow) => {
  expect(await collect(createFlow())).toEqual([0, 1, 2]);
});

test('from receives the values that a Subject emits immediately after subscription', async () => {
  const subject = new rx.Subject<number>();
  const outcome = collectOutcome(from(subject));
  subject.next(1);
  subject.complete();
  expect(await outcome).toEqual({ records: [1] });
});

test("a source's records are emitted before its error", async () => {
  async function* yieldThenThrow() {
    yield 1;
    throw 'source failed';
  }
  expect(await collectOutcome(from(yieldThenThrow()))).toEqual({ records: [1], error: 'source failed' });
});

test('exiting a loop early destroys a Readable source', async () => {
  const stream = new Readable({ objectMode: true, read() {} });
  stream.push(1);
  for await (const _ of from(stream)) break;
  expect(stream.destroyed).toBe(true);
});

test.each([1, 3])('a Flow used twice runs once, in %i partitions', async (partitions) => {
  let callCount = 0;
  const shared = range(0, 5000).pipe(tap(() => callCount++));
  const outputFlows = [shared.pipe(aggregate({ count: agg.count() })), shared.pipe(take(2)), shared.pipe(rx.last())];
  expect(toMultiset(await collect<unknown>(outputFlows, { partitions }))).toEqual(
    toMultiset([{ count: 5000 }, 0, 1, 4999]),
  );
  expect(callCount).toBe(5000);
});

test('a fork far larger than its buffers finishes', async () => {
  const shared = from(createRange(50_000).values());
  const flow = merge(
    shared.pipe(rx.count()),
    shared.pipe(
      filter((n) => n % 2 === 0),
      rx.count(),
    ),
  );
  const settings = { 'sink.max-buffer-size': '1KB', 'exchange.max-buffer-size': '1KB' };
  expect(toMultiset(await collect(flow, { settings }))).toEqual(toMultiset([50_000, 25_000]));
});

test.each<[string, () => unknown, RegExp]>([
  ['map without a function', () => map(1 as never), /argument of map/],
  ['a fractional take', () => take(1.5), /count of take/],
  ['an uncalled aggregator', () => aggregate({ n: agg.count as never }), /aggregator n/],
  ['an unknown column type', () => readCsv('a.csv', { columns: { a: 'int' as never } }), /column a/],
  ['a misspelt option', () => writeCsv('a.csv', { overwite: true } as never), /overwite/],
  ['from a number', () => from(1 as never), /input of from/],
])('%s throws when the flow is built', (_, buildFlow, message) => {
  expect(buildFlow).toThrow(message);
});
