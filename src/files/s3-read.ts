/** Reads an S3 object with range requests, and prefetches ranges during sequential reads. */
import type { Readable } from 'node:stream';
import { KB, MB } from '../base/settings/units.ts';
import { createFileChangedError, type OpenFile, type StoredFile } from './file-system.ts';
import { callS3, getHttpStatus, parseS3Url } from './s3-client.ts';

interface Range {
  from: number;
  to: number;
  bytes: Promise<Buffer>;
}

/** Range size doubles from the minimum to the maximum, so that a header read is cheap and a full scan is fast. */
const MIN_RANGE_BYTES = 128 * KB;
const MAX_RANGE_BYTES = 4 * MB;
const PREFETCH_RANGE_COUNT = 2;
const PRECONDITION_FAILED = 412;

export class S3OpenFile implements OpenFile {
  readonly path: string;
  readonly size: number;
  /** The cached and in-flight ranges, contiguous and in offset order. */
  private ranges: Range[] = [];
  private readonly abortController = new AbortController();

  constructor(private readonly file: StoredFile) {
    this.path = file.path;
    this.size = file.size;
  }

  async read(buffer: Uint8Array, bufferOffset: number, length: number, position: number): Promise<void> {
    const end = position + length;
    if (end > this.size) throw createFileChangedError(this.path);
    // Select the ranges before any `await`, so that concurrent reads do not interfere.
    const ranges = length > 0 ? this.requestRanges(position, end) : [];
    for (const { from, to, bytes } of ranges) {
      const start = Math.max(from, position);
      buffer.set((await bytes).subarray(start - from, Math.min(to, end) - from), bufferOffset + start - position);
    }
  }

  /** No-op: every request sends the listed ETag in `If-Match`. */
  assertUnchanged(): void {}

  close(): void {
    this.ranges = [];
    this.abortController.abort();
  }

  private requestRanges(from: number, to: number): Range[] {
    const lastRange = this.ranges.at(-1);
    const isSequential = lastRange !== undefined && from >= this.ranges[0].from && from <= lastRange.to;
    const ranges = isSequential ? this.ranges.filter((range) => range.to > from) : [];
    let nextOffset = isSequential ? lastRange.to : from;
    let length = isSequential ? lastRange.to - lastRange.from : MIN_RANGE_BYTES / 2;
    const isScanning = isSequential && length > MIN_RANGE_BYTES;
    const needsMoreRanges = () =>
      nextOffset < to || (isScanning && ranges.filter((range) => range.from >= to).length < PREFETCH_RANGE_COUNT);
    while (nextOffset < this.size && needsMoreRanges()) {
      length = Math.min(MAX_RANGE_BYTES, Math.max(2 * length, to - nextOffset));
      const end = Math.min(this.size, nextOffset + length);
      const bytes = this.fetchRange(nextOffset, end);
      // Avoid an unhandled rejection if a prefetched range is never read.
      bytes.catch(() => {});
      ranges.push({ from: nextOffset, to: end, bytes });
      nextOffset = end;
    }
    this.ranges = ranges.slice(-1 - PREFETCH_RANGE_COUNT - 1);
    return ranges.filter((range) => range.from < to);
  }

  private fetchRange(from: number, to: number): Promise<Buffer> {
    const { path, tag } = this.file;
    const { signal } = this.abortController;
    return callS3(`read ${path}`, async (s3) => {
      try {
        const request = { ...parseS3Url(path), Range: `bytes=${from}-${to - 1}`, IfMatch: tag };
        const { Body } = await s3.getObject(request, { abortSignal: AbortSignal.any([signal]) });
        const bytes = Buffer.concat(await (Body as Readable).toArray());
        if (bytes.length !== to - from)
          throw new Error(`the response has ${bytes.length} bytes, expected ${to - from}`);
        return bytes;
      } catch (error) {
        const isUnavailable =
          signal.aborted || getHttpStatus(error) === PRECONDITION_FAILED || (error as Error).name === 'NoSuchKey';
        throw isUnavailable ? createFileChangedError(path) : error;
      }
    });
  }
}
