import { mkdirSync, mkdtempSync, readdirSync, readFileSync, realpathSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { onTestFinished } from 'vitest';

export const resolveRepoPath = (path: string): string => fileURLToPath(new URL(`../../${path}`, import.meta.url));

/** Creates a temporary directory that contains `files`, and removes it when the test ends. */
export function createTempDirectory(files: Record<string, string | Uint8Array> = {}): string {
  const directory = realpathSync(mkdtempSync(join(tmpdir(), 'millrace-test-')));
  onTestFinished(() => rmSync(directory, { recursive: true, force: true }));
  for (const [name, content] of Object.entries(files)) {
    mkdirSync(dirname(join(directory, name)), { recursive: true });
    writeFileSync(join(directory, name), content);
  }
  return directory;
}

export const createTempFile = (content: string | Uint8Array, name = 'input.txt'): string =>
  join(createTempDirectory({ [name]: content }), name);

/** Returns a function that overwrites one file, for property tests that need an input file in each run. */
export function createFileRewriter(): (content: string) => string {
  const path = createTempFile('');
  return (content) => {
    writeFileSync(path, content);
    return path;
  };
}

export const listFileNames = (directory: string): string[] => readdirSync(directory).sort();
export const readText = (...path: string[]): string => readFileSync(join(...path), 'utf8');
export const readPartFiles = (directory: string): string[] =>
  listFileNames(directory).map((name) => readText(directory, name));
export const splitLines = (text: string): string[] => text.split('\n').slice(0, -1);
export const parseNdjson = <T>(text: string): T[] => splitLines(text).map((line) => JSON.parse(line));
