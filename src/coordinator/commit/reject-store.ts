/**
 * A run's rejects file: one JSON line per rejected record, created on the first reject. A streaming run rolls the file
 * into part files that are never read again, so each part can be deleted and none is uploaded twice.
 */
import { createReadStream, existsSync, renameSync, rmSync, statSync } from 'node:fs';
import { Mutex } from '../../base/async/mutex.ts';
import { MB } from '../../base/settings/units.ts';
import { formatRejectLine } from '../../connectors/reject-line.ts';
import { getFileSystem, isS3, joinPath, readBlocks, writeWholeFile } from '../../files/file-systems.ts';
import { createRandomId, type TempDirectory } from '../../files/temp-directory.ts';
import type { RejectedRecord } from '../../plan/limits.ts';
import type { RunSpec } from '../../protocol/rpc.ts';
import { getRejectPartsDirectory, getRejectsFilePath } from '../run/run-files.ts';
import { hashRejectLine, type RejectOrigin, RejectWriter } from './reject-writer.ts';

/** Counts of the rejects that were moved from the rejects file to part files. */
export interface RolledRejects {
  parts: number;
  count: number;
  /** The number of lines that count towards `maxRejects`, by stage. */
  lineCounts: Record<number, number>;
}

export const NO_ROLLED_REJECTS: RolledRejects = { parts: 0, count: 0, lineCounts: {} };

const PART_BYTES = 8 * MB;

export class RejectStore {
  path = '';
  partsDirectory = '';
  /** Set when `maxRejects` is exceeded. The run fails, and staged lines are written to the file for inspection. */
  isOverLimit = false;
  /** A checkpointed run's join table stages. They rerun on each recovery, so their lines are tagged with `table`. */
  tableStages: number[] = [];
  /** Writes without staging to the rejects file, or to its local copy if the file is on S3. */
  readonly directWriter = new RejectWriter(this, () => this.localPath);
  private localPath = '';
  private readonly stagingWriters = new Set<RejectWriter>();
  private skippedStages: number[] = [];
  private storedCount = 0;
  private rolled = NO_ROLLED_REJECTS;
  private readonly mutex = new Mutex();

  constructor(private readonly tempDirectory: TempDirectory) {}

  async open({ settings, run }: RunSpec): Promise<void> {
    if (this.path) return;
    this.path = getRejectsFilePath(settings, run.id);
    this.partsDirectory = getRejectPartsDirectory(settings, run.id);
    this.localPath = isS3(this.path) ? this.tempDirectory.resolvePath('rejects.ndjson') : this.path;
    const existingFile = isS3(this.path) && (await getFileSystem(this.path).stat(this.path));
    if (existingFile) await writeWholeFile(this.localPath, readBlocks(existingFile));
    await this.retainLines(() => true, []);
  }

  get rejectCount(): number {
    return this.rolled.count + this.directWriter.rejectCount;
  }

  isStageSkipped(stage: number): boolean {
    return this.skippedStages.includes(stage);
  }

  getLineCount(stage: number): number {
    return [this.directWriter, ...this.stagingWriters].reduce(
      (sum, { lineCounts }) => sum + (lineCounts.get(stage) ?? 0),
      this.rolled.lineCounts[stage] ?? 0,
    );
  }

  /** Creates a writer that stages lines in a temporary file until no replay can produce them again. */
  createStagingWriter(task?: number): RejectWriter {
    const fileName = `rejects-${createRandomId()}`;
    const stagingWriter = new RejectWriter(this, () => this.tempDirectory.resolvePath(fileName), task);
    this.stagingWriters.add(stagingWriter);
    return stagingWriter;
  }

  /** Deletes a staging writer's file, first appending it to the rejects file if `shouldCommit` or `isOverLimit`. */
  releaseStagingWriter(stagingWriter: RejectWriter, shouldCommit: boolean): Promise<void> {
    return this.mutex.runExclusive(async () => {
      if (!this.stagingWriters.delete(stagingWriter) || stagingWriter.rejectCount === 0) return;
      if (shouldCommit || this.isOverLimit) await this.directWriter.copyLines(stagingWriter.path);
      rmSync(stagingWriter.path);
    });
  }

