/** User-defined source: `splits` lists the splits once, and `read` returns the records of one split. */
import { isObservable, type Observable } from 'rxjs';
import { computeDigest } from '../../base/digest.ts';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { assertPortable } from '../../page/portable.ts';
import type { Reader, Source } from '../../plan/node.ts';
import type { RunServices } from '../../plan/operator.ts';
import { createAsyncIterableReader, createIterableReader, createObservableReader } from '../memory-sources.ts';

/** Size estimate for a bounded source of unknown size. */
export const UNKNOWN_BYTES = 2 ** 53;

function createReader<T>(records: unknown): Reader<T> {
  if (isObservable(records)) return createObservableReader(records as Observable<T>);
  if (typeof records === 'object' && records !== null) {
    if (Symbol.asyncIterator in records) return createAsyncIterableReader(records as AsyncIterable<T>);
    if (Symbol.iterator in records) return createIterableReader(records as Iterable<T>);
  }
  throw new MillraceError(
    'BAD_VALUE',
    `source's read returned ${inspectValue(records)}, expected an iterable, an async iterable or an Observable.`,
    {
      hint: 'Define read as a generator function, or return an array or an Observable.',
    },
  );
}

export interface UserSource<S> {
  splits(): Iterable<S> | AsyncIterable<S> | PromiseLike<Iterable<S>>;
  /** Returns the split's records, and a function that aborts `ctx.signal`. */
  read(split: S, run: RunServices): { records: unknown; abort(): void };
}

export function createUserSource<S, T>({ splits, read }: UserSource<S>): Source<T, S[]> {
  return {
    isReplayable: true,
    async listSplits() {
      const details: S[] = [];
      for await (const split of await splits()) details.push(split);
      assertPortable({ splits: details });
      return { splits: details.length, bytes: UNKNOWN_BYTES, details };
    },
    getFingerprint: (details) => [`the splits with digest ${computeDigest(details).join('')}`],
    open(details, split, { run }) {
      const { records, abort } = read(details[split], run);
      let reader: Reader<T> | undefined;
      let isClosed = false;
      const readFirstBatch = async () => {
        const resolvedRecords = await records;
        if (isClosed) return 'end';
        reader = createReader(resolvedRecords);
        return reader.read();
      };
      return {
        read: () => (reader ? reader.read() : readFirstBatch()),
        close() {
          isClosed = true;
          reader?.close?.();
          abort();
        },
      };
    },
  };
}
