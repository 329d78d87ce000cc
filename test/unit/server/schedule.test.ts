import { expect, test } from 'vitest';
import {
  getDueTriggers,
  getFirstDueTime,
  getNextDueTime,
  MAX_CATCH_UP_TRIGGERS,
  parseSchedule,
} from '../../../src/server/jobs/schedule.ts';

const [MINUTE_MS, HOUR_MS, DAY_MS] = [6e4, 36e5, 864e5];
const NEW_YORK = 'America/New_York';
const START_MS = Date.parse('2027-06-01T00:00:00Z');
const localTimeFormat = new Intl.DateTimeFormat('sv', { timeZone: NEW_YORK, dateStyle: 'short', timeStyle: 'short' });

/** Returns the triggers of a server that starts at the first clock reading and polls at each later one. */
function getTriggerTimes(text: string, clockReadings: number[]): number[] {
  const schedule = parseSchedule(text, NEW_YORK);
  let dueMs = getFirstDueTime(schedule, clockReadings[0]);
  return clockReadings.flatMap((nowMs) => {
    if (dueMs === null) return [];
    const due = getDueTriggers(schedule, 'once', { dueMs, nowMs, upSinceMs: clockReadings[0] });
    dueMs = due.dueMs;
    return due.triggers.map(({ atMs }) => atMs);
  });
}

const createMinuteReadings = (fromMs: number, durationMs: number) =>
  Array.from({ length: durationMs / MINUTE_MS }, (_, i) => fromMs + i * MINUTE_MS);

test.each([
  ['30 1 * * *', '2027-03-13', ['2027-03-13 01:30', '2027-03-14 01:30', '2027-03-15 01:30']],
  ['30 2 * * *', '2027-03-13', ['2027-03-13 02:30', '2027-03-14 03:00', '2027-03-15 02:30']],
  ['30 1 * * *', '2027-11-06', ['2027-11-06 01:30', '2027-11-07 01:30', '2027-11-08 01:30']],
  ['30 2 * * *', '2027-11-06', ['2027-11-06 02:30', '2027-11-07 02:30', '2027-11-08 02:30']],
])('%s in New York fires once a day across the clock change after %s', (cron, day, expected) => {
  expect(
    getTriggerTimes(cron, createMinuteReadings(Date.parse(day), 3 * DAY_MS)).map((ms) => localTimeFormat.format(ms)),
  ).toEqual(expected);
});

// Paris skips 02:00 to 03:00 at 01:00Z on 28 March 2027, and repeats it at 01:00Z on 31 October.
test.each([
  ['30 2,14 * * *', '2027-03-28', ['01:00', '12:30']],
  ['30 2,14 * * *', '2027-10-31', ['00:30', '13:30']],
  ['30 2-3 * * *', '2027-03-28', ['01:00', '01:30']],
  ['30 2-3 * * *', '2027-10-31', ['00:30', '02:30']],
  ['0,30 2,3 * * *', '2027-03-28', ['01:00', '01:30']],
  ['*/30 2 * * *', '2027-03-28', []],
  ['*/30 2 * * *', '2027-10-31', ['00:00', '00:30', '01:00', '01:30']],
])('%s in Paris on %s is due at %j UTC', (cron, day, expected) => {
  const schedule = parseSchedule(cron, 'Europe/Paris');
  const startMs = Date.parse(day) - 1;
  const actual: string[] = [];
  for (
    let dueMs = getFirstDueTime(schedule, startMs);
    dueMs < startMs + 20 * HOUR_MS;
    dueMs = getNextDueTime(schedule, dueMs, dueMs)
  )
    actual.push(new Date(dueMs).toISOString().slice(11, 16));
  expect(actual).toEqual(expected);
});

test.each(['0 * * * *', 'every 1h', '2027-06-01T02:00:00Z'])('%s repeats nothing when the clock steps back', (text) => {
  const rewoundReadings = [
    ...createMinuteReadings(START_MS, 3 * HOUR_MS),
    ...createMinuteReadings(START_MS, 5 * HOUR_MS),
  ];
  expect(getTriggerTimes(text, rewoundReadings)).toEqual(
    getTriggerTimes(text, createMinuteReadings(START_MS, 5 * HOUR_MS)),
  );
  expect(getTriggerTimes(text, rewoundReadings)).toContain(START_MS + 2 * HOUR_MS);
});

test.each(['0 * * * *', 'every 1h'])('after downtime, %s follows the misfire policy', (text) => {
  const getHoursAfterDowntime = (misfire, downtimeMs: number) => {
    const nowMs = START_MS + downtimeMs + MINUTE_MS;
    const { triggers, dueMs } = getDueTriggers(parseSchedule(text, 'UTC'), misfire, {
      dueMs: START_MS + HOUR_MS,
      nowMs,
      upSinceMs: nowMs,
    });
    expect(dueMs).toBe(START_MS + downtimeMs + HOUR_MS);
    expect(triggers.every((trigger) => trigger.misfire === misfire)).toBe(true);
    return triggers.map(({ atMs }) => (atMs - START_MS) / HOUR_MS);
  };
  expect(getHoursAfterDowntime('skip', DAY_MS)).toEqual([24]);
  expect(getHoursAfterDowntime('once', DAY_MS)).toEqual([24]);
  expect(getHoursAfterDowntime('catch-up', DAY_MS)).toEqual(Array.from({ length: 24 }, (_, i) => i + 1));
  expect(getHoursAfterDowntime('catch-up', 1000 * DAY_MS)).toEqual(
    Array.from({ length: MAX_CATCH_UP_TRIGGERS }, (_, i) => 23_901 + i),
  );
});

test.each([
  'daily',
  '* * *',
  '0 0 31 2 *',
  'every 0s',
  'every day',
  'soon after finish',
  '2027-02-30T00:00:00Z',
  '2027-02-03T00:00:00',
  '10:30',
])('%s is rejected', (text) => expect(() => parseSchedule(text, NEW_YORK)).toThrow(`job.schedule cannot be '${text}'`));
