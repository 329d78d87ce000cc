import { gzipSync } from 'node:zlib';
import { zipSync } from 'fflate';
import { from, readCsv, readParquet, writeParquet } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { writeWholeFile } from '../../src/files/file-systems.ts';
import { createRange } from '../support/records.ts';
import { createS3Directory } from './support.ts';

const columns = { id: 'number', note: 'string' } as const;
const rows = createRange(5000).map((id) => ({ id, note: `Zoë,\n${id}` }));
const csv = Buffer.from(`id,note\n${rows.map(({ id, note }) => `${id},"${note}"\n`).join('')}`);
const zip = Buffer.from(zipSync({ 'a.csv': csv, 'b.csv': csv }));
const SPLIT_OPTIONS = { partitions: 2, splitSize: 10_000 };

async function createObject(name: string, content: Buffer): Promise<string> {
  const url = `${createS3Directory()}/${name}`;
  await writeWholeFile(url, [content]);
  return url;
}

test.each([
  ['rows.csv', csv, rows],
  ['rows.csv.gz', gzipSync(csv), rows],
  ['rows.zip', zip, [...rows, ...rows]],
])('%s returns its rows in order', async (name, content, expected) => {
  expect(await collect(readCsv(await createObject(name, content), { columns }), SPLIT_OPTIONS)).toEqual(expected);
});

test.each([
  ['truncated.csv.gz', gzipSync(csv)],
  ['truncated.zip', zip],
])('a truncated %s fails with its URL', async (name, content) => {
  const url = await createObject(name, content.subarray(0, -100));
  await expect(collect(readCsv(url))).rejects.toThrow(`${url} is a truncated`);
});

test('an invalid row in a later split is reported with its line number', async () => {
  const url = await createObject('invalid.csv', Buffer.concat([csv, Buffer.from('x,y\n')]));
  await expect(collect(readCsv(url, { columns }), SPLIT_OPTIONS)).rejects.toThrow(`${url}:${2 * rows.length + 2}:`);
});

test.each(['rows.parquet', 'rows'])('Parquet at %s returns all or the selected columns', async (name) => {
  const url = `${createS3Directory()}/${name}`;
  await collect(from(rows).pipe(writeParquet(url)), { partitions: 2, splitSize: 1000 });
  expect(await collect(readParquet(url), SPLIT_OPTIONS)).toEqual(rows);
  expect(await collect(readParquet(url, { columns: ['id'] }))).toEqual(rows.map(({ id }) => ({ id })));
});
