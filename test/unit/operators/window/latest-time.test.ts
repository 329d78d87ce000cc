import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { LatestTime } from '../../../../src/operators/window/latest-time.ts';

const HOUR_MS = 3_600_000;
const NOW_MS = 1000 * HOUR_MS;
const NO_TIME = -Infinity;
const convertHoursToMs = (...counts: number[]) => counts.map((count) => count * HOUR_MS);

function createLatestTime(latenessMs = 0): LatestTime {
  const latest = new LatestTime(latenessMs);
  latest.setClock(NOW_MS);
  return latest;
}

/** Returns the latest time after each record. */
const observeTimes = (times: number[], latest = createLatestTime()) =>
  times.map((time) => {
    latest.observeTime(time);
    return latest.time;
  });

test('non-consecutive jumps do not confirm each other', () => {
  expect(observeTimes([1, 2, HOUR_MS, HOUR_MS, 3, HOUR_MS, HOUR_MS, 4])).toEqual([NO_TIME, 2, 2, 2, 3, 3, 3, 4]);
});

test('a gap is accepted at its third record, and the next jump still needs confirmation', () => {
  expect(observeTimes(convertHoursToMs(0, 0, 8, 8, 8, 13))).toEqual(convertHoursToMs(NO_TIME, 0, 0, 0, 8, 8));
  expect(observeTimes(convertHoursToMs(0, 0, 13, 8, 8))).toEqual(convertHoursToMs(NO_TIME, 0, 0, 0, 8));
});

test('a sparse stream advances with each record once its step size is known', () => {
  expect(observeTimes(convertHoursToMs(0, 1, 2, 3, 4, 6, 7, 12, 8))).toEqual(
    convertHoursToMs(NO_TIME, 0, 0, 3, 4, 6, 7, 7, 8),
  );
});

test('a step within the lateness is accepted, but a multiple of the lateness is not', () => {
  expect(observeTimes(convertHoursToMs(0, 0, 5, 1), createLatestTime(HOUR_MS))).toEqual(
    convertHoursToMs(NO_TIME, 0, 0, 1),
  );
});

test('a future time is accepted only once the clock is within a day of it', () => {
  const maxValidTime = NOW_MS + 24 * HOUR_MS;
  const latest = createLatestTime();
  expect(
    observeTimes([maxValidTime, maxValidTime, maxValidTime + 1, maxValidTime + 1, maxValidTime + 1], latest),
  ).toEqual([NO_TIME, maxValidTime, maxValidTime, maxValidTime, maxValidTime]);
  latest.setClock(NOW_MS + 1);
  expect(observeTimes([maxValidTime + 1], latest)).toEqual([maxValidTime + 1]);
});

const streams = fc
  .array(fc.tuple(fc.constantFrom(0, 1000, HOUR_MS, 2 * HOUR_MS), fc.constantFrom(0, 0, 0, -HOUR_MS, 5 * HOUR_MS)), {
    size: 'medium',
  })
  .map((steps) => {
    let clock = 0;
    return steps.map(([step, skew]) => {
      clock += step;
      return clock + skew;
    });
  });

test('a restore at any record and future times do not change the result', () =>
  fc.assert(
    fc.property(streams, (times) => {
      let latest = createLatestTime();
      const actual = times.map((time) => {
        const state = structuredClone(latest.snapshot());
        latest = createLatestTime();
        latest.restore(state);
        return observeTimes([1e15, 1e15, 1e15, time], latest)[3];
      });
      expect(actual).toEqual(observeTimes(times));
      for (let i = 1; i < times.length; i++) expect(actual[i]).toBeGreaterThanOrEqual(actual[i - 1]);
    }),
    { seed: 8 },
  ));
