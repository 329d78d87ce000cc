/** `mergeMap` and related operators. Calls run in the record's task, which consumes input only as calls can start. */

import { isObservable, type Observable, type ObservableInput, from as toObservable } from 'rxjs';
import { BATCH_RECORDS } from '../../base/adaptive-batch-sizer.ts';
import { setLongTimeout } from '../../base/async/timer.ts';
import {
  formatErrorChain,
  inspectValue,
  isInternalError,
  isUsageError,
  setCallNote,
} from '../../base/errors/errors.ts';
import { LinkedList } from '../../base/linked-list.ts';
import { type CallHost, EPOCHS_PER_EXECUTION, KEY_LOOKAHEAD } from '../../plan/limits.ts';
import type { ExchangeSpec, OperatorNode, PlanNode } from '../../plan/node.ts';
import { createWatermark, type Operator, type OperatorContext, type PullResult } from '../../plan/operator.ts';
import type { EnvelopeAccessor } from '../window/event-time.ts';
import { Call, type CallSpec, Context } from './call.ts';
import { PendingWatermarks, type WatermarkInterval } from './pending-watermarks.ts';

export interface AsyncMapSpec extends CallSpec {
  apply(record: never, context: Context): unknown;
  /** `rxjs` accepts any ObservableInput; `awaited` also flattens a promise's resolved value; `value` never flattens. */
  resultMode: 'rxjs' | 'awaited' | 'value';
  /** Runs one call at a time. A pending retry also blocks the next call. */
  isSerial?: boolean;
  timing?: EnvelopeAccessor;
}

/** A record's event time and watermark interval. */
interface InputPosition {
  time: number;
  span: WatermarkInterval;
}

/** Calls queued at the limiter, so that a released permit is reused immediately and the allocator sees the demand. */
const MAX_QUEUED_CALLS = 256;
/** At this many pending retries the service is assumed to be unavailable, and input consumption pauses. */
const MAX_PENDING_RETRIES = 10_000;
const MAX_COALESCED_RESULTS = 512;

const isThenable = (value: unknown): value is PromiseLike<unknown> =>
  typeof (value as PromiseLike<unknown>)?.then === 'function';
const isIterable = (value: unknown): value is Iterable<unknown> | AsyncIterable<unknown> =>
  typeof value === 'object' && value !== null && (Symbol.iterator in value || Symbol.asyncIterator in value);

let nextCallId = 0;

class MapCall extends Call {
  previous: MapCall | undefined = undefined;
  next: MapCall | undefined = undefined;
  /** Buffers the results until the call succeeds, if the call can still be retried or rejected. */
  private readonly bufferedResults: unknown[] | undefined;

  constructor(
    private readonly owner: AsyncMapOperator,
    record: unknown,
    readonly position: InputPosition,
    attempt: number,
  ) {
    super(
      owner.spec,
      owner.host,
      nextCallId++,
      record,
      new Context(attempt, owner.epoch + Math.min(attempt, EPOCHS_PER_EXECUTION) - 1, owner.host.worker),
    );
    this.bufferedResults = attempt <= owner.host.policy.retries || owner.host.policy.rejectsFailures ? [] : undefined;
  }

  protected invokeCallback(): void {
    const { apply, resultMode } = this.owner.spec;
    this.owner.onStart();
    const result = apply(this.record as never, this.context);
    if (isThenable(result))
      Promise.resolve(result).then(
        (value) => this.handleResolvedValue(value),
        (error) => this.markFailed(error),
      );
    else if (resultMode === 'rxjs')
      this.handleResult(isIterable(result) ? result : toObservable(result as ObservableInput<unknown>), true);
    else this.handleResult(result, resultMode === 'awaited');
  }

  protected onSuccess(): void {
    this.owner.onSuccess(this, this.bufferedResults);
  }

  protected onFailure(error: unknown, retryInMs: number | undefined): void {
    this.owner.onFailure(this, error, retryInMs);
  }

  private handleResolvedValue(value: unknown): void {
    try {
      this.handleResult(value, this.owner.spec.resultMode === 'awaited');
    } catch (error) {
      this.markFailed(error);
    }
  }

  private handleResult(result: unknown, shouldFlatten: boolean): void {
    if (shouldFlatten && isObservable(result)) this.subscribeToResults(result);
    else if (shouldFlatten && isIterable(result) && !Array.isArray(result))
      this.drainIterable(result).catch((error) => this.markFailed(error));
    else {
      if (shouldFlatten && Array.isArray(result)) for (const value of result) this.emit(value);
      else this.emit(result);
      this.markSucceeded();
    }
  }

