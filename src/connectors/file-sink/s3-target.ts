/**
 * Sink target on S3. A file is a multipart upload that the commit completes. A directory cannot be published
 * atomically, so a `_COMMITTING` marker exists while its parts are moved, and `_SUCCESS` is written last.
 */

import { MillraceError } from '../../base/errors/errors.ts';
import type { PendingFile } from '../../files/file-system.ts';
import {
  forEachFile,
  getFileSystem,
  joinPath,
  readBlocks,
  readWholeFile,
  writeWholeFile,
} from '../../files/file-systems.ts';
import { COMMITTING_MARKER } from '../../files/find-files.ts';
import { createRandomId, getStagingId, STAGING_PREFIX } from '../../files/temp-directory.ts';
import {
  createMissingStagingError,
  createOverwriteRequiredError,
  createUnexpectedEntryError,
  createWrongFileTypeError,
  type FileWriteHandle,
  isPartPath,
  type OutputFile,
  type SinkTarget,
  type TargetOptions,
} from './sink-target.ts';

const SUCCESS_MARKER = '_SUCCESS';
/** Files in the staging directory: the upload that `abort` must discard, and the marker of a started commit. */
const UPLOAD_FILE = 'upload';
const BEGUN_MARKER = 'begun';

const writeJson = (path: string, value: object) => writeWholeFile(path, [Buffer.from(JSON.stringify(value))]);
const writeMarker = (path: string, { staging }: FileWriteHandle) =>
  writeJson(path, { version: 1, commit: getStagingId(staging) });

/** Returns the commit ID in a marker file, or `''` for a marker without an ID, such as another tool's `_SUCCESS`. */
async function readCommitId(markerPath: string): Promise<string | undefined> {
  const content = await readWholeFile(markerPath);
  return content && (/"commit":"(\w+)"/.exec(content.toString())?.[1] ?? '');
}

/** Returns the object names relative to `directory`, excluding the staging directories of all runs. */
async function listObjectNames(directory: string): Promise<string[]> {
  const files = await getFileSystem(directory).list(directory);
  return files.map(({ path }) => path.slice(directory.length + 1)).filter((name) => !name.startsWith(STAGING_PREFIX));
}

async function assertWritable(target: string, { isDirectory, overwrite }: TargetOptions): Promise<void> {
  const isBucket = /^s3:\/\/[^/]*$/.test(target);
  const names = await listObjectNames(target);
  const isFile = !isBucket && (await getFileSystem(target).stat(target)) !== undefined;
  if (isDirectory ? isFile : names.length > 0) throw createWrongFileTypeError(target, isDirectory);
  if (!overwrite && (isFile || names.length > 0)) throw createOverwriteRequiredError(target);
  const unexpectedEntry = names.find(
    (name) => !isPartPath(name) && name !== SUCCESS_MARKER && name !== COMMITTING_MARKER,
  );
  if (unexpectedEntry) throw createUnexpectedEntryError(target, unexpectedEntry);
}

async function commitDirectory(
  writeHandle: FileWriteHandle,
  files: OutputFile[],
  options: TargetOptions,
): Promise<void> {
  const { target, staging } = writeHandle;
  const fileSystem = getFileSystem(target);
  const [committingPath, successPath, begunPath] = [
    joinPath(target, COMMITTING_MARKER),
    joinPath(target, SUCCESS_MARKER),
    joinPath(staging, BEGUN_MARKER),
  ];
  const [activeCommitId, completedCommitId] = await Promise.all([
    readCommitId(committingPath),
    readCommitId(successPath),
  ]);
  if (completedCommitId === getStagingId(staging)) return;
  const isCurrentCommit = activeCommitId === getStagingId(staging);
  const stagedPaths = new Set((await fileSystem.list(staging)).map(({ path }) => path));
  const remainingFiles = files.filter(({ file }) => stagedPaths.has(file.path));

  if (!stagedPaths.has(begunPath)) {
    if (remainingFiles.length < files.length) throw createMissingStagingError(writeHandle);
    if (!isCurrentCommit) await assertWritable(target, options);
    // Delete the staged files of the superseded commit, so that it cannot be resumed.
    if (activeCommitId && !isCurrentCommit) await fileSystem.remove(joinPath(target, STAGING_PREFIX + activeCommitId));
    await writeMarker(committingPath, writeHandle);
    await fileSystem.remove(successPath);
    await writeMarker(begunPath, writeHandle);
  } else if (completedCommitId !== undefined || (activeCommitId !== undefined && !isCurrentCommit)) {
    throw new MillraceError('OUTPUT_EXISTS', `Another run wrote to ${target} during this run's commit.`, {
      hint: 'Do not write to the same directory from concurrent runs.',
    });
  }

  await forEachFile(remainingFiles, ({ name, file }) => fileSystem.move(file, joinPath(target, name)));
  const sizeByPath = new Map((await fileSystem.list(target)).map(({ path, size }) => [path, size]));
  if (files.some(({ name, file }) => sizeByPath.get(joinPath(target, name)) !== file.size))
    throw createMissingStagingError(writeHandle);
  for (const { name } of files) sizeByPath.delete(joinPath(target, name));
  const obsoletePaths = [...sizeByPath.keys()].filter((path) => isPartPath(path.slice(target.length + 1)));
  await forEachFile(obsoletePaths, (path) => fileSystem.remove(path));
  await fileSystem.remove(committingPath);
  await writeMarker(successPath, writeHandle);
}

export function createS3Target(path: string, options: TargetOptions): SinkTarget<PendingFile | OutputFile[]> {
  const target = path.replace(/\/+$/, '');
  return {
    resolvePath: () => target,
    assertWritable: () => assertWritable(target, options),
    async clearOutput() {
      // Without `overwrite`, the only possible objects are parts that this commit has already copied.
      if (!options.overwrite) return;
      await assertWritable(target, options);
      await forEachFile(await listObjectNames(target), (name) => getFileSystem(target).remove(joinPath(target, name)));
    },
    async open() {
      await assertWritable(target, options);
      // Directory output is staged under `target`, so that write permission on that prefix is sufficient.
      const parent = options.isDirectory ? target : target.slice(0, target.lastIndexOf('/'));
      return { version: 1, target, staging: joinPath(parent, STAGING_PREFIX + createRandomId()) };
    },
    async prepareFile({ staging }, content) {
      const writer = getFileSystem(target).create(target);
      try {
        for await (const bytes of 'path' in content ? readBlocks(content) : content) await writer.write(bytes);
        const upload = { ...(await writer.prepare()), mustBeNew: !options.overwrite };
        await writeJson(joinPath(staging, UPLOAD_FILE), upload);
        await assertWritable(target, options);
        return upload;
      } catch (error) {
        await writer.abort().catch(() => {});
        throw error;
      }
    },
    async prepareDirectory(_writeHandle, files) {
      await assertWritable(target, options);
      return files;
    },
    async commit(writeHandle, committable) {
      await (Array.isArray(committable)
        ? commitDirectory(writeHandle, committable, options)
        : getFileSystem(target).publish(committable));
      await getFileSystem(target).remove(writeHandle.staging);
    },
    async abort({ staging }) {
      // The commit is partially applied, and the remaining staged files are needed to complete it.
      if (options.isDirectory && (await readCommitId(joinPath(target, COMMITTING_MARKER))) === getStagingId(staging))
        return;
      const upload = await readWholeFile(joinPath(staging, UPLOAD_FILE));
      if (upload) await getFileSystem(target).discard(JSON.parse(upload.toString()));
      await getFileSystem(target).remove(staging);
    },
  };
}
