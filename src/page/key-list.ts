/** Keys packed into typed arrays. The list retains no user strings, and its memory usage is known exactly. */
import { inspectValue, MillraceError } from '../base/errors/errors.ts';
import { ensureCapacity } from '../base/memory.ts';
import { decodeAsciiText, getAsciiLength, isStringKey, writeAscii } from './ascii-key.ts';
import { hashWords, type Key, KeyReader, KeyTag, MAGNITUDE_MASK, MIN_WIDE_CODE_UNIT, SIGN_BIT } from './key-words.ts';

const MAX_NESTING = 32;
const float = new Float64Array(1);
const floatWords = new Int32Array(float.buffer);
const reader = new KeyReader();

/** A `KeyList` as plain data that can be stored in a page. */
export interface PackedKeys {
  words: Int32Array;
  starts: Int32Array;
}

export class KeyList {
  count = 0;
  words: Int32Array = new Int32Array(16);
  /** Key `i` is the words from `starts[i]` up to `starts[i + 1]`. */
  starts: Int32Array = new Int32Array(16);
  /** The write offset in `words`. */
  private end = 0;
  private bytes: Buffer | undefined;

  /** `operatorName` appears in the error for an invalid key. */
  constructor(private readonly operatorName = 'an operator') {}

  static unpackKeys({ words, starts }: PackedKeys): KeyList {
    const list = new KeyList();
    list.words = words;
    list.starts = starts;
    list.count = starts.length - 1;
    list.end = starts[list.count];
    return list;
  }

  /** Returns a copy of the keys at `indexes`. */
  selectKeys(indexes: ArrayLike<number>): PackedKeys {
    const source = this.words;
    const sourceStarts = this.starts;
    const starts = new Int32Array(indexes.length + 1);
    for (let i = 0; i < indexes.length; i++)
      starts[i + 1] = starts[i] + sourceStarts[indexes[i] + 1] - sourceStarts[indexes[i]];
    const words = new Int32Array(starts[indexes.length]);
    for (let i = 0, offset = 0; i < indexes.length; i++) {
      for (let j = sourceStarts[indexes[i]], end = starts[i + 1]; offset < end;) words[offset++] = source[j++];
    }
    return { words, starts };
  }

  get retainedBytes(): number {
    return this.words.byteLength + this.starts.byteLength;
  }

  get usedBytes(): number {
    return 4 * (this.end + this.count);
  }

  clear(): void {
    this.count = 0;
    this.end = 0;
  }

  add(key: unknown): void {
    this.write(key, 0);
    this.finishKey();
  }

  /** Appends one part of a compound key; `finishKey` completes the key. `null` sorts last in both directions. */
  addPart(key: unknown, isDescending: boolean): void {
    const from = this.end;
    this.write(key, 0);
    if (!isDescending) return;
    const { words, end } = this;
    if (words[from] !== KeyTag.null) for (let i = from; i < end; i++) words[i] = ~words[i];
  }

  /** Appends the encoded words `source[from..to)` to the current key. */
  addWords(source: Int32Array, from: number, to: number): void {
    const words = this.reserveWords(to - from);
    let { end } = this;
    for (let i = from; i < to; i++) words[end++] = source[i];
    this.end = end;
  }

  finishKey(): void {
    if (this.count + 2 > this.starts.length) this.starts = ensureCapacity(this.starts, this.count + 2);
    this.starts[++this.count] = this.end;
  }

  copyKey(source: KeyList, index: number): void {
    this.addWords(source.words, source.starts[index], source.starts[index + 1]);
    this.finishKey();
  }

  /** Returns the key at `index`, or its first part if it is a compound key. */
  getKey(index: number): Key {
    reader.offset = this.starts[index];
    return reader.read(this.words);
  }

  /** Like `getKey` for `count` keys from index `from`. ASCII keys are slices of one string, which they retain. */
  getKeys(from: number, count: number): Key[] {
    const { words, starts } = this;
    const keys = new Array<Key>(count);
    const firstOffset = starts[from];
    const text = isStringKey(words[firstOffset])
      ? decodeAsciiText(words, firstOffset, starts[from + count])
      : undefined;
    for (let i = 0; i < count; i++) {
      const start = starts[from + i];
      const length = text === undefined ? -1 : getAsciiLength(words, start, starts[from + i + 1]);
      const offset = 4 * (start - firstOffset) + 2;
      keys[i] = length < 0 ? this.getKey(from + i) : (text as string).substring(offset, offset + length);
    }
    return keys;
  }

  /** Returns the encoded key at `index` as a Latin-1 string, one character per byte. */
  getKeyText(index: number): string {
    const { words, starts } = this;
    if (this.bytes?.buffer !== words.buffer) this.bytes = Buffer.from(words.buffer);
    return this.bytes.toString(
      'latin1',
      words.byteOffset + 4 * starts[index],
      words.byteOffset + 4 * starts[index + 1],
    );
  }

  /** Adds a key from `text`, a result of `getKeyText`. */
  addKeyText(text: string): void {
    for (let i = 0; i < text.length; i += 4) {
      const low = text.charCodeAt(i) | (text.charCodeAt(i + 1) << 8);
      this.writeWord(low | (text.charCodeAt(i + 2) << 16) | (text.charCodeAt(i + 3) << 24));
    }
    this.finishKey();
  }

  hashKey(index: number, seed = 0): number {
    return hashWords(this.words, this.starts[index], this.starts[index + 1], seed);
  }

