/** Event time and the window definitions for `aggregateBy`. */
import type { MonoTypeOperatorFunction } from 'rxjs';
import { createDurationType, createEnumType, parseValue } from '../src/base/settings/setting-types.ts';
import { type Duration, formatCount, formatExactDuration } from '../src/base/settings/units.ts';
import { createEventTimeNode, toEpochMs } from '../src/operators/window/event-time.ts';
import type { Window } from '../src/operators/window/windows.ts';
import { checkArgument, checkFunction, checkOptions } from './checks.ts';
import { NODE } from './flow.ts';
import { from } from './sources.ts';
import { createTimedFlow } from './timing.ts';

export interface EventTimeOptions {
  /** How far a record's event time may lag the maximum event time and still be guaranteed to be counted. */
  lateness: Duration;
  /** After this long without a record, the input is marked idle and no longer delays the watermark. */
  idle?: Duration;
  /** Handles an invalid event time. Defaults to `reject` if the source is unbounded or rejects invalid records. */
  onError?: 'fail' | 'reject';
}

const MAX_OVERLAP = 10_000;
/** 100 years, so that every window bound is a safe integer. */
const MAX_DURATION_MS = 36_500 * 86_400_000;

/** Assigns each record's event time (epoch milliseconds or a Date) for downstream windows. */
export function eventTime<T>(
  selectTime: (record: T) => number | Date | null | undefined,
  options: EventTimeOptions,
): MonoTypeOperatorFunction<T> {
  checkFunction(selectTime, 'The first argument of eventTime');
  checkOptions(options, ['lateness', 'idle', 'onError'], 'eventTime');
  const { lateness, idle, onError } = options;
  const spec = {
    selectTime,
    latenessMs: parseValue(createDurationType(), lateness, "eventTime's lateness"),
    idleMs: idle === undefined ? undefined : parseValue(createDurationType(1), idle, "eventTime's idle"),
    onError:
      onError === undefined ? undefined : parseValue(createEnumType('fail', 'reject'), onError, "eventTime's onError"),
  };
  const getTime = (record: T) => toEpochMs(selectTime(record));
  // Late records are written to a run's rejects file, so a plain Observable is converted to a Flow.
  return (source) => createTimedFlow({ node: createEventTimeNode(from(source)[NODE], spec), getTime });
}

function parseWindowDuration(value: Duration, subject: string): number {
  const durationMs = parseValue(createDurationType(1), value, subject);
  const isInteger = Math.abs(durationMs - Math.round(durationMs)) < 1e-3;
  checkArgument(
    isInteger && durationMs <= MAX_DURATION_MS,
    subject,
    value,
    'an integer number of milliseconds, and at most 100 years',
  );
  return Math.round(durationMs);
}

/** Fixed-size, non-overlapping windows, aligned to the Unix epoch. */
export function tumbling(size: Duration): Window {
  const sizeMs = parseWindowDuration(size, 'The size of tumbling');
  return { kind: 'fixed', sizeMs, stepMs: sizeMs };
}

/** Fixed-size, overlapping windows that start at every multiple of `step`. */
export function sliding(size: Duration, step: Duration): Window {
  const sizeMs = parseWindowDuration(size, 'The size of sliding');
  const stepMs = parseWindowDuration(step, 'The step of sliding');
  const expected = `at most the size (${formatExactDuration(sizeMs)}), and at least 1/${formatCount(MAX_OVERLAP)} of the size`;
  checkArgument(stepMs <= sizeMs && sizeMs <= stepMs * MAX_OVERLAP, 'The step of sliding', step, expected);
  return { kind: 'fixed', sizeMs, stepMs };
}

/** Groups a key's consecutive records that are less than `gap` apart. A window ends `gap` after its last record. */
export const session = (gap: Duration): Window => ({
  kind: 'session',
  gapMs: parseWindowDuration(gap, 'The gap of session'),
});
