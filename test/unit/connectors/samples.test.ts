/** Public test corpora stored outside the repository: csv-spectrum, parquet-testing and JSONTestSuite's valid cases. */
import { deepStrictEqual } from 'node:assert';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { readCsv, readNdjson, readParquet } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { queryDuckDb, quoteSqlString } from '../../support/duckdb.ts';
import { createTempFile, listFileNames, readText, resolveRepoPath } from '../../support/files.ts';

const samplesDirectory = process.env.TEST_SAMPLES ?? resolveRepoPath('../shared/samples');
const isMissing = !existsSync(samplesDirectory);
const SKIP_MESSAGE = `The public samples are not checked: there is no ${samplesDirectory}. Set TEST_SAMPLES to their directory.`;
if (isMissing) process.stderr.write(`${SKIP_MESSAGE}\n`);

test('each csv-spectrum file yields the records in its expected JSON file', async ({ skip }) => {
  skip(isMissing, SKIP_MESSAGE);
  const names = listFileNames(join(samplesDirectory, 'csv-spectrum')).filter((name) => name.endsWith('.csv'));
  expect(names).not.toEqual([]);
  for (const path of names.map((name) => join(samplesDirectory, 'csv-spectrum', name))) {
    const expected = JSON.parse(readText(path.replace(/csv$/, 'json')));
    for (const splitSize of [undefined, 1]) expect(await collect(readCsv(path), { splitSize }), path).toEqual(expected);
  }
});

test('each line of JSONTestSuite matches JSON.parse, alone and as a field', async ({ skip }) => {
  skip(isMissing, SKIP_MESSAGE);
  const path = join(samplesDirectory, 'json/accepted.ndjson');
  const lines = readText(path).split('\n').filter(Boolean);
  deepStrictEqual(
    await collect(readNdjson(path)),
    lines.map((line) => JSON.parse(line)),
  );
  const wrapped = lines.flatMap((line) => [`{"v":${line}}`, `{"v":${line.replace(/^\[([^,]+)\]$/, '$1')}}`]);
  deepStrictEqual(
    await collect(readNdjson(createTempFile(wrapped.join('\n')))),
    wrapped.map((line) => JSON.parse(line)),
  );
});

test('each parquet-testing file yields the same rows as DuckDB', async ({ skip }) => {
  skip(isMissing, SKIP_MESSAGE);
  const names = listFileNames(join(samplesDirectory, 'parquet'));
  expect(names).not.toEqual([]);
  const normalizeValue = (value: unknown) => (Buffer.isBuffer(value) ? new Uint8Array(value) : value);
  for (const path of names.map((name) => join(samplesDirectory, 'parquet', name))) {
    const rows = await queryDuckDb(`FROM ${quoteSqlString(path)}`);
    for (const row of rows) for (const column in row) row[column] = normalizeValue(row[column]);
    deepStrictEqual(await collect(readParquet(path)), rows, path);
  }
});
