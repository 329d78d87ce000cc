/**
 * A cluster-wide FIFO semaphore for one key or for the rate limit. If `gapMs` > 0, it admits one request at a time and
 * measures the gap from that request's actual start, so a delayed worker cannot cause a burst.
 */
import type { PermitLimits } from '../plan/limits.ts';

/** Widens the gap between starts by 2%, so that network jitter does not exceed the called service's rate limit. */
const GAP_MARGIN = 1.02;
/** The minimum time that a rate permit covers, to amortise the messages that transfer it. */
const MIN_PERMIT_MS = 4;

/** Returns the number of starts that one rate permit allows. Above 250 per second, calls start in small batches. */
export const getStartsPerPermit = ({ intervalMs }: PermitLimits): number => Math.ceil(MIN_PERMIT_MS / intervalMs);

export class RateLimitedSemaphore<Request> {
  notBeforeMs: number;
  private readonly waiting = new Set<Request>();
  private readonly admitted = new Set<Request>();
  private starting: Request | undefined;

  constructor(
    private readonly limit: number,
    private readonly gapMs: number,
    previousStartMs: number,
  ) {
    this.notBeforeMs = previousStartMs + gapMs * GAP_MARGIN;
  }

  isIdle(nowMs: number): boolean {
    return this.waiting.size === 0 && this.admitted.size === 0 && this.notBeforeMs <= nowMs;
  }

  enqueue(request: Request): void {
    this.waiting.add(request);
  }

  recordStart(request: Request, startedAtMs: number, startCount: number): void {
    if (request !== this.starting) return;
    this.starting = undefined;
    this.notBeforeMs = Math.max(this.notBeforeMs, startedAtMs + startCount * this.gapMs * GAP_MARGIN);
  }

  release(request: Request): void {
    this.waiting.delete(request);
    this.admitted.delete(request);
    if (request === this.starting) this.starting = undefined;
  }

  /** Admits and returns the requests that may start, no earlier than `notBeforeMs`. */
  admitWaiting(): Request[] {
    const admitted: Request[] = [];
    for (const request of this.waiting) {
      if (this.admitted.size >= this.limit || this.starting !== undefined) break;
      this.waiting.delete(request);
      this.admitted.add(request);
      if (this.gapMs > 0) this.starting = request;
      admitted.push(request);
    }
    return admitted;
  }
}
