import { appendFileSync } from 'node:fs';
import * as fc from 'fast-check';
import { readLines, tap } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { createTextArbitrary, seed, splitOptions } from '../../../support/arbitraries.ts';
import { createFileRewriter, createTempDirectory, createTempFile } from '../../../support/files.ts';

test('lines match String.split at every split size', async () => {
  const writeFile = createFileRewriter();
  await fc.assert(
    fc.property(createTextArbitrary([...'ab "é😀\n\r', '\r\n'], 60), splitOptions, async (text, options) => {
      const lines = text.split(/\r\n|\n|\r/);
      if (lines.at(-1) === '') lines.pop();
      expect(await collect(readLines(writeFile(text)), options)).toEqual(lines);
    }),
    { seed, numRuns: 100 },
  );
});

test('a directory, a glob and a list are read in order', async () => {
  const directory = createTempDirectory({
    'part-10.txt': 'c',
    'part-2.txt': 'a\nb\n',
    'z.log': 'd',
    _SUCCESS: 'skipped',
  });
  expect(await collect(readLines(directory))).toEqual(['a', 'b', 'c', 'd']);
  expect(await collect(readLines(`${directory}/*.txt`))).toEqual(['a', 'b', 'c']);
  expect(await collect(readLines([`${directory}/z.log`, `${directory}/part-10.txt`]))).toEqual(['d', 'c']);
  await expect(collect(readLines(`${directory}/*.csv`))).rejects.toThrow(/No file matches/);
  await expect(collect(readLines(`${directory}/z.log/*`))).rejects.toThrow(/No file matches/);
});

test.each([
  ['Latin-1', Buffer.from('ok\ncafé\n', 'latin1'), /:2: these bytes are not UTF-8/],
  ['UTF-16 without a BOM', Buffer.from('ok', 'utf16le'), /starts with NUL bytes, so it is not UTF-8/],
])('%s fails instead of being decoded incorrectly', async (_, bytes, message) => {
  await expect(collect(readLines(createTempFile(bytes)))).rejects.toThrow(message);
});

test('a line that exceeds record.max-size fails with its location', async () => {
  const flow = readLines(createTempFile(`ok\n${'x'.repeat(5000)}\n`));
  await expect(collect(flow, { settings: { 'record.max-size': '1KB' } })).rejects.toThrow(/:2: this record exceeds/);
});

test('modifying a file while it is read fails the job', async () => {
  const path = createTempFile('a\nb\nc\n');
  const flow = readLines(path).pipe(tap(() => appendFileSync(path, 'more\n')));
  await expect(collect(flow, { partitions: 1, splitSize: 1 })).rejects.toThrow(/changed while/);
});
