/** In-process sources: ranges, arrays, iterables and Observables. */

import type { Subscribable, Unsubscribable } from 'rxjs';
import { AdaptiveBatchSizer, BATCH_RECORDS } from '../base/adaptive-batch-sizer.ts';
import { createDeferred, type Deferred } from '../base/async/deferred.ts';
import { computeDigest } from '../base/digest.ts';
import { MillraceError } from '../base/errors/errors.ts';
import { createHeapGuard } from '../base/heap-guard.ts';
import { estimateBytes } from '../base/memory.ts';
import { findUnportable } from '../page/portable.ts';
import type { ListContext, Reader, Source } from '../plan/node.ts';

const SPLITS_PER_TASK = 4;
const MAX_SPLIT_RECORDS = 2 ** 18;

function getSplitSize(recordCount: number, { parallelism, tuning }: ListContext): number {
  return (
    tuning.splitSize ??
    Math.max(1, Math.min(MAX_SPLIT_RECORDS, Math.ceil(recordCount / (parallelism * SPLITS_PER_TASK))))
  );
}

/** Creates a reader for the index range `split`. `getRecords` produces the records for a subrange. */
function createIndexedReader<T>(
  split: { from: number; to: number },
  getRecords: (from: number, to: number) => T[],
): Reader<T> {
  let nextIndex = split.from;
  return {
    read() {
      const from = nextIndex;
      nextIndex = Math.min(split.to, from + BATCH_RECORDS);
      return from < nextIndex ? getRecords(from, nextIndex) : 'end';
    },
    getPosition: () => nextIndex,
  };
}

const getSplitBounds = (split: number, size: number, recordCount: number, position: unknown) => ({
  from: (position as number | undefined) ?? split * size,
  to: Math.min(recordCount, (split + 1) * size),
});

export function createRangeSource(start: number, recordCount: number): Source<number, number> {
  const createNumbers = (from: number, to: number) => {
    const batch = new Array<number>(to - from);
    for (let i = 0; i < batch.length; i++) batch[i] = start + from + i;
    return batch;
  };
  return {
    isReplayable: true,
    listSplits(context) {
      const size = getSplitSize(recordCount, context);
      return {
        splits: Math.ceil(recordCount / size),
        bytes: recordCount < Infinity ? 8 * recordCount : undefined,
        details: size,
      };
    },
    open: (size, split, { position }) =>
      createIndexedReader(getSplitBounds(split, size, recordCount, position), createNumbers),
  };
}

/**
 * Each executor builds its own copy of `records`, and the copies may differ. All tasks therefore read the driver's
 * array. If that array is not serializable, a single task reads its local copy.
 */
export function createArraySource<T>(records: readonly T[]): Source<T, { size: number; shared?: readonly T[] }> {
  return {
    isReplayable: true,
    listSplits(context) {
      const bytes = estimateBytes(records);
      if (context.parallelism === 1 || findUnportable(records))
        return { splits: 1, bytes, details: { size: Number.MAX_SAFE_INTEGER } };
      const size = getSplitSize(records.length, context);
      return { splits: Math.ceil(records.length / size), bytes, details: { size, shared: records } };
    },
    getFingerprint: () => [`an array of ${records.length} records with digest ${computeDigest(records).join('')}`],
    open: ({ size, shared = records }, split, { position }) =>
      createIndexedReader(getSplitBounds(split, size, shared.length, position), (from, to) => shared.slice(from, to)),
  };
}

/** Buffers a producer's records until they are read. Records queued before an error are delivered first. */
class RecordQueue<T> {
  records: T[] = [];
  private termination: { error: unknown } | 'end' | undefined;
  private readable: Deferred<void> | undefined;

  push(record: T): void {
    this.records.push(record);
    this.readable?.resolve();
  }

  end(termination: { error: unknown } | 'end'): void {
    this.termination ??= termination;
    this.readable?.resolve();
  }

  get hasEnded(): boolean {
    return this.termination !== undefined;
  }

