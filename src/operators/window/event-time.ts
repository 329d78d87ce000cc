/**
 * Generates watermarks: the latest event time minus the allowed lateness. The current watermark is always emitted before
 * a record that is older than it, so lateness does not depend on batch boundaries.
 */

import { setLongTimeout } from '../../base/async/timer.ts';
import { evaluateCode } from '../../base/codegen.ts';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { IDLE_TIME } from '../../base/signal-aligner.ts';
import { collectNodes, type OperatorNode, type PlanNode } from '../../plan/node.ts';
import { createWatermark, type OperatorContext, type PullResult } from '../../plan/operator.ts';
import { GeneratorOperator } from '../generator-operator.ts';
import { LatestTime, type LatestTimeState } from './latest-time.ts';

/** Accessors for the records of a stream with event times. */
export interface TimeAccessor {
  getTime(record: never): number;
  /** Returns the user record. Defined only if records are wrapped in an envelope with their event time. */
  unwrapRecord?(envelope: never): unknown;
}

/** For an operator that wraps each result in an envelope with the event time of its input record. */
export interface EnvelopeAccessor extends TimeAccessor {
  wrapRecord(time: number, record: unknown): unknown;
}

export interface EventTimeSpec {
  selectTime(record: never): unknown;
  latenessMs: number;
  idleMs: number | undefined;
  onError: 'fail' | 'reject' | undefined;
}

/** The maximum absolute timestamp of a `Date`, in milliseconds. */
const MAX_TIME = 8.64e15;
/** Samples per idle timeout. Idleness is sampled so that a long pause of the thread counts as only one sample. */
const IDLE_SAMPLES = 4;
const WARNING_INTERVAL_MS = 600_000;

/** Returns `value` as integer epoch milliseconds, or NaN if it is not a valid time. */
export function toEpochMs(value: unknown): number {
  const time = typeof value === 'number' ? value : value instanceof Date ? value.getTime() : Number.NaN;
  return Math.abs(time) <= MAX_TIME ? Math.floor(time) : Number.NaN;
}

/** Creates a function that returns a batch's event times in an array that the next call reuses. */
export function createTimeExtractor(getTime: TimeAccessor['getTime']): (records: readonly unknown[]) => Float64Array {
  return evaluateCode(
    { getTime },
    `let times = new Float64Array(0);
    return function extractTimes(records) {
      if (times.length < records.length) times = new Float64Array(2 * records.length);
      for (let i = 0; i < records.length; i++) times[i] = getTime(records[i]);
      return times;
    }`,
  );
}

class EventTimeOperator extends GeneratorOperator<unknown, unknown> {
  readonly defersWatermarks = true;
  private readonly latest: LatestTime;
  private emittedWatermark = -Infinity;
  private idleSampleCount = 0;
  private isIdle = false;
  private warnedAtMs = -Infinity;
  private cancelTimer: (() => void) | undefined;

  constructor(
    private readonly spec: EventTimeSpec,
    private readonly context: OperatorContext,
  ) {
    super();
    this.latest = new LatestTime(spec.latenessMs);
    if (spec.idleMs !== undefined && !context.isBounded) this.scheduleIdleCheck(spec.idleMs / IDLE_SAMPLES);
  }

  push(records: unknown[]): void {
    this.idleSampleCount = 0;
    if (this.isIdle) this.emittedWatermark = -Infinity;
    this.isIdle = false;
    this.latest.setClock(Date.now());
    this.emit(this.insertWatermarks(records));
  }

  override pull(): PullResult<unknown> {
    const pulled = super.pull();
    if (pulled !== 'ready') return pulled;
    if (this.watermark > this.emittedWatermark) return this.emitWatermark();
    if (this.isIdle || this.idleSampleCount <= IDLE_SAMPLES) return 'ready';
    this.isIdle = true;
    return createWatermark(IDLE_TIME);
  }

  snapshotSharedState(): LatestTimeState {
    return this.latest.snapshot();
  }

  /** Restores the minimum time of all tasks, because the split with that time may be assigned to any task. */
  restoreSharedState(values: unknown[]): void {
    this.latest.restore((values as LatestTimeState[]).reduce((a, b) => (b.time < a.time ? b : a)));
  }

  close(): void {
    this.cancelTimer?.();
  }

