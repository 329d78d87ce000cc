/**
 * A stable sort of encoded keys, most significant word first: a range is sorted by one word, and each run of equal
 * words is then sorted by the next word. The sort calls no user functions and accesses no records.
 */
import type { KeyList } from '../../page/key-list.ts';
import { SIGN_BIT } from '../../page/key-words.ts';

const MAX_INSERTION_SORT_LENGTH = 48;

function gatherWords(
  source: Int32Array,
  indexes: Int32Array,
  offset: number,
  target: Int32Array,
  from: number,
  to: number,
): void {
  for (let i = from; i < to; i++) target[i] = source[indexes[i] + offset];
}

/** Returns a mask of the bits that differ among the digits, or 0 if the digits are already sorted. */
function findVaryingBits(digits: Int32Array, from: number, to: number): number {
  let varyingBits = 0;
  let descents = 0;
  for (let i = from + 1; i < to; i++) {
    varyingBits |= digits[i] ^ digits[i - 1];
    descents |= Number(digits[i] < digits[i - 1]);
  }
  return descents === 0 ? 0 : varyingBits;
}

// Each long loop is a separate function: V8 optimises a running loop (OSR), then deoptimises at the next loop.
function countDigits(
  digits: Int32Array,
  from: number,
  to: number,
  shift: number,
  mask: number,
  counts: Int32Array,
): void {
  for (let i = from; i < to; i++) counts[((digits[i] ^ SIGN_BIT) >>> shift) & mask]++;
}

/** Replaces each bucket's count with the offset of the bucket's first element. */
function computePrefixSums(counts: Int32Array, length: number, from: number): void {
  for (let bucket = 0, offset = from; bucket < length; bucket++) {
    const size = counts[bucket];
    counts[bucket] = offset;
    offset += size;
  }
}

function createIdentityPermutation(count: number): Int32Array {
  const indexes = new Int32Array(count);
  for (let i = 0; i < count; i++) indexes[i] = i;
  return indexes;
}

/** Appends each run of equal digits to `ranges`, with the word index `depth` by which to sort the run. */
function listRuns(digits: Int32Array, from: number, to: number, depth: number, ranges: number[]): void {
  for (let start = from, end = from + 1; start < to; start = end++) {
    while (end < to && digits[end] === digits[start]) end++;
    if (end - start > 1) ranges.push(start, end, depth);
  }
}

/** `digits[i]` is the current word of the key `order[i]`. Both arrays are permuted together. */
class WordSorter {
  readonly order: Int32Array;
  readonly digits: Int32Array;
  private readonly scratchOrder: Int32Array;
  private readonly scratchDigits: Int32Array;
  private readonly offsets = new Int32Array(2048);

  constructor(private readonly keys: KeyList) {
    this.order = createIdentityPermutation(keys.count);
    this.digits = new Int32Array(keys.count);
    this.scratchOrder = new Int32Array(keys.count);
    this.scratchDigits = new Int32Array(keys.count);
  }

  sortByWord(from: number, to: number, depth: number): void {
    const { order, digits } = this;
    const { words, starts } = this.keys;
    // Two separate loops, so that the cache misses within each loop overlap.
    gatherWords(starts, order, 0, digits, from, to);
    gatherWords(words, digits, depth, digits, from, to);
    const varyingBits = findVaryingBits(digits, from, to);
    if (varyingBits === 0) return;
    if (to - from <= MAX_INSERTION_SORT_LENGTH) this.sortByInsertion(from, to);
    else this.sortByRadix(from, to, varyingBits);
  }

  private sortByInsertion(from: number, to: number): void {
    const { order, digits } = this;
    for (let i = from + 1; i < to; i++) {
      const digit = digits[i];
      const index = order[i];
      let insertIndex = i;
      for (; insertIndex > from && digits[insertIndex - 1] > digit; insertIndex--) {
        digits[insertIndex] = digits[insertIndex - 1];
        order[insertIndex] = order[insertIndex - 1];
      }
      digits[insertIndex] = digit;
      order[insertIndex] = index;
    }
  }

  /** An LSD radix sort that processes only `varyingBits`. */
  private sortByRadix(from: number, to: number, varyingBits: number): void {
    const radixBits = to - from > 4096 ? 11 : to - from > 256 ? 8 : 6;
    let isInScratch = false;
    for (let remainingBits = varyingBits; remainingBits !== 0; isInScratch = !isInScratch) {
      const shift = 31 - Math.clz32(remainingBits & -remainingBits);
      this.scatterByDigit(from, to, shift, radixBits, isInScratch);
      remainingBits &= ~(((1 << radixBits) - 1) << shift);
    }
    if (!isInScratch) return;
    this.order.set(this.scratchOrder.subarray(from, to), from);
    this.digits.set(this.scratchDigits.subarray(from, to), from);
  }

  private scatterByDigit(from: number, to: number, shift: number, radixBits: number, isInScratch: boolean): void {
    const order = isInScratch ? this.scratchOrder : this.order;
    const digits = isInScratch ? this.scratchDigits : this.digits;
    const nextOrder = isInScratch ? this.order : this.scratchOrder;
    const nextDigits = isInScratch ? this.digits : this.scratchDigits;
    const mask = (1 << radixBits) - 1;
    const offsets = this.offsets.fill(0, 0, mask + 1);
    countDigits(digits, from, to, shift, mask, offsets);
    computePrefixSums(offsets, mask + 1, from);
    for (let i = from; i < to; i++) {
      const offset = offsets[((digits[i] ^ SIGN_BIT) >>> shift) & mask]++;
      nextDigits[offset] = digits[i];
      nextOrder[offset] = order[i];
    }
  }
}

/** The working memory of `sortKeyIndexes` per key. */
export const SORT_BYTES_PER_KEY = 16;

/** Returns the indexes of `keys` in sorted key order. */
export function sortKeyIndexes(keys: KeyList): Int32Array {
  const sorter = new WordSorter(keys);
  const { order, digits } = sorter;
  const { starts } = keys;
  const ranges = keys.count > 1 ? [0, keys.count, 0] : [];
  while (ranges.length > 0) {
    const depth = ranges.pop() as number;
    const to = ranges.pop() as number;
    const from = ranges.pop() as number;
    // No key is a prefix of another, so if one key in the range ends at `depth`, all keys in the range are equal.
    if (starts[order[from]] + depth === starts[order[from] + 1]) continue;
    sorter.sortByWord(from, to, depth);
    listRuns(digits, from, to, depth + 1, ranges);
  }
  return order;
}
