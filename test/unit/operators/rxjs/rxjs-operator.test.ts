import { filter, from, map, range, repartition } from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { collectOutcome, createRange, createThrowingMapper, runWithRxjs } from '../../../support/records.ts';

const OPERATORS: Record<string, rx.OperatorFunction<number, unknown>> = {
  retry: rx.retry(2),
  repeat: rx.repeat(2),
  shareReplay: rx.shareReplay(1),
  share: rx.share(),
  endWith: rx.endWith(-1),
  startWith: rx.startWith(-1),
  subscribeOn: rx.subscribeOn(rx.asyncScheduler),
  observeOn: rx.observeOn(rx.asapScheduler),
  delay: rx.concatMap((n) => (n === 5 ? rx.of(n).pipe(rx.delay(5)) : rx.of(n))),
  groupBy: rx.pipe(
    rx.groupBy((n) => n % 3),
    rx.mergeMap((group) => group.pipe(rx.toArray())),
  ),
  connect: rx.connect((shared) => rx.merge(shared.pipe(rx.count()), shared.pipe(rx.max()))),
  'concat with itself': (input) => rx.concat(input.pipe(rx.take(2)), input),
  'scan of one mutable state': rx.pipe(
    rx.scan((state, n) => Object.assign(state, { last: n }), { last: 0 }),
    map(({ last }) => last),
  ),
};

test.each(Object.entries(OPERATORS))('%s on a Flow matches RxJS', async (_, operator) => {
  const expected = await runWithRxjs(createRange(200), operator);
  expect(
    await collect(
      range(0, 200).pipe(
        filter(() => true),
        operator,
      ),
      { partitions: 3 },
    ),
  ).toEqual(expected);
});

test('groupBy and mergeMap work as separate arguments of pipe', async () => {
  const flow = range(0, 9).pipe(
    rx.groupBy((n) => n % 2),
    rx.mergeMap((group) => group.pipe(rx.count())),
  );
  expect(await collect(flow)).toEqual([5, 4]);
});

test('retry reads a source again after an error', async () => {
  const expected = await collectOutcome(rx.range(0, 5).pipe(rx.map(createThrowingMapper(3)), rx.retry(2)));
  expect(await collectOutcome(range(0, 5).pipe(map(createThrowingMapper(3)), rx.retry(2)))).toEqual(expected);
});

test('retry over non-replayable input fails, naming the operator', async () => {
  const flow = from(createRange(5).values()).pipe(
    map(createThrowingMapper(3)),
    rx.retry(1),
    rx.catchError(() => rx.EMPTY),
  );
  await expect(collect(flow)).rejects.toMatchObject({
    code: 'FOREIGN_OPERATOR',
    message: expect.stringMatching(/^operator 2 of the pipe at .* resubscribed to input that is not replayable/),
  });
});

test('a Flow with shareReplay produces the same results on every run', async () => {
  const flow = range(0, 5).pipe(rx.shareReplay(1));
  expect([await collect(flow), await collect(flow)]).toEqual([createRange(5), createRange(5)]);
});

test('an RxJS operator receives the entire stream', async () => {
  expect(await collect(range(0, 9999).pipe(repartition(4), rx.count()), { workers: 2 })).toEqual([9999]);
});

test('a concatMap that becomes synchronous emits every record or fails', async () => {
  const flow = range(0, 10_000).pipe(rx.concatMap((n) => (n < 3 ? Promise.resolve(n) : rx.of(n))));
  const { records, error } = await collectOutcome(flow);
  // Whether RxJS swallows the RangeError or delivers it depends on the frame in which the stack overflows.
  if (error === undefined) expect(records).toEqual(createRange(10_000));
  else expect(String(error)).toMatch(/RxJS overflowed its stack|Maximum call stack size exceeded/);
});

test('catchError does not catch internal errors', async () => {
  const flow = range(0, 99).pipe(
    map(() => ({ call() {} })),
    repartition(2),
    rx.catchError(() => rx.EMPTY),
  );
  await expect(collect(flow, { workers: 2 })).rejects.toMatchObject({ code: 'BAD_VALUE' });
});
