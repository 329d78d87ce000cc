/** Validates a page body and exposes its columns for reading. */
import { deserialize } from 'node:v8';
import { toBuffer } from '../base/codecs.ts';
import { inspectValue } from '../base/errors/errors.ts';
import { estimateBytes } from '../base/memory.ts';
import { createCorruptPageError } from './frame.ts';
import { computePageLayout, PAGE_HEADER_FIELDS, type PageHeader, SHAPE_OFFSET } from './layout.ts';
import { isShape, type Shape } from './shape.ts';
import { type Columns, compileShape, MAX_PAGE_ROWS, type ShapeCode } from './shape-code.ts';

function parseShape(json: string): Shape {
  try {
    const shape: unknown = JSON.parse(json);
    if (isShape(shape)) return shape;
  } catch {
    // Invalid JSON is reported below, with the same error as an invalid shape.
  }
  throw createCorruptPageError(`the shape section is ${inspectValue(json)}, expected a JSON shape`);
}

function parseExtras(bytes: Uint8Array, length: number): unknown[] {
  try {
    const extras: unknown = length === 0 ? [] : deserialize(bytes);
    if (Array.isArray(extras) && extras.length === length) return extras;
  } catch {
    // A deserialisation failure is reported below, with the same error as a length mismatch.
  }
  throw createCorruptPageError(`the extras section does not deserialise to an array of ${length} values`);
}

export class Page<T = unknown> implements Columns {
  readonly count: number;
  readonly floats: Float64Array;
  readonly ints: Int32Array;
  readonly bytes: Uint8Array;
  readonly ends: Int32Array;
  readonly text: string;
  readonly extras: unknown[];
  /** The bytes of memory that the page retains. */
  readonly retainedBytes: number;
  /** The part of `retainedBytes` used by untyped values. */
  readonly extraBytes: number;
  readonly charBytes: number;
  readonly code: ShapeCode;

  constructor(bytes: Uint8Array) {
    if (bytes.length < SHAPE_OFFSET)
      throw createCorruptPageError(`the page body has ${bytes.length} bytes, expected at least ${SHAPE_OFFSET}`);
    const body = toBuffer(bytes);
    const header = {} as PageHeader;
    for (const [i, field] of PAGE_HEADER_FIELDS.entries()) header[field] = body.readUInt32LE(4 * i);
    const { count, charBytes } = header;
    if (count === 0 || count > MAX_PAGE_ROWS || (charBytes !== 1 && charBytes !== 2))
      throw createCorruptPageError(
        `the page header has count=${count} (expected 1 to ${MAX_PAGE_ROWS}) and charBytes=${charBytes} (expected 1 or 2)`,
      );
    this.code = compileShape(body.toString('utf8', SHAPE_OFFSET, SHAPE_OFFSET + header.shapeBytes), parseShape);
    const { widths } = this.code;
    const layout = computePageLayout(header, widths);
    if (layout.size !== body.length)
      throw createCorruptPageError(`the page body has ${body.length} bytes, expected ${layout.size}`);

    // Columns are views of `bytes`, which is copied only if it is not 8-byte aligned.
    const { buffer, byteOffset: baseOffset } =
      bytes.byteOffset % 8 === 0 ? bytes : new Uint8Array(bytes.subarray(0, layout.text));
    this.count = count;
    this.floats = new Float64Array(buffer, baseOffset + layout.floats, widths.floats * count);
    this.ints = new Int32Array(buffer, baseOffset + layout.ints, widths.ints * count);
    this.ends = new Int32Array(buffer, baseOffset + layout.ends, widths.strings * count + 1);
    this.bytes = new Uint8Array(buffer, baseOffset + layout.bytes, widths.bytes * count);
    this.text = body.toString(charBytes === 1 ? 'latin1' : 'utf16le', layout.text, layout.extras);
    this.extras = parseExtras(body.subarray(layout.extras), widths.extras * count);
    if (this.ends[widths.strings * count] !== this.text.length)
      throw createCorruptPageError(
        `the text length is ${this.text.length}, expected ${this.ends[widths.strings * count]}`,
      );
    this.charBytes = charBytes;
    this.extraBytes = widths.extras && Math.max(header.extraBytes, estimateBytes(this.extras));
    this.retainedBytes = layout.extras + this.extraBytes;
  }

  static readRowCount(body: Uint8Array): number {
    return toBuffer(body).readUInt32LE(0);
  }

  decodeRows(): T[] {
    return this.code.decodeRows(this) as T[];
  }
}
