/** A stable external sort. Data that exceeds the memory budget is spilled as sorted runs, which are then merged. */

import { BATCH_RECORDS } from '../../base/adaptive-batch-sizer.ts';
import type { Fields } from '../../base/fields.ts';
import { ensureCapacity } from '../../base/memory.ts';
import { KB, MB } from '../../base/settings/units.ts';
import { KeyList } from '../../page/key-list.ts';
import type { Page } from '../../page/page.ts';
import type { ShapedColumns } from '../../page/shape-code.ts';
import { type SpillFile, SpillRun } from '../../page/spill.ts';
import { ColumnBatch } from '../../plan/column-batch.ts';
import type { Batch, OperatorContext } from '../../plan/operator.ts';
import { createRowStore, type RowStore } from '../spill/row-store.ts';
import { SORT_BYTES_PER_KEY, sortKeyIndexes } from './key-sort.ts';
import { mergeRuns } from './run-merge.ts';
import { createSortKeyWriter, getSortFields, type SortKeyWriter, type SortOrder } from './sort-keys.ts';

/** The memory per run during a merge: one decoded page and its keys. */
const CURSOR_BYTES = 256 * KB;
const MAX_FAN_IN = 256;
/** Below this row count, loading the parser for field analysis costs more than decoding all fields. */
const MIN_PROJECTION_ROWS = 16_384;
/** Keys are addressed by 31-bit offsets. */
const MAX_RETAINED_BYTES = 4096 * MB;

function* limitBatches(batches: Iterable<unknown[]>, limit: number): Generator<unknown[]> {
  let remainingCount = limit;
  for (const records of batches) {
    yield records.length <= remainingCount ? records : records.slice(0, remainingCount);
    remainingCount -= records.length;
    if (remainingCount <= 0) return;
  }
}

export class Sorter {
  private readonly writeKeys: SortKeyWriter;
  private keys: KeyList;
  private rows: RowStore;
  private refs: Int32Array = new Int32Array(0);
  private file: SpillFile | undefined;
  private runs: SpillRun[] = [];
  /** If `limit` is set, only records that sort before this key are retained. */
  private cutoffKey: KeyList | undefined;
  private keyFields: Fields | undefined;

  constructor(
    private readonly order: SortOrder,
    private readonly context: OperatorContext,
    /** The maximum number of records to emit. */
    private readonly limit = Infinity,
  ) {
    this.writeKeys = createSortKeyWriter(order, context.isPlain);
    this.keys = new KeyList(order.name);
    this.rows = createRowStore(context.isPlain);
  }

  addColumns(columns: ShapedColumns, page?: Page): void {
    // Rows copied directly from `page` are decoded only to compute their keys, so only the key fields are required.
    if (page && this.keys.count >= MIN_PROJECTION_ROWS) this.keyFields ??= getSortFields(this.order);
    const requiredFields = (page && !this.cutoffKey && this.keyFields) || 'all';
    this.add(columns.code.getRowDecoder(requiredFields)(columns), page);
  }

  add(records: unknown[], page?: Page): void {
    const { cutoffKey } = this;
    if (cutoffKey) {
      const keys = this.writeKeys(records);
      this.bufferRecords(records.filter((_, i) => keys.compare(i, cutoffKey, 0) < 0));
    } else this.bufferRecords(records, page);

    const isFull = !this.context.isPlain && this.retainedBytes > Math.min(MAX_RETAINED_BYTES, this.context.memoryBytes);
    if (this.keys.count >= 2 * this.limit + (isFull ? 0 : BATCH_RECORDS)) this.truncateToLimit();
    else if (isFull) this.runs.push(this.writeRun(this.drainSortedRecords()));
  }

  /** Like `finish`, but yields in-memory rows as column batches where possible. */
  *finishAsBatches(): Generator<unknown[] | Batch> {
    if (this.runs.length > 0) yield* this.finish();
    else {
      for (const [rows, refs] of this.drainSortedRefs()) {
        const columns = rows.gatherColumns?.(refs, refs.length);
        yield columns ? new ColumnBatch(columns) : rows.gatherRecords(refs, refs.length);
      }
    }
  }

  /** Drains all records in sorted order. May yield empty batches during a merge so that other tasks can run. */
  *finish(): Generator<unknown[]> {
    if (this.runs.length === 0) {
      yield* this.drainSortedRecords();
      return;
    }
    let runs = [...this.runs.splice(0), this.writeRun(this.drainSortedRecords())];
    this.keys = new KeyList(this.order.name);
    this.refs = new Int32Array(0);
    const fanIn = Math.max(2, Math.min(MAX_FAN_IN, Math.floor(this.context.memoryBytes / CURSOR_BYTES)));
    while (runs.length > fanIn) {
      const previousFile = this.file;
      const mergedRuns: SpillRun[] = [];
      this.file = undefined;
      for (let from = 0; from < runs.length; from += fanIn) {
        mergedRuns.push(this.writeRun(mergeRuns(runs.slice(from, from + fanIn), this.writeKeys)));
        yield [];
      }
      previousFile?.close();
      runs = mergedRuns;
    }
    yield* limitBatches(mergeRuns(runs, this.writeKeys), this.limit);
    this.file?.close();
  }

  private get retainedBytes(): number {
    return this.rows.retainedBytes + this.keys.usedBytes + this.keys.count * (4 + SORT_BYTES_PER_KEY);
  }

  private bufferRecords(records: unknown[], page?: Page): void {
    const { count: rowCount } = this.keys;
    this.writeKeys(records, this.keys);
    this.refs = ensureCapacity(this.refs, this.keys.count);
    this.rows.add(records, page, this.refs, rowCount);
  }

  private truncateToLimit(): void {
    const topBatches = [...this.drainSortedRecords()];
    for (const records of topBatches) this.bufferRecords(records);
    if (this.keys.count > 0) this.cutoffKey = KeyList.unpackKeys(this.keys.selectKeys([this.keys.count - 1]));
  }

  private *drainSortedRecords(): Generator<unknown[]> {
    for (const [rows, refs] of this.drainSortedRefs()) yield rows.gatherRecords(refs, refs.length);
  }

  /** Records must not be added until this generator is exhausted. */
  private *drainSortedRefs(): Generator<[RowStore, Int32Array]> {
    const { rows, refs } = this;
    const order = sortKeyIndexes(this.keys);
    const rowCount = Math.min(order.length, this.limit);
    const batchSize = Math.max(
      1,
      Math.min(BATCH_RECORDS / 2, Math.floor((MB * order.length) / (rows.retainedBytes + 1))),
    );
    this.rows = createRowStore(this.context.isPlain);
    this.keys.clear();
    for (let from = 0; from < rowCount; from += batchSize) {
      const batch = order.subarray(from, Math.min(rowCount, from + batchSize));
      yield [rows, mapIndexesToRefs(batch, refs)];
    }
  }

  private writeRun(batches: Iterable<unknown[]>): SpillRun {
    this.file ??= this.context.createSpillFile();
    const run = new SpillRun(this.file);
    for (const records of batches) run.write(records);
    return run;
  }
}

/** Replaces each element of `indexes` with its ref, in place. */
function mapIndexesToRefs(indexes: Int32Array, refs: Int32Array): Int32Array {
  for (let i = 0; i < indexes.length; i++) indexes[i] = refs[indexes[i]];
  return indexes;
}
