import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import { parse } from 'csv-parse/sync';
import * as fc from 'fast-check';
import { from, map, range, readLines, writeCsv, writeLines, writeNdjson } from 'millrace';
import { collect } from 'millrace/testing';
import { describe, expect, test } from 'vitest';
import { seed, wellFormedText } from '../../../support/arbitraries.ts';
import { createJobSource, createProject } from '../../../support/cli.ts';
import { queryDuckDb } from '../../../support/duckdb.ts';
import { createTempDirectory, listFileNames, readText } from '../../../support/files.ts';
import { createRange } from '../../../support/records.ts';

const PARALLEL_OPTIONS = { partitions: 3, splitSize: 7 };
const listPartFiles = (directory: string) =>
  readdirSync(directory, { recursive: true, encoding: 'utf8' }).filter((name) => /part-\d+\.\w+$/.test(name));

describe.each(['gz', 'zst'])('.%s', (extension) => {
  test('contains one header and every row, despite a late column and a cell larger than a block', async () => {
    const path = join(createTempDirectory(), `out.csv.${extension}`);
    const createRow = (n: number) => ({
      n,
      text: n === 5 ? 'é,"\n'.repeat(300_000) : `row ${n}`,
      ...(n >= 70_000 && { late: 'x' }),
    });
    await collect(range(0, 100_000).pipe(map(createRow), writeCsv(path)), { partitions: 2, splitSize: 40_000 });
    const rows = await queryDuckDb(`from read_csv('${path}', all_varchar = true, max_line_size = 9000000)`);
    const expected = createRange(100_000).map((n) => ({
      ...createRow(n),
      n: String(n),
      late: n >= 70_000 ? 'x' : null,
    }));
    expect(JSON.stringify(rows) === JSON.stringify(expected)).toBe(true);
  });

  test('is a valid archive even without records', async () => {
    const path = join(createTempDirectory(), `out.ndjson.${extension}`);
    await collect(from([]).pipe(writeNdjson(path)));
    expect(readFileSync(path).length).toBeGreaterThan(0);
    expect(await queryDuckDb(`from read_ndjson('${path}', columns = { n: 'int' })`)).toEqual([]);
  });
});

test('zlib reads the members of a .gz file in order', async () => {
  const path = join(createTempDirectory(), 'out.txt.gz');
  await collect(range(0, 100).pipe(writeLines(path)), PARALLEL_OPTIONS);
  expect(gunzipSync(readFileSync(path)).toString()).toBe(`${createRange(100).join('\n')}\n`);
});

test.each([
  [() => writeCsv('out.zip'), /a path without \.zip/],
  [() => writeCsv('out.csv', { partitionBy: { day: () => 1 } }), /a directory/],
  [() => writeCsv('out', { partitionBy: { '../day': () => 1 } }), /a letter/],
  [() => writeCsv('out', { partitionBy: { day: 'day' as never } }), /a function/],
  [() => writeCsv('out', { partitionBy: {} }), /an object of functions/],
  [() => writeCsv('s3://key:secret@bucket/out.zip'), /s3:\/\/bucket\/key/],
])('%s is rejected when the job is built', (createSink, hint) => {
  expect(createSink).toThrow(expect.objectContaining({ code: 'BAD_JOB', hint: expect.stringMatching(hint) }));
});

