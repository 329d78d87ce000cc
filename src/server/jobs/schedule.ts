/** Pure functions that compute due times. Due times only increase, so a backward clock change repeats no trigger. */
import { Cron } from 'croner';
import { getErrorMessage, inspectValue, MillraceError } from '../../base/errors/errors.ts';
import type { Settings } from '../../base/settings/settings.ts';
import { parseDuration } from '../../base/settings/units.ts';
import { parseDate } from '../../connectors/csv/dates.ts';

export type Schedule =
  | { kind: 'cron'; pattern: string; timeZone: string }
  | { kind: 'every'; periodMs: number }
  | { kind: 'after-finish'; delayMs: number }
  | { kind: 'at'; atMs: number };

export interface Trigger {
  atMs: number;
  /** The misfire policy to apply. Present only if the trigger was missed. */
  misfire?: Settings['job.misfire'];
}

export const MAX_CATCH_UP_TRIGGERS = 100;
const MIN_PERIOD_MS = 100;
const MAX_PERIOD_MS = 3650 * 864e5;
/** A trigger later than this is a misfire even if the server was running, for example on a suspended host. */
const MAX_LATENESS_MS = 60_000;
const SCHEDULE_SYNTAX_HINT =
  'Write a cron expression such as "30 2 * * *", "every 5m", "5s after finish", or a time such as 2030-03-04T10:00:00Z.';

/** Not cached, because a `Cron` instance uses far more memory than its pattern. */
const createCron = ({ pattern, timeZone }: { pattern: string; timeZone: string }) =>
  new Cron(pattern, { timezone: timeZone, fixedTimeRule: 'no-wildcard' });

export function parseSchedule(text: string | null, timeZone: string): Schedule | undefined {
  try {
    if (timeZone !== 'UTC') new Intl.DateTimeFormat('en', { timeZone });
  } catch {
    throw new MillraceError('BAD_SETTING', `job.time-zone cannot be ${inspectValue(timeZone)}.`, {
      hint: 'Use an IANA time zone name such as Europe/Paris or UTC.',
    });
  }
  try {
    return text === null ? undefined : parseScheduleExpression(text.trim(), timeZone);
  } catch (error) {
    const cause = getErrorMessage(error).replace(/^Cron\w+: |\.$/g, '');
    throw new MillraceError('BAD_SETTING', `job.schedule cannot be ${inspectValue(text)}: ${cause}.`, {
      hint: SCHEDULE_SYNTAX_HINT,
    });
  }
}

function parseScheduleExpression(text: string, timeZone: string): Schedule {
  const [, period, delay] = /^every (.+)$|^(.+) after finish$/i.exec(text) ?? [];
  if (period ?? delay) {
    const durationMs = Math.round(parseDuration(period ?? delay) ?? Number.NaN);
    if (!(durationMs >= (period ? MIN_PERIOD_MS : 0) && durationMs <= MAX_PERIOD_MS))
      throw new Error(`expected a duration from ${period ? MIN_PERIOD_MS : 0}ms to 3650d`);
    return period ? { kind: 'every', periodMs: durationMs } : { kind: 'after-finish', delayMs: durationMs };
  }
  if (/^\d{4}-\d\d-\d\d/.test(text)) {
    const hasOffset = /\d:\d\d.*(Z|[+-]\d\d(:?\d\d)?)$/i.test(text);
    const atMs = (parseDate(text) as Date | undefined)?.getTime?.();
    if (atMs === undefined || Number.isNaN(atMs)) throw new Error('expected a valid ISO 8601 timestamp');
    if (!hasOffset && timeZone !== 'UTC')
      throw new Error(`expected a timestamp with Z or a UTC offset, because job.time-zone is ${timeZone}`);
    return { kind: 'at', atMs };
  }
  if (text.includes(':')) throw new Error('expected a cron expression, or a timestamp that starts with YYYY-MM-DD');
  const schedule = { kind: 'cron', pattern: text, timeZone } as const;
  if (createCron(schedule).nextRun(new Date(0)) === null) throw new Error('the cron expression matches no date');
  return schedule;
}

/** Returns the first due time of a schedule that starts at `nowMs`. */
export function getFirstDueTime(schedule: Schedule, nowMs: number): number | null {
  if (schedule.kind === 'at') return schedule.atMs;
  return schedule.kind === 'after-finish' ? nowMs : getNextDueTime(schedule, nowMs, nowMs);
}

/** Returns the first due time after `afterMs` in the series that contains `dueMs`. */
export function getNextDueTime(schedule: Schedule, dueMs: number, afterMs: number): number | null {
  if (dueMs > afterMs) return dueMs;
  if (schedule.kind === 'cron') return createCron(schedule).nextRun(new Date(afterMs))?.getTime() ?? null;
  if (schedule.kind !== 'every') return null;
  return dueMs + (Math.floor((afterMs - dueMs) / schedule.periodMs) + 1) * schedule.periodMs;
}

/** Returns the last `maxCount` due times from `dueMs` to `untilMs`, without iterating over the entire range. */
function getLastDueTimes(schedule: Schedule, dueMs: number, untilMs: number, maxCount: number): number[] {
  for (let spanMs = 1000; ; spanMs *= 2) {
    const times: number[] = [];
    let timestampMs = getNextDueTime(schedule, dueMs, untilMs - spanMs);
    for (
      ;
      timestampMs !== null && timestampMs <= untilMs;
      timestampMs = getNextDueTime(schedule, timestampMs, timestampMs)
    )
      times.push(timestampMs);
    if (times.length >= maxCount || untilMs - spanMs < dueMs) return times.slice(-maxCount);
  }
}

/** Returns the triggers from `dueMs` to `nowMs`, and the next due time. Triggers up to `upSinceMs` are misfires. */
export function getDueTriggers(
  schedule: Schedule,
  misfire: Settings['job.misfire'],
  { dueMs, nowMs, upSinceMs }: { dueMs: number; nowMs: number; upSinceMs: number },
): { triggers: Trigger[]; dueMs: number | null } {
  if (dueMs > nowMs) return { triggers: [], dueMs };
  // An `after-finish` trigger is never a misfire, because skipping it would end the series.
  if (schedule.kind === 'after-finish') return { triggers: [{ atMs: dueMs }], dueMs: null };
  const missedUntilMs = Math.min(nowMs, Math.max(upSinceMs, nowMs - MAX_LATENESS_MS));
  const missedTimes =
    dueMs > missedUntilMs
      ? []
      : getLastDueTimes(schedule, dueMs, missedUntilMs, misfire === 'catch-up' ? MAX_CATCH_UP_TRIGGERS : 1);
  const triggers: Trigger[] = missedTimes.map((atMs) => ({ atMs, misfire }));
  let timestampMs = getNextDueTime(schedule, dueMs, missedUntilMs);
  for (; timestampMs !== null && timestampMs <= nowMs; timestampMs = getNextDueTime(schedule, timestampMs, timestampMs))
    triggers.push({ atMs: timestampMs });
  return { triggers, dueMs: timestampMs };
}
