/** A hash table of group keys, with the accumulators and object states of each group indexed by key id. */
import { consumePrefetchResult, ensureCapacity, estimateBytes } from '../../base/memory.ts';
import { KeyList, type PackedKeys } from '../../page/key-list.ts';
import { KeyTable } from '../../page/key-table.ts';
import { PAGE_BYTES } from '../../page/page-encoder.ts';
import type { AggregatorKernels, ObjectStates } from './aggregator.ts';

/** The partial aggregates of several groups as one record: the format for exchanges, spills and checkpoints. */
export interface PartialAggregates extends PackedKeys {
  cells: Float64Array;
  boxes: ObjectStates;
}

/** The minimum number of input rows per key in a full table for combining to continue. */
export const MIN_REDUCTION_RATIO = 1.5;
/** After combining is disabled, it is retried once this multiple of the measured row count has been bypassed. */
export const RETRY_ROW_FACTOR = 16;

export type Partitioner = (keys: KeyList, index: number) => number;

const OBJECT_STATE_SAMPLES = 8;
const MAX_CACHED_ACCUMULATORS = 2 ** 18;

/** Prefetches accumulator rows so that their cache misses overlap instead of stalling the aggregation loop. */
function prefetchAccumulators(accumulators: Float64Array, width: number, ids: Int32Array, rowCount: number): void {
  let sum = 0;
  for (let i = 0; i < rowCount; i++) sum += accumulators[ids[i] * width];
  consumePrefetchResult(sum);
}

export class GroupTable {
  accumulators: Float64Array = new Float64Array(0);
  readonly objectStates: ObjectStates;
  /** The number of records and partial aggregates added to this table. */
  inputRowCount = 0;
  private readonly table = new KeyTable();
  private readonly objectStateIndexes: number[];
  /** The id of a recently updated group, which is the most likely to have a disproportionately large object state. */
  private lastUpdatedId = 0;

  /** If `isCombining` is false, every row creates a new group and the table supports only `partitionGroups`. */
  constructor(
    private readonly kernels: AggregatorKernels,
    readonly isCombining = true,
  ) {
    this.objectStates = kernels.aggregators.map(() => []);
    this.objectStateIndexes = [...kernels.aggregators.keys()].filter(
      (index) => kernels.aggregators[index].objectReducer,
    );
  }

  get keys(): KeyList {
    return this.table.keys;
  }

  get size(): number {
    return this.table.size;
  }

  get retainedBytes(): number {
    return this.table.retainedBytes + this.accumulators.byteLength + this.estimateObjectStateBytes();
  }

  internKeys(keys: KeyList): Int32Array {
    this.inputRowCount += keys.count;
    const previousSize = this.size;
    const ids = this.isCombining ? this.table.internKeys(keys) : this.table.append(keys);
    const { width } = this.kernels;
    this.accumulators = ensureCapacity(this.accumulators, this.size * width);
    this.kernels.initializeRows(this.accumulators, previousSize, this.size);
    // V8 converts an array to slow dictionary mode on a write far beyond its length.
    for (const states of this.objectStates)
      while (states.length > 0 && states.length < previousSize) states.push(undefined);
    if (this.accumulators.length > MAX_CACHED_ACCUMULATORS)
      prefetchAccumulators(this.accumulators, width, ids, keys.count);
    this.lastUpdatedId = ids[0];
    return ids;
  }

  add(records: readonly unknown[], ids: Int32Array): void {
    this.kernels.add(records, ids, this.accumulators, this.objectStates);
  }

  merge(partials: PartialAggregates): void {
    const keys = KeyList.unpackKeys(partials);
    const ids = this.internKeys(keys);
    this.kernels.merge(partials.cells, keys.count, ids, this.accumulators);
    for (const index of this.objectStateIndexes) {
      const { objectReducer } = this.kernels.aggregators[index];
      const states = this.objectStates[index];
      for (const [row, next] of (partials.boxes[index] ?? []).entries()) {
        const state = states[ids[row]];
        if (next !== undefined) states[ids[row]] = state === undefined ? next : objectReducer?.merge(state, next);
      }
    }
  }

  /** Yields all groups in batches of about one page. `getPartition` returns -1 to exclude a group. */
  *partitionGroups(
    partitionCount: number,
    getPartition: Partitioner,
  ): Generator<[partition: number, PartialAggregates]> {
    const { keys, size } = this;
    const rowBytes = 8 * this.kernels.width + (4 * (keys.starts[size] + size) + this.estimateObjectStateBytes()) / size;
    const batchRows = Math.max(1, Math.floor((0.8 * PAGE_BYTES) / rowBytes));
    const idsByPartition = Array.from({ length: partitionCount }, (): number[] => []);
    for (let id = 0; id < size;) {
      const filled = this.fillPartitions(idsByPartition, getPartition, id, batchRows);
      id = filled.nextId;
      if (filled.partition >= 0) yield [filled.partition, this.packGroups(idsByPartition[filled.partition].splice(0))];
    }
    for (const [partition, ids] of idsByPartition.entries())
      if (ids.length > 0) yield [partition, this.packGroups(ids)];
  }

  /** Assigns ids until a partition has `batchRows`. Not inlined in `partitionGroups`: V8 optimises generators poorly. */
  private fillPartitions(idsByPartition: number[][], getPartition: Partitioner, from: number, batchRows: number) {
    const { keys, size } = this;
    for (let id = from; id < size; id++) {
      const partition = getPartition(keys, id);
      if (partition >= 0 && idsByPartition[partition].push(id) >= batchRows) return { partition, nextId: id + 1 };
    }
    return { partition: -1, nextId: size };
  }

  private packGroups(ids: number[]): PartialAggregates {
    const { width } = this.kernels;
    const source = this.accumulators;
    const accumulators = new Float64Array(ids.length * width);
    for (let row = 0, offset = 0; row < ids.length; row++) {
      for (let i = ids[row] * width, end = i + width; i < end; i++) accumulators[offset++] = source[i];
    }
    const objectStates = this.objectStates.map((states) => (states.length === 0 ? [] : ids.map((id) => states[id])));
    const { words, starts } = this.keys.selectKeys(ids);
    return { words, starts, cells: accumulators, boxes: objectStates };
  }

  private estimateObjectStateBytes(): number {
    let bytes = 0;
    for (const states of this.objectStates) {
      if (states.length === 0) continue;
      let sampledBytes = 0;
      for (let i = 0; i < OBJECT_STATE_SAMPLES; i++)
        sampledBytes += estimateBytes(states[Math.floor(((i + 0.5) * states.length) / OBJECT_STATE_SAMPLES)]);
      bytes += Math.max(
        (sampledBytes * states.length) / OBJECT_STATE_SAMPLES,
        estimateBytes(states[this.lastUpdatedId]),
      );
    }
    return bytes;
  }
}