describe('partitionBy', () => {
  const writePartitions = (values: unknown[], outputDirectory: string, overwrite = false) =>
    collect(
      from(values.map((_, index) => ({ index }))).pipe(
        writeNdjson(outputDirectory, { overwrite, partitionBy: { key: ({ index }) => values[index] as string } }),
      ),
      PARALLEL_OPTIONS,
    );

  test('creates a directory level per key, and merges small parts in order', async () => {
    const outputDirectory = join(createTempDirectory(), 'out');
    const partitionBy = { day: (n: number) => new Date(864e5 * (n % 2)), small: (n: number) => n < 30 };
    await collect(range(0, 100).pipe(writeLines(outputDirectory, { partitionBy })), PARALLEL_OPTIONS);
    expect(listPartFiles(outputDirectory)).toHaveLength(4);
    expect(readText(outputDirectory, 'day=1970-01-02T00%3A00%3A00.000Z/small=false/part-00000.txt')).toBe(
      `${createRange(100)
        .filter((n) => n % 2 === 1 && n >= 30)
        .join('\n')}\n`,
    );
  });

  test('each value maps to one directory, distinct on any file system, that DuckDB reads back', () => {
    const specialValues = [
      '',
      '.',
      '..',
      '../up',
      'a/b',
      'a\\b',
      'a=b',
      '%41',
      'A',
      'a',
      'a.',
      'a ',
      'a+b',
      '*',
      '\n',
      null,
    ];
    const ambiguousValues = ['NULL', 'null', '__HIVE_DEFAULT_PARTITION__', '\u00e9', 'e\u0301', '\u00c9', '東京', '😀'];
    const shortText = wellFormedText.filter((text) => Buffer.byteLength(text) < 80);
    return fc.assert(
      fc.property(fc.array(shortText, { minLength: 1 }), async (values) => {
        const outputDirectory = join(createTempDirectory(), 'out');
        await writePartitions(values, outputDirectory);
        const foldedNames = listFileNames(outputDirectory).map((name) => name.normalize().toLowerCase());
        expect(new Set(foldedNames).size).toBe(new Set(values).size);
        for (const name of foldedNames) expect(name).toMatch(/^key=[^/\\:*?"<>|\s]*(?<!\.)$/);
        const source = `read_ndjson('${outputDirectory}/*/*', hive_partitioning = true, hive_types = { key: varchar })`;
        expect((await queryDuckDb(`select key from ${source} order by index`)).map(({ key }) => key)).toEqual(values);
      }),
      { seed, numRuns: 15, examples: [[[...specialValues, ...ambiguousValues]]] },
    );
  });

  test.each([
    [['x'.repeat(300)], /has 304 bytes, expected at most 255/],
    [[{}], /is not a valid partition value/],
    [[Number.NaN], /is not a valid partition value/],
    [createRange(10_001), /at least 10,001 partitions for .*, expected at most 10,000/],
  ])('rejects values that exceed its limits (%#)', async (values, message) => {
    const directory = createTempDirectory();
    const flow = from(values).pipe(
      writeNdjson(join(directory, 'out'), { partitionBy: { key: (value) => value as 1 } }),
    );
    await expect(collect(flow, { partitions: 1, splitSize: 20_000 })).rejects.toThrow(message);
    expect(listFileNames(directory)).toEqual([]);
  });

  test('overwrite replaces every partition, unless one contains an unrelated file', async () => {
    const outputDirectory = join(createTempDirectory(), 'out');
    await writePartitions(['a', 'b'], outputDirectory);
    await writePartitions(['b', 'c'], outputDirectory, true);
    expect(listFileNames(outputDirectory)).toEqual(['key=b', 'key=c']);
    writeFileSync(join(outputDirectory, 'key=c/notes.md'), 'unrelated');
    await expect(writePartitions(['d'], outputDirectory, true)).rejects.toThrow('key=c/notes.md');
  });

  test('order is preserved when the open file and buffer limits are exceeded', async () => {
    const flow = `m.range(0, 30000).pipe(m.map((n) => String(n).padEnd(3000)), m.writeLines('out', {
      partitionBy: { key: (line) => (parseInt(line) < 20000 ? Math.floor(parseInt(line) / 100) : parseInt(line) % 1000) } }))`;
    const { directory, runJob } = createProject({ 'job.ts': createJobSource(flow) });
    expect(await runJob([], { shellSetup: 'ulimit -n 1024' })).toMatchObject({ code: 0 });
    expect(listFileNames(join(directory, 'out'))).toHaveLength(1000);
    const getKey = (n: number) => (n < 20_000 ? Math.floor(n / 100) : n % 1000);
    for (const key of [0, 199, 999]) {
      const lines = await collect(readLines(join(directory, `out/key=${key}`)));
      expect(lines.map(Number)).toEqual(createRange(30_000).filter((n) => getKey(n) === key));
    }
  });
});

test('spreadsheet escapes all text that could open as another type, also in a realigned part', async () => {
  const unsafeTexts = [
    '=1+1',
    '+1',
    '-x',
    '@sum',
    '\t=1',
    ' =1',
    '007',
    '1e5',
    'SEPT1',
    'Jan 5',
    'true',
    'WAHR',
    "'x",
    '#N/A',
  ];
  const records = [...unsafeTexts, 'plain é', 'a;=b'].map((text) => ({ '=h': text, n: -1 }));
  const path = join(createTempDirectory(), 'out.csv');
  await collect(from([...records, { big: 10n ** 15n }]).pipe(writeCsv(path, { spreadsheet: true })), PARALLEL_OPTIONS);
  expect(readText(path)).toMatch(/^\ufeff"'=h","n","big"\n[^\ufeff]*\n"a;=b",-1,\n[^\ufeff]*$/);
  expect(parse(readText(path), { bom: true }).slice(1)).toEqual([
    ...unsafeTexts.map((text) => [`'${text}`, '-1', '']),
    ['plain é', '-1', ''],
    ['a;=b', '-1', ''],
    ['', '', "'1000000000000000"],
  ]);
});
