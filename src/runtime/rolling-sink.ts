/** A sink operator for checkpointed runs. Creates a separate writer for each non-empty checkpoint interval. */
import type { Page } from '../page/page.ts';
import type { Operator, PullResult } from '../plan/operator.ts';

export class RollingSink implements Operator {
  private writer: Operator | undefined;
  /** Operations to apply to `writer`, each when its `pull` returns `'ready'`. */
  private readonly pendingOperations: ((writer: Operator) => void)[] = [];
  private lastSegment: number | undefined;

  constructor(private readonly createWriter: () => Operator) {}

  push(records: unknown[], page?: Page): void {
    if (!this.writer) {
      this.writer = this.createWriter();
      if (this.lastSegment !== undefined) this.startSegment(this.lastSegment);
    }
    this.pendingOperations.push((writer) => writer.push(records, page));
  }

  startSegment(index: number): void {
    this.lastSegment = index;
    if (this.writer) this.pendingOperations.push((writer) => writer.startSegment?.(index));
  }

  advanceWatermark(time: number): void {
    if (time === Infinity) this.flush();
  }

  flush(): void {
    if (!this.writer) return;
    this.pendingOperations.push(
      (writer) => writer.advanceWatermark?.(Infinity),
      () => this.close(),
    );
  }

  pull(): PullResult<unknown> {
    while (this.writer) {
      const status = this.writer.pull();
      const operation = status === 'ready' && this.pendingOperations.shift();
      if (!operation) return status;
      operation(this.writer);
    }
    return 'ready';
  }

  close(): void {
    this.writer?.close?.();
    this.writer = undefined;
  }
}
