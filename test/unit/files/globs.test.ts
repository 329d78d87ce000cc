import { execFileSync } from 'node:child_process';
import { symlinkSync } from 'node:fs';
import { join, relative } from 'node:path';
import { expect, test, vi } from 'vitest';
import { findFiles, findLocalFiles } from '../../../src/files/find-files.ts';
import { createTempDirectory } from '../../support/files.ts';

const { NAMES, KEYS } = vi.hoisted(() => {
  const names = [
    ...['1.csv', '2.csv', '10.csv', '.hidden.csv', '_SUCCESS', 'notes.txt'],
    ...['a/3.csv', 'a/b/4.csv', 'a/.staging/5.csv', 'directory.csv/6.txt', 'copy (1)/7.txt', 'v[1]/8.txt'],
  ];
  return { NAMES: names, KEYS: [...names, 'a/../9.csv', 'a/./9.csv'] };
});

vi.mock('../../../src/files/s3.ts', () => ({
  s3: { stat: async () => undefined },
  async *listObjectPages(prefix: string) {
    yield KEYS.map((key) => ({ path: `s3://bucket/${key}` })).filter(({ path }) => path.startsWith(prefix));
  },
}));

const createDirectory = (names: string[]) => createTempDirectory(Object.fromEntries(names.map((name) => [name, ''])));
const listMatches = (directory: string, pattern: string) =>
  findLocalFiles(`${directory}/${pattern}`).map(({ path }) => relative(directory, path));

test.each([
  ['*', ['1.csv', '2.csv', '10.csv', 'notes.txt']],
  ['*.csv', ['1.csv', '2.csv', '10.csv']],
  ['?.csv', ['1.csv', '2.csv']],
  ['.*', ['.hidden.csv']],
  ['**/*.csv', ['1.csv', '2.csv', '10.csv', 'a/3.csv', 'a/b/4.csv']],
  ['a/**', ['a/3.csv', 'a/b/4.csv']],
  ['*/3.csv', ['a/3.csv']],
  ['[!1].csv', ['2.csv']],
  ['{2..10}.csv', ['2.csv', '10.csv']],
  ['{a,a/b}/*.csv', ['a/3.csv', 'a/b/4.csv']],
  ['{1,1*}.csv', ['1.csv', '10.csv']],
  ['copy (1)/*', ['copy (1)/7.txt']],
  ['v[[]1]/*', ['v[1]/8.txt']],
])('%s matches %j on disk and on S3', async (pattern, expected) => {
  expect(listMatches(createDirectory(NAMES), pattern)).toEqual(expected);
  const objects = await findFiles(`s3://bucket/${pattern}`);
  expect(objects.map(({ path }) => path)).toEqual(expected.map((name) => `s3://bucket/${name}`));
});

test('a glob without matches has a hint about glob syntax, and an empty directory does not', async () => {
  for (const directory of [createDirectory(NAMES), 's3://bucket'])
    await expect(findFiles(`${directory}/(a|b)/*.csv`)).rejects.toMatchObject({
      message: `No file matches ${directory}/(a|b)/*.csv.`,
      hint: expect.stringContaining('write (a|b) as {a,b}'),
    });
  await expect(findFiles(createDirectory([]))).rejects.toMatchObject({
    hint: 'Check the path. A relative path is resolved against the working directory.',
  });
});

test('a relative pattern with .. resolves to absolute paths', () => {
  const directory = createDirectory(NAMES);
  const files = findLocalFiles(`${relative('.', directory)}/a/b/../*.csv`);
  expect(files.map(({ path }) => path)).toEqual([join(directory, 'a/3.csv')]);
});

test('a glob follows symlinks, and skips cycles, dangling symlinks and FIFOs', () => {
  const directory = createDirectory(['input/a.csv', 'other/b.csv']);
  const targets = {
    linked: '../other',
    'c.csv': 'a.csv',
    cycle: '.',
    'dangling.csv': 'absent',
    'self.csv': 'self.csv',
  };
  for (const [name, target] of Object.entries(targets)) symlinkSync(target, join(directory, 'input', name));
  execFileSync('mkfifo', [join(directory, 'input/fifo.csv')]);
  expect(listMatches(directory, 'input/**')).toEqual(['input/a.csv', 'input/c.csv', 'input/linked/b.csv']);
  expect(listMatches(directory, 'input/*/b.csv')).toEqual(['input/linked/b.csv']);
  expect(listMatches(directory, 'input/cycle/a.*')).toEqual(['input/cycle/a.csv']);
});

test('**.csv matches in one directory on disk, and at any depth on S3', async () => {
  expect(listMatches(createDirectory(NAMES), '**.csv')).toEqual(['1.csv', '2.csv', '10.csv']);
  const keys = (await findFiles('s3://bucket/**.csv')).map(({ path }) => path.slice('s3://bucket/'.length));
  expect(keys).toEqual(['1.csv', '2.csv', '10.csv', 'a/3.csv', 'a/b/4.csv']);
  expect(await findFiles('s3://bucket/**.{csv,tsv}')).toHaveLength(3);
});
