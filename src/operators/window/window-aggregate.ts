/**
 * `aggregateBy` with a window. The combiner detects late records, because the watermarks of the tasks that own the keys
 * never exceed its own. This no longer holds after the combiner has been idle, so it then forwards raw records instead.
 */

import { setLongTimeout } from '../../base/async/timer.ts';
import { IDLE_TIME } from '../../base/signal-aligner.ts';
import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import { createWatermark, type OperatorContext, type PullResult } from '../../plan/operator.ts';
import { getCombinerLimitBytes } from '../aggregate/aggregate.ts';
import {
  createOwnerPartitioner,
  getAggregationSignature,
  needsOrder,
  type PartialAggregateBatch,
} from '../aggregate/hash-aggregation-state.ts';
import { GeneratorOperator } from '../generator-operator.ts';
import { createKeyExtractor } from '../key-extractor.ts';
import { PaneWindows } from './pane-windows.ts';
import { SessionWindows } from './session-windows.ts';
import { describeWindow, type OpenWindows, type WindowAggregation } from './windows.ts';

type CombinerOutput = PartialAggregateBatch | { whole: unknown };

/** The maximum time for which a combiner delays a watermark. Downstream stages may be waiting for it. */
const WATERMARK_LINGER_MS = 20;
/** After a slow sweep, the next sweep is delayed by this multiple of the sweep's duration. */
const SWEEP_COOLDOWN_FACTOR = 4;
const MAX_COOLDOWN_MS = 5000;

function createOpenWindows(aggregation: WindowAggregation, context: OperatorContext): OpenWindows {
  const { window } = aggregation;
  return window.kind === 'session'
    ? new SessionWindows({ ...aggregation, window }, context)
    : new PaneWindows({ ...aggregation, window }, context);
}

/** Base class for window operators, which may delay forwarding a watermark. */
abstract class WindowOperator<O> extends GeneratorOperator<unknown, O> {
  readonly defersWatermarks = true;
  protected readonly windows: OpenWindows;
  private cancelTimer: (() => void) | undefined;
  private isOverdue = false;

  constructor(
    protected readonly aggregation: WindowAggregation,
    protected readonly context: OperatorContext,
  ) {
    super();
    this.windows = createOpenWindows(aggregation, context);
  }

  /** Emits the output that is due at the current watermark, then forwards the watermark. */
  protected abstract processWatermark(): Iterable<PullResult<O>>;

  override pull(): PullResult<O> {
    const pulled = super.pull();
    if (pulled !== 'ready' || !this.isOverdue) return pulled;
    this.isOverdue = false;
    this.emit(this.processWatermark());
    return super.pull();
  }

  /** `closedTimes` differ if an input was idle. A window that any task has emitted is closed in all tasks. */
  restoreSharedState(closedTimes: unknown[]): void {
    this.windows.closedTime = Math.max(...(closedTimes as number[]));
    this.isOverdue = true;
  }

  close(): void {
    this.cancelTimer?.();
  }

  protected scheduleWatermark(delayMs: number): void {
    this.cancelTimer ??= setLongTimeout(delayMs, () => {
      this.cancelTimer = undefined;
      this.isOverdue = true;
      this.context.wake();
    });
  }
}

class WindowCombiner extends WindowOperator<CombinerOutput> {
  private emittedWatermark = -Infinity;
  private lingerUntilMs = 0;
  private isIdle = false;
  /** Set after an idle period, when the downstream tasks' watermarks may exceed this task's watermark. */
  private extractKeys: ReturnType<typeof createKeyExtractor> | undefined;

  push(records: unknown[]): void {
    this.emit(this.extractKeys ? this.routeRawRecords(records, this.extractKeys) : this.combineRecords(records));
  }

  /** Order-sensitive state must not span two segments, because another task processes the records between them. */
  startSegment(): void {
    if (needsOrder(this.aggregation)) this.flush();
  }

  flush(): void {
    this.emit(this.flushAllWindows());
  }

  advanceWatermark(time: number): void {
    const { windows } = this;
    if (time === IDLE_TIME) {
      this.emit(this.enterIdleState());
      return;
    }
    const { window } = this.aggregation;
    // During a backlog, windows close too quickly to send individually. Only non-overlapping windows can be deferred:
    // otherwise an out-of-order record's pane would be merged into a window for which the record is late.
    const canDefer = window.kind === 'fixed' && window.stepMs >= window.sizeMs && time < Infinity;
    const isDue = windows.isDue(time) && !(canDefer && performance.now() < this.lingerUntilMs);
    // This task's partial state of a session does not determine when the owning task can close the session.
    const isUrgent = this.isIdle || window.kind === 'session' || isDue;
    if (isUrgent) this.lingerUntilMs = performance.now() + WATERMARK_LINGER_MS;
    this.isIdle = false;
    windows.closedTime = Math.max(windows.closedTime, time);
    if (isUrgent) this.emit(this.processWatermark());
    else this.scheduleWatermark(WATERMARK_LINGER_MS);
  }

  protected *processWatermark(): Generator<PullResult<CombinerOutput>> {
    const time = this.windows.closedTime;
    yield* this.routePartials(time);
    if (time <= this.emittedWatermark || time === Infinity || this.isIdle) return;
    this.emittedWatermark = time;
    yield createWatermark(time);
  }

  private *flushAllWindows(): Generator<PullResult<CombinerOutput>> {
    yield* this.routePartials(Infinity);
    yield* this.processWatermark();
  }