  /** Retains the lines that match `predicate` or belong to `skippedStages`. Restarted tasks reproduce the others. */
  retainLines(predicate: (origin: RejectOrigin) => boolean, skippedStages: number[]): Promise<void> {
    return this.mutex.runExclusive(async () => {
      const { localPath, directWriter } = this;
      this.skippedStages = [...this.skippedStages.filter((stage) => predicate({ stage })), ...skippedStages];
      if (!existsSync(localPath)) return;
      const filteredWriter = new RejectWriter(this, () => `${localPath}.new`);
      rmSync(filteredWriter.path, { force: true });
      await filteredWriter.copyLines(localPath, (origin) => skippedStages.includes(origin.stage) || predicate(origin));
      if (filteredWriter.rejectCount > 0) renameSync(filteredWriter.path, localPath);
      else rmSync(localPath);
      directWriter.rejectCount = filteredWriter.rejectCount;
      directWriter.tableRejectCount = filteredWriter.tableRejectCount;
      directWriter.lineCounts.clear();
      for (const [stage, lineCount] of filteredWriter.lineCounts) directWriter.lineCounts.set(stage, lineCount);
      this.storedCount = -1;
    });
  }

  /** Restores the file to a checkpoint at which it had `lineCount` lines, excluding those of table stages. */
  async restoreCheckpoint(rolled: RolledRejects, lineCount: number): Promise<void> {
    this.rolled = rolled;
    await getFileSystem(this.path).remove(this.nextPartPath);
    let lineIndex = 0;
    await this.retainLines(({ table }) => !table && lineIndex++ < lineCount, []);
  }

  /** Copies a full file to a part file. Call `finishRoll` to remove the lines once a checkpoint stores the result. */
  copyToPartIfFull(): Promise<RolledRejects | undefined> {
    return this.mutex.runExclusive(async () => {
      const { directWriter, localPath, rolled } = this;
      if (directWriter.rejectCount === directWriter.tableRejectCount || statSync(localPath).size < PART_BYTES)
        return undefined;
      const partWriter = new RejectWriter(this, () => this.tempDirectory.resolvePath('rejects-part'));
      rmSync(partWriter.path, { force: true });
      await partWriter.copyLines(localPath, ({ table }) => !table);
      await writeWholeFile(this.nextPartPath, createReadStream(partWriter.path), { isDurable: true });
      rmSync(partWriter.path);
      const lineCounts = { ...rolled.lineCounts };
      for (const [stage, lineCount] of partWriter.lineCounts) lineCounts[stage] = (lineCounts[stage] ?? 0) + lineCount;
      return { parts: rolled.parts + 1, count: rolled.count + partWriter.rejectCount, lineCounts };
    });
  }

  async finishRoll(rolled: RolledRejects): Promise<void> {
    await this.retainLines(({ table }) => table === true, []);
    this.rolled = rolled;
    await this.uploadFile();
  }

  /** Removes one line for each of `rejects` in `stage`. Other stages may append concurrently. */
  removeRejects(stage: number, rejects: AsyncIterable<RejectedRecord>): Promise<void> {
    return this.mutex.runExclusive(async () => {
      const countsToRemove = new Map<string, number>();
      for await (const reject of rejects) {
        const key = hashRejectLine(formatRejectLine(stage, reject).trimEnd());
        countsToRemove.set(key, (countsToRemove.get(key) ?? 0) + 1);
      }
      for (const writer of [...this.stagingWriters, this.directWriter]) await writer.removeLines(countsToRemove);
      if (this.directWriter.rejectCount === 0) rmSync(this.localPath, { force: true });
      this.storedCount = -1;
    });
  }

  /** Uploads the local copy if the rejects file is on S3 and has changed. */
  uploadFile(): Promise<void> {
    return this.mutex.runExclusive(async () => {
      const { rejectCount } = this.directWriter;
      if (rejectCount === this.storedCount || !isS3(this.path)) return;
      await (rejectCount > 0
        ? writeWholeFile(this.path, createReadStream(this.localPath))
        : getFileSystem(this.path).remove(this.path));
      this.storedCount = rejectCount;
    });
  }

  getSummary(): { rejects: number; rejectsFile?: string } {
    if (this.rejectCount === 0) return { rejects: 0 };
    return {
      rejects: this.rejectCount,
      rejectsFile: this.directWriter.rejectCount > 0 ? this.path : this.partsDirectory,
    };
  }

  private get nextPartPath(): string {
    return joinPath(this.partsDirectory, `${String(this.rolled.parts + 1).padStart(10, '0')}.ndjson`);
  }
}
