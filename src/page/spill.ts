/**
 * Spill storage for all operators: checksummed pages in a temporary file. The file is unlinked right after it is
 * opened, so the operating system frees it even if the process crashes.
 */
import { closeSync, openSync, readSync, unlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { NO_CODEC } from '../base/codecs.ts';
import { createFileError } from '../base/errors/file-error.ts';
import { KB } from '../base/settings/units.ts';
import { decodeFrameBody, type Frame, sealFrame, verifyChecksum } from './frame.ts';
import { Page } from './page.ts';
import { PageEncoder } from './page-encoder.ts';

export interface Extent {
  offset: number;
  length: number;
}

/** Small, because merging or partitioning holds one page in memory for each of many spill runs. */
const SPILL_PAGE_BYTES = 64 * KB;

export class SpillFile {
  readonly encoder = new PageEncoder(Infinity, SPILL_PAGE_BYTES);
  private descriptor: number | undefined;
  private size = 0;

  /** The file is a member of `openFiles` while its descriptor is open. */
  constructor(
    private readonly onWrite: (bytes: number) => void,
    private readonly openFiles?: Set<SpillFile>,
  ) {}

  /** `frame` must be sealed. */
  append(frame: Frame): Extent {
    this.runFileOperation((descriptor) => writeFileSync(descriptor, frame));
    this.onWrite(frame.length);
    this.size += frame.length;
    return { offset: this.size - frame.length, length: frame.length };
  }

  read({ offset, length }: Extent): Frame {
    const frame = Buffer.allocUnsafeSlow(length);
    this.runFileOperation((descriptor) => readSync(descriptor, frame, 0, length, offset));
    verifyChecksum(frame);
    return frame;
  }

  close(): void {
    if (this.descriptor !== undefined) closeSync(this.descriptor);
    this.descriptor = undefined;
    this.size = 0;
    this.openFiles?.delete(this);
  }

  private runFileOperation(operation: (descriptor: number) => void): void {
    try {
      if (this.descriptor === undefined) {
        const path = join(tmpdir(), `millrace-spill-${crypto.randomUUID()}`);
        this.descriptor = openSync(path, 'wx+', 0o600);
        this.openFiles?.add(this);
        unlinkSync(path);
      }
      operation(this.descriptor);
    } catch (error) {
      throw createFileError(
        error,
        `spill to ${tmpdir()}`,
        'Free disk space in that directory, set TMPDIR to a directory on a larger disk, or increase worker.memory.',
      );
    }
  }
}

/** A sequence of records in a `SpillFile`, which several runs may share. Can be read repeatedly. */
export class SpillRun<T = unknown> {
  count = 0;
  private readonly extents: Extent[] = [];

  constructor(private readonly file: SpillFile) {}

  write(records: readonly T[]): void {
    this.append(this.file.encoder.encode(records));
  }

  append(pages: Frame[]): void {
    for (const frame of pages) {
      this.count += Page.readRowCount(decodeFrameBody(frame));
      this.extents.push(this.file.append(sealFrame(frame, NO_CODEC)));
    }
  }

  *readPages(): Generator<Page<T>, void> {
    for (const extent of this.extents) yield new Page<T>(decodeFrameBody(this.file.read(extent)));
  }
}
