import { deepStrictEqual } from 'node:assert';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import * as fc from 'fast-check';
import { from, map, range, readParquet, writeParquet } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { queryDuckDb, quoteSqlString } from '../../../support/duckdb.ts';
import { createTempDirectory, listFileNames } from '../../../support/files.ts';

const createOutputPath = (name = 'out.parquet') => join(createTempDirectory(), name);

test('DuckDB and readParquet read back what was written, however it was divided', async () => {
  const text = fc.string({ unit: 'grapheme', maxLength: 40 });
  const record = fc.record({
    text: fc.option(text),
    number: fc.option(fc.oneof(fc.integer(), fc.double(), fc.constantFrom(0, -0))),
    big: fc.option(fc.bigInt(-(2n ** 63n), 2n ** 63n - 1n)),
    flag: fc.option(fc.boolean()),
    at: fc.option(fc.date({ min: new Date('1000-01-01'), max: new Date('9999-01-01'), noInvalidDate: true })),
    items: fc.option(
      fc.array(fc.option(fc.record({ a: fc.option(fc.array(fc.option(text), { maxLength: 2 })) })), { maxLength: 3 }),
    ),
  });
  await fc.assert(
    fc.property(
      fc.array(record, { maxLength: 30, size: 'max' }),
      fc.integer({ min: 1, max: 30 }),
      async (generated, splitSize) => {
        const records = structuredClone(generated);
        const path = createOutputPath();
        await collect(from(records).pipe(writeParquet(path)), { splitSize });
        deepStrictEqual(await collect(readParquet(path)), records);
        deepStrictEqual(await queryDuckDb(`FROM ${quoteSqlString(path)}`), records);
      },
    ),
    { seed: 1, numRuns: 60 },
  );
});

test('all files in a directory have one schema, with the widest type of each column', async () => {
  const directory = createOutputPath('out');
  const records = [
    { n: 1, late: null, big: 1, nested: {} },
    { n: 2.5, late: 'x', nested: { constructor: 1 } },
    { extra: Uint8Array.of(1), big: 2n ** 60n, nested: { b: [true] } },
  ];
  await collect(from<object>(records).pipe(writeParquet(directory)), { splitSize: 1 });
  const parts = listFileNames(directory).filter((name) => name.startsWith('part-'));
  const schemas = await Promise.all(
    parts.map((name) => queryDuckDb(`DESCRIBE FROM ${quoteSqlString(join(directory, name))}`)),
  );
  expect(schemas.length).toBeGreaterThan(1);
  for (const schema of schemas) expect(schema).toEqual(schemas[0]);
  expect(await collect(readParquet(directory))).toEqual([
    { n: 1, late: null, big: 1n, nested: { constructor: null, b: null }, extra: null },
    { n: 2.5, late: 'x', big: null, nested: { constructor: 1, b: null }, extra: null },
    { n: null, late: null, big: 2n ** 60n, nested: { constructor: null, b: [true] }, extra: Uint8Array.of(1) },
  ]);
});

test('a fraction and a new field after the first row group change no earlier value', async () => {
  const path = createOutputPath();
  const createRecord = (id: number) => (id < 140_000 ? { id, n: id } : { id, n: id + 0.5, late: 'x' });
  await collect(range(0, 140_001).pipe(map(createRecord), writeParquet(path)), { partitions: 1, splitSize: 2 ** 30 });
  expect(
    await queryDuckDb(
      `SELECT count(*) AS rows, sum(n - id) AS difference, count(late) AS late FROM ${quoteSqlString(path)}`,
    ),
  ).toEqual([{ rows: 140_001n, difference: 0.5, late: 1n }]);
  expect(await queryDuckDb(`SELECT n FROM ${quoteSqlString(path)} WHERE id = 139999`)).toEqual([{ n: 139_999 }]);
});

test('partitions that exceed the buffer limit are finished early without data loss', async () => {
  const directory = createOutputPath('out');
  const createRecord = (id: number) => ({ id, text: `${id}`.padEnd(2000, 'x'), late: id < 29_000 ? null : id + 0.5 });
  const sink = writeParquet<{ id: number }>(directory, { partitionBy: { key: ({ id }) => id % 20 } });
  await collect(range(0, 30_000).pipe(map(createRecord), sink), { partitions: 1, splitSize: 2 ** 30 });
  const files = quoteSqlString(join(directory, '*/*.parquet'));
  expect(
    await queryDuckDb(`SELECT count(DISTINCT id) AS ids, count(*) AS rows, count(late) AS late FROM ${files}
      WHERE key = id % 20 AND text = rpad(id::text, 2000, 'x')`),
  ).toEqual([{ ids: 30_000n, rows: 30_000n, late: 1000n }]);
  const [{ groups }] = await queryDuckDb(
    `SELECT sum(num_row_groups)::int AS groups FROM parquet_file_metadata(${files})`,
  );
  expect(groups).toBeGreaterThan(20);
});

test('zero records produce a file that reads as empty', async () => {
  const path = createOutputPath();
  await collect(from<object>([]).pipe(writeParquet(path)));
  expect(await queryDuckDb(`FROM ${quoteSqlString(path)}`)).toEqual([]);
  expect(await collect(readParquet(path, { columns: ['id'] }))).toEqual([]);
});

const cyclic: Record<string, unknown> = {};
cyclic.self = cyclic;

test.each([
  [[{ a: 1 }, { a: 'one' }], 'field a: the field has both'],
  [[{ a: 0.5 }, { a: 1n }], 'field a: the field has both'],
  [[{ a: { b: new Map() } }], 'field a.b: Parquet has no type'],
  [[{ a: new Date(Number.NaN) }], 'Invalid Date'],
  [[{ a: 2n ** 63n }], 'more than 64 bits'],
  [[{ a: '\ud800' }], 'surrogate'],
  [[{ a: {} }], 'no field'],
  [[{}], 'no field'],
  [[cyclic], 'levels deep'],
  [[5], 'not a plain object'],
])('an unsupported value fails the run and leaves no output: %#', async (records, message) => {
  for (const splitSize of [undefined, 1]) {
    const path = createOutputPath();
    await expect(collect(from(records as object[]).pipe(writeParquet(path)), { splitSize })).rejects.toThrow(message);
    expect(existsSync(path)).toBe(false);
  }
});

test.each([10, 50, 500])('a DuckDB filter finds the maximum string, of %i characters', async (length) => {
  const path = createOutputPath();
  const records = ['a', 'b', 'c'].map((suffix) => ({ text: `x${'語'.repeat(length)}${suffix}` }));
  await collect(from(records).pipe(writeParquet(path)), { splitSize: 3 });
  expect(await queryDuckDb(`FROM ${quoteSqlString(path)} WHERE text = ${quoteSqlString(records[2].text)}`)).toEqual([
    records[2],
  ]);
});
