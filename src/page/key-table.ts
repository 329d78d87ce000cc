/**
 * Assigns sequential ids to distinct keys in insertion order. Uses open addressing in one typed array, so it has no
 * entry limit and the garbage collector has no references to trace.
 */

import { consumePrefetchResult, ensureCapacity } from '../base/memory.ts';
import { decodeIntegerKeys, IntegerIndex } from './integer-index.ts';
import { KeyList } from './key-list.ts';

/** A slot holds the id plus 1 and three key words. Short keys are inline, so a hit reads one cache line. */
const SLOT_WORDS = 4;
const INLINE_WORDS = 3;
/** Never the first word of a key. Marks a slot that holds the hash and length of a key longer than `INLINE_WORDS`. */
const LONG_KEY = 0x7ffe0000;
const MAX_LOAD = 0.6;

const MIN_INDEXED_KEYS = 4096;

/** Whether an array indexed up to `maxValue` would be at most about twice the size of the hash table's slots. */
const isDense = (maxValue: number, keyCount: number) => maxValue < 24 * keyCount;

export const ABSENT = -1;

/** Four words per key of the current batch: the initial probe position and the three key words of its slot. */
let probeEntries: Int32Array = new Int32Array(0);
let unresolvedIndexes: Int32Array = new Int32Array(0);

function computeHomeSlot(a: number, b: number, c: number): number {
  let hash = Math.imul(a, 0x9e3779b1);
  hash = Math.imul(hash ^ (hash >>> 15) ^ b, 0x85ebca6b);
  hash = Math.imul(hash ^ (hash >>> 15) ^ c, 0xc2b2ae35);
  return (hash ^ (hash >>> 15)) << 2;
}

/** Half the cost of `hashWords`. The digest is never persisted, and `computeHomeSlot` mixes it further. */
function computeDigest(words: Int32Array, from: number, to: number): number {
  let digest = 0;
  for (let i = from; i < to; i++) {
    digest = Math.imul(digest ^ words[i], 0x9e3779b1);
    digest ^= digest >>> 15;
  }
  return digest;
}

function writeProbeEntries({ words, starts, count }: KeyList, output: Int32Array): void {
  for (let i = 0, start = starts[0]; i < count; i++) {
    const end = starts[i + 1];
    const length = end - start;
    // Masks instead of branches, which keys of mixed lengths would mispredict.
    const hasSecond = (1 - length) >> 31;
    const hasThird = (2 - length) >> 31;
    let a = words[start];
    let b = words[start - hasSecond] & hasSecond;
    let c = words[start + (hasThird & 2)] & hasThird;
    if (length > INLINE_WORDS) {
      a = LONG_KEY;
      b = computeDigest(words, start, end);
      c = length;
    }
    const offset = i << 2;
    output[offset] = computeHomeSlot(a, b, c);
    output[offset + 1] = a;
    output[offset + 2] = b;
    output[offset + 3] = c;
    start = end;
  }
}

/** These loads are independent, so their cache misses overlap. In the probe loop they would be sequential. */
function prefetchSlots(entries: Int32Array, count: number, slots: Int32Array): void {
  const mask = slots.length - SLOT_WORDS;
  let sum = 0;
  for (let i = 0; i < count; i++) sum |= slots[entries[i << 2] & mask];
  consumePrefetchResult(sum);
}

/** Sets `ids[i]` to the id in the first matching slot, or `ABSENT`. Only a long key can be a false match. */
function findCandidateIds(entries: Int32Array, count: number, slots: Int32Array, ids: Int32Array): void {
  const mask = slots.length - SLOT_WORDS;
  for (let i = 0; i < count; i++) {
    const offset = i << 2;
    const a = entries[offset + 1];
    const b = entries[offset + 2];
    const c = entries[offset + 3];
    let slot = entries[offset] & mask;
    while (((slots[slot + 1] ^ a) | (slots[slot + 2] ^ b) | (slots[slot + 3] ^ c)) !== 0 && slots[slot] !== 0)
      slot = (slot + SLOT_WORDS) & mask;
    ids[i] = slots[slot] - 1;
  }
}

/** Writes the indexes of long and absent keys to `output`, and returns their count. */
function listUnresolved(entries: Int32Array, count: number, ids: Int32Array, output: Int32Array): number {
  let unresolvedCount = 0;
  for (let i = 0; i < count; i++) {
    output[unresolvedCount] = i;
    unresolvedCount += Number(entries[(i << 2) + 1] === LONG_KEY) | (ids[i] >>> 31);
  }
  return unresolvedCount;
}

function prefetchKeys({ words, starts }: KeyList, ids: Int32Array, indexes: Int32Array, count: number): void {
  let sum = 0;
  for (let i = 0; i < count; i++) {
    const id = Math.max(0, ids[indexes[i]]);
    const from = starts[id];
    const last = Math.max(from, starts[id + 1] - 1);
    sum |= words[from] | words[(from + last) >> 1] | words[last];
  }
  consumePrefetchResult(sum);
}

export class KeyTable {
  /** The distinct keys, by id. */
  readonly keys = new KeyList();
  private slots = new Int32Array(SLOT_WORDS * 4);
  private ids = new Int32Array(4);
  /** Replaces `slots` while all keys are dense small integers. */
  private integerIndex: IntegerIndex | undefined;

  get size(): number {
    return this.keys.count;
  }

  get retainedBytes(): number {
    return (this.integerIndex?.retainedBytes ?? this.slots.byteLength) + this.keys.retainedBytes;
  }

  /** Returns the id of each key in `list`, inserting new keys. The result is valid until the next call. */
  internKeys(list: KeyList): Int32Array {
    return this.probeKeys(list, true);
  }

