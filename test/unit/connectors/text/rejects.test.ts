import { gzipSync } from 'node:zlib';
import { CsvError, parse } from 'csv-parse/sync';
import * as fc from 'fast-check';
import { type Flow, readCsv, readLines, readNdjson } from 'millrace';
import { type CollectOptions, collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import type { RejectedLine } from '../../../../src/plan/limits.ts';
import { seed, splitOptions } from '../../../support/arbitraries.ts';
import {
  createFileRewriter,
  createTempDirectory,
  createTempFile,
  parseNdjson,
  readText,
} from '../../../support/files.ts';
import { createRange } from '../../../support/records.ts';

const onError = 'reject';

async function collectWithRejects<T>(flow: Flow<T>, options: CollectOptions = {}) {
  let rejects: RejectedLine[] = [];
  const records = await collect(flow, {
    ...options,
    settings: { 'state.dir': createTempDirectory() },
    onSummary(summary) {
      if (summary.rejectsFile) rejects = parseNdjson(readText(summary.rejectsFile));
      expect(summary.rejects).toBe(rejects.length);
    },
  });
  return { records, rejects: rejects.sort((a, b) => a.line - b.line) };
}

const createMutationsArbitrary = (inserts: string[]) =>
  fc.array(fc.tuple(fc.nat(), fc.nat(2), fc.constantFrom('', ...inserts)), { maxLength: 4 });

function applyMutations(text: string, mutations: [number, number, string][]): string {
  const characters = [...text];
  for (const [index, deleteCount, inserted] of mutations)
    characters.splice(index % characters.length, deleteCount, inserted);
  return characters.join('');
}

test('each kind of invalid row is rejected with its file, line, cause and text', async () => {
  const invalidRows = ['1', '1,2,3', 'x,"two\r\nlines"', '1,"a"b', '1,caf\xe9', '1,"open'];
  const bytes = Buffer.from(`a,b\r\n${invalidRows.map((row) => `${row}\r\n7,ok\r\n`).join('')}`, 'latin1');
  for (const file of [createTempFile(bytes), createTempFile(gzipSync(bytes), 'a.gz')]) {
    for (const splitSize of [undefined, 1, 20]) {
      const { records, rejects } = await collectWithRejects(readCsv(file, { columns: { a: 'number' }, onError }), {
        splitSize,
      });
      expect(records).toEqual(invalidRows.map(() => ({ a: 7 })));
      expect(rejects).toMatchObject(
        ['1 cell', '3 cells', 'not a number', 'closing quote', 'not UTF-8', 'is unterminated'].map((cause, i) => ({
          file,
          line: [2, 4, 6, 9, 11, 13][i],
          cause: expect.stringContaining(cause),
          text: invalidRows[i].replace('\xe9', '\ufffd'),
        })),
      );
    }
  }
});

test('readLines rejects only the lines that are not UTF-8', async () => {
  const result = await collectWithRejects(readLines(createTempFile(Buffer.from('a\n\xff\nb', 'latin1')), { onError }));
  expect(result).toMatchObject({
    records: ['a', 'b'],
    rejects: [{ line: 2, hint: expect.stringContaining('windows-1252') }],
  });
});

test('line numbers are correct across many chunks and splits', async () => {
  const isInvalid = (n: number) => n % 7 === 0 && n > 30_000;
  const path = createTempFile(
    createRange(100_000)
      .map((n) => (isInvalid(n) ? `invalid ${n + 1}` : n))
      .join('\r\n'),
  );
  const { rejects } = await collectWithRejects(readNdjson(path, { onError }), { splitSize: 150_000 });
  expect(rejects.map(({ line }) => line - 1)).toEqual(createRange(100_000).filter(isInvalid));
});

test('maxRejects counts over all tasks and workers', async () => {
  const path = createTempFile('1\nerr\n'.repeat(10));
  const options = { splitSize: 6, workers: 2 };
  expect((await collectWithRejects(readNdjson(path, { onError, maxRejects: 10 }), options)).rejects).toHaveLength(10);
  await expect(collectWithRejects(readNdjson(path, { onError, maxRejects: 9 }), options)).rejects.toThrow(
    /maxRejects, 9/,
  );
  expect(() => readNdjson(path, { maxRejects: 9 })).toThrow(/maxRejects cannot be/);
});

test('mutated NDJSON yields the lines that JSON.parse accepts, and rejects the others', async () => {
  const writeFile = createFileRewriter();
  const validLines = createRange(6).map((n) => JSON.stringify({ n: n * 1.5, s: `é${n}`, o: { t: [n, null] } }));
  await fc.assert(
    fc.property(createMutationsArbitrary([...'"\\{}[],:.-e0 \né']), splitOptions, async (mutations, options) => {
      const text = applyMutations(validLines.join('\n'), mutations);
      const expected = { records: [] as unknown[], rejects: [] as object[] };
      for (const [index, line] of text.split('\n').entries()) {
        try {
          if (line.trim()) expected.records.push(JSON.parse(line));
        } catch {
          expected.rejects.push({ line: index + 1, text: line });
        }
      }
      expect(await collectWithRejects(readNdjson(writeFile(text), { onError }), options)).toMatchObject(expected);
    }),
    { seed, numRuns: 100 },
  );
});

test('mutated CSV matches csv-parse or is rejected, independently of the split size', async () => {
  const writeFile = createFileRewriter();
  const validRows = '1,"x,y",z\n2,"say ""hi""",é\n3,"two\nlines",w\n4,p,q\n';
  await fc.assert(
    fc.property(createMutationsArbitrary([...'"""",\nx']), splitOptions, async (mutations, options) => {
      const text = `a,b,c\n${applyMutations(validRows, mutations)}`;
      const flow = readCsv(writeFile(text), { delimiter: ',', onError });
      const unsplitResult = await collectWithRejects(flow);
      expect(await collectWithRejects(flow, options)).toEqual(unsplitResult);
      // readCsv skips blank rows. A quote inside an unquoted cell is literal, as in csv-parse with `relax_quotes`.
      if (/^,*$/m.test(text.trimEnd())) return;
      const parseReference = (relaxQuotes: boolean) =>
        parse(text, { columns: true, skip_empty_lines: true, relax_quotes: relaxQuotes });
      if (unsplitResult.rejects.length > 0) expect(() => parseReference(false)).toThrow(CsvError);
      else expect(unsplitResult.records).toEqual(parseReference(true));
    }),
    { seed, numRuns: 150 },
  );
});
