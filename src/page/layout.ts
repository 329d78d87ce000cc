/** Byte offsets of the sections of a page body. docs/exchange.md describes the format. */
import type { ColumnWidths } from './shape-code.ts';

/** The first fields of a page body, each a 32-bit word. */
export interface PageHeader {
  count: number;
  shapeBytes: number;
  textBytes: number;
  /** 1 for Latin-1 text, 2 for UTF-16, which preserves lone surrogates. */
  charBytes: number;
  extraBytes: number;
}

export const PAGE_HEADER_FIELDS = ['count', 'shapeBytes', 'textBytes', 'charBytes', 'extraBytes'] as const;
export const SHAPE_OFFSET = 4 * PAGE_HEADER_FIELDS.length;

const alignOffset = (offset: number) => Math.ceil(offset / 8) * 8;

export function computePageLayout({ count, shapeBytes, textBytes, extraBytes }: PageHeader, widths: ColumnWidths) {
  const floats = alignOffset(SHAPE_OFFSET + shapeBytes);
  const ints = floats + 8 * widths.floats * count;
  const ends = ints + 4 * widths.ints * count;
  const bytes = ends + 4 * (widths.strings * count + 1);
  const text = alignOffset(bytes + widths.bytes * count);
  const extras = text + textBytes;
  return { floats, ints, ends, bytes, text, extras, size: extras + extraBytes };
}
