/** Scans a byte range of one input chunk by chunk, and computes the line number of each invalid record. */
import { MillraceError } from '../../base/errors/errors.ts';
import { formatBytes } from '../../base/settings/units.ts';
import type { OpenFile } from '../../files/file-system.ts';
import { ByteWindow, CHUNK_BYTES, readFileBytes } from './byte-window.ts';
import { type Chunk, countLineBreaks, createChunk, InvalidRecord } from './chunk.ts';
import type { InvalidLine } from './invalid-line-handler.ts';
import { readLayout, type Scanner, type TextFormat } from './text-format.ts';
import type { TextInput } from './text-input.ts';

export interface ScanOptions<T> {
  format: TextFormat<T>;
  maxRecordBytes: number;
  /** Whether the scan continues after an invalid record. */
  rejectsInvalidRecords: boolean;
  lineFinder: LineFinder;
}

type InvalidRecordRange = [invalidRecord: InvalidRecord, from: number, to: number];

/** Each asynchronous read costs one iteration of the task loop, so a read fetches several chunks. */
const READ_AHEAD_BYTES = 8 * CHUNK_BYTES;
/** In a live input, an incomplete long record is rescanned after this idle time, instead of after every read. */
const LONG_RECORD_IDLE_TIMEOUT_MS = 10;
const MAX_LINE_INDEX_ENTRIES = 1024;

/** Computes line numbers lazily, for invalid records. Each count starts from the nearest preceding cached offset. */
export class LineFinder {
  private readonly lineIndexByPath = new Map<string, { offset: number; line: number }[]>();

  async findLineNumber(file: OpenFile, offset: number): Promise<number> {
    const lineIndex = this.lineIndexByPath.get(file.path) ?? [{ offset: 0, line: 1 }];
    this.lineIndexByPath.set(file.path, lineIndex);
    const closestEntry = lineIndex.reduce((closest, entry) =>
      entry.offset <= offset && entry.offset > closest.offset ? entry : closest,
    );
    const line =
      closestEntry.line +
      (await new ByteWindow(readFileBytes(file, closestEntry.offset, offset), closestEntry.offset).skipToOffset(
        offset,
      ));
    if (lineIndex.push({ offset, line }) > MAX_LINE_INDEX_ENTRIES) lineIndex.splice(1, 1);
    return line;
  }
}

export class TextScan<T> {
  isDone = false;
  /** Line number at the window's start. For a seekable file, undefined until an error requires it. */
  private line: number | undefined;
  /** The maximum bytes per scan. Grows until the first record fits. */
  private scanBytes = CHUNK_BYTES;

  private constructor(
    private readonly text: TextInput,
    private readonly window: ByteWindow,
    private readonly scanner: Scanner<T>,
    private readonly to: number,
    private readonly options: ScanOptions<T>,
  ) {}

  /** `from` and `to` must be record boundaries, or lie before the first record or after the last. */
  static async open<T>(text: TextInput, from: number, to: number, options: ScanOptions<T>): Promise<TextScan<T>> {
    const { layout, window, start } = await readLayout(text, options.format, options.maxRecordBytes);
    const firstOffset = Math.max(from, start);
    if (text.file && firstOffset > Math.max(start, window.length))
      return new TextScan(
        text,
        new ByteWindow(readFileBytes(text.file, firstOffset, Math.min(to, text.file.size)), firstOffset),
        layout.scanChunk,
        to,
        options,
      );
    const lineBreakCount = await window.skipToOffset(firstOffset);
    const scan = new TextScan(text, window, layout.scanChunk, to, options);
    if (!text.file) scan.line = 1 + lineBreakCount;
    return scan;
  }

  get offset(): number {
    return this.window.offset;
  }

  /** The maximum chunk size: `maxRecordBytes` plus a CRLF, so that a chunk cannot contain an oversized record. */
  private get maxBytes(): number {
    return this.options.maxRecordBytes + 2;
  }

