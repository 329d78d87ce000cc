/**
 * Stores one task's output on one edge as a file: sealed frames followed by an index. Frames are grouped by consumer in
 * batches of up to `MAX_GROUP_BYTES`, so that each consumer reads long ranges. The file is visible only once complete.
 */
import { computeCrc32 } from '../base/codecs.ts';
import { MB } from '../base/settings/units.ts';
import type { FileWriter, StoredFile } from '../files/file-system.ts';
import { getFileSystem } from '../files/file-systems.ts';
import { type Frame, FrameKind, getFrameKind, getRawSize } from '../page/frame.ts';
import { ALL_CONSUMERS } from './output-buffer.ts';

export interface SpoolFile extends StoredFile {
  version: 1;
  indexAt: number;
  indexChecksum: number;
  /** Whether the stream ends in an error frame. */
  hasError: boolean;
}

/** An index entry is four 32-bit integers per frame: consumer, kind, stored size and decoded size. */
export const INDEX_WORDS = 4;
const MAX_GROUP_BYTES = 8 * MB;

export interface SpoolWriterOptions {
  path: string;
  /** The maximum bytes that the producer sends before it waits for `onFreed`. A frame is at most half of this size. */
  limitBytes: number;
  onFreed(bytes: number): void;
  onError(error: unknown): void;
}

export class SpoolWriter {
  private file: FileWriter | undefined;
  private group: { frame: Frame; target: number; orderingEpoch: number }[] = [];
  private groupBytes = 0;
  /** Incremented before and after each `ALL_CONSUMERS` frame, so that sorting never moves a frame across one. */
  private orderingEpoch = 0;
  private readonly index: number[] = [];
  private hasError = false;
  private pendingWrite: Promise<void> = Promise.resolve();
  private isFinished = false;

  constructor(private readonly options: SpoolWriterOptions) {}

  add(frame: Frame, target: number): void {
    const epochIncrement = Number(target === ALL_CONSUMERS);
    this.group.push({ frame, target, orderingEpoch: this.orderingEpoch + epochIncrement });
    this.orderingEpoch += 2 * epochIncrement;
    this.groupBytes += getRawSize(frame);
    this.hasError ||= getFrameKind(frame) === FrameKind.error;
    if (this.groupBytes >= Math.min(MAX_GROUP_BYTES, this.options.limitBytes / 2)) this.writeGroup();
  }

  async finish(): Promise<SpoolFile> {
    const { path } = this.options;
    this.writeGroup();
    const index = new Uint8Array(Int32Array.from(this.index).buffer);
    await this.pendingWrite;
    await this.write(index);
    await this.file?.finish();
    this.isFinished = true;
    const storedFile = (await getFileSystem(path).stat(path)) as StoredFile;
    return {
      ...storedFile,
      version: 1,
      indexAt: storedFile.size - index.length,
      indexChecksum: computeCrc32(index),
      hasError: this.hasError,
    };
  }

  async close(): Promise<void> {
    await this.pendingWrite.catch(() => {});
    if (!this.isFinished) await this.file?.abort().catch(() => {});
  }

  private writeGroup(): void {
    const { groupBytes } = this;
    const group = this.group.sort((a, b) => a.orderingEpoch - b.orderingEpoch || a.target - b.target);
    this.group = [];
    this.groupBytes = 0;
    for (const { frame, target } of group)
      this.index.push(target, getFrameKind(frame), frame.length, getRawSize(frame));
    this.pendingWrite = this.pendingWrite.then(async () => {
      await this.write(Buffer.concat(group.map(({ frame }) => frame)));
      this.options.onFreed(groupBytes);
    });
    this.pendingWrite.catch(this.options.onError);
  }

  private write(bytes: Uint8Array): Promise<void> {
    const { path } = this.options;
    this.file ??= getFileSystem(path).create(path);
    return this.file.write(bytes);
  }
}
