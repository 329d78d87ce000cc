/** Lists the files of a followed input: the files that match its patterns, and their rotated versions. */
import { accessSync, constants, existsSync, readdirSync, statSync } from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import { MillraceError } from '../../base/errors/errors.ts';
import { runFileOperation } from '../../base/errors/file-error.ts';
import { findLocalFiles } from '../../files/find-files.ts';
import { getArchiveType } from '../text/text-input.ts';
import { getFileId } from './followed-file.ts';

export interface FileEntry {
  id: string;
  path: string;
  origin: string;
  modifiedMs: number;
}

/** Matches the suffix in names such as app.log.1, app.log-20260325 and app.log.2.gz. */
const ROTATION_SUFFIX = /[-._]\d[\d._-]*(\.(gz|zst|zip|bz2|xz))?$/;
const MAX_FILES = 10_000;

export const createCannotFollowError = (path: string): MillraceError =>
  new MillraceError('BAD_INPUT', `${path} cannot be followed, because it is compressed or not in UTF-8.`, {
    hint: "Use a pattern that excludes the file, such as '*.log', or read it without follow.",
  });

export const listDirectory = (directory: string): string[] =>
  existsSync(directory)
    ? runFileOperation(`read ${directory}`, () => readdirSync(directory)).map((name) => join(directory, name))
    : [];

export function statEntry(path: string, origin = path): FileEntry[] {
  const stats = runFileOperation(`read ${path}`, () => statSync(path, { bigint: true, throwIfNoEntry: false }));
  return stats?.isFile() ? [{ id: getFileId(stats), path, origin, modifiedMs: Number(stats.mtimeNs) / 1e6 }] : [];
}

/** Returns rotated files, oldest first, and then current files. `origins` are the paths that matched previously. */
export function listFollowedFiles(patterns: string[], origins: string[], sinceMs: number): FileEntry[] {
  const matched = new Set(
    patterns.flatMap((pattern) => findLocalFiles(pattern, true)).map(({ path }) => resolve(path)),
  );
  const knownPaths = new Set([...matched, ...origins]);
  const getOriginPath = (path: string) => {
    const origin = path.replace(ROTATION_SUFFIX, '');
    return origin !== path && knownPaths.has(origin) ? origin : undefined;
  };
  const rotated = [...new Set([...knownPaths].map((path) => dirname(path)))]
    .flatMap(listDirectory)
    .filter((path) => getOriginPath(path) && !/\.[a-z]\w+$/.test(path))
    .flatMap((path) => statEntry(path, getOriginPath(path)))
    .filter(({ path, modifiedMs }) => matched.has(path) || modifiedMs > sinceMs)
    .sort((a, b) => a.modifiedMs - b.modifiedMs);
  const current = [...matched].filter((path) => !getOriginPath(path));
  const compressedPath = current.find(getArchiveType);
  if (compressedPath) throw createCannotFollowError(compressedPath);
  if (rotated.length + current.length > MAX_FILES) {
    throw new MillraceError(
      'BAD_INPUT',
      `${patterns.join(', ')} matches ${rotated.length + current.length} files to follow, expected at most ${MAX_FILES}.`,
      {
        hint: 'Move or delete the files that have been read, and resume the run.',
      },
    );
  }
  return [...rotated, ...current.flatMap((path) => statEntry(path))];
}

/** Checks read permission, because a log directory may also contain files of other users. */
export function isReadable(path: string): boolean {
  try {
    accessSync(path, constants.R_OK);
    return true;
  } catch {
    return false;
  }
}
