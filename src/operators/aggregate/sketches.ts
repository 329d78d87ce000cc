/** Approximate aggregators with bounded memory. Results do not depend on the order or partitioning of the input. */
import { KeyList } from '../../page/key-list.ts';
import type { Key } from '../../page/key-words.ts';
import type { Aggregator, ObjectStateReducer } from './aggregator.ts';
import { createNotANumberError, type Selector } from './aggregators.ts';

/** Counts values in buckets. Values that differ only in the lowest `blurBits` mantissa bits share a bucket. */
interface Histogram {
  counts: Map<number, number>;
  blurBits: number;
  min: number;
  max: number;
}

const MAX_BUCKETS = 2048;
/** Keeps 7 mantissa bits, so a midpoint is within 0.4% of its bucket's values. Overrides `MAX_BUCKETS`. */
const MAX_TRUNCATED_BITS = 45;
const floatView = new Float64Array(1);
const wordView = new Int32Array(floatView.buffer);

function getBucket(value: number, truncatedBits: number): number {
  floatView[0] = value;
  wordView[0] &= truncatedBits >= 32 ? 0 : -1 << truncatedBits;
  if (truncatedBits > 32) wordView[1] &= -1 << (truncatedBits - 32);
  return floatView[0];
}

function getBucketMidpoint(bucket: number, truncatedBits: number): number {
  if (truncatedBits === 0 || bucket === 0 || !Number.isFinite(bucket)) return bucket;
  floatView[0] = bucket;
  wordView[(truncatedBits - 1) >> 5] |= 1 << ((truncatedBits - 1) & 31);
  return floatView[0];
}

function addToHistogram(histogram: Histogram, value: number, count: number): void {
  const bucket = getBucket(value, histogram.blurBits);
  histogram.counts.set(bucket, (histogram.counts.get(bucket) ?? 0) + count);
}

/** Truncates at least `truncatedBits` bits, and more until `MAX_BUCKETS` or `MAX_TRUNCATED_BITS` is reached. */
function reducePrecision(histogram: Histogram, truncatedBits: number): Histogram {
  while (
    histogram.blurBits < truncatedBits ||
    (histogram.counts.size > MAX_BUCKETS && histogram.blurBits < MAX_TRUNCATED_BITS)
  ) {
    const { counts } = histogram;
    histogram.blurBits = Math.max(truncatedBits, histogram.blurBits + 1);
    histogram.counts = new Map();
    for (const [bucket, count] of counts) addToHistogram(histogram, bucket, count);
  }
  return histogram;
}

const histogramReducer: ObjectStateReducer<Histogram> = {
  add(state, value: unknown) {
    if (typeof value !== 'number' || Number.isNaN(value)) throw createNotANumberError('quantile', value);
    const histogram = state ?? { counts: new Map(), blurBits: 0, min: value, max: value };
    histogram.min = Math.min(histogram.min, value);
    histogram.max = Math.max(histogram.max, value);
    addToHistogram(histogram, value, 1);
    return reducePrecision(histogram, 0);
  },
  merge(state, next) {
    reducePrecision(state, next.blurBits);
    for (const [bucket, count] of next.counts) addToHistogram(state, bucket, count);
    return reducePrecision({ ...state, min: Math.min(state.min, next.min), max: Math.max(state.max, next.max) }, 0);
  },
};

/**
 * Computes the smallest value that is greater than or equal to at least the fraction `q` of the values. Exact for up to
 * 2,048 distinct values; otherwise the relative error is at most 0.4%.
 */
export function createQuantileAggregator<T>(q: number, selectValue: Selector<T, number>): Aggregator<T, number | null> {
  return {
    selectValue,
    accumulators: [],
    objectReducer: histogramReducer,
    getResult(_accumulators, _offset, state: Histogram | undefined) {
      if (!state) return null;
      if (q === 0 || q === 1) return q === 0 ? state.min : state.max;
      const buckets = [...state.counts].sort(([a], [b]) => (a < b ? -1 : 1));
      // Compensates for rounding: 0.07 * 100 evaluates to slightly more than 7, which would select the 8th value.
      let remainingRank = q * buckets.reduce((sum, [, count]) => sum + count, 0) * (1 - 2 * Number.EPSILON);
      let index = 0;
      for (; index < buckets.length - 1 && remainingRank > buckets[index][1]; index++)
        remainingRank -= buckets[index][1];
      return Math.min(state.max, Math.max(state.min, getBucketMidpoint(buckets[index][0], state.blurBits)));
    },
  };
}

const REGISTER_COUNT = 2 ** 14;
const MAX_SPARSE_HASHES = 1024;
/** A set of 46-bit hashes up to `MAX_SPARSE_HASHES` entries, then an array of HyperLogLog registers. */
type CardinalitySketch = Set<number> | Uint8Array;

function addHash(state: CardinalitySketch, hash: number): CardinalitySketch {
  if (state instanceof Set) {
    return state.add(hash).size <= MAX_SPARSE_HASHES
      ? state
      : [...state].reduce(addHash, new Uint8Array(REGISTER_COUNT));
  }
  const register = hash % REGISTER_COUNT;
  state[register] = Math.max(state[register], Math.clz32(hash / REGISTER_COUNT) + 1);
  return state;
}

/** Implements Otmar Ertl's estimator, which needs no bias correction table for small cardinalities. */
function estimateCardinality(registers: Uint8Array): number {
  let emptyFraction = registers.reduce((sum, rank) => sum + Number(rank === 0), 0) / REGISTER_COUNT;
  let sigma = emptyFraction;
  for (let weight = 1; emptyFraction > 1e-20; weight *= 2) {
    emptyFraction *= emptyFraction;
    sigma += emptyFraction * weight;
  }
  const total = registers.reduce((sum, rank) => sum + (rank === 0 ? 0 : 2 ** -rank), REGISTER_COUNT * sigma);
  return Math.round(REGISTER_COUNT ** 2 / (2 * Math.LN2 * total));
}

/** Estimates the number of distinct values with a standard error of 0.8%. Counts up to 1,024 hashes exactly. */
export function createApproxDistinctAggregator<T>(selectValue: Selector<T, Key>): Aggregator<T, number> {
  const keyList = new KeyList('agg.approxDistinct');
  const objectReducer: ObjectStateReducer<CardinalitySketch> = {
    add(state, value) {
      keyList.clear();
      keyList.add(value);
      return addHash(
        state ?? new Set(),
        (keyList.hashKey(0, 0x2545f491) >>> 0) * REGISTER_COUNT + (keyList.hashKey(0, 0x68e31da4) >>> 18),
      );
    },
    merge(state, next) {
      if (next instanceof Set) return [...next].reduce(addHash, state);
      return state instanceof Set ? objectReducer.merge(next, state) : state.map((rank, i) => Math.max(rank, next[i]));
    },
  };
  return {
    selectValue,
    accumulators: [],
    objectReducer,
    getResult: (_accumulators, _offset, state: CardinalitySketch | undefined) =>
      state instanceof Uint8Array ? estimateCardinality(state) : (state?.size ?? 0),
  };
}
