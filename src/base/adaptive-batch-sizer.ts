import { estimateBytes } from './memory.ts';
import { MB } from './settings/units.ts';

export const BATCH_RECORDS = 2048;
const TARGET_BATCH_BYTES = 2 * MB;
const TARGET_BATCH_MS = 8;

/**
 * Adapts the batch size to `TARGET_BATCH_MS` and `TARGET_BATCH_BYTES`. The size starts at 1, so that a slow function
 * still has low latency and a batch of large records still fits in memory.
 */
export class AdaptiveBatchSizer {
  size = 1;

  adjustSize(records: readonly unknown[], startedMs: number): void {
    const sizeByTime = (this.size * TARGET_BATCH_MS) / (performance.now() - startedMs + 0.001);
    const sizeByBytes =
      records.length === 0 ? Infinity : TARGET_BATCH_BYTES / estimateBytes(records[records.length - 1]);
    this.size = Math.max(1, Math.floor(Math.min(this.size * 4, sizeByTime, sizeByBytes, BATCH_RECORDS)));
  }
}
