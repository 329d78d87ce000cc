/**
 * Retries an operation after transient errors. The limits and the backoff count consecutive failures, so an operation
 * that calls `reset` whenever it makes progress can continue through any number of separate outages.
 */
import { setTimeout as sleep } from 'node:timers/promises';

export interface RetryOptions {
  /** Any other error is rethrown unchanged. By default, every error is retryable. */
  isRetryable?(error: unknown): boolean;
  /** The delay after the `failureCount`th consecutive failure, counted from 1. */
  getDelayMs(failureCount: number): number;
  /** Includes the first attempt. */
  maxAttempts?: number;
  /** Measured from the first consecutive failure, and checked only at a failure: it never interrupts an attempt. */
  timeoutMs?: number;
  /** The clock of `timeoutMs`. */
  getTimeMs?(): number;
  /** The error to throw at `maxAttempts` or `timeoutMs`, instead of `lastError`. */
  createLimitError?(lastError: unknown): unknown;
  /** Awaited before each delay. */
  onRetry?(error: unknown, failureCount: number): unknown;
}

/** A `getDelayMs` that doubles from `firstDelayMs` up to `maxDelayMs`. */
export const createExponentialBackoff =
  (firstDelayMs: number, maxDelayMs = Infinity) =>
  (failureCount: number): number =>
    Math.min(maxDelayMs, firstDelayMs * 2 ** (failureCount - 1));

/** Between 0.5 and 1.5 times `delayMs`, so that clients that failed together do not retry together. */
export const addJitter = (delayMs: number): number => delayMs * (0.5 + Math.random());

/** Operations that share a `Retrier` share its failure count and its timeout. */
export class Retrier {
  private failureCount = 0;
  private firstFailureMs = 0;

  constructor(private readonly options: RetryOptions) {}

  /** Calls `operation` until it succeeds. `attempt` counts from 1. `signal` aborts only the delays, with an `AbortError`. */
  async run<T>(operation: (attempt: number) => Promise<T>, signal?: AbortSignal): Promise<T> {
    for (let attempt = 1; ; attempt++) {
      try {
        const result = await operation(attempt);
        this.reset();
        return result;
      } catch (error) {
        await this.waitBeforeRetry(error, signal);
      }
    }
  }

  /** Restarts the backoff, `maxAttempts` and `timeoutMs`. */
  reset(): void {
    this.failureCount = 0;
  }

  /** Counts `error` as a failure, and either throws or waits for the next attempt. For generators, which cannot use `run`. */
  async waitBeforeRetry(error: unknown, signal?: AbortSignal): Promise<void> {
    const { isRetryable, getDelayMs, createLimitError, onRetry } = this.options;
    const { maxAttempts = Infinity, timeoutMs = Infinity, getTimeMs = () => performance.now() } = this.options;
    if (isRetryable && !isRetryable(error)) throw error;
    const failureCount = ++this.failureCount;
    const failureMs = getTimeMs();
    if (failureCount === 1) this.firstFailureMs = failureMs;
    if (failureCount >= maxAttempts || failureMs - this.firstFailureMs >= timeoutMs)
      throw createLimitError ? createLimitError(error) : error;
    await onRetry?.(error, failureCount);
    await sleep(getDelayMs(failureCount), undefined, { signal });
  }
}