  private get remainingBytes(): number {
    return Math.max(0, this.to - this.window.offset);
  }

  /** Appends the next chunk to `records`, and returns any invalid lines. On `'needs-input'`, call `fillWindow`. */
  scanNextChunk(records: T[]): 'scanned' | 'needs-input' | Promise<InvalidLine[]> {
    const { window, remainingBytes } = this;
    const size = Math.min(window.length, this.scanBytes, this.maxBytes, remainingBytes);
    const isLast = size === remainingBytes || (window.hasEnded && size === window.length);
    const chunk = createChunk(window.bytes, size, isLast);
    const invalidRanges: InvalidRecordRange[] = [];
    const consumedBytes = chunk.end === 0 ? 0 : this.scanChunk(chunk, records, invalidRanges);
    if (consumedBytes === 0 && !isLast && invalidRanges.length === 0) return 'needs-input';
    const consumeChunk = () => {
      const invalidLines = this.locateInvalidLines(chunk, consumedBytes, invalidRanges);
      window.consume(Math.min(size, consumedBytes));
      this.scanBytes = CHUNK_BYTES;
      this.isDone = isLast;
      return invalidLines;
    };
    if (invalidRanges.length > 0) return this.resolveLineNumber().then(consumeChunk);
    consumeChunk();
    return 'scanned';
  }

  async fillWindow(): Promise<void> {
    const { window, maxBytes } = this;
    const scannedBytes = Math.min(window.length, this.scanBytes);
    if (scannedBytes >= maxBytes) throw await this.createRecordTooLargeError();
    if (scannedBytes === this.scanBytes) this.scanBytes *= 4;
    const idleTimeoutMs = scannedBytes < CHUNK_BYTES ? 0 : LONG_RECORD_IDLE_TIMEOUT_MS;
    const targetBytes = Math.max(Math.min(this.scanBytes, maxBytes), READ_AHEAD_BYTES);
    await window.fill(Math.min(targetBytes, this.remainingBytes), this.text.isLive ? idleTimeoutMs : Infinity);
  }

  private scanChunk(chunk: Chunk, records: T[], invalidRanges: InvalidRecordRange[]): number {
    try {
      return this.scanner(chunk, records, (invalidRecord, from, to) => {
        invalidRanges.push([invalidRecord, from, to]);
        if (!this.options.rejectsInvalidRecords) throw invalidRecord;
      });
    } catch (error) {
      if (error instanceof InvalidRecord) return 0;
      throw error;
    }
  }

  private locateInvalidLines(chunk: Chunk, consumedBytes: number, invalidRanges: InvalidRecordRange[]): InvalidLine[] {
    if (this.line === undefined) return [];
    let { line } = this;
    let countedOffset = 0;
    const invalidLines = invalidRanges.map(([{ offset, cause, hint }, from, to]) => {
      line += countLineBreaks(chunk.text.slice(countedOffset, offset));
      countedOffset = offset;
      const text = chunk.bytes.toString('utf8', from, to).replace(/\r?\n$|\r$/, '');
      return { file: this.text.name, line, cause, hint, text };
    });
    this.line = line + countLineBreaks(chunk.text.slice(countedOffset, consumedBytes));
    return invalidLines;
  }

  private async resolveLineNumber(): Promise<number> {
    this.line ??= await this.options.lineFinder.findLineNumber(this.text.file as OpenFile, this.window.offset);
    return this.line;
  }

  private async createRecordTooLargeError(): Promise<MillraceError> {
    const location = `${this.text.name}:${await this.resolveLineNumber()}`;
    const limit = formatBytes(this.options.maxRecordBytes);
    return new MillraceError('RECORD_TOO_LARGE', `${location}: this record exceeds ${limit} (record.max-size).`, {
      hint: 'Check that line for an unclosed quote or a missing line break, or raise record.max-size.',
    });
  }
}
