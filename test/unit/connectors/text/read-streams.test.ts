import { createReadStream } from 'node:fs';
import { PassThrough, Readable } from 'node:stream';
import { gzipSync } from 'node:zlib';
import * as fc from 'fast-check';
import { type Flow, readCsv, readLines, readNdjson } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { NODE } from '../../../../dsl/flow.ts';
import type { ListContext, Reader, SourceNode } from '../../../../src/plan/node.ts';
import { seed } from '../../../support/arbitraries.ts';
import { createJobSource, createProject } from '../../../support/cli.ts';
import { createTempFile } from '../../../support/files.ts';
import { createRange } from '../../../support/records.ts';

const CSV = 'a;b\r\n"é\r\n😀";1,5\r\nx;2\r\n';
const utf16 = Buffer.from(`\ufeff${CSV}`, 'utf16le');

test.each([
  ['UTF-8 with a BOM', Buffer.from(`\ufeff${CSV}`)],
  ['UTF-16', utf16],
  ['big-endian UTF-16', Buffer.from(utf16).swap16()],
  ['gzipped UTF-16', gzipSync(utf16)],
])('%s yields the same records from a file, and from a stream in chunks of any size', async (_, bytes) => {
  const columns = { a: 'string', b: 'number' } as const;
  const expected = [
    { a: 'é\r\n😀', b: 1.5 },
    { a: 'x', b: 2 },
  ];
  expect(await collect(readCsv(createTempFile(bytes), { columns }), { splitSize: 3 })).toEqual(expected);
  await fc.assert(
    fc.property(fc.integer({ min: 1, max: 9 }), async (size) => {
      const chunks = createRange(bytes.length).map((i) => bytes.subarray(i * size, (i + 1) * size));
      expect(await collect(readCsv(Readable.from(chunks), { columns }))).toEqual(expected);
    }),
    { seed, numRuns: 12 },
  );
});

test('the encoding option decodes the Windows-1252 output of Excel', async () => {
  const path = createTempFile(Buffer.from('caf\xe9 \x80\n', 'latin1'));
  expect(await collect(readLines(path, { encoding: 'windows-1252' }))).toEqual(['café €']);
  await expect(collect(readLines(path))).rejects.toMatchObject({ hint: expect.stringContaining('encoding:') });
  expect(() => readLines(path, { encoding: 'unknown-encoding' })).toThrow(/encoding cannot be/);
});

test.each<[string, (input: Readable) => Flow<unknown>, string]>([
  ['readLines', readLines, ''],
  ['readNdjson', readNdjson, ''],
  ['readCsv', readCsv, 'n\n'],
])('%s emits each record before the next is written', async (_, createSource, header) => {
  const input = new PassThrough();
  const records: unknown[] = [];
  const subscription = createSource(input).subscribe((record) => records.push(record));
  input.write(header);
  for (const n of createRange(3)) {
    input.write(`${n}\n`);
    await expect.poll(() => records.length).toBe(n + 1);
  }
  subscription.unsubscribe();
  await expect.poll(() => input.destroyed).toBe(true);
});

test('mixed files and streams are read in order', async () => {
  const flow = readLines([createTempFile('a'), Readable.from(['b\n', 'c']), createTempFile('d')]);
  expect(await collect(flow)).toEqual(['a', 'b', 'c', 'd']);
  await expect(collect(flow)).rejects.toThrow(/already been read/);
});

test("a stream's error fails the run", async () => {
  await expect(collect(readLines(createReadStream(`${createTempFile('')}.missing`)))).rejects.toThrow(/ENOENT/);
});

test("'-' reads standard input and emits results before the input closes", async () => {
  const { child, exitResult } = createProject({ 'job.ts': createJobSource("m.readNdjson('-')") }).startCli([
    'run',
    'job.ts',
  ]);
  child.stdin.write('{"a":1}\n');
  await new Promise((resolve) => child.stdout.once('data', resolve));
  child.stdin.end('invalid\n');
  expect(await exitResult).toMatchObject({
    code: 1,
    stdout: '{"a":1}\n',
    stderr: expect.stringContaining('standard input:2:'),
  });
});

test("a job that reads '-' twice fails, because each reader would receive only part of the input", async () => {
  const job = createJobSource("m.merge(m.readLines('-'), m.readLines('-'))");
  const { child, exitResult } = createProject({ 'job.ts': job }).startCli(['run', 'job.ts']);
  child.stdin.end('a\n');
  expect(await exitResult).toMatchObject({ code: 2, stderr: expect.stringContaining("reads '-' twice") });
});

test.each([
  ['a.csv', (text: string) => Buffer.from(text)],
  ['a.csv.gz', (text: string) => gzipSync(text)],
])('a reader of %s resumes from each of its positions', async (name, encodeText) => {
  const path = createTempFile(encodeText(`n\r\n${createRange(40_000).join('\r\n')}`), name);
  const { source } = readCsv([path, path], { columns: { n: 'number' } })[NODE] as SourceNode;
  const context = { parallelism: 1, tuning: {}, settings: { 'record.max-size': 2 ** 20 } } as ListContext;
  const { splits, details } = await source.listSplits(context);
  const values: number[] = [];
  for (const split of createRange(splits)) {
    for (let position: unknown, records: Awaited<ReturnType<Reader['read']>> = []; records !== 'end';) {
      for (const record of records) values.push((record as { n: number }).n);
      const reader = source.open(details, split, {
        ...context,
        position,
        run: undefined as never,
        getRequiredFields: () => 'all',
      });
      do records = await reader.read();
      while (records.length === 0);
      position = reader.getPosition?.();
      reader.close?.();
    }
  }
  expect(values).toEqual([...createRange(40_000), ...createRange(40_000)]);
});
