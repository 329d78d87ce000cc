/** Compares the readers with DuckDB on real data sets, and checks that DuckDB can read the text sinks' output. */
import { deepStrictEqual } from 'node:assert';
import { join } from 'node:path';
import { from, readCsv, readParquet, writeCsv, writeNdjson } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { queryDuckDb, quoteSqlString } from '../../support/duckdb.ts';
import { createTempDirectory, listFileNames, resolveRepoPath } from '../../support/files.ts';

const dataDirectory = resolveRepoPath('node_modules/vega-datasets/data');
const listMatchingFiles = (pattern: RegExp) => listFileNames(dataDirectory).filter((name) => pattern.test(name));

test.each(listMatchingFiles(/\.[ct]sv$/))('vega-datasets: %s', async (name) => {
  const path = join(dataDirectory, name);
  const rows = await queryDuckDb(
    `FROM read_csv(${quoteSqlString(path)}, header = true, all_varchar = true, quote = '"', escape = '"')`,
  );
  for (const row of rows) for (const column in row) row[column] ??= '';
  deepStrictEqual(await collect(readCsv(path, name.endsWith('.tsv') ? { delimiter: '\t' } : {})), rows);
});

test.each(listMatchingFiles(/\.parquet$/))('vega-datasets: %s', { timeout: 120_000 }, async (name) => {
  const path = quoteSqlString(join(dataDirectory, name));
  // The files have millions of rows, so compare a checksum of every value and its row position.
  const sums: Record<string, number> = {};
  const hashValue = (value: unknown) =>
    typeof value === 'string' ? value.charCodeAt(0) + 7 * value.charCodeAt(value.length - 1) : Number(value) % 99_991;
  let rowIndex = 0;
  await readParquet(join(dataDirectory, name)).forEach((record) => {
    for (const column in record) sums[column] = (sums[column] ?? 0) + ((rowIndex % 97) + 1) * hashValue(record[column]);
    rowIndex++;
  });
  const terms = (await queryDuckDb(`DESCRIBE FROM ${path}`)).map(({ column_name, column_type }) => {
    const column = `"${column_name}"`;
    const number = column_type === 'TIMESTAMP' ? `epoch_ms(${column})` : column;
    const hashSql = column_type === 'VARCHAR' ? `ord(${column}) + 7 * ord(${column}[-1])` : `${number} % 99991`;
    return `sum((file_row_number % 97 + 1) * (${hashSql}))::DOUBLE AS ${column}`;
  });
  expect([sums]).toEqual(
    await queryDuckDb(`SELECT ${terms.join(', ')} FROM read_parquet(${path}, file_row_number = true)`),
  );
});

test.each([
  ['csv', writeCsv],
  ['ndjson', writeNdjson],
])('DuckDB reads back %s', async (format, createSink) => {
  const texts = ['plain', 'a,b', 'say "hi"', 'two\nlines', 'cr\r\nlf', ' padded ', 'é日本😀', 'back\\slash', null];
  const records = texts.map((text, i) => ({
    text,
    number: (i - 4) / 3,
    big: 2n ** 62n + BigInt(i),
    flag: i % 2 === 0,
    at: new Date(1.7e12 + i),
  }));
  const path = join(createTempDirectory(), `out.${format}`);
  await collect(from(records).pipe(createSink(path)), { splitSize: 2 });
  const columns = "{text: 'VARCHAR', number: 'DOUBLE', big: 'BIGINT', flag: 'BOOLEAN', 'at': 'TIMESTAMP'}";
  expect(await queryDuckDb(`FROM read_${format}(${quoteSqlString(path)}, columns = ${columns})`)).toEqual(records);
});
