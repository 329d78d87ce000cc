/**
 * Range-partitions records by sort key. Input is buffered until the range bounds are computed from all tasks' samples.
 * Randomly ordered input needs only an initial sample. Input whose keys drift, such as a sorted file, is sampled fully.
 */
import { KeyList, type PackedKeys } from '../../page/key-list.ts';
import type { Operator, OperatorContext, PullResult } from '../../plan/operator.ts';
import { GeneratorOperator } from '../generator-operator.ts';
import { sortKeyIndexes } from '../sort/key-sort.ts';
import { createSortKeyWriter, type SortKeyWriter, type SortOrder } from '../sort/sort-keys.ts';
import { SpillableBuffer } from '../spill/spillable-buffer.ts';
import { partitionRecords } from './hash-router.ts';

const MAX_SAMPLES = 4096;
const INITIAL_SAMPLE_RECORDS = 32_768;
/** The mean rank of a sample's first half is 0.5 if it is shuffled, and 0.25 if it is sorted. */
const MAX_DRIFT = 0.1;

interface KeySample extends PackedKeys {
  /** The number of records that each sampled key represents. */
  stride: number;
}

/** Returns the lower bound of every range except the first. */
function computeRangeBounds(samples: KeySample[], rangeCount: number): KeyList {
  const allKeys = new KeyList();
  const weights: number[] = [];
  for (const sample of samples) {
    const keys = KeyList.unpackKeys(sample);
    for (let i = 0; i < keys.count; i++) allKeys.copyKey(keys, i);
    weights.push(...new Array(keys.count).fill(sample.stride));
  }
  const totalWeight = weights.reduce((sum, weight) => sum + weight, 0);
  const bounds = new KeyList();
  let cumulativeWeight = 0;
  for (const index of sortKeyIndexes(allKeys)) {
    while (cumulativeWeight >= (totalWeight * (bounds.count + 1)) / rangeCount) bounds.copyKey(allKeys, index);
    cumulativeWeight += weights[index];
  }
  return bounds;
}

function findRange(keys: KeyList, index: number, bounds: KeyList): number {
  let low = 0;
  for (let high = bounds.count; low < high;) {
    const middle = (low + high) >> 1;
    if (keys.compare(index, bounds, middle) < 0) high = middle;
    else low = middle + 1;
  }
  return low;
}

export class RangeRouter extends GeneratorOperator<unknown, unknown> implements Operator {
  readonly ownsOrder = true;
  private readonly writeKeys: SortKeyWriter;
  private readonly buffer: SpillableBuffer;
  private sample = new KeyList();
  private stride = 1;
  private recordCount = 0;
  private bounds: KeyList | undefined;
  private isWaiting = false;

  constructor(
    order: SortOrder,
    private readonly context: OperatorContext,
  ) {
    super();
    this.writeKeys = createSortKeyWriter(order, false);
    this.buffer = new SpillableBuffer(context, context.memoryBytes);
    void context.run.getSharedValues().then((samples) => {
      this.bounds = computeRangeBounds(samples as KeySample[], context.targetCount);
      this.isWaiting = false;
      this.emit(this.drainBuffer(this.bounds));
      context.wake();
    });
  }

  push(records: unknown[]): void {
    if (this.bounds) {
      this.emit(this.routeRecords(records, this.bounds));
      return;
    }
    // Compute every key here, not only the sampled keys, so that a key function's error is thrown in stream order.
    const keys = this.writeKeys(records);
    for (let i = 0; i < keys.count; i++) if ((this.recordCount + i) % this.stride === 0) this.sample.copyKey(keys, i);
    this.buffer.add(records);
    const completesInitialSample =
      this.recordCount < INITIAL_SAMPLE_RECORDS && this.recordCount + keys.count >= INITIAL_SAMPLE_RECORDS;
    this.recordCount += keys.count;
    while (this.sample.count > MAX_SAMPLES) {
      this.sample = this.downsampleKeys(2);
      this.stride *= 2;
    }
    if (completesInitialSample && !this.isDrifting()) this.publishSample(true);
  }

  override pull(): PullResult<unknown> {
    return this.isWaiting ? 'blocked' : super.pull();
  }

  startSegment(index: number): void {
    if (this.bounds) this.emit([{ kind: 'segment', index }]);
    else this.buffer.addSegment({ kind: 'segment', index });
  }

  advanceWatermark(time: number): void {
    if (time === Infinity && !this.bounds) this.publishSample(false);
  }

  private publishSample(isUrgent: boolean): void {
    this.isWaiting = true;
    const { words, starts } = this.downsampleKeys(1);
    this.context.run.shareValue({ words, starts, stride: this.stride } satisfies KeySample, isUrgent);
  }

  private downsampleKeys(step: number): KeyList {
    return KeyList.unpackKeys(
      this.sample.selectKeys(Array.from({ length: Math.ceil(this.sample.count / step) }, (_, i) => i * step)),
    );
  }

  private isDrifting(): boolean {
    const { count } = this.sample;
    const firstHalfRankSum = sortKeyIndexes(this.sample).reduce(
      (sum, index, rank) => sum + (index < count / 2 ? rank : 0),
      0,
    );
    return Math.abs(firstHalfRankSum / (count / 2) / count - 0.5) > MAX_DRIFT;
  }

  private routeRecords(records: unknown[], bounds: KeyList) {
    const keys = this.writeKeys(records);
    return partitionRecords(records, this.context.targetCount, (i) => findRange(keys, i, bounds));
  }

  private *drainBuffer(bounds: KeyList): Generator<PullResult<unknown>> {
    for (const entry of this.buffer.read()) yield* Array.isArray(entry) ? this.routeRecords(entry, bounds) : [entry];
    this.buffer.close();
  }
}