  /** Subscribes to `results` and unsubscribes when the call's signal aborts. */
  private subscribeToResults(results: Observable<unknown>): void {
    const subscription = results.subscribe({
      next: (value) => this.emit(value),
      error: (error) => this.markFailed(error),
      complete: () => this.markSucceeded(),
    });
    if (subscription.closed) return;
    const { signal } = this.context;
    const onAbort = () => {
      subscription.unsubscribe();
      this.markFailed(signal.reason);
    };
    if (signal.aborted) onAbort();
    else signal.addEventListener('abort', onAbort);
  }

  private async drainIterable(results: Iterable<unknown> | AsyncIterable<unknown>): Promise<void> {
    const emitAndCheckActive = (value: unknown) => {
      this.emit(value);
      return !this.interruption && !this.owner.isClosed;
    };
    if (Symbol.asyncIterator in results) {
      for await (const value of results)
        if (!emitAndCheckActive(value) || (this.owner.isFull && !(await this.owner.waitForCapacity()))) break;
    } else
      for (const value of results)
        if (!emitAndCheckActive(value) || (this.owner.isFull && !(await this.owner.waitForCapacity()))) break;
    this.markSucceeded();
  }

  private emit(result: unknown): void {
    const { timing } = this.owner.spec;
    const value = timing ? timing.wrapRecord(this.position.time, result) : result;
    if (this.bufferedResults) this.bufferedResults.push(value);
    else if (!this.interruption) this.owner.emit(value);
  }
}

class AsyncMapOperator implements Operator {
  readonly defersWatermarks = true;
  readonly host: CallHost;
  readonly epoch: number;
  isClosed = false;
  private input: unknown[] = [];
  private inputIndex = 0;
  private output: unknown[] = [];
  private readonly calls = new LinkedList<MapCall>();
  private readonly retryTimers = new Set<() => void>();
  private readonly watermarks = new PendingWatermarks();
  private readonly maxQueuedCalls: number;
  private queuedCallCount = 0;
  /** The number of results buffered before the task is woken. Doubles from 1, so that `take` wastes few calls. */
  private coalesceLimit = 1;
  private readonly canCoalesce: boolean;
  private isWakeScheduled = false;
  private isAccepting = false;
  private mustDrain = false;
  private failure: { error: unknown } | undefined;
  private upstreamFailure: { error: unknown } | undefined;
  private readonly capacityWaiters: (() => void)[] = [];

  constructor(
    readonly spec: AsyncMapSpec,
    private readonly context: OperatorContext,
  ) {
    this.host = context.run.getCallHost();
    this.epoch = context.run.epoch;
    const { perWorker, global } = this.host.policy;
    this.maxQueuedCalls = spec.getKey ? KEY_LOOKAHEAD : Math.min(perWorker, global, MAX_QUEUED_CALLS);
    // With `timing`, accepting a record runs a user function, whose error must be thrown inside the task.
    this.canCoalesce = !context.isPlain && !spec.timing && !spec.isSerial;
  }

  get isFull(): boolean {
    return this.output.length >= BATCH_RECORDS;
  }

  push(records: unknown[]): void {
    this.input = records;
    this.inputIndex = 0;
  }

  advanceWatermark(time: number): void {
    if (time === Infinity) this.mustDrain = true;
    else this.watermarks.addWatermark(time);
  }

  flush(): void {
    this.mustDrain = true;
  }

  /** Preserves stream order: `error` is thrown after the calls for all preceding records have ended. */
  handleError(error: unknown): void {
    this.upstreamFailure = { error };
    this.mustDrain = true;
  }

  pull(): PullResult<unknown> {
    this.acceptInput();
    if (this.output.length > 0) {
      this.coalesceLimit = Math.min(2 * this.output.length, MAX_COALESCED_RESULTS);
      for (const resume of this.capacityWaiters.splice(0)) resume();
      return this.output.splice(0, BATCH_RECORDS);
    }
    if (this.failure) throw this.failure.error;
    const time = this.watermarks.takeReadyWatermark();
    if (time !== undefined) return createWatermark(time);
    const isIdle = this.calls.isEmpty && this.retryTimers.size === 0;
    if (this.inputIndex < this.input.length || (this.mustDrain && !isIdle)) return 'busy';
    if (this.upstreamFailure) throw this.upstreamFailure.error;
    this.mustDrain = false;
    return 'ready';
  }

  close(): void {
    this.isClosed = true;
    for (const cancelRetry of this.retryTimers) cancelRetry();
    // Cancel queued calls first; otherwise each running call that ends would start a queued call.
    for (const call of this.calls.toReversedArray()) call.cancel();
    for (const resume of this.capacityWaiters.splice(0)) resume();
  }

