/** Delays each watermark until the calls for all preceding records have ended, without blocking later calls. */
import { IDLE_TIME } from '../../base/signal-aligner.ts';

/** The records between two watermarks. */
export interface WatermarkInterval {
  /** The number of records in the interval whose calls have not ended. */
  pendingCount: number;
}

export class PendingWatermarks {
  private current: WatermarkInterval = { pendingCount: 0 };
  private pending: { interval: WatermarkInterval; time: number }[] = [];

  get isEmpty(): boolean {
    return this.pending.length === 0;
  }

  registerRecord(): WatermarkInterval {
    this.current.pendingCount++;
    return this.current;
  }

  addWatermark(time: number): void {
    // Of consecutive completed intervals queued after a slow call, only the last watermark needs to be emitted.
    const { pending } = this;
    pending.push({ interval: this.current, time });
    this.pending = pending.filter(
      (entry, index) =>
        entry.interval.pendingCount > 0 ||
        (pending[index + 1]?.time ?? IDLE_TIME) === IDLE_TIME ||
        pending[index + 1].interval.pendingCount > 0,
    );
    this.current = { pendingCount: 0 };
  }

  takeReadyWatermark(): number | undefined {
    return this.pending[0]?.interval.pendingCount === 0 ? this.pending.shift()?.time : undefined;
  }
}
