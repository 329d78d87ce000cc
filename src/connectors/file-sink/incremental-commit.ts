/**
 * Commits a file sink in a checkpointed run. Each commit adds parts to a directory or appends to a file. Prepared data
 * is durable, and a retried commit publishes only the files still staged, so readers may delete parts at any time.
 */
import { existsSync, readdirSync, rmdirSync } from 'node:fs';
import { basename, dirname } from 'node:path';
import { MillraceError } from '../../base/errors/errors.ts';
import { flushDirectory, flushToDisk, truncateAndAppend } from '../../files/disk.ts';
import type { StoredFile } from '../../files/file-system.ts';
import { forEachFile, getFileSystem, isS3, joinPath, readBlocks, writeWholeFile } from '../../files/file-systems.ts';
import { createRandomId, STAGING_PREFIX } from '../../files/temp-directory.ts';
import type { CommitContext, CommitSequence } from '../../plan/node.ts';
import { assembleDirectory, type PartitionedPart } from './output-files.ts';
import { groupBy } from './partition-directories.ts';
import type { SinkFormat } from './sink-format.ts';
import {
  addResumeHint,
  createMissingStagingError,
  type FileWriteHandle,
  type OutputFile,
  type SinkTarget,
} from './sink-target.ts';

export interface StreamWriteHandle extends FileWriteHandle {
  /** Parent of the staging directories of all commits in the run. */
  root: string;
}

export const isStreamWriteHandle = (writeHandle: FileWriteHandle): writeHandle is StreamWriteHandle =>
  'root' in writeHandle;

export interface FileCommittable {
  isFirst: boolean;
  files: OutputFile[];
  /** In append mode, the size of the target file before this commit. */
  fromBytes?: number;
  /** Merged layout of all parts so far, so that later parts keep the same columns. */
  layout: unknown;
  /** Names of the other staging directories that existed under `root` during `prepare`. */
  others: string[];
}

/** Zero-padded width of the commit number. File names sort correctly for centuries at 100 commits per second. */
const COMMIT_DIGITS = 12;

const getCommittedSize = ({ fromBytes = 0, files }: FileCommittable) => fromBytes + files[0].file.size;

const createTargetChangedError = (target: string, actualBytes: number, expectedBytes: number) =>
  new MillraceError(
    'FILE_ERROR',
    `Cannot append to ${target}: the file ${actualBytes < 0 ? 'is missing' : `size has changed to ${actualBytes} bytes`}, expected ${expectedBytes} bytes.`,
    {
      hint: 'Restore the file and resume. To remove output while a stream runs, write to a directory.',
    },
  );

async function listStagingDirectories(root: string): Promise<string[]> {
  if (!isS3(root)) return existsSync(root) ? readdirSync(root) : [];
  const files = await getFileSystem(root).list(root);
  return [...new Set(files.map(({ path }) => path.slice(root.length + 1).split('/')[0]))];
}

/** Flushes the parent directories of `paths`, and their ancestors up to `topDirectory`. */
async function flushDirectories(paths: string[], topDirectory: string): Promise<void> {
  const directories = new Set(paths.map(dirname));
  for (const directory of directories) if (directory !== topDirectory) directories.add(dirname(directory));
  await forEachFile([...directories], flushDirectory);
}

export class IncrementalCommitter {
  constructor(
    private readonly format: SinkFormat,
    private readonly sinkTarget: SinkTarget,
    private readonly isDirectory: boolean,
  ) {}

  /** Creates no files, so a write handle that is never persisted needs no cleanup. */
  async open({ runId, commitNumber }: CommitSequence): Promise<StreamWriteHandle> {
    const target = this.sinkTarget.resolvePath();
    if (!this.isDirectory && (isS3(target) || !this.format.appendParts)) {
      const cause = isS3(target) ? 'an object on S3' : `a ${this.format.extension} file`;
      throw new MillraceError(
        'BAD_JOB',
        `A stream appends to ${target} at each checkpoint, but ${cause} is not appendable.`,
        {
          hint: 'Write to a directory: omit the extension, or end the path with /.',
        },
      );
    }
    try {
      if (commitNumber === 0) await this.sinkTarget.assertWritable(target);
    } catch (error) {
      throw addResumeHint(error);
    }
    const hash = process
      .getBuiltinModule('node:crypto')
      .createHash('sha256')
      .update(`${runId}/${basename(target)}`);
    const root = joinPath(isS3(target) ? target : dirname(target), STAGING_PREFIX + hash.digest('hex').slice(0, 16));
    return { version: 1, target, root, staging: joinPath(root, createRandomId()) };
  }

