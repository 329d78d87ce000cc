import { serialize } from 'node:v8';
import { allocateFrame, type Frame, FrameKind, HEADER_BYTES } from './frame.ts';
import { computePageLayout, PAGE_HEADER_FIELDS, type PageHeader, SHAPE_OFFSET } from './layout.ts';
import type { Columns, ShapeCode } from './shape-code.ts';

const EMPTY_BYTES = new Uint8Array(0);

/** Returns a page frame with the first `count` rows of `columns`. */
export function createPageFrame({ json, widths }: ShapeCode, columns: Columns, count: number): Frame {
  const { text } = columns;
  const extras = columns.extras.length > 0 ? serialize(columns.extras) : EMPTY_BYTES;
  const charBytes = /[\u0100-\uffff]/.test(text) ? 2 : 1;
  const shapeBytes = Buffer.byteLength(json);
  const header: PageHeader = {
    count,
    shapeBytes,
    textBytes: text.length * charBytes,
    charBytes,
    extraBytes: extras.length,
  };
  const layout = computePageLayout(header, widths);
  const frame = allocateFrame(FrameKind.page, layout.size);
  const body = frame.subarray(HEADER_BYTES).fill(0, 0, layout.floats).fill(0, layout.bytes, layout.text);
  for (const [i, field] of PAGE_HEADER_FIELDS.entries()) body.writeUInt32LE(header[field], 4 * i);
  body.write(json, SHAPE_OFFSET);
  for (const kind of ['floats', 'ints', 'bytes'] as const) {
    const { buffer, BYTES_PER_ELEMENT: width } = columns[kind];
    for (let column = 0; column < widths[kind]; column++) {
      body.set(
        new Uint8Array(buffer, column * columns.count * width, count * width),
        layout[kind] + column * count * width,
      );
    }
  }
  body.set(new Uint8Array(columns.ends.buffer, 0, layout.bytes - layout.ends), layout.ends);
  body.write(text, layout.text, charBytes === 1 ? 'latin1' : 'utf16le');
  body.set(extras, layout.extras);
  // `columns` is reused, so clear these references to let them be garbage-collected.
  columns.text = '';
  columns.extras = [];
  return frame;
}
