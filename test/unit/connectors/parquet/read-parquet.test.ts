import { deepStrictEqual } from 'node:assert';
import { appendFileSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import * as fc from 'fast-check';
import { readParquet } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { isMillraceError } from '../../../../src/base/errors/errors.ts';
import { LeafCursor } from '../../../../src/connectors/parquet/leaf-cursor.ts';
import type { PageReader } from '../../../../src/connectors/parquet/page-reader.ts';
import { createParquetSource } from '../../../../src/connectors/parquet/source.ts';
import type { ListContext, Reader } from '../../../../src/plan/node.ts';
import { queryDuckDb, quoteSqlString } from '../../../support/duckdb.ts';
import { createTempDirectory, createTempFile } from '../../../support/files.ts';

async function exportParquet(query: string, options = ''): Promise<string> {
  const path = join(createTempDirectory(), 'data.parquet');
  await queryDuckDb(`COPY (${query}) TO ${quoteSqlString(path)} (FORMAT parquet${options})`);
  return path;
}

const MIXED_TYPES_QUERY = `SELECT range AS id, range::INTEGER AS small, CASE WHEN range % 3 > 0 THEN 'é' || range END AS text,
  range % 2 = 0 AS flag, range / 7 AS ratio, 'kind ' || range % 4 AS kind, DATE '2020-01-01' + (range % 9)::INTEGER AS day,
  CASE WHEN range % 5 > 0 THEN [{a: x, b: CASE WHEN x > 0 THEN [x, NULL] END} FOR x IN range(range % 4)] END AS items
  FROM range(7000)`;

test.each([
  'COMPRESSION uncompressed',
  'COMPRESSION snappy',
  'COMPRESSION gzip',
  'COMPRESSION zstd, PARQUET_VERSION v2',
  'COMPRESSION brotli',
  'COMPRESSION lz4',
])('several row groups with %s match DuckDB, in order', async (options) => {
  const path = await exportParquet(MIXED_TYPES_QUERY, `, ROW_GROUP_SIZE 2048, ${options}`);
  const expected = await queryDuckDb(`FROM ${quoteSqlString(path)}`);
  for (const splitSize of [undefined, 1]) deepStrictEqual(await collect(readParquet(path), { splitSize }), expected);
});

test.each([
  ['9223372036854775807', 9223372036854775807n],
  ['18446744073709551615::UBIGINT', 18446744073709551615n],
  ['4294967295::UINTEGER', 4294967295],
  ['(-128)::TINYINT', -128],
  ['0.3::DECIMAL(4, 1)', 0.3],
  ['-1234.56::DECIMAL(38, 18)', -1234.56],
  ["TIMESTAMP '1969-12-31 23:59:59.999'", new Date(-1)],
  ["TIMESTAMP_NS '2024-02-29 12:00:00'", new Date('2024-02-29T12:00Z')],
  ["DATE '1900-01-01'", new Date('1900-01-01')],
  ["TIME '13:05:00.25'", '13:05:00.25'],
  ["TIME '00:00:10'", '00:00:10'],
  ["INTERVAL '14 months 3 days 2 seconds'", { months: 14, days: 3, milliseconds: 2000 }],
  ["'\\xFF\\x00'::BLOB", Uint8Array.of(255, 0)],
  ["'00112233-4455-6677-8899-aabbccddeeff'::UUID", '00112233-4455-6677-8899-aabbccddeeff'],
  ['chr(65279) || chr(65533)', '\ufeff\ufffd'],
  ["MAP {'__proto__': 1, 'b': NULL}", JSON.parse('{"__proto__": 1, "b": null}')],
  ["MAP {1: 'one'}", [{ key: 1, value: 'one' }]],
  ['[[1], [], NULL, [NULL]]', [[1], [], null, [null]]],
  ['NULL', null],
])('%s is read exactly', async (sql, value) => {
  deepStrictEqual(await collect(readParquet(await exportParquet(`SELECT ${sql} AS value`))), [{ value }]);
});

test.each([
  ['-12345678901234567890.12', { string: '-12345678901234567890.12', number: Number('-12345678901234567890.12') }],
  [
    "TIMESTAMP '1969-12-31 23:59:59.999001'",
    { string: '1969-12-31T23:59:59.999001Z', date: new Date(-1), bigint: -999_000n },
  ],
])('%s is rejected unless types specifies a conversion', async (sql, values) => {
  const path = await exportParquet(`SELECT NULL AS v UNION ALL SELECT ${sql}`);
  await expect(collect(readParquet(path))).rejects.toMatchObject({
    message: expect.stringMatching(/data.parquet: column "v", rows? \d/),
    hint: expect.stringContaining(`{ types: { "v": 'string' } }`),
  });
  for (const [type, v] of Object.entries(values))
    expect(await collect(readParquet(path, { types: { v: type as 'string' } }))).toEqual([{ v: null }, { v }]);
});

test('a 64-bit integer is read as a number only while that is exact', async () => {
  const path = await exportParquet('SELECT range AS a, range + 9007199254740990 AS b FROM range(3)');
  expect(await collect(readParquet(path, { columns: ['a'], types: { a: 'number' } }))).toEqual([
    { a: 0 },
    { a: 1 },
    { a: 2 },
  ]);
  await expect(collect(readParquet(path, { types: { b: 'number' } }))).rejects.toThrow(
    'row 3: 9007199254740992 is too large',
  );
  await expect(collect(readParquet(path, { types: { b: 'date' } }))).rejects.toThrow(
    'the Parquet type INT_64 cannot be read as a date',
  );
});

test('a large dictionary returns the same values', async () => {
  const path = await exportParquet(
    "SELECT repeat('é', 300) || range % 2000 AS text FROM range(40000)",
    ', DICTIONARY_SIZE_LIMIT 9999',
  );
  const [chunk] = await queryDuckDb(`FROM parquet_metadata(${quoteSqlString(path)})`);
  expect(chunk.encodings).toContain('DICTIONARY');
  deepStrictEqual(await collect(readParquet(path)), await queryDuckDb(`FROM ${quoteSqlString(path)}`));
});

test('column names are not evaluated as code, and records share no object', async () => {
  const path = await exportParquet(
    `SELECT 1 AS "__proto__", {'a"]}': 2} AS "x.y\n", DATE '2020-01-01' AS day FROM range(99)`,
  );
  const [first, second] = await collect(readParquet(path));
  expect(Object.entries(first).slice(0, 2)).toEqual([
    ['__proto__', 1],
    ['x.y\n', { 'a"]}': 2 }],
  ]);
  expect(first.day).not.toBe(second.day);
});

test('an unselected column is not decoded', async () => {
  const bytes = readFileSync(await exportParquet(MIXED_TYPES_QUERY));
  const path = createTempFile(bytes.fill(255, 4, 200), 'corrupt.parquet');
  expect(await collect(readParquet(path, { columns: ['small'] }))).toHaveLength(7000);
  await expect(collect(readParquet(path))).rejects.toThrow('corrupt.parquet: column "id", rows 1 to 7000, is corrupt');
});

test('a missing column, a truncated file, another format and a stream each name the cause', async () => {
  const path = await exportParquet(MIXED_TYPES_QUERY);
  await expect(collect(readParquet(path, { columns: ['ration'] }))).rejects.toMatchObject({
    message: `${path} has no column "ration".`,
    hint: 'Did you mean "ratio"?',
  });
  for (const length of [0, 4, 5000])
    await expect(collect(readParquet(createTempFile(readFileSync(path).subarray(0, length))))).rejects.toThrow(
      'is truncated',
    );
  await expect(collect(readParquet(createTempFile('a,b\n1,2\n')))).rejects.toThrow('input.txt is not a Parquet file');
  for (const input of ['-', Readable.from([])])
    expect(() => readParquet(input as string)).toThrow('The input of readParquet');
});

test('a corrupt byte produces records or an error that names the file', async () => {
  const bytes = readFileSync(await exportParquet(`${MIXED_TYPES_QUERY} LIMIT 40`, ', COMPRESSION uncompressed'));
  await fc.assert(
    fc.property(fc.noBias(fc.nat(bytes.length - 1)), fc.nat(255), async (offset, byte) => {
      const path = createTempFile(Buffer.from(bytes).fill(byte, offset, offset + 1));
      await collect(readParquet(path)).catch((error) => {
        if (!isMillraceError(error) || !error.message.includes(path)) throw error;
      });
    }),
    { seed: 1, numRuns: 200 },
  );
});

async function createReaderFactory(path: string): Promise<(position?: unknown) => Reader> {
  const source = createParquetSource(path, {});
  const { details } = await source.listSplits({ parallelism: 1, tuning: { splitSize: 2 ** 30 } } as ListContext);
  return (position) => source.open(details, 0, { position } as Parameters<typeof source.open>[2]);
}

async function readRemainingRecords(reader: Reader): Promise<unknown[]> {
  const records = [];
  for (let batch = await reader.read(); batch !== 'end'; batch = await reader.read()) records.push(...batch);
  return records;
}

test('reading resumes from every position', async () => {
  const openReader = await createReaderFactory(await exportParquet(MIXED_TYPES_QUERY, ', ROW_GROUP_SIZE 2048'));
  const allRecords = await readRemainingRecords(openReader());
  const reader = openReader();
  let recordCount = 0;
  for (let batch = await reader.read(); batch !== 'end'; batch = await reader.read()) {
    recordCount += batch.length;
    deepStrictEqual(await readRemainingRecords(openReader(reader.getPosition?.())), allRecords.slice(recordCount));
  }
  expect(recordCount).toBe(7000);
});

test('a file that changes while it is read fails the run', async () => {
  const path = await exportParquet(MIXED_TYPES_QUERY);
  const reader = (await createReaderFactory(path))();
  await reader.read();
  appendFileSync(path, 'more');
  await expect(readRemainingRecords(reader)).rejects.toThrow(`${path} changed`);
  reader.close?.();
});

test('a list that spans two pages is read completely', async () => {
  const pages = [
    [0, 0, 1],
    [1, 1],
    [1, 0],
  ].map((levels, pageIndex) => ({
    valueCount: levels.length,
    repetitions: Uint8Array.from(levels),
    definitions: Uint8Array.from(levels, () => 1),
    stored: levels.map((_, i) => 10 * pageIndex + i),
    estimatedBytes: 0,
  }));
  const pageReader = {
    readPage: async () => pages.shift(),
    get isDone() {
      return pages.length === 0;
    },
  };
  const leaf = new LeafCursor(pageReader as unknown as PageReader);
  const rows = [];
  for (; rows.length < 3; leaf.remainingRows--) {
    await leaf.loadRows();
    const row = [];
    do row.push(leaf.readValue());
    while (leaf.page.repetitions[++leaf.level] === 1);
    rows.push(row);
  }
  expect(rows).toEqual([[0], [1, 2, 10, 11, 20], [21]]);
});
