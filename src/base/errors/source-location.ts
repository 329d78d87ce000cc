/** Finds user code in a stack trace, so that error messages show the user's source line instead of the engine's. */
import { readFileSync } from 'node:fs';
import { isAbsolute, relative, sep } from 'node:path';
import { unescape as unescapeUrl } from 'node:querystring';
import { fileURLToPath } from 'node:url';
import { resolvePackagePath } from '../package-files.ts';

export interface SourceLocation {
  file: string;
  line: number;
  column: number;
}

/** Prefix of a deployed job's source paths, which are relative to the job's directory on the deploying host. */
export const DEPLOYED_PATH_PREFIX = 'job:';

export function parseUserLocations(stack = ''): SourceLocation[] {
  const engineDirectories = ['dist', 'src', 'dsl'].map((directory) => resolvePackagePath(directory) + sep);
  const locations: SourceLocation[] = [];
  for (const [, specifier, line, column] of stack.matchAll(/^\s+at (?:.*? \(|async )?(.+):(\d+):(\d+)\)?$/gm)) {
    const position = { line: Number(line), column: Number(column) };
    if (specifier.startsWith(DEPLOYED_PATH_PREFIX))
      locations.push({ file: unescapeUrl(specifier.slice(DEPLOYED_PATH_PREFIX.length)), ...position });
    const file = specifier.startsWith('file:') ? fileURLToPath(specifier) : specifier;
    const isEngineFile =
      engineDirectories.some((directory) => file.startsWith(directory)) || file.includes(`${sep}rxjs${sep}`);
    if (isAbsolute(file) && !isEngineFile) locations.push({ file, ...position });
  }
  return locations;
}

/** Returns `path` relative to the working directory if it is inside that directory, otherwise unchanged. */
export function shortenPath(path: string): string {
  const relativePath = relative('', path);
  return relativePath.startsWith('..') || relativePath === '' || path.includes('://') ? path : relativePath;
}

export const formatLocation = ({ file, line, column }: SourceLocation): string =>
  `${shortenPath(file)}:${line}:${column}`;

/** Returns the lines of `file` starting at `line`, or `[]` if the file is unreadable or belongs to a deployed job. */
export function readSourceLines({ file, line }: SourceLocation): string[] {
  if (!isAbsolute(file)) return [];
  try {
    return readFileSync(file, 'utf8')
      .split(/\r?\n/)
      .slice(line - 1);
  } catch {
    return [];
  }
}
