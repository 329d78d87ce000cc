/** Selects the `FileSystem` for a path, and provides helpers that work on every file system. */

import { join, resolve } from 'node:path';
import type { Settings } from '../base/settings/settings.ts';
import { disk } from './disk.ts';
import { type FileSystem, type OpenFile, readSlice, type StoredFile } from './file-system.ts';
import { s3 } from './s3.ts';

export const isS3 = (path: string): boolean => path.startsWith('s3://');

export const toAbsolutePath = (path: string): string => (isS3(path) ? path : resolve(path));

export const getStoragePath = (settings: Settings): string =>
  toAbsolutePath(settings['state.storage'] ?? settings['state.dir']);

export const getFileSystem = (path: string): FileSystem => (isS3(path) ? s3 : disk);

export const joinPath = (directory: string, ...names: string[]): string =>
  isS3(directory) ? [directory.replace(/\/+$/, ''), ...names].join('/') : join(directory, ...names);

function openRange(file: StoredFile): OpenFile {
  const { path, size, offset } = file;
  if (offset === undefined) return getFileSystem(path).open(file);
  const underlyingFile = getFileSystem(path).open({ ...file, size: offset + size });
  return {
    path,
    size,
    read: (buffer, bufferOffset, length, position) =>
      underlyingFile.read(buffer, bufferOffset, length, offset + position),
    // Staged files are immutable.
    assertUnchanged() {},
    close: () => underlyingFile.close(),
  };
}

export function openFile(file: StoredFile): OpenFile & Disposable {
  const handle = openRange(file);
  return Object.assign(handle, { [Symbol.dispose]: () => handle.close() });
}

export async function withOpenFile<T>(file: StoredFile, callback: (handle: OpenFile) => Promise<T>): Promise<T> {
  using handle = openFile(file);
  return await callback(handle);
}

export async function readWholeFile(path: string): Promise<Buffer | undefined> {
  const file = await getFileSystem(path).stat(path);
  return file && withOpenFile(file, (handle) => readSlice(handle, 0, file.size));
}

export async function writeWholeFile(
  path: string,
  content: Iterable<Uint8Array> | AsyncIterable<Uint8Array>,
  options?: { isDurable?: boolean },
): Promise<void> {
  const writer = getFileSystem(path).create(path, options);
  try {
    for await (const bytes of content) await writer.write(bytes);
    await writer.finish();
  } catch (error) {
    await writer.abort().catch(() => {});
    throw error;
  }
}

const BLOCK_BYTES = 2 ** 20;

/** Yields the file's bytes, starting at offset `from`. Each block is valid until the next iteration. */
export async function* readBlocks(file: StoredFile, from = 0): AsyncIterable<Buffer> {
  using handle = openFile(file);
  const block = Buffer.allocUnsafe(Math.min(BLOCK_BYTES, file.size));
  for (let position = from; position < file.size; position += block.length) {
    const length = Math.min(block.length, file.size - position);
    await handle.read(block, 0, length, position);
    yield block.subarray(0, length);
  }
}

const FILE_CONCURRENCY = 8;

/** Runs `callback` with bounded concurrency. After a failure, starts no more calls, awaits the rest, and rethrows. */
export async function forEachFile<T>(items: readonly T[], callback: (item: T) => Promise<void>): Promise<void> {
  const errors: unknown[] = [];
  let nextIndex = 0;
  const processItems = async () => {
    while (nextIndex < items.length && errors.length === 0)
      await callback(items[nextIndex++]).catch((error) => errors.push(error));
  };
  await Promise.all(Array.from({ length: Math.min(FILE_CONCURRENCY, items.length) }, processItems));
  if (errors.length > 0) throw errors[0];
}
