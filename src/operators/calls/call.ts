/**
 * One attempt to call a user's async function, with its limiter permit, timeout and `ctx`. The permit is held until the
 * function settles, even if the result will be discarded.
 */
import { format } from 'node:util';
import { setLongTimeout } from '../../base/async/timer.ts';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { createDurationType, parseValue } from '../../base/settings/setting-types.ts';
import { type Duration, formatDuration } from '../../base/settings/units.ts';
import { KeyList } from '../../page/key-list.ts';
import type { CallHost, CallPolicy, PermitRequest, PolicySource } from '../../plan/limits.ts';

export interface CallSpec {
  name: string;
  resolvePolicy(source: PolicySource): CallPolicy;
  getKey?(record: never): unknown;
  getRetryInterval?(error: unknown, attempt: number): Duration | false;
}

/** The `ctx` argument of a user function. */
export class Context {
  #controller: AbortController | undefined;

  constructor(
    /** The attempt number, starting at 1. */
    readonly attempt: number,
    /** A fencing token that increases with each attempt at the same work, so a service can reject stale attempts. */
    readonly epoch: number,
    /** The worker index, starting at 0. */
    readonly worker: number,
  ) {}

  /** Aborts on timeout or cancellation. Created lazily, because most calls never read it. */
  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    return this.#controller.signal;
  }

  /** Writes a line to the run's log, like `console.log`. */
  get log(): (...values: unknown[]) => void {
    return (...values) => this.write(format(...values));
  }

  protected write(line: string): void {
    console.error(`[worker ${this.worker}] ${line}`);
  }

  static abort(context: Context, reason?: unknown): void {
    context.#controller ??= new AbortController();
    context.#controller.abort(reason);
  }
}

/** Encodes `key` as a string. Two strings are equal if and only if their keys are equal. */
export function encodeKeyAsText(key: unknown, operatorName: string): string {
  const list = new KeyList(operatorName);
  list.add(key);
  return Buffer.from(list.words.buffer, 0, 4 * list.starts[1]).toString('base64');
}

export abstract class Call<C extends Context = Context> implements PermitRequest {
  key: string | undefined = undefined;
  waiter: unknown = undefined;
  hasStarted = false;
  /** The timeout or stop error. If set, the call's result is discarded. */
  protected interruption: { error: unknown } | undefined = undefined;
  private state: 'waiting' | 'running' | 'ended' = 'waiting';
  private deadlineMs = Infinity;
  private cancelTimer: (() => void) | undefined = undefined;

  constructor(
    protected readonly spec: CallSpec,
    protected readonly host: CallHost,
    readonly id: number,
    readonly record: unknown,
    readonly context: C,
  ) {}

  /** Calls the user function. Must call `markSucceeded` or `markFailed`, synchronously or asynchronously. */
  protected abstract invokeCallback(): void;
  protected abstract onSuccess(value: unknown): void;
  /** If `retryInMs` is `undefined`, the call is not retried. */
  protected abstract onFailure(error: unknown, retryInMs: number | undefined): void;

  requestPermit(): void {
    try {
      if (this.spec.getKey)
        this.key = encodeKeyAsText(this.spec.getKey(this.record as never), `${this.spec.name}'s perKey`);
    } catch (error) {
      this.state = 'ended';
      this.onFailure(error, undefined);
      return;
    }
    this.host.limiter.acquire(this);
  }

  start(): void {
    const { timeoutMs } = this.host.policy;
    this.state = 'running';
    this.hasStarted = true;
    if (timeoutMs < Infinity) {
      this.deadlineMs = performance.now() + timeoutMs;
      this.cancelTimer = setLongTimeout(timeoutMs, () => this.handleTimeout());
      this.host.reportCallPhase(this.id, 'began', inspectValue(this.record));
    }
    try {
      this.invokeCallback();
    } catch (error) {
      this.markFailed(error);
    }
    if (timeoutMs < Infinity) this.host.reportCallPhase(this.id, 'yielded');
  }

  /** Returns true if the call was queued and is now cancelled. For a running call, only aborts its signal. */
  cancel(): boolean {
    if (this.state === 'running') Context.abort(this.context);
    if (this.state !== 'waiting') return false;
    this.state = 'ended';
    this.host.limiter.release(this);
    return true;
  }

  protected markSucceeded(value?: unknown): void {
    if (!this.markEnded()) return;
    if (this.interruption) this.handleFailure(this.interruption.error);
    else this.onSuccess(value);
    this.host.limiter.release(this);
  }

  protected markFailed(error: unknown): void {
    if (!this.markEnded()) return;
    this.handleFailure(this.interruption ? this.interruption.error : error);
    this.host.limiter.release(this);
  }

  private markEnded(): boolean {
    if (this.state !== 'running') return false;
    this.state = 'ended';
    if (!this.cancelTimer) return true;
    // Synchronous code blocks the timer callback, so check the deadline explicitly.
    if (performance.now() > this.deadlineMs) this.interruption ??= { error: createTimeoutError(this.host.policy) };
    this.cancelTimer();
    this.host.reportCallPhase(this.id, 'ended');
    return true;
  }

  private handleTimeout(): void {
    this.interruption = { error: createTimeoutError(this.host.policy) };
    this.startAbortTimeout();
    Context.abort(this.context, this.interruption.error);
  }

  /** Reports the call as unresponsive if it is still running `gracePeriodMs` after its signal was aborted. */
  protected startAbortTimeout(): void {
    this.cancelTimer?.();
    this.cancelTimer = setLongTimeout(this.host.gracePeriodMs, () =>
      this.host.onUnresponsiveCall(this.id, inspectValue(this.record)),
    );
  }

  private handleFailure(error: unknown): void {
    const { retries, retryDelayMs } = this.host.policy;
    const { attempt } = this.context;
    let retryInMs: number | undefined;
    let cause = error;
    try {
      const interval =
        attempt > retries
          ? false
          : this.spec.getRetryInterval
            ? this.spec.getRetryInterval(error, attempt)
            : retryDelayMs;
      if (interval !== false)
        retryInMs = parseValue(createDurationType(), interval, 'The return value of retryInterval');
    } catch (intervalError) {
      cause = intervalError;
    }
    this.onFailure(cause, retryInMs);
  }
}

const createTimeoutError = ({ name, timeoutMs }: CallPolicy) =>
  new MillraceError('TIMEOUT', `A call of ${name} timed out after ${formatDuration(timeoutMs)}.`, {
    hint: 'Increase the timeout option, or set the retries option.',
  });
