import { deepStrictEqual } from 'node:assert';
import { join } from 'node:path';
import { parse } from 'csv-parse/sync';
import * as fc from 'fast-check';
import {
  agg,
  aggregateBy,
  from,
  map,
  readCsv,
  readNdjson,
  repartition,
  sortBy,
  writeCsv,
  writeLines,
  writeNdjson,
} from 'millrace';
import { type CollectOptions, collect } from 'millrace/testing';
import type { OperatorFunction } from 'rxjs';
import { expect, test } from 'vitest';
import {
  finiteNumber,
  jsonRecords,
  SPECIAL_FIELD_NAMES,
  seed,
  splitOptions,
  wellFormedText,
} from '../../../support/arbitraries.ts';
import { createTempDirectory, createTempFile, readText } from '../../../support/files.ts';

async function writeToString<T>(
  records: T[],
  createSink: (path: string) => OperatorFunction<T, never>,
  options?: CollectOptions,
) {
  const path = join(createTempDirectory(), 'out.txt');
  await collect(from(records).pipe(createSink(path)), options);
  return readText(path);
}

test('writeNdjson output matches JSON.stringify', () =>
  fc.assert(
    fc.property(jsonRecords, splitOptions, async (records, options) => {
      expect(await writeToString(records, writeNdjson, options)).toBe(
        records.map((record) => `${JSON.stringify(record)}\n`).join(''),
      );
    }),
    { seed, numRuns: 100 },
  ));

test('sorted rows produce the same output from columns as from objects', () => {
  const unquotedText = fc.constantFrom('', ' ', 'a', 'four', 'a longer cell');
  const kind = fc.constantFrom(fc.integer(), finiteNumber, unquotedText, unquotedText);
  const rows = fc
    .array(kind, { minLength: 1, maxLength: 4 })
    .chain((kinds) => fc.array(fc.tuple(...kinds), { minLength: 1, maxLength: 9 }));
  const irregularValue = fc.option(fc.oneof(wellFormedText, fc.constantFrom(null, Number.NaN)), {
    freq: 2,
    nil: undefined,
  });
  return fc.assert(
    fc.property(rows, irregularValue, async (cells, replacement) => {
      // The first batch is always written from objects.
      const records = Array.from({ length: 2500 }, (_, i) => ({ ...cells[i % cells.length] }));
      if (replacement !== undefined) records[2400][0] = replacement;
      const getOutputOrError = (createSink) =>
        writeToString(records, createSink, { partitions: 1 }).catch((error) => {
          if (error.code !== 'BAD_VALUE') throw error;
          return error.message.replace(/^In stage .*\), /, '');
        });
      const writeSortedCsv = (path) => (source) =>
        source.pipe(
          sortBy(() => 0),
          writeCsv(path),
        );
      expect(await getOutputOrError(writeSortedCsv)).toBe(await getOutputOrError(writeCsv));
    }),
    { seed, numRuns: 60 },
  );
});

test('a decimal is written as String writes it', async () => {
  const decimal = fc
    .tuple(fc.oneof(fc.integer({ min: -20_000, max: 20_000 }), fc.integer(), fc.maxSafeInteger()), fc.nat(7))
    .map(([digits, decimalPlaces]) => digits / 10 ** decimalPlaces);
  const values = [...(await fc.sample(decimal, { seed, numRuns: 20_000 })), 99_999_999_999.9999, 100_000_000_000.0001];
  expect(await writeToString(values, writeLines)).toBe(`${values.join('\n')}\n`);
});

test('csv-parse and readCsv read back what writeCsv writes, even if records have different fields', () => {
  const value = fc.oneof(wellFormedText, finiteNumber, fc.boolean(), fc.constant(null));
  const record = fc.record({ a: value, 'b,"': value, c: value }, { requiredKeys: ['a'] });
  return fc.assert(
    fc.property(fc.array(record), fc.integer({ min: 1, max: 3 }), async (records, partitions) => {
      const columns = [...new Set(records.flatMap(Object.keys))] as 'a'[];
      const expected = records.map((record) =>
        Object.fromEntries(columns.map((name) => [name, String(record[name] ?? '')])),
      );
      const text = await writeToString(records, writeCsv, { partitions });
      expect(parse(text, { columns: true })).toEqual(expected);
      expect(await collect(readCsv(createTempFile(text), { delimiter: ',' }))).toEqual(expected);
    }),
    { seed, numRuns: 100 },
  );
});

test('readCsv reads back a single column that contains other delimiters', async () => {
  const records = [{ tags: 'a;b' }, { tags: 'c;d' }];
  const path = createTempFile(await writeToString(records, writeCsv));
  expect(await collect(readCsv(path, { columns: { tags: 'string' } }))).toEqual(records);
  await expect(collect(readCsv(path))).rejects.toThrow(/title or the header/);
});

test('Dates, bigints, typed arrays and undefined fields are serialized as text', async () => {
  const records = [{ day: new Date(0), big: 2n ** 64n, bytes: Uint8Array.of(1, 2), none: undefined }];
  expect(await writeToString(records, writeNdjson)).toBe(
    '{"day":"1970-01-01T00:00:00.000Z","big":18446744073709551616,"bytes":[1,2]}\n',
  );
  expect(await writeToString(['é', 1.5, 2n, new Date(0)], writeLines)).toBe('é\n1.5\n2\n1970-01-01T00:00:00.000Z\n');
});

test.each([Number.NaN, Infinity, new Map(), new Date(Number.NaN), () => 1])(
  '%o is refused, naming its field',
  async (value) => {
    for (const createSink of [writeNdjson, writeCsv])
      await expect(writeToString([{ valid: 1, invalid: value }], createSink)).rejects.toThrow(/the field invalid is/);
  },
);

test.each(SPECIAL_FIELD_NAMES)('a field named %s is preserved from source to sink', async (name) => {
  const records = [1, 2, 3].map((n) =>
    Object.fromEntries([
      [name, n],
      ['z', 0],
    ]),
  );
  const columns = Object.fromEntries([
    [name, 'number' as const],
    ['z', 'number' as const],
  ]);
  const csv = createTempFile(await writeToString(records, writeCsv));
  const ndjson = createTempFile(await writeToString(records, writeNdjson));
  deepStrictEqual(await collect(readCsv(csv, { columns }), { workers: 2, splitSize: 1 }), records);
  deepStrictEqual(await collect(readNdjson(ndjson), { workers: 2, splitSize: 1 }), records);
  deepStrictEqual(Object.keys((await collect(readCsv(csv)))[0]), [name, 'z']);
  const counted = from(records).pipe(
    repartition(),
    map(() => name),
    aggregateBy((key) => key, Object.fromEntries([[name, agg.count()]])),
  );
  deepStrictEqual(await collect(counted), [
    Object.fromEntries([
      ['key', name],
      [name, 3],
    ]),
  ]);
});
