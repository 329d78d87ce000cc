/** Runs the built CLI in a child process. */
import { execFile } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parse } from 'csv-parse/sync';
import { afterAll, expect } from 'vitest';
import { resolveRepoPath } from '../../support/files.ts';

export const getFixturePath = (name: string) => resolveRepoPath(`test/e2e/keyed/fixtures/${name}.ts`);
export const MILLRACE_COMMAND = [process.execPath, resolveRepoPath('dist/cli.cjs')];

/** Removed after the calling file's tests. */
export function createSuiteTempDirectory(): string {
  const directory = mkdtempSync(join(tmpdir(), 'keyed-test-'));
  afterAll(() => rmSync(directory, { recursive: true, force: true }));
  return directory;
}

export function runCommand([command, ...args]: string[], env: Record<string, string> = {}) {
  return new Promise<{ code: unknown; stdout: string; stderr: string }>((resolve) =>
    execFile(command, args, { env: { ...process.env, ...env } }, (error, stdout, stderr) =>
      resolve({ code: error ? (error.code ?? error.signal) : 0, stdout, stderr }),
    ),
  );
}

/** Runs a command that must succeed, and returns its standard output. */
export async function runMillrace(...args: string[]): Promise<string> {
  const { code, stdout, stderr } = await runCommand([...MILLRACE_COMMAND, ...args]);
  expect(code, stderr).toBe(0);
  return stdout;
}

export const parseCsvFile = (path: string) => parse<Record<string, string>>(readFileSync(path), { columns: true });
