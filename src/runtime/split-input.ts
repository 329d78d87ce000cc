/** Reads a source's splits sequentially, claiming each from the scheduler, which assigns them in ascending order. */
import { isInternalError } from '../base/errors/errors.ts';
import type { SourceProgress, SplitClaim } from '../plan/checkpoint.ts';
import type { Reader } from '../plan/node.ts';
import { type Element, END } from '../plan/operator.ts';
import type { Lag, TaskStats } from '../plan/stats.ts';
import type { Input } from './input.ts';

export interface SplitInputOptions {
  firstClaim: SplitClaim | undefined;
  claimSplit(): Promise<SplitClaim | undefined>;
  openReader(claim: SplitClaim): Reader;
  /** False for a single task, which preserves order without segment markers. */
  emitsSegments: boolean;
  tracksProgress: boolean;
  stats: TaskStats;
  wake(): void;
}

export class SplitInput implements Input {
  private claim: SplitClaim | undefined;
  private reader: Reader | undefined;
  private readonly completedSplits: number[] = [];
  private pendingBarrierId: number | undefined;
  /** The callback that the next `poll` runs after an awaited promise has settled. */
  private continuation: (() => Element | undefined) | undefined;
  private isWaiting = false;
  private isClosed = false;
  private lastBarrier: { id: number; reader: Reader | undefined; position: unknown } | undefined;

  constructor(private readonly options: SplitInputOptions) {
    this.continuation = () => this.startSplit(options.firstClaim);
  }

  poll(): Element | undefined {
    try {
      while (!this.isWaiting || this.isBarrierDue) {
        const element = this.isBarrierDue ? this.emitBarrier() : this.readNext();
        if (element) return element;
      }
      return undefined;
    } catch (error) {
      if (isInternalError(error)) throw error;
      return { kind: 'error', error };
    }
  }

  requestBarrier(id: number): void {
    this.pendingBarrierId = id;
  }

  /** Returns the progress as of the last emitted batch, excluding any read in progress. */
  getProgress(): SourceProgress {
    return { done: [...this.completedSplits], current: this.claim };
  }

  onCheckpointComplete(id: number): void {
    const { lastBarrier, reader } = this;
    if (lastBarrier?.id === id && lastBarrier.reader === reader) reader?.onCheckpointComplete?.(lastBarrier.position);
  }

  getLag(): Lag | undefined {
    return this.reader?.getLag?.();
  }

  close(): void {
    this.isClosed = true;
    this.isWaiting = true;
    this.options.wake = () => {};
    this.reader?.close?.();
    this.reader = undefined;
  }

  private get isBarrierDue(): boolean {
    return (
      this.pendingBarrierId !== undefined && !this.isClosed && (!this.reader || this.reader.getPosition !== undefined)
    );
  }

  private emitBarrier(): Element {
    const id = this.pendingBarrierId as number;
    this.pendingBarrierId = undefined;
    this.lastBarrier = { id, reader: this.reader, position: this.claim?.position };
    return { kind: 'barrier', id };
  }

  private recordPosition(): void {
    const { claim, reader } = this;
    if (this.options.tracksProgress && claim && reader?.getPosition)
      this.claim = { split: claim.split, position: reader.getPosition() };
  }

  private readNext(): Element | undefined {
    const { continuation } = this;
    this.continuation = undefined;
    if (continuation) return continuation();
    if (!this.reader) {
      this.reader = this.options.openReader(this.claim as SplitClaim);
      this.recordPosition();
    }
    const result = this.reader.read();
    return result instanceof Promise
      ? this.waitForPromise(result, (records) => this.handleReadResult(records))
      : this.handleReadResult(result);
  }

  private startSplit(claim: SplitClaim | undefined): Element | undefined {
    this.claim = claim;
    if (!claim) return END;
    return this.options.emitsSegments ? { kind: 'segment', index: claim.split } : undefined;
  }

  private handleReadResult(records: unknown[] | 'end'): Element | undefined {
    const { stats, tracksProgress, claimSplit } = this.options;
    if (records !== 'end') {
      stats.recordsIn += records.length;
      this.recordPosition();
      return { kind: 'batch', records };
    }
    this.reader?.close?.();
    this.reader = undefined;
    stats.completedSplitCount++;
    if (tracksProgress) this.completedSplits.push((this.claim as SplitClaim).split);
    this.claim = undefined;
    return this.waitForPromise(claimSplit(), (nextClaim) => this.startSplit(nextClaim));
  }

  private waitForPromise<T>(promise: Promise<T>, onResolved: (value: T) => Element | undefined): undefined {
    this.isWaiting = true;
    const setContinuation = (continuation: () => Element | undefined) => {
      this.continuation = continuation;
      this.isWaiting = false;
      this.options.wake();
    };
    promise.then(
      (value) => setContinuation(() => onResolved(value)),
      (error) =>
        setContinuation(() => {
          throw error;
        }),
    );
  }
}
