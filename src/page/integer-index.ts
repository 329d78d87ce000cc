/** Maps small non-negative integer keys to ids with a direct-address array, a tenth of the size of a hash table. */
import { consumePrefetchResult, ensureCapacity } from '../base/memory.ts';
import type { KeyList } from './key-list.ts';
import { SIGN_BIT } from './key-words.ts';

const EXPONENT_BIAS = 1023;
const MAX_EXPONENT = 29;

/** Decodes the keys into `output`. Returns the maximum, or -1 if any key is not an integer in [0, 2³⁰). */
export function decodeIntegerKeys({ words, starts, count }: KeyList, output: Int32Array): number {
  if (starts[count] !== 2 * count) return -1;
  let maxValue = 0;
  for (let i = 0; i < count; i++) {
    if (starts[i] !== 2 * i) return -1;
    const high = words[2 * i];
    const low = words[2 * i + 1] ^ SIGN_BIT;
    const exponent = (high >> 20) - EXPONENT_BIAS;
    // The leading 1 and the mantissa's first 31 bits.
    const bits = SIGN_BIT | (high << 11) | (low >>> 21);
    if (exponent >= 0 && exponent <= MAX_EXPONENT && ((bits << (exponent + 1)) | (low << 11)) === 0)
      output[i] = bits >>> (31 - exponent);
    else if ((high | low) === 0) output[i] = 0;
    else return -1;
    maxValue = Math.max(maxValue, output[i]);
  }
  return maxValue;
}

export class IntegerIndex {
  /** Indexed by key. Each entry is the id plus 1, or 0 if the key is absent. */
  private entries: Int32Array;

  /** Assigns the id `i` to the key `values[i]`. */
  constructor(values: Int32Array, maxValue: number) {
    this.entries = new Int32Array(maxValue + 1);
    for (let id = 0; id < values.length; id++) this.entries[values[id]] = id + 1;
  }

  get retainedBytes(): number {
    return this.entries.byteLength;
  }

  /** Replaces each of `values` with its id. An absent key is added to `internedKeys` if provided, else maps to -1. */
  lookUpIds(list: KeyList, values: Int32Array, maxValue: number, internedKeys: KeyList | undefined): void {
    if (internedKeys) this.entries = ensureCapacity(this.entries, maxValue + 1);
    const { entries } = this;
    const { count } = list;
    const lastIndex = entries.length - 1;
    let sum = 0;
    for (let i = 0; i < count; i++) sum |= entries[Math.min(values[i], lastIndex)];
    consumePrefetchResult(sum);
    for (let i = 0; i < count; i++) {
      const value = values[i];
      if (internedKeys && entries[value] === 0) {
        internedKeys.copyKey(list, i);
        entries[value] = internedKeys.count;
      }
      values[i] = value > lastIndex ? -1 : entries[value] - 1;
    }
  }
}
