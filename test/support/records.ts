import { setTimeout as sleep } from 'node:timers/promises';
import { inspect } from 'node:util';
import * as rx from 'rxjs';

export const createRange = (count: number): number[] => Array.from({ length: count }, (_, i) => i);

const INSPECT_OPTIONS = { depth: null, maxArrayLength: null, maxStringLength: null, breakLength: Infinity };

/** Returns equal values for two arrays that contain the same records in any order. */
export const toMultiset = (records: readonly unknown[]): string[] =>
  records.map((record) => inspect(record, INSPECT_OPTIONS)).sort();

/** Returns the results of running the operator on `records` with plain RxJS. */
export const runWithRxjs = <T, R>(records: T[], operator: rx.OperatorFunction<T, R>): Promise<R[]> =>
  rx.lastValueFrom(rx.from(records).pipe(operator, rx.toArray()));

/** Returns the emitted records and the terminating error, if any. */
export function collectOutcome<T>(source: rx.Observable<T>): Promise<{ records: T[]; error?: unknown }> {
  const records: T[] = [];
  return new Promise((resolve) =>
    source.subscribe({
      next: (record) => records.push(record),
      error: (error) => resolve({ records, error }),
      complete: () => resolve({ records }),
    }),
  );
}

export const createThrowingMapper =
  (failingValue: number, error: unknown = new Error(`bad ${failingValue}`)) =>
  (value: number): number => {
    if (value === failingValue) throw error;
    return value;
  };

/** Waits until a counter stops changing, and returns its value. If it never stops, the test times out. */
export async function waitUntilStable(readCounter: () => number): Promise<number> {
  for (let lastValue = Number.NaN, stablePollCount = 0; ; await sleep(15)) {
    stablePollCount = readCounter() === lastValue ? stablePollCount + 1 : 0;
    lastValue = readCounter();
    if (stablePollCount === 4) return lastValue;
  }
}