  async prepare(
    writeHandle: StreamWriteHandle,
    parts: PartitionedPart[],
    { commitNumber, previousCommittable }: CommitContext<FileCommittable>,
  ): Promise<FileCommittable> {
    const { format } = this;
    const { target, root } = writeHandle;
    if (!previousCommittable) await this.sinkTarget.assertWritable(target);
    const layouts = [
      ...(previousCommittable ? [previousCommittable.layout] : []),
      ...parts.map(({ layout }) => layout),
    ];
    const commitLabel = String(commitNumber).padStart(COMMIT_DIGITS, '0');
    const stagedOutput = this.isDirectory
      ? { files: await assembleDirectory(format, parts, writeHandle, { commitLabel, layouts }) }
      : await this.stageTail(writeHandle, parts, previousCommittable);
    if (!isS3(target)) {
      const paths = stagedOutput.files.map(({ file }) => file.path);
      await forEachFile(paths, flushToDisk);
      await flushDirectories(paths, dirname(root));
    }
    const otherDirectories = await this.removeAbandonedDirectories(writeHandle, previousCommittable?.others ?? []);
    return {
      ...stagedOutput,
      isFirst: !previousCommittable,
      layout: format.mergeLayouts(layouts),
      others: otherDirectories,
    };
  }

  async commit(writeHandle: StreamWriteHandle, committable: FileCommittable): Promise<void> {
    const { target, staging } = writeHandle;
    const stagedPaths = new Set((await getFileSystem(staging).list(staging)).map(({ path }) => path));
    const remainingFiles = committable.files.filter(({ file }) => stagedPaths.has(file.path));
    if (this.isDirectory) await this.publishParts(writeHandle, committable, remainingFiles);
    else await this.appendTail(writeHandle, committable, remainingFiles[0]?.file);
    if (!isS3(target)) {
      // A reader may already have deleted published parts and their directory.
      const publishedPaths = committable.files
        .map(({ name }) => joinPath(target, name))
        .filter((path) => existsSync(path));
      await flushDirectories(publishedPaths, dirname(target));
    }
    await this.abort(writeHandle);
  }

  async abort({ root, staging }: StreamWriteHandle): Promise<void> {
    await getFileSystem(staging).remove(staging);
    try {
      if (!isS3(root)) rmdirSync(root);
    } catch {
      // Another write handle is still using `root`.
    }
  }

  private async stageTail(
    { target, staging }: FileWriteHandle,
    parts: PartitionedPart[],
    previous: FileCommittable | undefined,
  ) {
    const fileSystem = getFileSystem(target);
    const fromBytes = previous ? getCommittedSize(previous) : 0;
    if (previous) {
      const size = (await fileSystem.stat(target))?.size ?? -1;
      if (size !== fromBytes) throw createTargetChangedError(target, size, fromBytes);
    }
    const path = joinPath(staging, 'tail');
    await writeWholeFile(path, this.format.appendParts?.(parts, previous?.layout, target) ?? []);
    return { fromBytes, files: [{ name: '', file: (await fileSystem.stat(path)) as StoredFile }] };
  }

  /**
   * A stale worker may write to a staging directory after its abort. Of `previousDirectories`, which the
   * previous commit listed, only the current `staging` was still in use, so the others are deleted.
   */
  private async removeAbandonedDirectories(
    { root, staging }: StreamWriteHandle,
    previousDirectories: string[],
  ): Promise<string[]> {
    const otherDirectories = (await listStagingDirectories(root)).filter((name) => name !== basename(staging));
    for (const name of otherDirectories)
      if (previousDirectories.includes(name)) await getFileSystem(root).remove(joinPath(root, name));
    return otherDirectories.filter((name) => !previousDirectories.includes(name));
  }

  private async publishParts(
    writeHandle: FileWriteHandle,
    { isFirst, files }: FileCommittable,
    remainingFiles: OutputFile[],
  ): Promise<void> {
    const { target } = writeHandle;
    if (remainingFiles.length === 0 && !isS3(target) && !existsSync(target))
      throw createMissingStagingError(writeHandle);
    if (isFirst && remainingFiles.length === files.length) await this.sinkTarget.clearOutput(target);
    await forEachFile([...groupBy(remainingFiles, ({ name }) => dirname(name)).values()], async (orderedFiles) => {
      for (const { name, file } of orderedFiles) await getFileSystem(target).move(file, joinPath(target, name));
    });
  }

  private async appendTail(
    writeHandle: FileWriteHandle,
    committable: FileCommittable,
    tail: StoredFile | undefined,
  ): Promise<void> {
    const { target } = writeHandle;
    const { isFirst, fromBytes = 0 } = committable;
    const size = (await getFileSystem(target).stat(target))?.size ?? -1;
    if (!tail) {
      if (size !== getCommittedSize(committable)) throw createMissingStagingError(writeHandle);
    } else if (isFirst) await getFileSystem(target).move(tail, target);
    else if (size < fromBytes || size > getCommittedSize(committable))
      throw createTargetChangedError(target, size, fromBytes);
    else await truncateAndAppend(target, fromBytes, readBlocks(tail));
  }
}
