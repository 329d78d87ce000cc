import { getErrorMessage, isMillraceError, MillraceError } from './errors.ts';
import { redactPasswords } from './redact.ts';

const PERMISSIONS_HINT = 'Check the permissions of the path and its parent directories.';
const DISK_SPACE_HINT = 'Free disk space, or write to another disk.';

const CAUSES_BY_CODE: Record<string, [cause: string, hint: string]> = {
  ENOENT: [
    'there is no such file or directory',
    'Check the path. A relative path is resolved against the working directory.',
  ],
  ENOTDIR: ['a path component is not a directory', 'Check the path.'],
  EISDIR: ['the path is a directory', 'Check the path.'],
  EACCES: ['permission is denied', PERMISSIONS_HINT],
  EPERM: ['permission is denied', PERMISSIONS_HINT],
  EROFS: ['the file system is read-only', 'Write to another file system.'],
  ENOSPC: ['the disk is full', DISK_SPACE_HINT],
  EDQUOT: ['the disk quota is exceeded', DISK_SPACE_HINT],
  EFBIG: ['the file exceeds the maximum file size', DISK_SPACE_HINT],
  EMFILE: ['too many files are open', 'Raise the limit with "ulimit -n".'],
};

/** Wraps a file system error in a `FILE_ERROR` with the message "Cannot `action`: cause." */
export function createFileError(error: unknown, action: string, hintOverride?: string): MillraceError {
  if (isMillraceError(error)) return error;
  const [cause, hint] = CAUSES_BY_CODE[(error as NodeJS.ErrnoException).code ?? ''] ?? [
    getErrorMessage(error),
    'Check the path and the disk.',
  ];
  return new MillraceError('FILE_ERROR', `Cannot ${redactPasswords(action)}: ${redactPasswords(cause)}.`, {
    hint: hintOverride ?? hint,
    cause: error,
  });
}

/** Runs `operation`, and converts any error with `createFileError`. */
export function runFileOperation<T>(action: string, operation: () => T): T {
  try {
    return operation();
  } catch (error) {
    throw createFileError(error, action);
  }
}
