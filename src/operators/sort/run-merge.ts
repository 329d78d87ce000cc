/** Merges sorted runs into one sorted sequence. For equal keys, records of the earlier run are emitted first. */
import { KeyList } from '../../page/key-list.ts';
import type { SpillRun } from '../../page/spill.ts';
import type { SortKeyWriter } from './sort-keys.ts';

class RunCursor {
  records: unknown[] = [];
  index = 0;
  readonly keys = new KeyList();
  private readonly pages: ReturnType<SpillRun['readPages']>;

  constructor(
    run: SpillRun,
    readonly runIndex: number,
    private readonly writeKeys: SortKeyWriter,
  ) {
    this.pages = run.readPages();
  }

  /** Returns false at the end of the run. */
  loadNextPage(): boolean {
    const { value: page } = this.pages.next();
    if (!page) return false;
    this.records = page.decodeRows();
    this.index = 0;
    this.keys.clear();
    this.writeKeys(this.records, this.keys);
    return true;
  }

  isBefore(other: RunCursor): boolean {
    return (this.keys.compare(this.index, other.keys, other.index) || this.runIndex - other.runIndex) < 0;
  }
}

function siftDown(heap: RunCursor[], from: number): void {
  const cursor = heap[from];
  let index = from;
  for (let child = 2 * index + 1; child < heap.length; child = 2 * index + 1) {
    if (child + 1 < heap.length && heap[child + 1].isBefore(heap[child])) child++;
    if (cursor.isBefore(heap[child])) break;
    heap[index] = heap[child];
    index = child;
  }
  heap[index] = cursor;
}

function popSmallestRecords(heap: RunCursor[], maxRecords: number): unknown[] {
  const records: unknown[] = [];
  while (records.length < maxRecords && heap.length > 0) {
    const cursor = heap[0];
    records.push(cursor.records[cursor.index++]);
    if (cursor.index === cursor.records.length && !cursor.loadNextPage()) {
      const last = heap.pop() as RunCursor;
      if (heap.length === 0) break;
      heap[0] = last;
    }
    siftDown(heap, 0);
  }
  return records;
}

export function* mergeRuns(runs: SpillRun[], writeKeys: SortKeyWriter): Generator<unknown[]> {
  const heap = runs
    .map((run, runIndex) => new RunCursor(run, runIndex, writeKeys))
    .filter((cursor) => cursor.loadNextPage());
  for (let index = (heap.length >> 1) - 1; index >= 0; index--) siftDown(heap, index);
  // Limiting a batch to one page's row count bounds its size in bytes, regardless of the record size.
  while (heap.length > 0) yield popSmallestRecords(heap, heap[0].records.length);
}
