/**
 * The operator for one file sink task. Stages one part per segment and partition, and lists the parts in its commit
 * message. Parts are finished early when the limit on buffered bytes or on open files is exceeded.
 */

import { isMillraceError, MillraceError } from '../../base/errors/errors.ts';
import { formatCount, MB } from '../../base/settings/units.ts';
import type { FileWriter } from '../../files/file-system.ts';
import { getFileSystem, isS3, joinPath } from '../../files/file-systems.ts';
import type { ShapedColumns } from '../../page/shape-code.ts';
import type { Operator, OperatorContext, PullResult } from '../../plan/operator.ts';
import { createPartitioner, type PartitionBy } from './partition-directories.ts';
import type { PartEncoder, SinkFormat } from './sink-format.ts';
import type { FileWriteHandle } from './sink-target.ts';

export interface Part {
  /** File name in the staging directory. */
  name: string;
  /** Partition directory with a trailing slash, or `''` if the sink is not partitioned. */
  directory: string;
  /** A task lists parts with the same `segmentIndex` and `directory` in write order. */
  segmentIndex: number;
  layout: unknown;
  /** Byte range in the file. Set only if the file is shared with other parts. */
  range?: { offset: number; size: number };
}

interface OpenPart {
  name: string;
  directory: string;
  encoder: PartEncoder;
  bufferedBytes: number;
  /** Created on the first write. */
  writer?: FileWriter;
}

const MAX_BUFFERED_BYTES = 32 * MB;
const MAX_OPEN_FILES = 64;
/** Lower than `MAX_OPEN_FILES` because each S3 upload buffers several megabytes. */
const MAX_OPEN_UPLOADS = 8;
/** Partitioned parts up to this size share one file, because creating thousands of small files is slow. */
const MAX_PACKED_BYTES = MB;
const MAX_PARTS = 250_000;

const sortWritersFirst = (parts: OpenPart[]) => parts.sort((a, b) => Number(!a.writer) - Number(!b.writer));

export class PartWriter implements Operator<unknown, never> {
  private readonly staging: string;
  private readonly target: string;
  private readonly groupByPartition: ReturnType<typeof createPartitioner> | undefined;
  private readonly openParts = new Map<string, OpenPart>();
  /** The open parts that have a writer, least recently written first. */
  private readonly partsWithWriter = new Set<OpenPart>();
  private readonly finishedParts: Part[] = [];
  private packFile: { name: string; writer: FileWriter; size: number } | undefined;
  private nameCount = 0;
  private bufferedBytes = 0;
  private segmentIndex: number;
  private pendingOperation: Promise<void> | undefined;
  private failure: { error: unknown } | undefined;
  private isClosed = false;

  constructor(
    private readonly format: SinkFormat,
    partitionBy: PartitionBy<never> | undefined,
    private readonly context: OperatorContext,
  ) {
    const { staging, target } = context.run.writeHandle as FileWriteHandle;
    this.staging = staging;
    this.target = target;
    this.groupByPartition = partitionBy && createPartitioner(partitionBy, target);
    this.segmentIndex = context.taskIndex;
    if (format.loadDependencies) this.trackOperation(format.loadDependencies());
  }

  push(records: unknown[]): void {
    const groups = this.groupByPartition?.(records) ?? [['', records] as const];
    this.encodeGroups(groups, records.length, (encoder, group) => encoder.write(group));
  }

  pushColumns(columns: ShapedColumns): void {
    if (this.groupByPartition || !this.openParts.get('')?.encoder.writeColumns)
      this.push(columns.code.decodeRows(columns));
    else
      this.encodeGroups([['', columns]], columns.count, (encoder, columnBatch) => encoder.writeColumns?.(columnBatch));
  }

  pull(): PullResult<never> {
    if (this.failure) throw this.failure.error;
    return this.pendingOperation ? 'busy' : 'ready';
  }

  startSegment(index: number): void {
    this.trackOperation(
      this.finishParts([...this.openParts.values()]).then(() => {
        this.segmentIndex = index;
      }),
    );
  }

  advanceWatermark(watermark: number): void {
    if (watermark < Infinity) return;
    this.trackOperation(this.finishTask());
  }

  close(): void {
    this.isClosed = true;
    // Abort errors are ignored: leftover files are deleted with the staging directory.
    const abortWriters = () =>
      Promise.allSettled([...this.partsWithWriter, this.packFile].map((file) => file?.writer?.abort()));
    void (this.pendingOperation ? this.pendingOperation.then(abortWriters) : abortWriters());
  }

  private get isOverBufferLimit(): boolean {
    return this.bufferedBytes > MAX_BUFFERED_BYTES && this.openParts.size > 1;
  }

