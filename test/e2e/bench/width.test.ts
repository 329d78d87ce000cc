import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';
import { createProject } from '../../support/cli.ts';
import { resolveRepoPath } from '../../support/files.ts';

/** The benchmark section fails if any output differs from the output of plain RxJS or DuckDB. */
async function runWidthBenchmark(args: string[]): Promise<string[][]> {
  const { directory } = createProject({});
  const commonArgs = ['--only=width', '--scale=0.002', '--runs=1', `--work=${directory}`];
  await promisify(execFile)(process.execPath, [resolveRepoPath('bench/main.mjs'), ...commonArgs, ...args]);
  const { rows } = JSON.parse(readFileSync(join(directory, 'results.json'), 'utf8')).sections.width;
  return rows.map((row: object) => Object.keys(row));
}

test('every job kind produces the same output as plain RxJS and DuckDB', { timeout: 120_000 }, async () => {
  const rows = await runWidthBenchmark(['--interfaces=flow']);
  expect(rows).toHaveLength(12);
  for (const row of rows) expect(row).toEqual(expect.arrayContaining(['plain', 'flow']));
});

test('every interface produces the reference output', { timeout: 120_000 }, async () => {
  expect(await runWidthBenchmark(['--kinds=gzip'])).toEqual([
    ['name', 'duckdb', 'plain', 'cli', 'run', 'flow', 'pipe'],
  ]);
});
