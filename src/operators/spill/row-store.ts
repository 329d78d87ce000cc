/** Stores records as bytes to avoid the overhead of heap objects. Supports random access by ref (row reference). */
import { consumePrefetchResult } from '../../base/memory.ts';
import { decodeFrameBody, type Frame } from '../../page/frame.ts';
import { Page } from '../../page/page.ts';
import { PageEncoder } from '../../page/page-encoder.ts';
import { createPageFrame } from '../../page/page-frame.ts';
import { type Block, OFFSET_BITS, OFFSET_MASK, RowLayout } from '../../page/row-layout.ts';
import { MAX_PAGE_ROWS, type ShapedColumns } from '../../page/shape-code.ts';

const FIRST_BLOCK_WORDS = 1024;
const MAX_BLOCK_WORDS = 2 ** OFFSET_BITS;
/** Reserves 64 of the blocks addressable by a 31-bit ref for the batch that fills the store. */
const MAX_BLOCKS = 2 ** (31 - OFFSET_BITS) - 64;
/** The maximum prefetch distance within a row: one cache line. */
const MAX_PREFETCH_WORDS = 16;

export interface RowStore {
  readonly retainedBytes: number;
  /** Stores `records` and writes their refs to `refs`, starting at `offset`. `page` is their source page, if any. */
  add(records: readonly unknown[], page: Page | undefined, refs: Int32Array, offset: number): void;
  /** Returns the records for the first `rowCount` elements of `refs`. */
  gatherRecords(refs: Int32Array, rowCount: number): unknown[];
  /** Like `gatherRecords`, but returns columns if all rows share a shape. Valid until the next call on any store. */
  gatherColumns?(refs: Int32Array, rowCount: number): ShapedColumns | undefined;
}

/** Preserves the object identity of records. Used for plain Observables. */
class ObjectRowStore implements RowStore {
  readonly retainedBytes = 0;
  private readonly records: unknown[] = [];

  add(records: readonly unknown[], _page: unknown, refs: Int32Array, offset: number): void {
    for (const [i, record] of records.entries()) refs[offset + i] = this.records.push(record) - 1;
  }

  gatherRecords(refs: Int32Array, rowCount: number): unknown[] {
    return Array.from(refs.subarray(0, rowCount), (ref) => this.records[ref]);
  }
}

/** Prefetches rows with independent loads, whose cache misses overlap. Returns their layout index, or -1 if mixed. */
function prefetchRows(blocks: Block[], refs: Int32Array, rowCount: number, prefetchWords: number): number {
  let orBits = 0;
  let andBits = -1;
  let sum = 0;
  for (let i = 0; i < rowCount; i++) {
    const { words } = blocks[refs[i] >> OFFSET_BITS];
    const offset = refs[i] & OFFSET_MASK;
    orBits |= words[offset];
    andBits &= words[offset];
    sum |= words[offset + prefetchWords];
  }
  consumePrefetchResult(sum);
  return orBits === andBits ? orBits : -1;
}

export class PackedRowStore implements RowStore {
  private readonly encoder = new PageEncoder();
  private readonly layouts: RowLayout[] = [];
  private readonly blocks: Block[] = [];
  /** The number of words used in the last block. */
  private usedWords = 0;
  private usedBytes = 0;
  /** The offset of the last word of an average row, capped at `MAX_PREFETCH_WORDS`. */
  private prefetchWords = 0;

  get retainedBytes(): number {
    return this.blocks.length > MAX_BLOCKS ? Infinity : this.usedBytes;
  }

  add(records: readonly unknown[], page: Page | undefined, refs: Int32Array, offset: number): void {
    let nextOffset = offset;
    for (const sourcePage of page
      ? [page]
      : this.encoder.encode(records).map((frame) => new Page(decodeFrameBody(frame)))) {
      this.appendPage(sourcePage, refs.subarray(nextOffset, nextOffset + sourcePage.count));
      nextOffset += sourcePage.count;
    }
  }

  gatherColumns(refs: Int32Array, rowCount: number): ShapedColumns | undefined {
    const layoutIndex = prefetchRows(this.blocks, refs, rowCount, this.prefetchWords);
    return layoutIndex < 0 ? undefined : this.layouts[layoutIndex].gatherRows(this.blocks, refs, rowCount);
  }

  gatherRecords(refs: Int32Array, rowCount: number): unknown[] {
    const { blocks } = this;
    const columns = this.gatherColumns(refs, rowCount);
    if (columns) return columns.code.decodeRows(columns);
    const indexesByLayout = new Map<number, number[]>();
    for (let i = 0; i < rowCount; i++) {
      const layoutIndex = blocks[refs[i] >> OFFSET_BITS].words[refs[i] & OFFSET_MASK];
      if (!indexesByLayout.get(layoutIndex)?.push(i)) indexesByLayout.set(layoutIndex, [i]);
    }
    const records = new Array(rowCount);
    for (const indexes of indexesByLayout.values()) {
      const gathered = this.gatherRecords(
        Int32Array.from(indexes, (i) => refs[i]),
        indexes.length,
      );
      for (const [row, i] of indexes.entries()) records[i] = gathered[row];
    }
    return records;
  }

  /** Encodes the rows in `refs` as pages. Rows that share a shape are copied without being decoded to objects. */
  encode(refs: Int32Array): Frame[] {
    const frames: Frame[] = [];
    for (let from = 0; from < refs.length; from += MAX_PAGE_ROWS) {
      const pageRefs = refs.subarray(from, from + MAX_PAGE_ROWS);
      const columns = this.gatherColumns(pageRefs, pageRefs.length);
      if (columns) frames.push(createPageFrame(columns.code, columns, pageRefs.length));
      else frames.push(...this.encoder.encode(this.gatherRecords(pageRefs, pageRefs.length)));
    }
    return frames;
  }

  /** Removes all records and retains the largest block for reuse. */
  clear(): void {
    this.blocks.splice(0, this.blocks.length - 1);
    this.layouts.length = 0;
    this.usedWords = 0;
    this.usedBytes = 0;
  }

  private appendPage(page: Page, refs: Int32Array): void {
    const { blocks, layouts } = this;
    let layout = layouts.findLast(({ code, charBytes }) => code === page.code && charBytes === page.charBytes);
    if (!layout) {
      layout = new RowLayout(layouts.length, page.code, page.charBytes);
      layouts.push(layout);
    }
    const requiredWords = layout.getMaxWordCount(page) + MAX_PREFETCH_WORDS;
    const lastBlockWords = blocks.at(-1)?.words.length ?? 0;
    if (this.usedWords + requiredWords > Math.min(lastBlockWords, MAX_BLOCK_WORDS)) {
      const words = new Int32Array(
        Math.max(requiredWords, FIRST_BLOCK_WORDS, Math.min(MAX_BLOCK_WORDS, 2 * lastBlockWords)),
      );
      blocks.push({ words, view: new DataView(words.buffer) });
      this.usedWords = 0;
    }
    const end = layout.scatterRows(page, blocks[blocks.length - 1], this.usedWords, refs);
    for (let i = 0; i < refs.length; i++) refs[i] |= (blocks.length - 1) << OFFSET_BITS;
    this.usedBytes += 4 * (end - this.usedWords) + page.extraBytes;
    this.prefetchWords = Math.min(MAX_PREFETCH_WORDS, Math.floor((end - this.usedWords - 1) / page.count));
    this.usedWords = end;
  }
}

export const createRowStore = (storesObjects: boolean): RowStore =>
  storesObjects ? new ObjectRowStore() : new PackedRowStore();
