/**
 * Converts rows of one shape between a page's columns and row-major blocks. Random access to a row in a block costs one
 * cache miss, compared with one per column in a page.
 */
import type { Page } from './page.ts';
import { createEmptyColumns, resizeColumns, type ShapeCode, type ShapedColumns } from './shape-code.ts';

/** A row reference holds a block index in its high bits and a word offset in the low `OFFSET_BITS` bits. */
export const OFFSET_BITS = 22;
export const OFFSET_MASK = 2 ** OFFSET_BITS - 1;

export interface Block {
  words: Int32Array;
  view: DataView;
}

const columns = { ...createEmptyColumns(), code: undefined as ShapeCode | undefined };
let textBuffer = Buffer.allocUnsafeSlow(0);
let textView = new DataView(textBuffer.buffer);

/** Reserves 4 extra bytes, because `copyWords` may access a partial word past `byteCount`. */
function reserveText(byteCount: number): void {
  if (byteCount + 4 <= textBuffer.length) return;
  textBuffer = Buffer.allocUnsafeSlow(2 * byteCount + 4);
  textView = new DataView(textBuffer.buffer);
}

function copyWords(
  source: DataView,
  sourceOffset: number,
  target: DataView,
  targetOffset: number,
  byteCount: number,
): void {
  for (let i = 0; i < byteCount; i += 4)
    target.setInt32(targetOffset + i, source.getInt32(sourceOffset + i, true), true);
}

const toWords = ({ buffer, byteOffset, length }: Float64Array) => new Int32Array(buffer, byteOffset, 2 * length);

/** Row format: layout id, fixed-width values, index into `extras`, the end offset of each string, and string data. */
export class RowLayout {
  private readonly extras: unknown[] = [];
  private readonly fixedWords: number;
  private readonly encoding: BufferEncoding;

  constructor(
    private readonly id: number,
    readonly code: ShapeCode,
    readonly charBytes: number,
  ) {
    const { floats, ints, bytes, strings, extras } = code.widths;
    this.fixedWords = 1 + 2 * floats + ints + bytes + Math.min(1, extras) + strings;
    this.encoding = charBytes === 1 ? 'latin1' : 'utf16le';
  }

  /** Returns an upper bound on the words needed for the page's rows. */
  getMaxWordCount({ count, text }: Page): number {
    return count * (this.fixedWords + 1) + Math.ceil((text.length * this.charBytes) / 4);
  }

  /** Writes the rows of `page` starting at word `from`, and each row's offset to `offsets`. Returns the end offset. */
  scatterRows(page: Page, { words, view }: Block, from: number, offsets: Int32Array): number {
    const { count, ints, bytes, ends } = page;
    const { widths } = this.code;
    const { charBytes } = this;
    const floats = toWords(page.floats);
    reserveText(page.text.length * charBytes);
    textBuffer.write(page.text, this.encoding);
    let offset = from;
    for (let i = 0; i < count; i++) {
      offsets[i] = offset;
      words[offset++] = this.id;
      for (let c = 0; c < widths.floats; c++) {
        words[offset++] = floats[2 * (c * count + i)];
        words[offset++] = floats[2 * (c * count + i) + 1];
      }
      for (let c = 0; c < widths.ints; c++) words[offset++] = ints[c * count + i];
      for (let c = 0; c < widths.bytes; c++) words[offset++] = bytes[c * count + i];
      if (widths.extras > 0) words[offset++] = this.extras.length + i * widths.extras;
      const firstString = i * widths.strings;
      for (let s = 1; s <= widths.strings; s++) words[offset++] = ends[firstString + s] - ends[firstString];
      const textBytes = (ends[firstString + widths.strings] - ends[firstString]) * charBytes;
      copyWords(textView, ends[firstString] * charBytes, view, 4 * offset, textBytes);
      offset += (textBytes + 3) >> 2;
    }
    for (const value of page.extras) this.extras.push(value);
    return offset;
  }

  /** Returns columns for the first `count` of `refs`, which must all use this layout. Valid until the next call. */
  gatherRows(blocks: Block[], refs: Int32Array, count: number): ShapedColumns {
    const { widths } = this.code;
    const { charBytes, fixedWords } = this;
    resizeColumns(columns, widths, count);
    const { ints, bytes, ends, extras } = columns;
    const floats = toWords(columns.floats);
    let textLength = 0;
    for (let i = 0; i < count && widths.strings > 0; i++) {
      textLength += blocks[refs[i] >> OFFSET_BITS].words[(refs[i] & OFFSET_MASK) + fixedWords - 1];
    }
    reserveText(textLength * charBytes);
    for (let i = 0, end = 0; i < count; i++) {
      const { words, view } = blocks[refs[i] >> OFFSET_BITS];
      let offset = (refs[i] & OFFSET_MASK) + 1;
      for (let c = 0; c < widths.floats; c++) {
        floats[2 * (c * count + i)] = words[offset++];
        floats[2 * (c * count + i) + 1] = words[offset++];
      }
      for (let c = 0; c < widths.ints; c++) ints[c * count + i] = words[offset++];
      for (let c = 0; c < widths.bytes; c++) bytes[c * count + i] = words[offset++];
      for (let c = 0; c < widths.extras; c++) extras.push(this.extras[words[offset] + c]);
      if (widths.extras > 0) offset++;
      if (widths.strings === 0) continue;
      for (let s = 1; s <= widths.strings; s++) ends[i * widths.strings + s] = end + words[offset++];
      copyWords(view, 4 * offset, textView, end * charBytes, words[offset - 1] * charBytes);
      end += words[offset - 1];
    }
    columns.text = textBuffer.toString(this.encoding, 0, textLength * charBytes);
    columns.code = this.code;
    return columns as ShapedColumns;
  }
}
