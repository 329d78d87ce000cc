/** Branch-free encoding and decoding of string keys whose code units each take one byte. */
import { KeyTag, SIGN_BIT } from './key-words.ts';

/** From this string length on, one `Buffer.write` call is faster than reading each code unit. */
const MIN_COPIED_LENGTH = 40;
const MAX_COPIED_LENGTH = 4096;
const MAX_TEXT_WORDS = 2 ** 18;
const ONES = 0x01010101;

const copyBuffer = Buffer.allocUnsafeSlow(MAX_COPIED_LENGTH + 4);
const copyView = new DataView(copyBuffer.buffer);

/** Writes the full words after the first word. Returns -1 if a code unit of `text` needs more than one byte. */
function writeViaBuffer(text: string, words: Int32Array, offset: number, wordCount: number): number {
  // The UTF-8 byte length equals the string length only for ASCII.
  if (copyBuffer.write(text) !== text.length) return -1;
  let bits = 0;
  for (let i = 1; i < wordCount; i++) {
    const bytes = copyView.getInt32(4 * i - 2);
    const word = (bytes + ONES) | 0;
    bits |= bytes | word;
    words[offset + i] = word ^ SIGN_BIT;
  }
  return (bits & 0x80808080) === 0 ? 0 : -1;
}

/** Returns the end offset of the encoded `text`, or -1 if it is empty or not ASCII. Needs at least 3 free `words`. */
export function writeAscii(text: string, words: Int32Array, offset: number): number {
  const { length } = text;
  if (length === 0) return -1;
  const lastWordIndex = (length + 2) >> 2;
  // The masks yield 0 past the end of `text`. Not split into helper functions, because V8 would inline only some.
  const hasSecond = (1 - length) >> 31;
  const first = text.charCodeAt(0) + 1;
  const second = (text.charCodeAt(1 & hasSecond) + 1) & hasSecond;
  let bits = first | second;
  if (bits >>> 7 !== 0) return -1;
  words[offset] = KeyTag.string | (first << 8) | second;
  const usesBuffer = length >= MIN_COPIED_LENGTH && length <= MAX_COPIED_LENGTH;
  if (usesBuffer) bits |= writeViaBuffer(text, words, offset, lastWordIndex);
  // All short strings take the same number of iterations, so the loop branch is predictable.
  for (
    let wordIndex = usesBuffer ? lastWordIndex : 1,
      end = lastWordIndex + (((lastWordIndex - 2) >> 31) & (2 - lastWordIndex));
    wordIndex <= end;
    wordIndex++
  ) {
    const i = 4 * wordIndex - 2;
    const hasA = (i - length) >> 31;
    const hasB = (i + 1 - length) >> 31;
    const hasC = (i + 2 - length) >> 31;
    const hasD = (i + 3 - length) >> 31;
    const a = (text.charCodeAt(i & hasA) + 1) & hasA;
    const b = (text.charCodeAt((i + 1) & hasB) + 1) & hasB;
    const c = (text.charCodeAt((i + 2) & hasC) + 1) & hasC;
    const d = (text.charCodeAt((i + 3) & hasD) + 1) & hasD;
    bits |= a | b | c | d;
    words[offset + wordIndex] = ((a << 24) | (b << 16) | (c << 8) | d) ^ SIGN_BIT;
  }
  return bits >>> 7 === 0 ? offset + lastWordIndex + 1 : -1;
}

export const isStringKey = (firstWord: number): boolean => (firstWord & 0xffff0000) === KeyTag.string;

/** Returns the length of the ASCII string encoded in `words[from..to)`, or -1 for any other key. */
export function getAsciiLength(words: Int32Array, from: number, to: number): number {
  if (!isStringKey(words[from])) return -1;
  let lastWord = words[from] & 0xffff;
  let bits = lastWord;
  for (let i = from + 1; i < to; i++) {
    // A zero byte terminates a string, so further words mean that this is a compound key.
    if ((lastWord & 0xff) === 0) return -1;
    lastWord = words[i] ^ SIGN_BIT;
    bits |= lastWord;
  }
  const zeroBytes = lastWord === 0 ? (to - from === 1 ? 2 : 4) : (31 - Math.clz32(lastWord & -lastWord)) >> 3;
  return (bits & 0x80808080) === 0 ? 4 * (to - from) - 2 - zeroBytes : -1;
}

/** Decodes each byte of `words[from..to)` to one character. Only the bytes of ASCII string keys decode correctly. */
export function decodeAsciiText(words: Int32Array, from: number, to: number): string | undefined {
  if (to - from > MAX_TEXT_WORDS) return undefined;
  const bytes = Buffer.allocUnsafe(4 * (to - from));
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  // Setting each byte's high bit prevents a borrow when 1 is subtracted from a zero byte.
  for (let i = from; i < to; i++) view.setInt32(4 * (i - from), ((words[i] | 0x80808080) - ONES) & 0x7f7f7f7f);
  return bytes.toString('latin1');
}
