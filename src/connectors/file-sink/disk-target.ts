/** Sink target on a local disk. The output is built in the staging directory and published by one rename. */
import { existsSync, mkdirSync, readdirSync, realpathSync, renameSync, statSync } from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import { runFileOperation } from '../../base/errors/file-error.ts';
import { disk } from '../../files/disk.ts';
import { writeWholeFile } from '../../files/file-systems.ts';
import { getStagingId } from '../../files/temp-directory.ts';
import {
  createMissingStagingError,
  createOverwriteRequiredError,
  createUnexpectedEntryError,
  createWrongFileTypeError,
  type FileWriteHandle,
  isPartPath,
  type SinkTarget,
  type TargetOptions,
} from './sink-target.ts';

/** The result's inode, which a rename preserves. A retried commit uses it to detect that the rename succeeded. */
type Inode = string | undefined;

const getInode = (path: string): Inode => statSync(path, { bigint: true, throwIfNoEntry: false })?.ino.toString();
const getResultPath = ({ staging }: FileWriteHandle) => join(staging, 'result');
/** A rename cannot replace a directory, so the old output moves here: outside `staging`, which a later run deletes. */
const getBackupPath = ({ target, staging }: FileWriteHandle) => `${target}.replaced-${getStagingId(staging)}`;

function restoreBackup(writeHandle: FileWriteHandle): void {
  if (existsSync(getBackupPath(writeHandle)) && !existsSync(writeHandle.target))
    renameSync(getBackupPath(writeHandle), writeHandle.target);
}

function findUnexpectedEntry(root: string, directory = ''): string | undefined {
  for (const entry of readdirSync(join(root, directory), { withFileTypes: true })) {
    const name = directory + entry.name;
    const isPartition = entry.isDirectory() && entry.name.includes('=');
    if (!isPartition && !(entry.isFile() && isPartPath(name))) return name;
    const unexpectedEntry = isPartition && findUnexpectedEntry(root, `${name}/`);
    if (unexpectedEntry) return unexpectedEntry;
  }
  return undefined;
}

export function createDiskTarget(path: string, { isDirectory, overwrite }: TargetOptions): SinkTarget<Inode> {
  const runWriteOperation = <T>(operation: () => T) => runFileOperation(`write ${path}`, operation);
  const assertWritable = (target: string) => {
    const stats = statSync(target, { throwIfNoEntry: false });
    if (!stats) return;
    if (isDirectory ? !stats.isDirectory() : !stats.isFile()) throw createWrongFileTypeError(path, isDirectory);
    if (isDirectory && readdirSync(target).length === 0) return;
    if (!overwrite) throw createOverwriteRequiredError(path);
    const unexpectedEntry = isDirectory && findUnexpectedEntry(target);
    if (unexpectedEntry) throw createUnexpectedEntryError(path, unexpectedEntry);
  };
  const validateResult = (writeHandle: FileWriteHandle) =>
    runWriteOperation(() => {
      assertWritable(writeHandle.target);
      return getInode(getResultPath(writeHandle));
    });

  // Resolves symbolic links, so that the commit replaces a link's target and not the link.
  const resolvePath = () => runWriteOperation(() => (existsSync(path) ? realpathSync(path) : resolve(path)));

  return {
    resolvePath,
    assertWritable: (target) => runWriteOperation(() => assertWritable(target)),
    async clearOutput(target) {
      runWriteOperation(() => assertWritable(target));
      for (const name of existsSync(target) ? readdirSync(target) : []) await disk.remove(join(target, name));
    },
    open: async (tempDirectory) =>
      runWriteOperation(() => {
        const target = resolvePath();
        assertWritable(target);
        return { version: 1, target, staging: tempDirectory.createStagingDirectory(target) };
      }),
    async prepareFile(writeHandle, content) {
      await ('path' in content
        ? disk.move(content, getResultPath(writeHandle))
        : writeWholeFile(getResultPath(writeHandle), content));
      return validateResult(writeHandle);
    },
    async prepareDirectory(writeHandle, files) {
      await disk.remove(getResultPath(writeHandle));
      for (const { name, file } of files) await disk.move(file, join(getResultPath(writeHandle), name));
      return validateResult(writeHandle);
    },
    async commit(writeHandle, inode) {
      const { target, staging } = writeHandle;
      const backupPath = getBackupPath(writeHandle);
      runWriteOperation(() => {
        if (existsSync(getResultPath(writeHandle))) {
          assertWritable(target);
          mkdirSync(dirname(target), { recursive: true });
          if (isDirectory && existsSync(target)) renameSync(target, backupPath);
          renameSync(getResultPath(writeHandle), target);
        } else if (getInode(target) !== inode) {
          restoreBackup(writeHandle);
          throw createMissingStagingError(writeHandle);
        }
      });
      await disk.remove(backupPath);
      await disk.remove(staging);
    },
    async abort(writeHandle) {
      runWriteOperation(() => restoreBackup(writeHandle));
      await disk.remove(writeHandle.staging);
    },
  };
}
