import { mkdirSync, readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { createProject } from '../../support/cli.ts';
import { createTempDirectory, parseNdjson, readText, resolveRepoPath } from '../../support/files.ts';

async function runExample(name: string, ...args: string[]) {
  const { directory, runCli } = createProject({});
  const { code, stdout, stderr } = await runCli(['run', resolveRepoPath(`examples/${name}.ts`), ...args]);
  expect(code, stderr).toBe(0);
  return { directory, results: parseNdjson(stdout) };
}

test('standalone emits one result with multiple workers', async () => {
  const { results } = await runExample('standalone', '--workers', '2');
  expect(results).toEqual([{ path: '.', freeBytes: expect.any(Number) }]);
});

test('broadcast collects a result from every worker', async () => {
  expect((await runExample('broadcast', '--workers', '3')).results).toEqual([{ workers: 3, unfit: [] }]);
});

test('map-reduce computes the size of a directory tree', async () => {
  const root = createTempDirectory();
  for (const directory of ['a/b/c', 'empty']) mkdirSync(join(root, directory), { recursive: true });
  for (const file of ['top', 'a/middle', 'a/b/c/deep']) writeFileSync(join(root, file), '12345');
  expect((await runExample('map-reduce', '-p', `root=${root}`)).results).toEqual([
    { directories: 5, files: 3, bytes: 15 },
  ]);
});

test('visual-map-reduce writes the invalid invoice to the rejects file', async () => {
  const { directory, results } = await runExample('visual-map-reduce');
  const rejectsDirectory = join(directory, '.millrace/rejects');
  expect(results).toEqual([{ invoices: 3, cents: 1990 + 25_000 + 735 }]);
  expect(readdirSync(rejectsDirectory).flatMap((name) => parseNdjson(readText(join(rejectsDirectory, name))))).toEqual([
    {
      stage: expect.any(Number),
      operator: 'subtasks',
      label: 'invoice 1003',
      record: { number: 1003, amount: 'twelve' },
      attempts: 1,
      error: 'amount is "twelve", expected a number with two decimal places.',
    },
  ]);
});

test('shard-run runs each shard with its param', async () => {
  expect((await runExample('shard-run')).results).toEqual([
    { id: 0, total: 3, timeZone: 'Europe/Berlin', hour: 13 },
    { id: 1, total: 3, timeZone: 'America/New_York', hour: 7 },
    { id: 2, total: 3, timeZone: 'Asia/Tokyo', hour: 21 },
  ]);
});

test('rate-limited-api fetches every price without exceeding the rate limit', async () => {
  const { results } = await runExample('rate-limited-api', '--workers', '2');
  expect(results).toEqual([{ prices: 60, cents: (100 * 60 * 59) / 2, refused: 0 }]);
});
