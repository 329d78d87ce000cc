/**
 * Limits one operator's calls on one thread. A call acquires its key permit, then a concurrency permit, then the rate
 * permit. The fixed order prevents deadlock.
 */
import type { Clock } from '../base/async/clock.ts';
import { Queue } from '../base/queue.ts';
import type { AllocatorMessage, CallLimiter, LimiterMessage, PermitLimits, PermitRequest } from '../plan/limits.ts';
import { getStartsPerPermit } from './rate-limited-semaphore.ts';
import { ReorderBuffer } from './reorder-buffer.ts';

interface Waiter {
  request: PermitRequest;
  state: 'keyed' | 'ready' | 'running' | 'released';
  requestId: number | undefined;
}

/** How long idle permits are retained, since more calls usually follow. */
const LINGER_MS = 10;
/** The time slice for starting calls. Without it, calls that finish immediately would starve the event loop. */
const SLICE_MS = 2;
/** Calls faster than this cost about as much as a clock read, so the clock is then read once per several calls. */
const FAST_CALL_MS = 0.01;
const MAX_UNTIMED_STARTS = 16;

export class LocalLimiter implements CallLimiter {
  private readonly clock: Clock;
  /** Whether no other thread shares the limits, in which case this limiter holds all permits from the start. */
  private readonly isStandalone: boolean;
  private readonly inbox = new ReorderBuffer<AllocatorMessage>();
  private readonly keyWaiters = new Map<number, Waiter>();
  private readonly readyWaiters = new Queue<Waiter>();
  private readyCount = 0;
  private runningCount = 0;
  private heldPermits = 0;
  private targetPermits = 0;
  private demand = 0;
  private peakDemand = 0;
  private rateRequest: { requestId: number; notBeforeMs?: number } | undefined;
  private nextRequestId = 0;
  private nextSequence = 0;
  private pendingMessage: LimiterMessage | undefined;
  private sliceEndsAtMs: number | undefined;
  private isSliceExpired = false;
  private lastClockReadMs = 0;
  private clockReadInterval = 1;
  private untimedStarts = 0;
  private isDispatching = false;
  private readonly timers = new Map<unknown, () => void>();

  constructor(
    private readonly limits: PermitLimits,
    { clock, isStandalone = false }: { clock: Clock; isStandalone?: boolean },
    private readonly sendMessage: (message: LimiterMessage) => void,
  ) {
    this.clock = clock;
    this.isStandalone = isStandalone;
    if (!isStandalone) return;
    this.heldPermits = Math.min(limits.perWorker, limits.global);
    this.targetPermits = this.heldPermits;
  }

  acquire(request: PermitRequest): void {
    const waiter: Waiter = { request, state: 'keyed', requestId: undefined };
    request.waiter = waiter;
    if (request.key === undefined) this.markReady(waiter);
    else {
      waiter.requestId = this.requestPermit(request.key);
      this.keyWaiters.set(waiter.requestId, waiter);
    }
    this.dispatchWaiters();
  }

  release(request: PermitRequest): void {
    const waiter = request.waiter as Waiter | undefined;
    if (!waiter) return;
    request.waiter = undefined;
    if (waiter.state === 'running') this.runningCount--;
    if (waiter.state === 'ready') this.readyCount--;
    waiter.state = 'released';
    if (waiter.requestId !== undefined) {
      this.keyWaiters.delete(waiter.requestId);
      this.cancelTimer(waiter);
      this.getPendingMessage().ends.push(waiter.requestId);
    }
    this.dispatchWaiters();
  }

  receive(message: AllocatorMessage): void {
    for (const { grantedCount, target, grants } of this.inbox.push(message)) {
      this.heldPermits += grantedCount;
      if (!this.isStandalone) this.targetPermits = target;
      for (const [requestId, notBeforeMs] of grants) {
        const waiter = this.keyWaiters.get(requestId);
        if (waiter) this.scheduleReady(waiter, notBeforeMs);
        else if (requestId === this.rateRequest?.requestId) this.rateRequest.notBeforeMs = notBeforeMs;
      }
    }
    this.dispatchWaiters();
  }

  close(): void {
    for (const timerKey of this.timers.keys()) this.cancelTimer(timerKey);
  }

  private scheduleReady(waiter: Waiter, notBeforeMs: number): void {
    const waitMs = notBeforeMs - this.clock.getTimeMs();
    if (waitMs > 0) this.scheduleTimer(waiter, waitMs, () => this.scheduleReady(waiter, notBeforeMs));
    else this.markReady(waiter);
  }

  private markReady(waiter: Waiter): void {
    waiter.state = 'ready';
    this.readyWaiters.push(waiter);
    this.readyCount++;
    this.peakDemand = Math.max(this.peakDemand, this.runningCount + this.readyCount);
  }

  private get canStart(): boolean {
    return this.readyCount > 0 && this.runningCount < Math.min(this.heldPermits, this.targetPermits);
  }

