/** Resolves a source's input to a list of files, in read order. */

import { existsSync, globSync, lstatSync, readdirSync, statSync } from 'node:fs';
import { join, posix, resolve } from 'node:path';
import { MillraceError } from '../base/errors/errors.ts';
import { runFileOperation } from '../base/errors/file-error.ts';
import { redactPasswords } from '../base/errors/redact.ts';
import type { StoredFile } from './file-system.ts';
import { isS3 } from './file-systems.ts';
import { listObjectPages, s3 } from './s3.ts';

export type FileInput = string | readonly string[];

/** Marker object that exists in an S3 directory while a commit is publishing its files. */
export const COMMITTING_MARKER = '_COMMITTING';

export const GLOB = /[*?[{]/;
const GLOB_SYNTAX_HINT =
  'A glob supports *, ?, **, [0-9] and {a,b}. It is not a regular expression: write (a|b) as {a,b}.';
/** Names that start with a dot or an underscore are metadata, such as _SUCCESS, except `_key=value` partitions. */
const isHidden = (name: string) => name.startsWith('.') || (name.startsWith('_') && !name.includes('='));

/** Marker files are excluded from glob matches. Other names that start with an underscore are included. */
const isMarker = (path: string) => /(^|\/)_(SUCCESS|COMMITTING)$/.test(path);

/** `matchesGlob` resolves `.` and `..`, which are literal in an S3 key: `a/../b` would match `*`. */
const DOT_SEGMENT = /(^|\/)\.\.?(\/|$)/;

/** `part-2` comes before `part-10`. */
function sortNaturally<T>(items: T[], getPath: (item: T) => string): T[] {
  const toSortKey = (path: string) => `${path.replaceAll(/\d+/g, (digits) => digits.padStart(20, '0'))}${path}`;
  const keyedItems = items.map((item) => ({ item, key: toSortKey(getPath(item).replaceAll('/', '\0')) }));
  return keyedItems.sort((a, b) => (a.key < b.key ? -1 : 1)).map(({ item }) => item);
}

function listFiles(path: string, allowMissing: boolean): StoredFile[] {
  const stats = runFileOperation(`read ${path}`, () =>
    allowMissing ? statSync(path, { throwIfNoEntry: false }) : statSync(path),
  );
  if (!stats) return [];
  if (stats.isFile()) return [{ path, size: stats.size, modifiedMs: stats.mtimeMs }];
  if (!stats.isDirectory()) {
    throw new MillraceError('BAD_INPUT', `${path} is neither a file nor a directory.`, {
      hint: "Save its content to a file first, or pipe it to standard input and read '-'.",
    });
  }
  const names = runFileOperation(`read ${path}`, () => readdirSync(path)).filter((name) => !isHidden(name));
  return sortNaturally(names, String).flatMap((name) => listFiles(join(path, name), allowMissing));
}

/** Returns an empty array for a directory, a special file, or a dangling or circular symlink. */
function statGlobMatch(path: string): StoredFile[] {
  const stats = runFileOperation(`read ${path}`, () => {
    const entry = lstatSync(path, { throwIfNoEntry: false });
    return entry?.isSymbolicLink() && existsSync(path) ? statSync(path, { throwIfNoEntry: false }) : entry;
  });
  return stats?.isFile() ? [{ path, size: stats.size, modifiedMs: stats.mtimeMs }] : [];
}

/** Resolves `pattern` on the local disk. With `allowMissing`, a missing path yields no files instead of an error. */
export function findLocalFiles(pattern: string, allowMissing = false): StoredFile[] {
  if (!GLOB.test(pattern) || existsSync(pattern)) return listFiles(pattern, allowMissing);
  // The literal prefix is the cwd, because globSync would skip a symlink to an ancestor in it as a cycle.
  const cwd = pattern.slice(0, pattern.lastIndexOf('/', pattern.search(/[*?[{(]/)) + 1);
  const names = globSync(pattern.slice(cwd.length), { cwd: resolve(cwd), followSymlinks: true });
  return sortNaturally([...new Set(names.map((name) => resolve(cwd, name)))], String)
    .filter((path) => !isMarker(path))
    .flatMap(statGlobMatch);
}

async function findS3Objects(pattern: string): Promise<StoredFile[]> {
  const exactMatch = await s3.stat(pattern);
  if (exactMatch) return [exactMatch];
  const globIndex = pattern.search(GLOB);
  const prefix = globIndex < 0 ? pattern.replace(/\/*$/, '/') : pattern.slice(0, globIndex);
  const directory = prefix.slice(0, prefix.lastIndexOf('/') + 1);
  // As in other object store tools, `**.csv` matches at any depth.
  const relativePattern = pattern.slice(directory.length).replace(/^\*\*(?=(\.\w+)+$)/, '**/*');
  const matchesPattern = (name: string) =>
    globIndex < 0
      ? !name.split('/').some(isHidden)
      : !DOT_SEGMENT.test(name) && posix.matchesGlob(name, relativePattern);
  const files: StoredFile[] = [];
  const committingDirectories = (await s3.stat(directory + COMMITTING_MARKER)) ? [directory] : [];
  for await (const page of listObjectPages(prefix)) {
    for (const file of page) {
      const name = file.path.slice(directory.length);
      if (name.endsWith(`/${COMMITTING_MARKER}`))
        committingDirectories.push(file.path.slice(0, -COMMITTING_MARKER.length));
      // A key that ends with a slash is a directory marker, not a file.
      if (!file.path.endsWith('/') && !isMarker(name) && matchesPattern(name)) files.push(file);
    }
  }
  const incompleteDirectory = committingDirectories.find(
    (candidate) => candidate === directory || files.some(({ path }) => path.startsWith(candidate)),
  );
  if (incompleteDirectory === undefined) return sortNaturally(files, ({ path }) => path);
  throw new MillraceError(
    'BAD_INPUT',
    `${incompleteDirectory} is incomplete: the run that writes it has not finished its commit.`,
    {
      hint: 'Wait for that run. If it was killed, run it again with { overwrite: true }.',
    },
  );
}

export async function findFiles(input: FileInput): Promise<StoredFile[]> {
  const filesByPattern: StoredFile[][] = [];
  for (const pattern of [input].flat()) {
    const files = isS3(pattern) ? await findS3Objects(pattern) : findLocalFiles(pattern);
    if (files.length === 0) {
      const pathHint = isS3(pattern)
        ? 'Check the URL.'
        : 'Check the path. A relative path is resolved against the working directory.';
      throw new MillraceError('BAD_INPUT', `No file matches ${redactPasswords(pattern)}.`, {
        hint: GLOB.test(pattern) ? `${pathHint} ${GLOB_SYNTAX_HINT}` : pathHint,
      });
    }
    filesByPattern.push(files);
  }
  return filesByPattern.flat();
}

/** Returns one fingerprint line per file, which `--resume` compares to detect changed input. */
export const identifyFiles = (files: StoredFile[]): string[] => [
  ...new Set(
    files.map((file) => `${file.path} (${file.size} bytes, changed ${new Date(file.modifiedMs).toISOString()})`),
  ),
];
