/** The destination of a file sink. Each file system has its own implementation of publishing the output. */
import { isMillraceError, MillraceError } from '../../base/errors/errors.ts';
import type { StoredFile } from '../../files/file-system.ts';
import type { TempDirectory } from '../../files/temp-directory.ts';

export interface FileWriteHandle {
  version: 1;
  /** Absolute output path, with symbolic links resolved. */
  target: string;
  /** Hidden staging directory on the same file system as `target`. */
  staging: string;
}

/** A staged file that is ready to be published. */
export interface OutputFile {
  /** Path relative to the output directory. */
  name: string;
  file: StoredFile;
}

/** The bytes of one output file, or a staged file that already contains those bytes. */
export type FileContent = AsyncIterable<Uint8Array> | StoredFile;

export interface TargetOptions {
  isDirectory: boolean;
  overwrite: boolean;
}

/** `prepareFile` and `prepareDirectory` publish nothing. `commit` is idempotent, and completes a partial commit. */
export interface SinkTarget<Committable = unknown> {
  /** Returns the absolute output path, with symbolic links resolved. */
  resolvePath(): string;
  /** Throws if `target` has existing content that must not be replaced. */
  assertWritable(target: string): void | Promise<void>;
  /** Deletes the existing output in the directory `target`. */
  clearOutput(target: string): Promise<void>;
  open(tempDirectory: TempDirectory): Promise<FileWriteHandle>;
  prepareFile(writeHandle: FileWriteHandle, content: FileContent): Promise<Committable>;
  prepareDirectory(writeHandle: FileWriteHandle, files: OutputFile[]): Promise<Committable>;
  commit(writeHandle: FileWriteHandle, committable: Committable): Promise<void>;
  abort(writeHandle: FileWriteHandle): Promise<void>;
}

const PART_PATH = /^([^/=]+=[^/]*\/)*part-\d{5,}(-\d{5,})?\.(ndjson|csv|txt|parquet)$/;

/** `name` is a path relative to the output directory. */
export const isPartPath = (name: string): boolean => PART_PATH.test(name);

const createOutputExistsError = (path: string, cause: string, hint: string) =>
  new MillraceError('OUTPUT_EXISTS', `${path} already exists${cause}.`, { hint });

const ALTERNATIVES_HINT = 'choose another path, or pass { overwrite: true } to the sink.';
const EXISTS_HINT = `Remove the existing output, ${ALTERNATIVES_HINT}`;

export const createOverwriteRequiredError = (path: string): MillraceError =>
  createOutputExistsError(path, '', EXISTS_HINT);

/** Suggests resuming: a stream's existing output is probably from its previous run, and deleting it would lose data. */
export function addResumeHint(error: unknown): unknown {
  if (!isMillraceError(error, 'OUTPUT_EXISTS') || error.hint !== EXISTS_HINT) return error;
  return new MillraceError('OUTPUT_EXISTS', error.message, {
    hint: `To continue the run that wrote it, use --resume, or "millrace resume RUN" on a server. To start a new run, remove it, ${ALTERNATIVES_HINT}`,
  });
}

export const createWrongFileTypeError = (path: string, isDirectory: boolean): MillraceError =>
  createOutputExistsError(
    path,
    `, and is not a ${isDirectory ? 'directory' : 'file'}`,
    'Choose another path. A path with a file extension produces a file, and any other path a directory.',
  );

export const createUnexpectedEntryError = (path: string, name: string): MillraceError =>
  createOutputExistsError(
    path,
    ` and contains ${name}, which Millrace did not write`,
    'Remove the directory manually, or choose another path.',
  );

export const createMissingStagingError = ({ target, staging }: FileWriteHandle): MillraceError =>
  new MillraceError('FILE_ERROR', `Cannot write ${target}: staged files are missing from ${staging}.`, {
    hint: 'Run the job again, and do not modify the staging directory until the run ends.',
  });
