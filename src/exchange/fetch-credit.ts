/**
 * Credit-based flow control for one client. Buffered plus reserved bytes never exceed `limitBytes`, even with a slow
 * consumer. Producers with data are served in FIFO order, and idle producers hold no credit.
 */
import type { FetchSlots } from './fetch-slots.ts';
import type { Backlog, ExchangeStats } from './protocol.ts';

export interface CreditOptions {
  limitBytes: number;
  maxResponseBytes: number;
  multiplier: number;
  slots: FetchSlots;
  stats: ExchangeStats;
}

export interface CreditRequest {
  backlog: Backlog;
  isRemote: boolean;
  /** Whether the consumer can accept this producer's next frame now. */
  isEligible(): boolean;
  /** Called once, with the bytes reserved for the fetch. */
  onGranted(allowance: number): void;
}

/** The weight of the latest response in the moving average `meanResponseBytes`. */
const MEAN_WEIGHT = 0.25;

export class FetchCredit {
  /** Bytes received and not yet processed. */
  bufferedBytes = 0;
  private reservedBytes = 0;
  private activeFetchCount = 0;
  private meanResponseBytes: number;
  private readonly pendingRequests = new Set<CreditRequest>();

  constructor(private readonly options: CreditOptions) {
    this.meanResponseBytes = Math.min(options.maxResponseBytes, options.limitBytes);
  }

  requestCredit(request: CreditRequest): void {
    this.pendingRequests.add(request);
    this.grantCredit();
  }

  /** Records that `bytes` of an allowance arrived. If `isBuffered`, they stay counted until `markProcessed`. */
  markReceived(bytes: number, isBuffered: boolean): void {
    this.reservedBytes -= bytes;
    if (isBuffered) this.bufferedBytes += bytes;
  }

  markProcessed(bytes: number): void {
    this.bufferedBytes -= bytes;
    this.grantCredit();
  }

  finishFetch({ isRemote }: CreditRequest, allowance: number, receivedBytes: number): void {
    this.reservedBytes -= allowance - receivedBytes;
    this.activeFetchCount--;
    if (receivedBytes > 0) this.meanResponseBytes += MEAN_WEIGHT * (receivedBytes - this.meanResponseBytes);
    if (isRemote) this.options.slots.release();
    this.grantCredit();
  }

  close(): void {
    this.pendingRequests.clear();
  }

  readonly grantCredit = (): void => {
    const { limitBytes, multiplier, slots, stats } = this.options;
    const eligible = [...this.pendingRequests].filter((request) => request.isEligible());
    const freeBytes = limitBytes - this.bufferedBytes;
    const maxFetchCount = Math.max(1, Math.floor((multiplier * freeBytes) / this.meanResponseBytes));
    const fairShareBytes = Math.floor(freeBytes / Math.min(maxFetchCount, this.activeFetchCount + eligible.length));
    for (const request of eligible) {
      const availableBytes = freeBytes - this.reservedBytes;
      // The oldest request blocks the queue until it fits. Otherwise smaller frames could starve it.
      if (this.activeFetchCount >= maxFetchCount || request.backlog.firstFrameBytes > availableBytes) return;
      if (request.isRemote && !slots.tryAcquire(this.grantCredit)) continue;
      const allowance = Math.max(
        request.backlog.firstFrameBytes,
        Math.min(this.getDesiredBytes(request), fairShareBytes, availableBytes),
      );
      this.pendingRequests.delete(request);
      this.activeFetchCount++;
      this.reservedBytes += allowance;
      stats.peakClientBytes = Math.max(stats.peakClientBytes, this.bufferedBytes + this.reservedBytes);
      request.onGranted(allowance);
    }
  };

  /** Returns twice the known backlog, because the producer may add frames before the request arrives. */
  private getDesiredBytes({ backlog }: CreditRequest): number {
    return 2 * backlog.bytes;
  }
}
