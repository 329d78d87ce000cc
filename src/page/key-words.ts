/**
 * Encodes keys as sequences of signed 32-bit words. The encoding is canonical, order-preserving and prefix-free, so it
 * is used for hashing, partitioning and sorting.
 *
 * A number is its two IEEE 754 words, transformed to compare as integers. Every other type starts with a tag from the
 * NaN bit patterns above Infinity.
 */

export type KeyPart = string | number | bigint | boolean | null | undefined | Date;
/** `readonly []` makes an array literal infer as a tuple. */
export type Key = KeyPart | readonly [] | readonly Key[];

export const KeyTag = {
  nan: 0x7ff10000,
  bigint: 0x7ff20000,
  date: 0x7ff30000,
  /** The low 16 bits hold the string's first two bytes. */
  string: 0x7ff40000,
  boolean: 0x7ff50000,
  array: 0x7ff60000,
  null: 0x7fff0000,
  /** Lower than any key's first word, so a shorter array sorts first. */
  arrayEnd: -0x80000000,
} as const;

export const SIGN_BIT = -0x80000000;
export const MAGNITUDE_MASK = 0x7fffffff;
/** Code units from this value up take three 7-bit bytes. Lower ones take one byte, `unit + 1`; 0 is the terminator. */
export const MIN_WIDE_CODE_UNIT = 0x7f;

const float = new Float64Array(1);
const floatWords = new Int32Array(float.buffer);
const codeUnits: number[] = [];

/** Decodes keys. Each `read` advances `offset` past the key. */
export class KeyReader {
  offset = 0;

  read(words: Int32Array): Key {
    const firstWord = words[this.offset++];
    if (firstWord < KeyTag.nan) {
      floatWords[1] = firstWord < 0 ? firstWord ^ MAGNITUDE_MASK : firstWord;
      floatWords[0] = words[this.offset++] ^ (firstWord < 0 ? MAGNITUDE_MASK : SIGN_BIT);
      const number = float[0];
      // `| 0` lets V8 store a small integer unboxed in the output record.
      return number === (number | 0) ? number | 0 : number;
    }
    switch (firstWord & 0xffff0000) {
      case KeyTag.string:
        return this.readString(words, firstWord);
      case KeyTag.nan:
        return Number.NaN;
      case KeyTag.date:
        return new Date(this.read(words) as number);
      case KeyTag.boolean:
        return firstWord !== KeyTag.boolean;
      case KeyTag.bigint:
        return this.readBigint(words);
      case KeyTag.array: {
        const parts: Key[] = [];
        while (words[this.offset] !== KeyTag.arrayEnd) parts.push(this.read(words));
        this.offset++;
        return parts;
      }
      default:
        return null;
    }
  }

  private readString(words: Int32Array, firstWord: number): string {
    let text = '';
    let word = firstWord;
    let wideCodeUnit = 0;
    let wideByteCount = 0;
    codeUnits.length = 0;
    for (let shift = 8; ; shift -= 8) {
      if (shift < 0) {
        word = words[this.offset++] ^ SIGN_BIT;
        shift = 24;
      }
      const byte = (word >>> shift) & 0xff;
      if (byte === 0) return text + String.fromCharCode(...codeUnits);
      if (byte < 0x80) codeUnits.push(byte - 1);
      else {
        wideCodeUnit = (wideCodeUnit << 7) | (byte & 0x7f);
        if (++wideByteCount % 3 === 0) codeUnits.push(wideCodeUnit & 0xffff);
      }
      if (codeUnits.length === 4096) text += String.fromCharCode(...codeUnits.splice(0));
    }
  }

  private readBigint(words: Int32Array): bigint {
    const length = words[this.offset++];
    let magnitude = 0n;
    for (let i = Math.abs(length); i > 0; i--) {
      magnitude = (magnitude << 32n) | BigInt((words[this.offset++] ^ (length < 0 ? MAGNITUDE_MASK : SIGN_BIT)) >>> 0);
    }
    return length < 0 ? -magnitude : magnitude;
  }
}

/** Deterministic and non-cryptographic. Never use a random `seed`: key groups in checkpoints depend on the hash. */
export function hashWords(words: Int32Array, from: number, to: number, seed = 0): number {
  let hash = seed;
  for (let i = from; i < to; i++) {
    hash = Math.imul(hash ^ words[i], 0x9e3779b1);
    hash = Math.imul(hash ^ (hash >>> 15), 0x85ebca6b);
    hash ^= hash >>> 13;
  }
  return hash;
}

const KEY_GROUP_BITS = 12;

/** Uses the high bits of `hash`. With the low bits, a partition's keys would collide in the consumer's hash table. */
export const getKeyGroup = (hash: number): number => hash >>> (32 - KEY_GROUP_BITS);
export const getOwnerPartition = (keyGroup: number, partitionCount: number): number =>
  (keyGroup * partitionCount) >>> KEY_GROUP_BITS;