  isNull(index: number): boolean {
    return this.words[this.starts[index]] === KeyTag.null;
  }

  compare(index: number, other: KeyList, otherIndex: number): number {
    const { words } = this;
    const otherWords = other.words;
    const end = this.starts[index + 1];
    for (let i = this.starts[index], j = other.starts[otherIndex]; i < end; i++, j++) {
      if (words[i] !== otherWords[j]) return words[i] < otherWords[j] ? -1 : 1;
    }
    return 0;
  }

  /** Requires keys of equal length. Has no early exit, because the keys are expected to be equal. */
  equals(index: number, other: KeyList, otherIndex: number): boolean {
    const { words } = this;
    const otherWords = other.words;
    const end = this.starts[index + 1];
    let differences = 0;
    for (let i = this.starts[index], j = other.starts[otherIndex]; i < end; i++, j++)
      differences |= words[i] ^ otherWords[j];
    return differences === 0;
  }

  private reserveWords(wordCount: number): Int32Array {
    if (this.end + wordCount > this.words.length) this.words = ensureCapacity(this.words, this.end + wordCount);
    return this.words;
  }

  private write(key: unknown, depth: number): void {
    if (typeof key === 'string') this.writeString(key);
    else if (typeof key === 'number') this.writeNumber(key);
    else this.writeTaggedKey(key, depth);
  }

  private writeWord(word: number): void {
    this.reserveWords(1)[this.end++] = word;
  }

  private writeNumber(number: number): void {
    if (Number.isNaN(number)) {
      this.writeWord(KeyTag.nan);
      return;
    }
    const words = this.reserveWords(2);
    // Adding zero turns -0 into 0.
    float[0] = number + 0;
    const signMask = floatWords[1] >> 31;
    words[this.end] = floatWords[1] ^ (signMask & MAGNITUDE_MASK);
    words[this.end + 1] = floatWords[0] ^ SIGN_BIT ^ signMask;
    this.end += 2;
  }

  private writeString(text: string): void {
    const words = this.reserveWords(text.length + 3);
    const end = writeAscii(text, words, this.end);
    if (end >= 0) this.end = end;
    else this.writeAnyString(text);
  }

  private writeAnyString(text: string): void {
    const { length } = text;
    const words = this.reserveWords(length + 2);
    let { end } = this;
    let word = KeyTag.string >> 16;
    let byteCount = 2;
    let signMask = 0;
    for (let i = 0; i < length; i++) {
      const codeUnit = text.charCodeAt(i);
      let byte = codeUnit + 1;
      if (codeUnit >= MIN_WIDE_CODE_UNIT) {
        for (let shift = 14; shift > 0; shift -= 7) {
          word = (word << 8) | 0x80 | ((codeUnit >> shift) & 0x7f);
          if ((++byteCount & 3) !== 0) continue;
          words[end++] = word ^ signMask;
          signMask = SIGN_BIT;
        }
        byte = 0x80 | (codeUnit & 0x7f);
      }
      word = (word << 8) | byte;
      if ((++byteCount & 3) !== 0) continue;
      words[end++] = word ^ signMask;
      signMask = SIGN_BIT;
    }
    // Two shifts, because JavaScript treats a shift by 32 as a shift by 0.
    words[end] = ((word << 8) << (24 - 8 * (byteCount & 3))) ^ signMask;
    this.end = end + 1;
  }

  private writeTaggedKey(key: unknown, depth: number): void {
    if (Array.isArray(key) && depth < MAX_NESTING) {
      this.writeWord(KeyTag.array);
      for (let i = 0; i < key.length; i++) this.write(key[i], depth + 1);
      this.writeWord(KeyTag.arrayEnd);
    } else if (key === null || key === undefined) this.writeWord(KeyTag.null);
    else if (typeof key === 'boolean') this.writeWord(KeyTag.boolean + Number(key));
    else if (typeof key === 'bigint') this.writeBigint(key);
    else if (key instanceof Date) {
      this.writeWord(KeyTag.date);
      this.writeNumber(key.getTime());
    } else {
      const expected = Array.isArray(key)
        ? `at most ${MAX_NESTING} levels of nested arrays`
        : 'a string, number, bigint, boolean, null, Date or an array of those';
      throw new MillraceError(
        'BAD_KEY',
        `${this.operatorName} received the key ${inspectValue(key)}, expected ${expected}.`,
        { hint: 'For a compound key, return a flat array of its fields.' },
      );
    }
  }

  private writeBigint(value: bigint): void {
    const digits: number[] = [];
    for (let remaining = value < 0n ? -value : value; remaining > 0n; remaining >>= 32n)
      digits.push(Number(remaining & 0xffffffffn));
    this.writeWord(KeyTag.bigint);
    this.writeWord(value < 0n ? -digits.length : digits.length);
    for (const digit of digits.reverse()) this.writeWord(digit ^ (value < 0n ? MAGNITUDE_MASK : SIGN_BIT));
  }
}

/** Returns a comparator that orders two values in key order. */
export function createKeyComparator(operatorName: string): (a: unknown, b: unknown) => number {
  const pair = new KeyList(operatorName);
  return (a, b) => {
    const isDirectlyComparable = typeof a === typeof b && (typeof a === 'number' || typeof a === 'string');
    if (isDirectlyComparable && (a as number) < (b as number)) return -1;
    if (isDirectlyComparable && (a as number) > (b as number)) return 1;
    pair.clear();
    pair.add(a);
    pair.add(b);
    return pair.compare(0, pair, 1);
  };
}
