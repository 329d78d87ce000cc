/** Encodes records into pages of about `targetBytes`. Throws for a record that would not decode to an equal value. */
import { MillraceError } from '../base/errors/errors.ts';
import { estimateBytes } from '../base/memory.ts';
import { formatBytes, KB } from '../base/settings/units.ts';
import type { Frame } from './frame.ts';
import { createPageFrame } from './page-frame.ts';
import { assertPortable } from './portable.ts';
import { inferShape } from './shape.ts';
import { compileShape, createEmptyColumns, MAX_PAGE_ROWS, resizeColumns, type ShapeCode } from './shape-code.ts';

export const PAGE_BYTES = 256 * KB;
/** A shape with an untyped column is inferred again after this many pages. */
const PAGES_PER_UNTYPED_SHAPE = 64;
/** The overhead of a single-record page, which does not count against `maxRecordBytes`. */
const OVERHEAD_BYTES = 256;

const scratchColumns = createEmptyColumns();

export class PageEncoder {
  /** The estimated row count of a full page, based on the previous page. Zero before the first page. */
  rowsPerPage = 0;
  private code: ShapeCode | undefined;
  private pageCount = 0;

  constructor(
    private readonly maxRecordBytes = Infinity,
    private readonly targetBytes = PAGE_BYTES,
  ) {}

  encode(records: readonly unknown[]): Frame[] {
    const frames: Frame[] = [];
    for (let from = 0; from < records.length;) {
      if (this.rowsPerPage === 0) this.updateRowsPerPage(estimateBytes(records[from]) / 2);
      if (++this.pageCount % PAGES_PER_UNTYPED_SHAPE === 0 && this.code?.hasUntypedColumn) this.code = undefined;
      // A small remainder is merged into the last page.
      const remainingCount = records.length - from;
      const requestedCount =
        remainingCount <= Math.min(MAX_PAGE_ROWS, this.rowsPerPage * 1.5) ? remainingCount : this.rowsPerPage;
      let { frame, count } = this.encodePage(records, from, requestedCount);
      while (frame.length - OVERHEAD_BYTES > this.maxRecordBytes) {
        if (count === 1) throw this.createTooLargeError(frame.length);
        ({ frame, count } = this.encodePage(records, from, count >> 1));
      }
      this.updateRowsPerPage(frame.length / count);
      frames.push(frame);
      from += count;
    }
    return frames;
  }

  private updateRowsPerPage(rowBytes: number): void {
    this.rowsPerPage = Math.max(1, Math.min(MAX_PAGE_ROWS, Math.floor(this.targetBytes / rowBytes)));
  }

  private encodePage(
    records: readonly unknown[],
    from: number,
    requestedCount: number,
  ): { frame: Frame; count: number } {
    let count = this.fillColumns(records, from, requestedCount);
    if (count < 0) {
      this.code = compileShape(JSON.stringify(inferShape(records.slice(from, from + requestedCount))));
      count = this.fillColumns(records, from, requestedCount);
    }
    if (count < 0) {
      // A getter returned a different type on its second read.
      this.code = compileShape('"any"');
      count = this.fillColumns(records, from, requestedCount);
    }
    if (scratchColumns.extras.length > 0) for (let i = 0; i < count; i++) assertPortable(records[from + i]);
    return { frame: createPageFrame(this.code as ShapeCode, scratchColumns, count), count };
  }

  private fillColumns(records: readonly unknown[], from: number, count: number): number {
    if (!this.code) return -1;
    resizeColumns(scratchColumns, this.code.widths, count);
    return this.code.write(records, from, scratchColumns, 2 * this.targetBytes);
  }

  private createTooLargeError(bytes: number): MillraceError {
    const message = `a record of ${formatBytes(bytes)} exceeds record.max-size (${formatBytes(this.maxRecordBytes)}).`;
    return new MillraceError('RECORD_TOO_LARGE', message, {
      hint: 'Reduce the record size, or increase record.max-size.',
    });
  }
}
