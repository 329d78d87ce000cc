/** A call that completes immediately starts the next call, and the results are delivered to the task in batches. */
import { setImmediate as setImmediateAsync } from 'node:timers/promises';
import * as fc from 'fast-check';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { from, mergeMap, range, take } from '../../../../dsl/index.ts';
import { collect } from '../../../../src/testing/index.ts';

const CALL_VARIANTS: ((n: number, onEnd: () => void) => rx.ObservableInput<number>)[] = [
  (n, onEnd) => Promise.resolve(n).finally(onEnd),
  (n, onEnd) =>
    Promise.resolve(n)
      .then(async (value) => value)
      .finally(onEnd),
  (n, onEnd) => setImmediateAsync(n).finally(onEnd),
  (n, onEnd) => rx.of(n, -n - 1).pipe(rx.tap({ complete: onEnd })),
  (_, onEnd) => rx.EMPTY.pipe(rx.tap({ complete: onEnd })),
];

const sortAscending = (numbers: number[]) => numbers.toSorted((a, b) => a - b);

test('any mix of fast and slow calls matches RxJS and respects the concurrency limit', () =>
  fc.assert(
    fc.property(
      fc.array(fc.nat(CALL_VARIANTS.length - 1), { minLength: 1, maxLength: 40 }),
      fc.nat(1500),
      fc.integer({ min: 1, max: 20 }),
      fc.integer({ min: 1, max: 3 }),
      async (pattern, count, limit, partitions) => {
        const numbers = Array.from({ length: count }, (_, n) => n);
        let [runningCount, peakConcurrency] = [0, 0];
        const processRecord = (n: number) => {
          peakConcurrency = Math.max(peakConcurrency, ++runningCount);
          return CALL_VARIANTS[pattern[n % pattern.length]](n, () => runningCount--);
        };
        const actual = await collect(from(numbers).pipe(mergeMap(processRecord, limit)), { partitions });
        expect(peakConcurrency).toBeLessThanOrEqual(limit);
        const expected = await rx.lastValueFrom(rx.from(numbers).pipe(rx.mergeMap(processRecord), rx.toArray()));
        expect(sortAscending(actual)).toEqual(sortAscending(expected));
      },
    ),
    { seed: 1, numRuns: 40 },
  ));

test('a result does not wait for calls that never end', async () => {
  const processRecord = (n: number) => (n < 700 ? Promise.resolve(n) : rx.NEVER);
  expect(await collect(range(0, 5000).pipe(mergeMap(processRecord, 4), take(700)), { partitions: 1 })).toHaveLength(
    700,
  );
});

test('take cancels fast calls after few extra calls', async () => {
  let callCount = 0;
  const processRecord = async () => callCount++;
  await collect(range(0, 100_000).pipe(mergeMap(processRecord, 4), take(10)), { partitions: 1 });
  expect(callCount).toBeLessThan(100);
});
