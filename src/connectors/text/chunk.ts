/** A range of complete lines of a text file, as bytes for scanning and as a string for slicing values. */
import { isAscii, isUtf8, transcode } from 'node:buffer';

export const LF = 10;
export const CR = 13;
export const SPACE = 32;
export const QUOTE = 34;
/** Padding after the data, so that a scanner can read 32-bit words without bounds checks. */
export const PADDING_BYTES = 16;

/** A record that cannot be parsed. The reader converts the chunk-relative `offset` to a file name and line number. */
export class InvalidRecord {
  constructor(
    readonly offset: number,
    readonly cause: string,
    readonly hint: string,
  ) {}
}

/** One native call to decode a single value costs as much as bulk-decoding this many bytes. */
const BYTES_PER_CALL = 256;
const MIN_SAMPLE_BYTES = 2048;

/** Several times faster than `toString` for mostly non-ASCII text. `bytes` must be valid UTF-8. */
export const decodeUtf8 = (bytes: Buffer): string => transcode(bytes, 'utf8', 'utf16le').toString('utf16le');

/** Counts the bytes of `word` whose high bit is set. */
const countHighBits = (word: number) => Math.imul((word >>> 7) & 0x01010101, 0x01010101) >>> 24;

export class Chunk {
  readonly view: DataView;
  /** `bytes` decoded as Latin-1, which equals the UTF-8 decoding for ASCII ranges. */
  readonly text: string;
  /** If false, a scanner must call `findEncodingError` for each record. */
  readonly isUtf8: boolean;
  /** The bytes in `[asciiFrom, asciiTo)` are known to be ASCII. */
  private asciiFrom = 0;
  private asciiTo: number;
  private nonAsciiSliceCount = 0;
  /** The entire chunk decoded as UTF-8. Set once non-ASCII values prove frequent. */
  private decodedText: string | undefined = undefined;
  /** A byte offset, and the corresponding index in `decodedText`. */
  private byteCursor = 0;
  private codeUnitCursor = 0;

  constructor(
    readonly bytes: Buffer,
    readonly end: number,
    /** Whether this is the final chunk, so that a record that is incomplete at `end` is unterminated. */
    readonly isLast: boolean,
  ) {
    this.view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
    this.text = bytes.toString('latin1', 0, end);
    this.asciiTo = isAscii(bytes.subarray(0, end)) ? end : 0;
    this.isUtf8 = this.asciiTo === end || isUtf8(bytes.subarray(0, end));
  }

  findEncodingError(from: number, to: number): InvalidRecord | undefined {
    if (this.isUtf8 || isUtf8(this.bytes.subarray(from, to))) return undefined;
    const hint = "Specify the file's encoding, such as encoding: 'windows-1252' for Excel, or save the file as UTF-8.";
    return new InvalidRecord(from, 'these bytes are not UTF-8', hint);
  }

  slice(from: number, to: number): string {
    return to <= this.asciiTo && from >= this.asciiFrom ? this.text.substring(from, to) : this.sliceSlowPath(from, to);
  }

  /** Returns the offset of the first CR or LF at or after `from`. */
  findLineEnd(from: number): number {
    const { bytes } = this;
    let offset = from;
    while (bytes[offset] > CR || (bytes[offset] !== LF && bytes[offset] !== CR)) offset++;
    return offset;
  }

  /** Returns the offset after the line break (LF, CR or CRLF) at `offset`. */
  skipLineBreak(offset: number): number {
    return this.bytes[offset] === CR && this.bytes[offset + 1] === LF ? offset + 2 : offset + 1;
  }

  private sliceSlowPath(from: number, to: number): string {
    if (from > this.asciiTo || from < this.asciiFrom || this.asciiTo === 0) {
      const { view, bytes, end } = this;
      let offset = from;
      while (offset < end && (view.getInt32(offset, true) & 0x80808080) === 0) offset += 4;
      while (offset < end && bytes[offset] < 0x80) offset++;
      this.asciiFrom = from;
      this.asciiTo = offset;
    }
    return to <= this.asciiTo ? this.text.substring(from, to) : this.decodeRange(from, to);
  }

  private decodeRange(from: number, to: number): string {
    const shouldDecodeChunk =
      this.isUtf8 && ++this.nonAsciiSliceCount * BYTES_PER_CALL > Math.max(from, MIN_SAMPLE_BYTES);
    if (shouldDecodeChunk) this.decodedText ??= decodeUtf8(this.bytes.subarray(0, this.end));
    if (this.decodedText === undefined || from < this.byteCursor) return this.bytes.toString('utf8', from, to);
    return this.decodedText.substring(this.toCodeUnitIndex(from), this.toCodeUnitIndex(to));
  }

  /** Advances both cursors to `offset`. A byte counts as 1 code unit, except `10xxxxxx` (0) and `1111xxxx` (2). */
  private toCodeUnitIndex(offset: number): number {
    const { view } = this;
    let codeUnitIndex = this.codeUnitCursor + offset - this.byteCursor;
    for (let wordOffset = this.byteCursor; wordOffset < offset; wordOffset += 4) {
      const word = view.getInt32(wordOffset, true) << (8 * Math.max(0, wordOffset + 4 - offset));
      const pairs = word & (word << 1);
      codeUnitIndex += countHighBits(pairs & (pairs << 2)) - countHighBits(word & ~pairs);
    }
    this.byteCursor = offset;
    this.codeUnitCursor = codeUnitIndex;
    return codeUnitIndex;
  }
}

/** Creates a chunk of the complete lines in the first `length` bytes. With `isLast`, appends a missing final LF. */
export function createChunk(bytes: Buffer, length: number, isLast: boolean): Chunk {
  if (length <= 0) return new Chunk(bytes, 0, isLast);
  if (isLast) {
    if (bytes[length - 1] === LF) return new Chunk(bytes, length, true);
    bytes[length] = LF;
    return new Chunk(bytes, length + 1, true);
  }
  const afterLineFeed = bytes.lastIndexOf(LF, length - 1) + 1;
  // Ignore a CR in the last byte, because it may be the first byte of a CRLF.
  return new Chunk(bytes, afterLineFeed + bytes.subarray(afterLineFeed, length - 1).lastIndexOf(CR) + 1, false);
}

export function countLineBreaks(text: string): number {
  let lineBreakCount = 0;
  for (let offset = text.indexOf('\n'); offset >= 0; offset = text.indexOf('\n', offset + 1)) lineBreakCount++;
  for (let offset = text.indexOf('\r'); offset >= 0; offset = text.indexOf('\r', offset + 1))
    if (text[offset + 1] !== '\n') lineBreakCount++;
  return lineBreakCount;
}
