/** The storage interface for local disk and S3. Every error that a `FileSystem` throws names the path and the cause. */
import { MillraceError } from '../base/errors/errors.ts';

/** A file's metadata at listing time, used to detect modification. */
export interface StoredFile {
  path: string;
  size: number;
  modifiedMs: number;
  /** An S3 object's ETag. */
  tag?: string;
  /** For a byte range of a staged file: the offset of its `size` bytes. A range can be opened, but not moved. */
  offset?: number;
}

export interface OpenFile {
  readonly path: string;
  readonly size: number;
  /** Reads `length` bytes at `position` into `buffer` at `bufferOffset`. Small sequential reads are always cheap. */
  read(buffer: Uint8Array, bufferOffset: number, length: number, position: number): Promise<void>;
  /** Throws if the file may have been modified since it was listed. */
  assertUnchanged(): void;
  close(): void;
}

/** A fully written but unpublished file. It is serializable, so another process can publish it. */
export interface PendingFile {
  path: string;
  /** The path of a temporary file, or the id of a multipart upload. */
  handle: string;
  tags?: string[];
  /** On S3: a unique token in the object's metadata, which identifies the upload that created the object. */
  mark?: string;
  /** On S3: if true, `publish` fails when another object already exists at `path`. */
  mustBeNew?: boolean;
}

export interface FileWriter {
  /** Await the result before the next call. `bytes` may be reused once the promise resolves. */
  write(bytes: Uint8Array): Promise<void>;
  /** Publishes the file atomically. */
  finish(): Promise<void>;
  /** Alternative to `finish`: performs every step except the final `FileSystem.publish`. */
  prepare(): Promise<PendingFile>;
  abort(): Promise<void>;
}

export interface FileSystem {
  /** Returns the file's metadata, or `undefined` if `path` is a directory or does not exist. */
  stat(path: string): Promise<StoredFile | undefined>;
  /** Returns all files under `directory`, recursively, in unspecified order. */
  list(directory: string): Promise<StoredFile[]>;
  open(file: StoredFile): OpenFile;
  /** Creates any missing parent directories. With `isDurable`, a finished file survives a power failure. */
  create(path: string, options?: { isDurable?: boolean }): FileWriter;
  /** Replaces any existing file at `file.path`. Idempotent. */
  publish(file: PendingFile): Promise<void>;
  discard(file: PendingFile): Promise<void>;
  /** Replaces any existing file at `to`. On S3 this is a server-side copy followed by a delete. */
  move(from: StoredFile, to: string): Promise<void>;
  /** Recursively removes a file or directory, including incomplete uploads. Succeeds if `path` does not exist. */
  remove(path: string): Promise<void>;
}

export const createFileChangedError = (path: string): MillraceError =>
  new MillraceError('BAD_INPUT', `${path} changed while the job was reading it.`, {
    hint: 'Run the job again when no process is writing to the file, or read a copy.',
  });

/** Reads up to `length` bytes from `position`. */
export async function readSlice(file: OpenFile, position: number, length: number): Promise<Buffer> {
  const bytes = Buffer.allocUnsafeSlow(Math.max(0, Math.min(length, file.size - position)));
  await file.read(bytes, 0, bytes.length, position);
  return bytes;
}
