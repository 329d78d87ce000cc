/** Sink operator for an external service. At most one write is in flight while the next batch is produced. */
import { resource } from '../base/async/resources.ts';
import type { Operator, OperatorContext, Status } from '../plan/operator.ts';

/** Calls are serialized: each starts after the previous call has settled. Only `abort` may overlap another call. */
export interface AsyncWriter<T> {
  open(): unknown;
  write(records: T[], segment: number): unknown;
  /** Returns the task's commit message. */
  finish(): unknown;
  /** Called if the task closes without a commit message. `idle` resolves when the in-flight call has settled. */
  abort(idle: Promise<void>): Promise<void>;
}

export class AsyncWriterOperator<T> implements Operator<T, never> {
  private idle = Promise.resolve();
  private pendingCallCount = 0;
  private currentSegment = 0;
  private state: 'writing' | 'finishing' | 'finished' | 'closed' = 'writing';
  private commitMessage: unknown;
  private failure: { error: unknown } | undefined;

  constructor(
    private readonly writer: AsyncWriter<T>,
    private readonly context: OperatorContext,
  ) {
    this.enqueueCall(() => writer.open());
  }

  startSegment(index: number): void {
    this.currentSegment = index;
  }

  push(records: T[]): void {
    const segment = this.currentSegment;
    this.context.run.countOutputRecords(records.length);
    this.enqueueCall(() => this.writer.write(records, segment));
  }

  advanceWatermark(time: number): void {
    if (time !== Infinity) return;
    this.state = 'finishing';
    this.enqueueCall(async () => {
      this.commitMessage = await this.writer.finish();
    });
  }

  pull(): Status {
    if (this.failure) throw this.failure.error;
    if (this.pendingCallCount > (this.state === 'writing' ? 1 : 0)) return 'blocked';
    if (this.state === 'finishing') {
      this.state = 'finished';
      this.context.run.reportCommitMessage(this.commitMessage);
    }
    return 'ready';
  }

  close(): void {
    if (this.state === 'finished') return;
    this.state = 'closed';
    const abortPromise = this.writer.abort(this.idle);
    // Registered as a resource so that shutdown awaits `abortPromise` before closing the resources that `abort` uses.
    resource(() => abortPromise)();
  }

  private enqueueCall(call: () => unknown): void {
    this.pendingCallCount++;
    this.idle = this.idle.then(async () => {
      try {
        if (!this.failure && this.state !== 'closed') await call();
      } catch (error) {
        this.failure = { error };
      }
      this.pendingCallCount--;
      this.context.wake();
    });
  }
}
