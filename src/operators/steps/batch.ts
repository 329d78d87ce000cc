import { setLongTimeout } from '../../base/async/timer.ts';
import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import type { Operator, OperatorContext, PullResult, Watermark } from '../../plan/operator.ts';

class Batcher implements Operator<unknown, unknown[]> {
  readonly defersWatermarks = true;
  private currentBatch: unknown[] = [];
  private completedBatches: unknown[][] = [];
  /** Delayed until `currentBatch` is emitted. Flushing at every watermark would produce mostly partial batches. */
  private pendingWatermark: Watermark | undefined;
  private readyWatermark: Watermark | undefined;
  private cancelTimer: (() => void) | undefined;

  constructor(
    private readonly size: number,
    private readonly maxWaitMs: number | undefined,
    private readonly context: OperatorContext,
  ) {}

  push(records: unknown[]): void {
    for (const record of records) if (this.currentBatch.push(record) === this.size) this.flush();
    if (this.maxWaitMs === undefined || this.currentBatch.length === 0) return;
    this.cancelTimer ??= setLongTimeout(this.maxWaitMs, () => {
      this.flush();
      this.context.wake();
    });
  }

  pull(): PullResult<unknown[]> {
    if (this.completedBatches.length > 0) return this.completedBatches.splice(0);
    const { readyWatermark } = this;
    this.readyWatermark = undefined;
    return readyWatermark ?? 'ready';
  }

  /** A batch must not span two segments, because another task processes the records between them. */
  startSegment(): void {
    this.flush();
  }

  advanceWatermark(time: number): void {
    if (time < Infinity) this.pendingWatermark = { kind: 'watermark', time };
    if (time === Infinity || this.currentBatch.length === 0) this.flush();
  }

  flush(): void {
    if (this.currentBatch.length > 0) this.completedBatches.push(this.currentBatch);
    this.currentBatch = [];
    this.readyWatermark = this.pendingWatermark ?? this.readyWatermark;
    this.pendingWatermark = undefined;
    this.close();
  }

  /** Drops the open batch, as RxJS's `bufferCount` does after an error. */
  close(): void {
    this.cancelTimer?.();
    this.cancelTimer = undefined;
  }
}

export function createBatchNode(input: PlanNode, size: number, maxWaitMs: number | undefined): OperatorNode {
  return {
    kind: 'operator',
    name: `batch(${size})`,
    input,
    order: 'preserved',
    createOperator: (context) => new Batcher(size, maxWaitMs, context),
  };
}