  private get watermark(): number {
    return this.latest.time - this.spec.latenessMs;
  }

  private emitWatermark(): PullResult<unknown> {
    this.emittedWatermark = this.watermark;
    return createWatermark(this.emittedWatermark);
  }

  private *insertWatermarks(records: unknown[]): Generator<PullResult<unknown>> {
    for (let from = 0, scanStart = 0; from < records.length;) {
      const { index, failure } = this.scanEventTimes(records, scanStart);
      if (index > from) yield index - from === records.length ? records : records.slice(from, index);
      if (failure) this.handleInvalidTime(records[index], failure);
      else if (index < records.length) yield this.emitWatermark();
      from = failure ? index + 1 : index;
      scanStart = index + 1;
    }
    if (!Number.isNaN(this.latest.ignoredFutureTime)) this.warnAboutFutureTime(this.latest.ignoredFutureTime);
  }

  private warnAboutFutureTime(time: number): void {
    if (performance.now() - this.warnedAtMs < WARNING_INTERVAL_MS) return;
    this.warnedAtMs = performance.now();
    console.error(
      `eventTime: ${new Date(time).toISOString()} is more than 24 hours ahead of this worker's clock (${new Date().toISOString()}). Such times do not advance the watermark, so window state grows. Check the clock, and that times are in epoch milliseconds. Use past timestamps in test data.`,
    );
  }

  /** Scans up to the first record that has an invalid time or must be preceded by a watermark, and returns its index. */
  private scanEventTimes(
    records: unknown[],
    from: number,
  ): { index: number; failure?: { value: unknown } | { error: unknown } } {
    const { latest } = this;
    const { selectTime, latenessMs } = this.spec;
    const { isBounded } = this.context;
    let index = from;
    try {
      for (; index < records.length; index++) {
        const value = selectTime(records[index] as never);
        const time = toEpochMs(value);
        if (Number.isNaN(time)) return { index, failure: { value } };
        if (isBounded) continue;
        latest.observeTime(time);
        if (time < latest.time - latenessMs && this.watermark > this.emittedWatermark) return { index };
      }
      return { index: records.length };
    } catch (error) {
      return { index, failure: { error } };
    }
  }

  private handleInvalidTime(record: unknown, failure: { value: unknown } | { error: unknown }): void {
    const shouldReject = this.spec.onError === 'reject';
    if ('error' in failure && !shouldReject) throw failure.error;
    const error =
      'error' in failure
        ? String(failure.error)
        : `the event time is ${inspectValue(failure.value)}, expected epoch milliseconds or a Date`;
    if (shouldReject) this.context.run.rejectRecord({ operator: 'eventTime', record, attempts: 1, error });
    else
      throw new MillraceError('BAD_RECORD', `eventTime on ${inspectValue(record)}: ${error}.`, {
        hint: "Convert a string with new Date(value). To write such records to the rejects file, pass onError: 'reject' to eventTime.",
      });
  }

  private scheduleIdleCheck(intervalMs: number): void {
    this.cancelTimer = setLongTimeout(intervalMs, () => {
      this.scheduleIdleCheck(intervalMs);
      if (this.context.isStarved() && ++this.idleSampleCount === IDLE_SAMPLES + 1) this.context.wake();
    });
  }
}

export function createEventTimeNode(input: PlanNode, spec: EventTimeSpec): OperatorNode {
  const sources = collectNodes([input]).flatMap((node) => (node.kind === 'source' ? [node.source] : []));
  // A stream that fails on a record would fail on the same record after every recovery.
  const shouldReject = sources.some(({ isUnbounded, rejectsInvalidRecords }) => isUnbounded || rejectsInvalidRecords);
  const onError = spec.onError ?? (shouldReject ? 'reject' : 'fail');
  const isLive = sources.some(({ isUnbounded, isReplayable }) => isUnbounded || !isReplayable);
  return {
    kind: 'operator',
    name: 'eventTime',
    input,
    order: 'preserved',
    state: { kind: 'eventTime', signature: '' },
    // Use a single task for a live stream: a parallel task that received no records would stall the watermark.
    exchange: isLive ? { route: 'gather', needsOrder: true } : undefined,
    createOperator: (context) => new EventTimeOperator({ ...spec, onError }, context),
  };
}
