/**
 * Runs one RxJS pipeline per group of records. A group's Observable is cold: every subscription receives all records.
 * A large group is read from pages in batches, and only while the output is being consumed.
 */
import { Observable, type ObservableInput, type Subscriber, from as toObservable, type Unsubscribable } from 'rxjs';
import { BATCH_RECORDS } from '../../base/adaptive-batch-sizer.ts';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { createHeapGuard, getOldGenerationLimitBytes } from '../../base/heap-guard.ts';
import { formatBytes } from '../../base/settings/units.ts';
import type { Key } from '../../page/key-words.ts';
import type { SpillableBuffer } from '../spill/spillable-buffer.ts';

export type KeyPipeline = (records: Observable<never>, key: never) => ObservableInput<unknown>;

export interface Group {
  key: Key;
  records: unknown[] | SpillableBuffer;
}

interface GroupReader {
  subscriber: Subscriber<unknown>;
  batches: Iterator<unknown>;
  key: Key;
  isHeapFull(): boolean;
}

function createHeapExhaustedError(key: Key): MillraceError {
  const message = `perKey's pipeline for the key ${inspectValue(key)} retains too many records: heap usage is near the limit of ${formatBytes(getOldGenerationLimitBytes())}.`;
  return new MillraceError('FOREIGN_OPERATOR', message, {
    hint: 'Aggregate the records incrementally with reduce or scan, use aggregateBy, or increase worker.memory.',
  });
}

/** The maximum number of pipelines that may concurrently wait for async work. */
const MAX_ACTIVE_PIPELINES = 256;

export class KeyPipelines {
  output: unknown[] = [];
  failure: { error: unknown } | undefined;
  private readonly subscriptions = new Set<Unsubscribable>();
  private readonly readers = new Set<GroupReader>();
  private activeBufferCount = 0;

  constructor(
    private readonly pipeline: KeyPipeline,
    private readonly wakeTask: () => void,
  ) {}

  get isIdle(): boolean {
    return this.subscriptions.size === 0;
  }

  get hasCapacity(): boolean {
    return (
      this.output.length < BATCH_RECORDS &&
      this.subscriptions.size < MAX_ACTIVE_PIPELINES &&
      this.activeBufferCount === 0 &&
      !this.failure
    );
  }

  startPipeline({ key, records }: Group): void {
    const isArray = Array.isArray(records);
    const source = isArray ? toObservable(records) : this.createBufferObservable(key, records);
    let subscription: Unsubscribable | undefined;
    if (!isArray) this.activeBufferCount++;
    const newSubscription = toObservable(this.pipeline(source as Observable<never>, key as never)).subscribe({
      next: (record) => {
        if (this.output.push(record) === 1) this.wakeTask();
      },
      error: (error) => {
        this.failure ??= { error };
        this.wakeTask();
      },
      complete: () => {
        if (subscription) this.subscriptions.delete(subscription);
        if (!isArray) {
          this.activeBufferCount--;
          records.close();
        }
        this.wakeTask();
      },
    });
    if (newSubscription.closed) return;
    subscription = newSubscription;
    this.subscriptions.add(newSubscription);
  }

  /** Emits the next batch to each reader of a large group. Returns false if there are no readers. */
  emitNextBatches(): boolean {
    const hasReaders = this.readers.size > 0;
    for (const { subscriber, batches, key, isHeapFull } of this.readers) {
      const { done, value } = batches.next();
      if (done) subscriber.complete();
      else for (const record of value as unknown[]) if (!subscriber.closed) subscriber.next(record);
      if (!done && isHeapFull()) throw createHeapExhaustedError(key);
    }
    return hasReaders;
  }

  close(): void {
    for (const subscription of this.subscriptions) subscription.unsubscribe();
  }

  private createBufferObservable(key: Key, buffer: SpillableBuffer): Observable<unknown> {
    return new Observable((subscriber) => {
      const reader = { subscriber, batches: buffer.read(), key, isHeapFull: createHeapGuard() };
      this.readers.add(reader);
      this.wakeTask();
      return () => this.readers.delete(reader);
    });
  }
}