  private encodeGroups<G>(
    groups: Iterable<readonly [directory: string, group: G]>,
    recordCount: number,
    writeGroup: (encoder: PartEncoder, group: G) => Uint8Array | undefined,
  ): void {
    const encodedBytes = new Map<OpenPart, Uint8Array>();
    for (const [directory, group] of groups) {
      const part = this.openParts.get(directory) ?? this.startPart(directory);
      const bytes = writeGroup(part.encoder, group);
      if (bytes) encodedBytes.set(part, bytes);
      const { bufferedBytes } = part.encoder;
      this.bufferedBytes += bufferedBytes - part.bufferedBytes;
      part.bufferedBytes = bufferedBytes;
    }
    this.context.run.countOutputRecords(recordCount);
    if (encodedBytes.size > 0 || this.isOverBufferLimit) this.trackOperation(this.writeEncoded(encodedBytes));
  }

  private trackOperation(operation: Promise<void>): void {
    this.pendingOperation = operation
      .catch((error) => {
        // Report the output path instead of the internal staging path.
        if (isMillraceError(error))
          error.message = error.message.replace(/(?<=^Cannot write ).*?\.millrace-staging-[^:]*/s, () => this.target);
        this.failure = { error };
      })
      .then(() => {
        this.pendingOperation = undefined;
        this.context.wake();
      });
  }

  /** The name includes the epoch, so that a still-running task of a previous attempt cannot overwrite the file. */
  private generateFileName(): string {
    return `${this.context.run.epoch}-${this.context.taskIndex}-${this.nameCount++}`;
  }

  private createWriter(name: string): FileWriter {
    return getFileSystem(this.staging).create(joinPath(this.staging, name));
  }

  private startPart(directory: string): OpenPart {
    if (this.groupByPartition && this.nameCount >= MAX_PARTS) {
      const { target } = this.context.run.writeHandle as FileWriteHandle;
      throw new MillraceError('BAD_VALUE', `A task staged more than ${formatCount(MAX_PARTS)} parts for ${target}.`, {
        hint: 'Add sortBy on the partition values before the sink, or use a coarser partition key.',
      });
    }
    const part = { name: this.generateFileName(), directory, encoder: this.format.createEncoder(), bufferedBytes: 0 };
    this.openParts.set(directory, part);
    return part;
  }

  private async writeEncoded(encodedBytes: Map<OpenPart, Uint8Array>): Promise<void> {
    const maxWriterCount = isS3(this.staging) ? MAX_OPEN_UPLOADS : MAX_OPEN_FILES;
    // Parts with a writer are written first, so that no part is evicted before its pending bytes are written.
    for (const part of sortWritersFirst([...encodedBytes.keys()])) {
      await this.appendToPart(part, encodedBytes.get(part) as Uint8Array);
      const [leastRecentPart] = this.partsWithWriter;
      if (this.partsWithWriter.size > maxWriterCount) await this.finishParts([leastRecentPart]);
    }
    if (!this.isOverBufferLimit) return;
    let excessBytes = this.bufferedBytes - MAX_BUFFERED_BYTES / 2;
    const largestParts: OpenPart[] = [];
    for (const part of [...this.openParts.values()].sort((a, b) => b.bufferedBytes - a.bufferedBytes)) {
      if (excessBytes > 0) largestParts.push(part);
      excessBytes -= part.bufferedBytes;
    }
    await this.finishParts(largestParts);
  }

  private async appendToPart(part: OpenPart, bytes: Uint8Array): Promise<void> {
    if (this.isClosed) return;
    part.writer ??= this.createWriter(part.name);
    this.partsWithWriter.delete(part);
    this.partsWithWriter.add(part);
    await part.writer.write(bytes);
  }

  private async appendToPackFile(bytes: Uint8Array): Promise<Pick<Part, 'name' | 'range'>> {
    if (!this.packFile) {
      const name = this.generateFileName();
      this.packFile = { name, writer: this.createWriter(name), size: 0 };
    }
    const range = { offset: this.packFile.size, size: bytes.length };
    this.packFile.size += bytes.length;
    await this.packFile.writer.write(bytes);
    return { name: this.packFile.name, range };
  }

  private async finishParts(parts: OpenPart[]): Promise<void> {
    // Parts with a writer are finished first, which releases their file handles for the remaining parts.
    for (const part of sortWritersFirst(parts)) {
      if (this.isClosed) return;
      const { bytes, layout } = part.encoder.finish();
      const isPacked = this.groupByPartition && !part.writer && bytes.length <= MAX_PACKED_BYTES;
      const location = isPacked ? await this.appendToPackFile(bytes) : await this.finishFile(part, bytes);
      this.openParts.delete(part.directory);
      this.bufferedBytes -= part.bufferedBytes;
      this.finishedParts.push({ ...location, directory: part.directory, segmentIndex: this.segmentIndex, layout });
    }
  }

  private async finishFile(part: OpenPart, bytes: Uint8Array): Promise<Pick<Part, 'name'>> {
    await this.appendToPart(part, bytes);
    await part.writer?.finish();
    this.partsWithWriter.delete(part);
    return { name: part.name };
  }

  private async finishTask(): Promise<void> {
    await this.finishParts([...this.openParts.values()]);
    if (this.isClosed) return;
    await this.packFile?.writer.finish();
    this.packFile = undefined;
    if (!this.isClosed) this.context.run.reportCommitMessage(this.finishedParts);
  }
}