  private *enterIdleState(): Generator<PullResult<CombinerOutput>> {
    yield* this.flushAllWindows();
    const { name, key, timing } = this.aggregation;
    const { unwrapRecord = (record) => record } = timing;
    if (this.context.taskCount > 1)
      this.extractKeys ??= createKeyExtractor(name, (envelope) => key(unwrapRecord(envelope) as never), false);
    this.isIdle = true;
    this.emittedWatermark = -Infinity;
    yield createWatermark(IDLE_TIME);
  }

  private *combineRecords(records: unknown[]): Generator<PullResult<CombinerOutput>> {
    for (let index = 0; index < records.length;) {
      index = this.windows.add(records, index);
      const isFull = this.windows.retainedBytes > getCombinerLimitBytes(this.context);
      const hasExpiredSession =
        this.aggregation.window.kind === 'session' && this.windows.isDue(this.windows.closedTime);
      if (isFull || hasExpiredSession) yield* this.routePartials(Infinity);
    }
  }

  private *routeRawRecords(
    records: unknown[],
    extractKeys: ReturnType<typeof createKeyExtractor>,
  ): Generator<PullResult<CombinerOutput>> {
    const keys = extractKeys(records);
    const getOwner = createOwnerPartitioner(this.context.targetCount);
    const outputsByTarget = Array.from({ length: this.context.targetCount }, (): CombinerOutput[] => []);
    for (const [index, record] of records.entries()) outputsByTarget[getOwner(keys, index)].push({ whole: record });
    for (const [target, outputs] of outputsByTarget.entries()) yield { kind: 'batch', records: outputs, target };
  }

  private *routePartials(time: number): Generator<PullResult<CombinerOutput>> {
    for (const [target, partials] of this.windows.drainPartials(time, this.context.targetCount))
      yield { kind: 'batch', records: [partials], target };
  }
}

class WindowAggregateOperator extends WindowOperator<unknown> {
  private inputWatermark = -Infinity;
  private isIdle = false;
  private cooldownUntilMs = 0;

  push(records: unknown[]): void {
    this.emit(
      this.context.isExchanged ? this.mergeCombinerOutputs(records as CombinerOutput[]) : this.addRecords(records),
    );
  }

  advanceWatermark(time: number): void {
    this.isIdle = time === IDLE_TIME;
    this.inputWatermark = Math.max(this.inputWatermark, time);
    this.emit(Number.isFinite(time) ? this.processOrDeferWatermark() : this.processWatermark());
  }

  flush(): void {
    this.emit(this.processWatermark());
  }

  snapshot(): Iterable<PartialAggregateBatch> {
    return this.windows.snapshot();
  }

  snapshotSharedState(): number {
    return this.windows.closedTime;
  }

  restore(partials: PartialAggregateBatch): void {
    this.windows.restore(partials);
    this.windows.spillIfOverBudget();
  }

  protected *processWatermark(): Generator<PullResult<unknown>> {
    const { windows } = this;
    const time = Math.max(this.inputWatermark, windows.closedTime);
    if (windows.isDue(time)) {
      const startedMs = performance.now();
      yield* windows.closeWindows(time);
      const endedMs = performance.now();
      this.cooldownUntilMs = endedMs + Math.min(MAX_COOLDOWN_MS, SWEEP_COOLDOWN_FACTOR * (endedMs - startedMs));
    }
    windows.closedTime = time;
    if (Number.isFinite(time)) yield createWatermark(time);
    if (this.isIdle) yield createWatermark(IDLE_TIME);
  }

  private *processOrDeferWatermark(): Generator<PullResult<unknown>> {
    const cooldownMs = this.windows.isSlowToClose ? this.cooldownUntilMs - performance.now() : 0;
    if (cooldownMs > 0) this.scheduleWatermark(cooldownMs);
    else yield* this.processWatermark();
  }

  private *addRecords(records: unknown[]): Generator<PullResult<unknown>> {
    for (let index = 0; index < records.length;) {
      index = this.windows.add(records, index);
      yield* this.spillAndCloseDueWindows();
    }
  }

  private *mergeCombinerOutputs(outputs: CombinerOutput[]): Generator<PullResult<unknown>> {
    const records: unknown[] = [];
    for (const output of outputs) {
      if ('whole' in output) records.push(output.whole);
      else {
        this.windows.merge(output);
        yield* this.spillAndCloseDueWindows();
      }
    }
    yield* this.addRecords(records);
  }

  private *spillAndCloseDueWindows(): Generator<PullResult<unknown>> {
    this.windows.spillIfOverBudget();
    if (this.windows.isDue(this.windows.closedTime)) yield* this.processOrDeferWatermark();
  }
}

export function createWindowAggregateNode(input: PlanNode, aggregation: WindowAggregation): OperatorNode {
  const { name, window } = aggregation;
  const windowDescription = describeWindow(window);
  return {
    kind: 'operator',
    name: `${name} ${windowDescription.replaceAll("'", '')}`,
    input,
    order: 'unspecified',
    isStateful: true,
    state: { kind: name, signature: `${getAggregationSignature(aggregation)} in ${windowDescription}` },
    createOperator: (context) => new WindowAggregateOperator(aggregation, context),
    exchange: {
      route: 'hash',
      needsOrder: needsOrder(aggregation),
      preShuffleOperator: {
        name: 'combine',
        isStateful: true,
        createOperator: (context) => new WindowCombiner(aggregation, context),
      },
      getWeight: (output: CombinerOutput) => ('whole' in output ? 1 : output.starts.length - 1),
    },
  };
}