  emit(value: unknown): void {
    if (!this.isClosed && !this.failure && this.output.push(value) === 1) this.scheduleWake();
  }

  /** Resolves to true when the output has been pulled, or to false if the operator is closed. */
  async waitForCapacity(): Promise<boolean> {
    await new Promise<void>((resume) => this.capacityWaiters.push(resume));
    return !this.isClosed;
  }

  onStart(): void {
    if (this.queuedCallCount-- >= this.maxQueuedCalls) this.scheduleWake();
  }

  onSuccess(call: MapCall, bufferedResults: unknown[] | undefined): void {
    this.calls.delete(call);
    call.position.span.pendingCount--;
    if (bufferedResults) for (const value of bufferedResults) this.emit(value);
    if (this.isCoalescing) this.acceptInput();
    this.scheduleWake();
  }

  onFailure(call: MapCall, error: unknown, retryInMs: number | undefined): void {
    const { record, context } = call;
    this.calls.delete(call);
    if (this.isClosed) return;
    if (!call.hasStarted) this.queuedCallCount--;
    if (retryInMs === undefined) call.position.span.pendingCount--;
    if (retryInMs !== undefined) {
      const cancelRetry = setLongTimeout(retryInMs, () => {
        this.retryTimers.delete(cancelRetry);
        this.enqueueCall(record, call.position, context.attempt + 1);
      });
      this.retryTimers.add(cancelRetry);
    } else if (this.host.policy.rejectsFailures && !isInternalError(error) && !isUsageError(error)) {
      this.context.run.rejectRecord({
        operator: this.spec.name,
        record,
        attempts: context.attempt,
        error: formatErrorChain(error),
      });
    } else {
      const subject =
        this.spec.resultMode === 'awaited' ? this.spec.name : `${this.spec.name} on ${inspectValue(record)}`;
      this.failure = {
        error: setCallNote(
          error,
          `${subject} failed after ${context.attempt} ${context.attempt === 1 ? 'attempt' : 'attempts'}.`,
        ),
      };
      this.close();
    }
    this.context.wake();
  }

  private get hasCapacity(): boolean {
    const { calls, retryTimers } = this;
    if (this.failure || this.isFull) return false;
    // A serial operator also waits until the preceding watermarks have been emitted.
    if (this.spec.isSerial && (!calls.isEmpty || retryTimers.size > 0 || !this.watermarks.isEmpty)) return false;
    return this.queuedCallCount < this.maxQueuedCalls && retryTimers.size < MAX_PENDING_RETRIES;
  }

  /**
   * Calls that complete immediately would wake the task for every few results. While input remains, a completed
   * call therefore starts the next call, and the results are buffered until no call completes immediately.
   */
  private get isCoalescing(): boolean {
    return (
      this.inputIndex < this.input.length &&
      this.output.length < this.coalesceLimit &&
      this.canCoalesce &&
      !this.isClosed
    );
  }

  private scheduleWake(): void {
    if (!this.isCoalescing) this.context.wake();
    else if (!this.isWakeScheduled) {
      this.isWakeScheduled = true;
      // The `nextTick` callback runs after the microtask queue is empty.
      process.nextTick(() => {
        this.isWakeScheduled = false;
        this.context.wake();
      });
    }
  }

  private acceptInput(): void {
    // Reentrancy guard: a call that completes synchronously invokes this method again.
    if (this.isAccepting) return;
    this.isAccepting = true;
    try {
      while (this.inputIndex < this.input.length && this.hasCapacity) this.acceptRecord(this.input[this.inputIndex++]);
    } finally {
      this.isAccepting = false;
    }
  }

  private acceptRecord(input: unknown): void {
    const { timing } = this.spec;
    const position = { time: timing ? timing.getTime(input as never) : 0, span: this.watermarks.registerRecord() };
    this.enqueueCall(timing?.unwrapRecord ? timing.unwrapRecord(input as never) : input, position, 1);
  }

  private enqueueCall(record: unknown, position: InputPosition, attempt: number): void {
    const call = new MapCall(this, record, position, attempt);
    this.calls.add(call);
    this.queuedCallCount++;
    call.requestPermit();
  }
}

export function createAsyncMapNode(input: PlanNode, spec: AsyncMapSpec, exchange?: ExchangeSpec): OperatorNode {
  return {
    kind: 'operator',
    name: spec.name,
    input,
    order: spec.isSerial ? 'preserved' : 'unspecified',
    exchange,
    resolvePolicy: spec.resolvePolicy,
    createOperator: (context) => new AsyncMapOperator(spec, context),
  };
}