  read(): T[] | 'end' | Promise<T[] | 'end'> {
    this.readable = undefined;
    if (this.records.length > 0) return this.records.splice(0);
    if (this.termination === 'end') return 'end';
    if (this.termination) throw this.termination.error;
    this.readable = createDeferred();
    return this.readable.promise.then(() => this.read());
  }
}

const createSingleSplitSource = <T>(openReader: () => Reader<T>): Source<T, undefined> => ({
  isReplayable: false,
  listSplits: () => ({ splits: 1, details: undefined }),
  open: openReader,
});

export function createIterableReader<T>(iterable: Iterable<T>): Reader<T> {
  const iterator = iterable[Symbol.iterator]();
  const queue = new RecordQueue<T>();
  const batchSizer = new AdaptiveBatchSizer();
  return {
    read() {
      const startedMs = performance.now();
      try {
        while (!queue.hasEnded && queue.records.length < batchSizer.size) {
          const next = iterator.next();
          if (next.done) queue.end('end');
          else queue.push(next.value);
        }
      } catch (error) {
        queue.end({ error });
      }
      batchSizer.adjustSize(queue.records, startedMs);
      return queue.read();
    },
    close: () => void iterator.return?.(),
  };
}

export function createAsyncIterableReader<T>(iterable: AsyncIterable<T>): Reader<T> {
  const iterator = iterable[Symbol.asyncIterator]();
  const queue = new RecordQueue<T>();
  const batchSizer = new AdaptiveBatchSizer();
  let pendingFill: Promise<void> | undefined;
  const fillQueue = async () => {
    const startedMs = performance.now();
    try {
      while (!queue.hasEnded && queue.records.length < batchSizer.size) {
        const next = await iterator.next();
        if (next.done) queue.end('end');
        else queue.push(next.value);
      }
    } catch (error) {
      queue.end({ error });
    }
    batchSizer.adjustSize(queue.records, startedMs);
    pendingFill = undefined;
  };
  return {
    async read() {
      if (queue.records.length === 0 && !queue.hasEnded) {
        pendingFill ??= fillQueue();
        // A fast iterator fills the batch first. `setImmediate` keeps a slow iterator from delaying a partial batch.
        await Promise.race([pendingFill, new Promise(setImmediate)]);
      }
      return queue.read();
    },
    close() {
      queue.end('end');
      // Destroy a stream first: its iterator's `return` waits for the pending read, which may never settle.
      (iterable as { destroy?(): void }).destroy?.();
      Promise.resolve(iterator.return?.()).catch(() => {});
    },
  };
}

export function createObservableReader<T>(observable: Subscribable<T>): Reader<T> {
  const queue = new RecordQueue<T>();
  const isHeapFull = createHeapGuard();
  const subscription: Unsubscribable = observable.subscribe({
    next(record) {
      if (queue.hasEnded) return;
      queue.push(record);
      if (queue.records.length % BATCH_RECORDS !== 0 || !isHeapFull()) return;
      queue.records = [];
      const hint =
        'An Observable does not support backpressure. Pass from() an iterable, an async iterable or a Readable.';
      queue.end({
        error: new MillraceError(
          'FOREIGN_OPERATOR',
          'The Observable passed to from() emits faster than the job can consume, and the heap is nearly full.',
          { hint },
        ),
      });
    },
    error: (error) => queue.end({ error }),
    complete: () => queue.end('end'),
  });
  return { read: () => queue.read(), close: () => subscription.unsubscribe() };
}

export const createIterableSource = <T>(iterable: Iterable<T>) =>
  createSingleSplitSource(() => createIterableReader(iterable));
export const createAsyncIterableSource = <T>(iterable: AsyncIterable<T>) =>
  createSingleSplitSource(() => createAsyncIterableReader(iterable));

export function createObservableSource<T>(observable: Subscribable<T>): Source<T, undefined> {
  const openReader = () => createObservableReader(observable);
  return { ...createSingleSplitSource(openReader), openEagerly: openReader };
}
