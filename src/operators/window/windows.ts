/** Types and functions shared by all window kinds. */
import { formatExactDuration } from '../../base/settings/units.ts';
import type { OperatorContext } from '../../plan/operator.ts';
import type { Aggregation, PartialAggregateBatch } from '../aggregate/hash-aggregation-state.ts';
import type { KeyFunction } from '../key-extractor.ts';
import type { TimeAccessor } from './event-time.ts';

export type FixedWindow = { readonly kind: 'fixed'; readonly sizeMs: number; readonly stepMs: number };
export type SessionWindow = { readonly kind: 'session'; readonly gapMs: number };
export type Window = FixedWindow | SessionWindow;

export interface WindowAggregation<W extends Window = Window> extends Aggregation {
  key: KeyFunction;
  window: W;
  timing: TimeAccessor;
}

export const WINDOW_BOUNDS = ['start', 'end'];

/** The open windows of one task, either before or after the exchange. */
export interface OpenWindows<P extends PartialAggregateBatch = PartialAggregateBatch> {
  /** Windows that end at or before this time are closed. */
  closedTime: number;
  readonly retainedBytes: number;
  /** Whether `closeWindows` must scan a large amount of state. */
  readonly isSlowToClose: boolean;
  /** Returns whether advancing the watermark to `time` may close a window. */
  isDue(time: number): boolean;
  /** Adds records from index `from` and returns the next index. May stop early after a record that is possibly late. */
  add(records: readonly unknown[], from: number): number;
  merge(partials: P): void;
  spillIfOverBudget(): void;
  /** Removes and yields at least the partial aggregates that the owning tasks need before they advance to `time`. */
  drainPartials(time: number, partitionCount: number): Iterable<[partition: number, P]>;
  /** Closes the windows that end at or before `time` and yields their results. */
  closeWindows(time: number): Iterable<unknown[]>;
  snapshot(): Iterable<P>;
  restore(partials: P): void;
}

/** Formats `window` in DSL syntax. Checkpoints compare this text, so it must be equal exactly for equal windows. */
export function describeWindow(window: Window): string {
  const quoteDuration = (ms: number) => `'${formatExactDuration(ms)}'`;
  if (window.kind === 'session') return `session(${quoteDuration(window.gapMs)})`;
  const size = quoteDuration(window.sizeMs);
  return window.sizeMs === window.stepMs ? `tumbling(${size})` : `sliding(${size}, ${quoteDuration(window.stepMs)})`;
}

export function rejectLateRecord({ run }: OperatorContext, record: unknown, time: number): void {
  const error = `The record is late: the window for its event time, ${new Date(time).toJSON()}, has closed.`;
  run.rejectRecord({ operator: 'aggregateBy', record, attempts: 1, error });
}