  /** Starts eligible calls and updates the allocator. A call's `start` may re-enter `acquire` or `release`. */
  private dispatchWaiters(): void {
    if (this.isDispatching) return;
    this.isDispatching = true;
    // Check the rate first: starting a time slice only to wait would wake the thread on every event loop iteration.
    while (this.canStart && this.isRateDue() && (this.isStandalone || this.hasSliceTime())) {
      if (this.rateRequest) this.startRateLimitedCalls(this.rateRequest.requestId);
      else this.startNextCall();
    }
    if (this.rateRequest && !this.canStart) this.releaseRatePermit();
    this.isDispatching = false;
    if (!this.isStandalone) this.rebalancePermits();
  }

  private rebalancePermits(): void {
    const surplus = this.heldPermits - Math.max(this.runningCount, this.targetPermits);
    if (surplus > 0) {
      this.heldPermits -= surplus;
      this.getPendingMessage().returnedCount += surplus;
    }
    const currentDemand = Math.min(this.runningCount + this.readyCount, this.limits.perWorker, this.limits.global);
    if (currentDemand > this.demand) this.setDemand(currentDemand);
    else if (currentDemand < this.demand && !this.timers.has('linger')) this.scheduleDemandDecrease();
  }

  private hasSliceTime(): boolean {
    if (this.isSliceExpired) return false;
    if (this.sliceEndsAtMs !== undefined && ++this.untimedStarts < this.clockReadInterval) return true;
    const nowMs = this.clock.getTimeMs();
    const areCallsFast = nowMs - this.lastClockReadMs < this.clockReadInterval * FAST_CALL_MS;
    this.clockReadInterval = areCallsFast ? Math.min(2 * this.clockReadInterval, MAX_UNTIMED_STARTS) : 1;
    this.lastClockReadMs = nowMs;
    this.untimedStarts = 0;
    if (this.sliceEndsAtMs !== undefined) {
      this.isSliceExpired = nowMs >= this.sliceEndsAtMs;
      return !this.isSliceExpired;
    }
    this.sliceEndsAtMs = nowMs + SLICE_MS;
    this.scheduleTimer('slice', 0, () => {
      this.sliceEndsAtMs = undefined;
      this.isSliceExpired = false;
    });
    return true;
  }

  private startNextCall(): void {
    let waiter = this.readyWaiters.shift() as Waiter;
    while (waiter.state !== 'ready') waiter = this.readyWaiters.shift() as Waiter;
    waiter.state = 'running';
    this.readyCount--;
    this.runningCount++;
    if (waiter.requestId !== undefined && this.limits.keyIntervalMs > 0)
      this.getPendingMessage().starts.push([waiter.requestId, this.clock.getTimeMs(), 1]);
    waiter.request.start();
  }

  private isRateDue(): boolean {
    if (this.limits.intervalMs === 0) return true;
    this.rateRequest ??= { requestId: this.requestPermit(null) };
    const { notBeforeMs } = this.rateRequest;
    if (notBeforeMs === undefined) return false;
    const waitMs = notBeforeMs - this.clock.getTimeMs();
    if (waitMs > 0 && !this.timers.has('rate')) this.scheduleTimer('rate', waitMs, () => {});
    return waitMs <= 0;
  }

  private startRateLimitedCalls(requestId: number): void {
    let startedAtMs = 0;
    let startCount = 0;
    for (; startCount < getStartsPerPermit(this.limits) && this.canStart; startCount++) {
      startedAtMs = this.clock.getTimeMs();
      this.startNextCall();
    }
    this.getPendingMessage().starts.push([requestId, startedAtMs, startCount]);
    this.releaseRatePermit();
  }

  private releaseRatePermit(): void {
    if (this.rateRequest) this.getPendingMessage().ends.push(this.rateRequest.requestId);
    this.rateRequest = undefined;
    this.cancelTimer('rate');
  }

  private scheduleDemandDecrease(): void {
    this.peakDemand = this.runningCount + this.readyCount;
    this.scheduleTimer('linger', LINGER_MS, () => {
      if (this.peakDemand < this.demand) this.setDemand(this.peakDemand);
    });
  }

  private setDemand(demand: number): void {
    this.demand = demand;
    this.getPendingMessage().demand = demand;
  }

  private requestPermit(key: string | null): number {
    this.getPendingMessage().requests.push([this.nextRequestId, key]);
    return this.nextRequestId++;
  }

  /** Returns the message that is sent to the allocator on the next event loop iteration, creating it if needed. */
  private getPendingMessage(): LimiterMessage {
    if (this.pendingMessage) return this.pendingMessage;
    const message = {
      sequence: this.nextSequence++,
      demand: this.demand,
      returnedCount: 0,
      requests: [],
      starts: [],
      ends: [],
    };
    this.pendingMessage = message;
    this.scheduleTimer('send', 0, () => {
      this.pendingMessage = undefined;
      this.sendMessage(message);
    });
    return message;
  }

  private scheduleTimer(timerKey: unknown, delayMs: number, callback: () => void): void {
    const onTimeout = () => {
      this.timers.delete(timerKey);
      callback();
      this.dispatchWaiters();
    };
    this.timers.set(timerKey, this.clock.setTimer(delayMs, onTimeout));
  }

  private cancelTimer(timerKey: unknown): void {
    this.timers.get(timerKey)?.();
    this.timers.delete(timerKey);
  }
}
