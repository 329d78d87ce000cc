/** A growable UTF-8 buffer. Short values are copied byte by byte, which is faster than encoding a joined string. */

import { MillraceError } from '../../base/errors/errors.ts';
import { describeField, type PortabilityViolation } from '../../page/portable.ts';
import type { ShapedColumns } from '../../page/shape-code.ts';
import { writeDigits, writeEightDigits, writeFraction } from './digits.ts';

/** Thrown while encoding a record. Each enclosing object or array prepends its key or index to `path`. */
export class UnwritableValue implements PortabilityViolation {
  readonly path: PortabilityViolation['path'] = [];

  constructor(readonly description: string) {}

  static prependPath(pathSegment: string | number, error: unknown): unknown {
    if (error instanceof UnwritableValue) error.path.unshift(pathSegment);
    return error;
  }

  static toUserError(error: unknown, format: string): unknown {
    if (!(error instanceof UnwritableValue)) return error;
    const hint =
      error.description === 'a promise'
        ? 'map does not await. Use mergeMap for async work.'
        : 'Convert the value with map first.';
    return new MillraceError(
      'BAD_VALUE',
      `${describeField(error.path)} is ${error.description}, which ${format} cannot represent.`,
      { hint },
    );
  }
}

/** Space for a sign, a decimal point, 16 digits, and the overrun of the last 32-bit write. */
const MAX_NUMBER_BYTES = 24;
/** Decimals of up to 15 digits map to distinct doubles, so below this limit the fast path matches `String`. */
const MAX_EXACT_DIGITS = 1e15;
/** Above this string length, a native `Buffer.write` call is faster than the copy loop. */
const MAX_COPIED_LENGTH = 96;

/** Creates a lookup table of the ASCII characters that a format can write without escaping. */
export const createCharacterTable = (isPlain: (character: string) => boolean): Uint8Array =>
  Uint8Array.from({ length: 128 }, (_, code) => Number(isPlain(String.fromCharCode(code))));

export class TextBuffer {
  bytes = Buffer.allocUnsafeSlow(512);
  view = new DataView(this.bytes.buffer);
  length = 0;

  /** Empties the buffer and returns a view of its content, which is valid until the next write. */
  takeBytes(): Buffer {
    const text = this.bytes.subarray(0, this.length);
    this.length = 0;
    return text;
  }

  ensureCapacity(byteCount: number): void {
    if (this.length + byteCount > this.bytes.length) this.growBuffer(byteCount);
  }

  writeByte(byte: number): void {
    this.ensureCapacity(1);
    this.bytes[this.length++] = byte;
  }

  /** Returns false and writes nothing if `text` is long, has a surrogate, or has ASCII not in `characterTable`. */
  tryWritePlain(text: string, characterTable: Uint8Array): boolean {
    const textLength = text.length;
    if (textLength > MAX_COPIED_LENGTH) return false;
    this.ensureCapacity(textLength);
    const { bytes, length } = this;
    for (let i = 0; i < textLength; i++) {
      const code = text.charCodeAt(i);
      if (code > 127) return this.tryWriteNonAscii(i, text, characterTable);
      if (characterTable[code] === 0) return false;
      bytes[length + i] = code;
    }
    this.length = length + textLength;
    return true;
  }

  writeText(text: string): void {
    if (!text.isWellFormed()) throw new UnwritableValue('a string with an unpaired surrogate');
    this.ensureCapacity(3 * text.length);
    this.length += this.bytes.write(text, this.length);
  }

  writeNumber(value: number): void {
    this.ensureCapacity(MAX_NUMBER_BYTES);
    if (value === (value | 0) && value >= 0) this.length = writeDigits(this.view, this.length, value | 0);
    else this.writeGeneralNumber(value);
  }

  private writeGeneralNumber(value: number): void {
    const magnitude = Math.abs(value);
    const scaled = Math.round(magnitude * 1e4);
    const isShort = scaled < MAX_EXACT_DIGITS && scaled / 1e4 === magnitude;
    if (!isShort && !Number.isSafeInteger(value)) {
      if (!Number.isFinite(value)) throw new UnwritableValue(String(value));
      this.tryWritePlain(String(value), ALL_CHARACTERS);
      return;
    }
    if (value < 0) this.bytes[this.length++] = 45;
    const { view, length } = this;
    const integerPart = Math.floor(magnitude);
    const high = Math.floor(integerPart / 1e8);
    const low = (integerPart - high * 1e8) | 0;
    const end =
      high === 0 ? writeDigits(view, length, low) : writeEightDigits(view, writeDigits(view, length, high | 0), low);
    this.length = integerPart === magnitude ? end : writeFraction(view, end, (scaled - integerPart * 1e4) | 0);
  }

  /** Continues `tryWritePlain` at index `from`. The preceding characters are already written, one byte each. */
  private tryWriteNonAscii(from: number, text: string, characterTable: Uint8Array): boolean {
    const start = this.length;
    this.length += from;
    this.ensureCapacity(3 * text.length);
    const { bytes } = this;
    let offset = this.length;
    this.length = start;
    for (let i = from; i < text.length; i++) {
      const code = text.charCodeAt(i);
      if (code < 0x80 ? characterTable[code] === 0 : (code & 0xf800) === 0xd800) return false;
      if (code >= 0x800) bytes[offset++] = 0xe0 | (code >> 12);
      if (code >= 0x80) bytes[offset++] = code >= 0x800 ? 0x80 | ((code >> 6) & 0x3f) : 0xc0 | (code >> 6);
      bytes[offset++] = code >= 0x80 ? 0x80 | (code & 0x3f) : code;
    }
    this.length = offset;
    return true;
  }

  private growBuffer(byteCount: number): void {
    const newBytes = Buffer.allocUnsafeSlow(Math.max(2 * this.bytes.length, this.length + byteCount));
    this.bytes.copy(newBytes, 0, 0, this.length);
    this.bytes = newBytes;
    this.view = new DataView(newBytes.buffer);
  }
}

export const ALL_CHARACTERS = createCharacterTable(() => true);

export function formatIsoDate(date: Date): string {
  if (Number.isNaN(date.getTime())) throw new UnwritableValue('an invalid Date');
  return date.toISOString();
}

/** Writes records as the lines of one text format. */
export interface TextEncoder {
  write(records: readonly unknown[], out: TextBuffer): void;
  /** Writes columnar data directly. Returns false and writes nothing if the records must be decoded to objects. */
  writeColumns?(columns: ShapedColumns, out: TextBuffer): boolean;
  /** Returns the CSV columns seen so far, and whether every row written has a cell for each column. */
  getTable?(): Table;
}

export interface Table {
  columns: string[];
  isWhole: boolean;
}
