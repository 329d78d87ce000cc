/** A file that may grow, be renamed or be truncated. A read fails if previously seen content has been replaced. */
import { closeSync, fstatSync, openSync, readSync } from 'node:fs';
import { createFileError, runFileOperation } from '../../base/errors/file-error.ts';
import { KB } from '../../base/settings/units.ts';
import type { OpenFile } from '../../files/file-system.ts';
import { CHUNK_BYTES } from '../text/byte-window.ts';
import { CR, LF } from '../text/chunk.ts';
import { LineFinder } from '../text/text-scan.ts';

/** A file's read offset, and a fingerprint that identifies the file after a rename or a copy. */
export interface FilePosition {
  path: string;
  /** The path before any rotation. */
  origin: string;
  inode: string;
  offset: number;
  /** Last observed size. `head` and `tail` are the first and last bytes up to `size`, decoded as Latin-1. */
  size: number;
  head: string;
  tail: string;
}

const SAMPLE_BYTES = KB;

/** Thrown when the file no longer contains the requested bytes. */
export class FileReplacedError extends Error {}

export const getFileId = ({ dev, ino }: { dev: bigint; ino: bigint }): string => `${dev}:${ino}`;

export class FollowedFile {
  readonly id: string;
  readonly lineFinder = new LineFinder();
  position: FilePosition;
  lastGrowthMs = Date.now();
  /** True if the file's current path is a rotated name, or no longer matches the input patterns. */
  isRotated = false;
  isClosed = false;
  /** Length of the byte-order mark. Undefined until the file's encoding has been detected. */
  textStart: number | undefined;
  private modifiedNs = 0n;

  private constructor(
    private readonly descriptor: number,
    path: string,
    origin: string,
  ) {
    const stats = fstatSync(descriptor, { bigint: true });
    this.id = getFileId(stats);
    this.position = { path, origin, inode: String(stats.ino), offset: 0, size: 0, head: '', tail: '' };
    this.refreshMetadata();
  }

  /** Returns `undefined` if `path` no longer exists. */
  static open(path: string, origin: string): FollowedFile | undefined {
    try {
      return new FollowedFile(openSync(path, 'r'), path, origin);
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code === 'ENOENT') return undefined;
      throw createFileError(error, `read ${path}`);
    }
  }

  updatePosition(change: Partial<FilePosition>): void {
    this.position = { ...this.position, ...change };
  }

  /** Updates `size`, `head` and `tail` in `position`. Returns false if the previous content has been replaced. */
  refreshMetadata(): boolean {
    const stats = runFileOperation(`read ${this.position.path}`, () => fstatSync(this.descriptor, { bigint: true }));
    const size = Number(stats.size);
    if (size === this.position.size && stats.mtimeNs === this.modifiedNs) return true;
    const length = Math.min(size, SAMPLE_BYTES);
    const [head, tail] = [this.readText(0, length), this.readText(size - length, length)];
    if (!this.matchesPosition(this.position)) return false;
    // Truncated since `fstatSync`. The file was previously empty, otherwise `matchesPosition` would have failed.
    if (tail.length < length) return true;
    this.modifiedNs = stats.mtimeNs;
    this.lastGrowthMs = Date.now();
    this.updatePosition({ size, head, tail });
    return true;
  }

  matchesPosition({ size, head, tail }: FilePosition): boolean {
    return this.readText(size - tail.length, tail.length) === tail && this.readText(0, head.length) === head;
  }

  /** Returns true if this file is a copy made before the last lines of the original were written. */
  isPartialCopy({ size, head }: FilePosition): boolean {
    return this.position.size > 0 && this.position.size < size && head.startsWith(this.position.head);
  }

  /** Returns the offset after the last complete line, or the file size if a line is too long (the scan then fails). */
  findLastLineEnd(maxRecordBytes: number): number {
    const { offset, size } = this.position;
    for (let to = size; to > offset; to -= CHUNK_BYTES) {
      const from = Math.max(offset, to - CHUNK_BYTES);
      const bytes = this.readBytes(from, to - from);
      // A CR in the last byte may be the first half of a CRLF.
      const lastBreakIndex = Math.max(bytes.lastIndexOf(LF), bytes.subarray(0, size - 1 - from).lastIndexOf(CR));
      if (lastBreakIndex >= 0) return from + lastBreakIndex + 1;
    }
    return size - offset > maxRecordBytes + 2 ? size : offset;
  }

  /** Returns a view of the first `size` bytes of the file. */
  createView(size: number): OpenFile {
    const read: OpenFile['read'] = async (buffer, bufferOffset, length, fileOffset) => {
      // Checked after the read, because the file may be truncated and rewritten at any time.
      if (
        this.fillBuffer(buffer.subarray(bufferOffset, bufferOffset + length), fileOffset) === length &&
        this.matchesPosition(this.position)
      )
        return;
      // Force the next `refreshMetadata` to compare content: the size and mtime may be unchanged.
      this.modifiedNs = 0n;
      throw new FileReplacedError();
    };
    return { path: this.position.path, size, read, assertUnchanged() {}, close() {} };
  }

  close(): void {
    if (!this.isClosed) closeSync(this.descriptor);
    this.isClosed = true;
  }

  private fillBuffer(bytes: Uint8Array, fileOffset: number): number {
    if (this.isClosed) return 0;
    return runFileOperation(`read ${this.position.path}`, () =>
      readSync(this.descriptor, bytes, 0, bytes.length, fileOffset),
    );
  }

  private readBytes(fileOffset: number, length: number): Buffer {
    const bytes = Buffer.allocUnsafe(length);
    return bytes.subarray(0, this.fillBuffer(bytes, fileOffset));
  }

  private readText(fileOffset: number, length: number): string {
    return this.readBytes(fileOffset, length).toString('latin1');
  }
}
