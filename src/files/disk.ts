/** The local `FileSystem`. Reads and writes use synchronous calls, because the thread has no other work to overlap. */
import {
  appendFileSync,
  closeSync,
  existsSync,
  fstatSync,
  mkdirSync,
  openSync,
  readdirSync,
  readSync,
  renameSync,
  rmSync,
  statSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';
import { open } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { createFileError, runFileOperation } from '../base/errors/file-error.ts';
import {
  createFileChangedError,
  type FileSystem,
  type FileWriter,
  type OpenFile,
  type PendingFile,
  type StoredFile,
} from './file-system.ts';
import { createRandomId } from './temp-directory.ts';

function openFile({ path, size, modifiedMs }: StoredFile): OpenFile {
  const descriptor = runFileOperation(`read ${path}`, () => openSync(path, 'r'));
  return {
    path,
    size,
    async read(buffer, bufferOffset, length, position) {
      for (let totalBytesRead = 0; totalBytesRead < length;) {
        const bytesRead = runFileOperation(`read ${path}`, () =>
          readSync(
            descriptor,
            buffer,
            bufferOffset + totalBytesRead,
            length - totalBytesRead,
            position + totalBytesRead,
          ),
        );
        if (bytesRead === 0) throw createFileChangedError(path);
        totalBytesRead += bytesRead;
      }
    },
    assertUnchanged() {
      const stats = fstatSync(descriptor);
      if (stats.size !== size || stats.mtimeMs !== modifiedMs) throw createFileChangedError(path);
    },
    close: () => closeSync(descriptor),
  };
}

export async function flushToDisk(path: string): Promise<void> {
  try {
    const file = await open(path, 'r');
    await file.sync().finally(() => file.close());
  } catch (error) {
    throw createFileError(error, `write ${path}`);
  }
}

export async function flushDirectory(path: string): Promise<void> {
  // Windows cannot open a directory, and does not require a directory fsync.
  if (process.platform !== 'win32') await flushToDisk(path);
}

/** Truncates the file to `position` bytes, appends `content`, and calls fsync. */
export async function truncateAndAppend(
  path: string,
  position: number,
  content: AsyncIterable<Uint8Array>,
): Promise<void> {
  runFileOperation(`write ${path}`, () => truncateSync(path, position));
  for await (const bytes of content) runFileOperation(`write ${path}`, () => appendFileSync(path, bytes));
  await flushToDisk(path);
}

function createFile(path: string, { isDurable = false } = {}): FileWriter {
  const pending: PendingFile = { path, handle: join(dirname(path), `.millrace-${createRandomId()}`) };
  const runWrite = <T>(operation: () => T) => runFileOperation(`write ${path}`, operation);
  let descriptor: number | undefined = runWrite(() => {
    mkdirSync(dirname(path), { recursive: true });
    return openSync(pending.handle, 'wx');
  });
  const close = () => {
    const openDescriptor = descriptor;
    descriptor = undefined;
    // A network file system may report a failed write only on close.
    if (openDescriptor !== undefined) runWrite(() => closeSync(openDescriptor));
  };
  const prepare = async () => {
    close();
    if (isDurable) await flushToDisk(pending.handle);
    return pending;
  };
  return {
    write: async (bytes) => runWrite(() => writeFileSync(descriptor as number, bytes)),
    prepare,
    async finish() {
      await disk.publish(await prepare());
      if (isDurable) await flushDirectory(dirname(path));
    },
    async abort() {
      close();
      await disk.discard(pending);
    },
  };
}

function statFile(path: string): StoredFile | undefined {
  const stats = runFileOperation(`read ${path}`, () => statSync(path, { throwIfNoEntry: false }));
  return stats?.isFile() ? { path, size: stats.size, modifiedMs: stats.mtimeMs } : undefined;
}

export const disk: FileSystem = {
  stat: async (path) => statFile(path),
  async list(directory) {
    if (!existsSync(directory) || statFile(directory)) return [];
    const names = runFileOperation(`read ${directory}`, () =>
      readdirSync(directory, { recursive: true, encoding: 'utf8' }),
    );
    return names.flatMap((name) => statFile(join(directory, name)) ?? []);
  },
  open: openFile,
  create: createFile,
  async publish({ path, handle }) {
    if (existsSync(handle) || !existsSync(path)) runFileOperation(`write ${path}`, () => renameSync(handle, path));
  },
  discard: ({ handle }) => disk.remove(handle),
  async move(from, to) {
    runFileOperation(`write ${to}`, () => {
      mkdirSync(dirname(to), { recursive: true });
      renameSync(from.path, to);
    });
  },
  async remove(path) {
    runFileOperation(`remove ${path}`, () => rmSync(path, { recursive: true, force: true, maxRetries: 2 }));
  },
};