  /** Returns the id of each key in `list`, or `ABSENT`. The result is valid until the next call. */
  findIds(list: KeyList): Int32Array {
    return this.probeKeys(list, false);
  }

  /** Returns 1 for each absent key of `list`. With `shouldInsert`, inserts them and marks only first occurrences. */
  markNewKeys(list: KeyList, shouldInsert: boolean): Uint8Array {
    let nextId = shouldInsert ? this.size : ABSENT;
    const ids = shouldInsert ? this.internKeys(list) : this.findIds(list);
    const isNew = new Uint8Array(list.count);
    for (let i = 0; i < isNew.length; i++) {
      if (ids[i] !== nextId) continue;
      isNew[i] = 1;
      if (shouldInsert) nextId++;
    }
    return isNew;
  }

  /** Assigns a new id to every key in `list` without a lookup. The table cannot be searched afterwards. */
  append(list: KeyList): Int32Array {
    this.ids = ensureCapacity(this.ids, list.count);
    for (let i = 0; i < list.count; i++) {
      this.ids[i] = this.keys.count;
      this.keys.copyKey(list, i);
    }
    return this.ids;
  }

  private probeKeys(list: KeyList, shouldInsert: boolean): Int32Array {
    const { count } = list;
    const requiredCapacity = shouldInsert ? this.size + count : this.size;
    this.ids = ensureCapacity(this.ids, count);
    if (!this.integerIndex && requiredCapacity > this.capacity && !this.tryIndexIntegers(requiredCapacity))
      this.growSlots(requiredCapacity);
    if (this.integerIndex) {
      const maxValue = decodeIntegerKeys(list, this.ids);
      if (maxValue >= 0 && (!shouldInsert || isDense(maxValue, requiredCapacity))) {
        this.integerIndex.lookUpIds(list, this.ids, maxValue, shouldInsert ? this.keys : undefined);
        return this.ids;
      }
      this.revertToHashing(requiredCapacity);
    }
    probeEntries = ensureCapacity(probeEntries, SLOT_WORDS * count);
    writeProbeEntries(list, probeEntries);
    prefetchSlots(probeEntries, count, this.slots);
    findCandidateIds(probeEntries, count, this.slots, this.ids);
    unresolvedIndexes = ensureCapacity(unresolvedIndexes, count);
    const unresolvedCount = listUnresolved(probeEntries, count, this.ids, unresolvedIndexes);
    prefetchKeys(this.keys, this.ids, unresolvedIndexes, unresolvedCount);
    this.resolveIds(list, unresolvedCount, shouldInsert);
    return this.ids;
  }

  private resolveIds(list: KeyList, count: number, shouldInsert: boolean): void {
    const { ids, keys } = this;
    for (let i = 0; i < count; i++) {
      const index = unresolvedIndexes[i];
      const id = ids[index];
      if (id === ABSENT ? shouldInsert : !list.equals(index, keys, id))
        ids[index] = this.searchSlots(list, index, shouldInsert);
    }
  }

  private get capacity(): number {
    return (this.slots.length / SLOT_WORDS) * MAX_LOAD;
  }

  private tryIndexIntegers(requiredCapacity: number): boolean {
    if (this.size < MIN_INDEXED_KEYS) return false;
    const values = new Int32Array(this.size);
    const maxValue = decodeIntegerKeys(this.keys, values);
    if (maxValue < 0 || !isDense(maxValue, requiredCapacity)) return false;
    this.integerIndex = new IntegerIndex(values, maxValue);
    this.slots = new Int32Array(0);
    return true;
  }

  private revertToHashing(requiredCapacity: number): void {
    const slots = new Int32Array(SLOT_WORDS * this.size);
    writeProbeEntries(this.keys, slots);
    for (let id = 0; id < this.size; id++) slots[SLOT_WORDS * id] = id + 1;
    this.integerIndex = undefined;
    this.slots = slots;
    this.growSlots(requiredCapacity);
  }

  private searchSlots(list: KeyList, index: number, shouldInsert: boolean): number {
    const { slots, keys } = this;
    const mask = slots.length - SLOT_WORDS;
    const offset = SLOT_WORDS * index;
    const a = probeEntries[offset + 1];
    const b = probeEntries[offset + 2];
    const c = probeEntries[offset + 3];
    let slot = probeEntries[offset] & mask;
    for (; slots[slot] !== 0; slot = (slot + SLOT_WORDS) & mask) {
      const isCandidate = slots[slot + 1] === a && slots[slot + 2] === b && slots[slot + 3] === c;
      if (isCandidate && (a !== LONG_KEY || list.equals(index, keys, slots[slot] - 1))) return slots[slot] - 1;
    }
    if (!shouldInsert) return ABSENT;
    keys.copyKey(list, index);
    slots[slot] = keys.count;
    slots[slot + 1] = a;
    slots[slot + 2] = b;
    slots[slot + 3] = c;
    return keys.count - 1;
  }

  private growSlots(requiredCapacity: number): void {
    const oldSlots = this.slots;
    const slots = new Int32Array(SLOT_WORDS * 2 ** Math.ceil(Math.log2(requiredCapacity / MAX_LOAD)));
    const mask = slots.length - SLOT_WORDS;
    for (let oldSlot = 0; oldSlot < oldSlots.length; oldSlot += SLOT_WORDS) {
      if (oldSlots[oldSlot] === 0) continue;
      let slot = computeHomeSlot(oldSlots[oldSlot + 1], oldSlots[oldSlot + 2], oldSlots[oldSlot + 3]) & mask;
      while (slots[slot] !== 0) slot = (slot + SLOT_WORDS) & mask;
      for (let i = 0; i < SLOT_WORDS; i++) slots[slot + i] = oldSlots[oldSlot + i];
    }
    this.slots = slots;
  }
}
