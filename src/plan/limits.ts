/** Limits on an operator's calls, and the messages between a local limiter and the permit allocator. */
import type { Settings } from '../base/settings/settings.ts';

/** A limit of Infinity or an interval of 0 means unlimited. */
export interface PermitLimits {
  perWorker: number;
  global: number;
  /** The minimum interval between call starts. */
  intervalMs: number;
  keyLimit: number;
  keyIntervalMs: number;
}

/** Additional calls that may queue under a per-key limit, so that a hot key does not block other keys. */
export const KEY_LOOKAHEAD = 1000;

export interface CallPolicy extends PermitLimits {
  name: string;
  retries: number;
  /** A `retryInterval` function overrides this delay, except after a call that was killed. */
  retryDelayMs: number;
  timeoutMs: number;
  /** A permanently failed call is written to the rejects file, and the run continues. */
  rejectsFailures: boolean;
}

export interface PolicySource {
  settings: Settings;
  /** The names of the explicitly set settings. */
  explicitSettingNames: readonly string[];
}

/** A request to enter a global FIFO queue: the queue of `key`, or the rate limit's queue if `key` is `null`. */
export type QueueRequest = [requestId: number, key: string | null];

export interface LimiterMessage {
  sequence: number;
  /** The number of permits that the limiter could use. */
  demand: number;
  returnedCount: number;
  requests: QueueRequest[];
  starts: [requestId: number, atMs: number, count: number][];
  ends: number[];
}

export interface AllocatorMessage {
  sequence: number;
  grantedCount: number;
  /** The limiter returns permits in excess of this count as its calls end. */
  target: number;
  grants: [requestId: number, notBeforeMs: number][];
}

/** A call that is waiting for a permit. */
export interface PermitRequest {
  readonly key: string | undefined;
  /** The limiter's internal state for this request, stored here to avoid a map lookup per call. */
  waiter?: unknown;
  start(): void;
}

/** Each call acquires a permit before it starts, and holds the permit until `release`. */
export interface CallLimiter {
  acquire(request: PermitRequest): void;
  /** Called after the call has ended, or to cancel a request that has not started. */
  release(request: PermitRequest): void;
}

/** Per-thread services for one operator's calls. */
export interface CallHost {
  policy: CallPolicy;
  limiter: CallLimiter;
  worker: number;
  /** How long a call may keep running after its abort signal fires. */
  gracePeriodMs: number;
  /** Lets another thread detect a call that blocks this thread's event loop beyond the call's timeout. */
  reportCallPhase(callId: number, phase: 'began' | 'yielded' | 'ended', description?: string): void;
  /** Reports a call that ignored its abort signal and can be stopped only by killing it. */
  onUnresponsiveCall(callId: number, description: string): void;
}

/** The rejects file entry for a permanently failed call. */
export interface RejectedRecord {
  operator: string;
  label?: string;
  record: unknown;
  attempts: number;
  error: string;
}

/** The rejects file entry for an input record that could not be parsed. */
export interface RejectedLine {
  operator: string;
  file: string;
  line: number;
  cause: string;
  hint?: string;
  text: string;
}

/** Epochs reserved per execution, so that a worker can assign increasing epochs to call retries locally. */
export const EPOCHS_PER_EXECUTION = 2 ** 12;
