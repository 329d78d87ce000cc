import { deepStrictEqual } from 'node:assert';
import { join } from 'node:path';
import * as fc from 'fast-check';
import { readRleBitPackedHybrid } from 'hyparquet/src/encoding.js';
import { ByteWriter } from 'hyparquet-writer';
import { writeRleBitPackedHybrid } from 'hyparquet-writer/src/encoding.js';
import { from, readParquet, writeParquet } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { readRuns, writeRuns } from '../../../../src/connectors/parquet/runs.ts';
import { compressSnappy, decompressSnappy } from '../../../../src/connectors/parquet/snappy.ts';
import { getConversion } from '../../../../src/connectors/parquet/values.ts';
import { queryDuckDb, quoteSqlString } from '../../../support/duckdb.ts';
import { createTempDirectory } from '../../../support/files.ts';

/** A struct field uses the general code path, so each value is written by both the flat and the general path. */
async function checkBothPaths(values: unknown[], splitSize: number, expected = values): Promise<void> {
  const path = join(createTempDirectory(), 'out.parquet');
  const createRecord = (value: unknown) => ({ flat: value, nested: { value } });
  await collect(from(values.map(createRecord)).pipe(writeParquet(path)), { splitSize });
  deepStrictEqual(await collect(readParquet(path)), expected.map(createRecord));
  deepStrictEqual(await queryDuckDb(`FROM ${quoteSqlString(path)}`), expected.map(createRecord));
  const queryStatistics = (columnIndex: number) =>
    queryDuckDb(`SELECT type, stats_min_value, stats_max_value, stats_null_count FROM parquet_metadata(${quoteSqlString(path)})
      WHERE column_id = ${columnIndex} ORDER BY row_group_id`);
  // The general path writes no min/max statistics for a column that contains -0.
  if (!values.some((value) => Object.is(value, -0)))
    deepStrictEqual(await queryStatistics(0), await queryStatistics(1));
}

test.each<[string, fc.Arbitrary<unknown>]>([
  ['integers', fc.integer()],
  ['numbers', fc.oneof(fc.integer(), fc.double(), fc.constantFrom(0, -0, Number.NaN, Infinity))],
  ['fractions', fc.double({ noNaN: true })],
  ['bigints', fc.oneof(fc.bigInt(-(2n ** 63n), 2n ** 63n - 1n), fc.bigInt(-(2n ** 33n), 2n ** 33n))],
  ['dates', fc.date({ min: new Date('1000-01-01'), max: new Date('9999-01-01'), noInvalidDate: true })],
  ['strings', fc.oneof(fc.string({ maxLength: 60, size: 'max' }), fc.string({ unit: 'grapheme', maxLength: 5 }))],
])('a flat column of %s has the same values and bounds as the general path', (_, value) =>
  fc.assert(
    fc.property(
      fc.array(fc.option(value), { minLength: 1, maxLength: 40, size: 'max' }),
      fc.array(fc.nat(), { minLength: 1, maxLength: 200, size: 'max' }),
      fc.integer({ min: 10, max: 300 }),
      (pool, indexes, splitSize) =>
        checkBothPaths(
          indexes.map((index) => pool[index % pool.length]),
          splitSize,
        ),
    ),
    { seed: 1, numRuns: 15 },
  ),
);

test.each<[string, number, (i: number) => unknown]>([
  ['text on several pages', 30_000, (i) => (i % 7 ? `${i}`.padEnd(100, i > 20_000 ? 'é' : 'x') : null)],
  ['a dictionary that exceeds the byte limit', 20_000, (i) => `${i >> 2}`.padEnd(250, 'x')],
  ['a dictionary that exceeds the entry limit', 100_000, (i) => Math.floor(i / 3)],
  ['a dictionary with 15-bit indexes', 60_000, (i) => `sku-${((i >> 1) * 7919) % 20_000}`],
  ['values after many nulls', 3000, (i) => (i > 2000 && i < 2500 ? i + 0.5 : null)],
])('%s', (_, length, getValue) =>
  checkBothPaths(
    Array.from({ length }, (_, i) => getValue(i)),
    2 ** 30,
  ),
);

test.each([1, 2, 10])('integers among bigints become bigints, in splits of %i', async (splitSize) => {
  await checkBothPaths([1, null, 2n ** 40n, 3], splitSize, [1n, null, 2n ** 40n, 3n]);
  await checkBothPaths([2n ** 40n, null, 3], splitSize, [2n ** 40n, null, 3n]);
});

test.each([
  [['a', '\ud800'], 'surrogate'],
  [['a', `${'x'.repeat(100)}\udc00`], 'surrogate'],
  [[1n, 2n ** 63n], 'more than 64 bits'],
  [[new Date(0), new Date(Number.NaN)], 'Invalid Date'],
  [[new Date(0), 1], 'has both'],
  [[1, new Date(0)], 'has both'],
  [['a', 1], 'has both'],
])('a flat column rejects an invalid value after a valid value: %#', (values, message) =>
  expect(checkBothPaths(values, 10)).rejects.toThrow(new RegExp(`field flat: .*${message}`)),
);

test('run encoding matches the library, and truncated runs are rejected', () =>
  fc.assert(
    fc.property(
      fc.integer({ min: 1, max: 24 }),
      fc.array(fc.tuple(fc.nat(), fc.constantFrom(1, 1, 1, 3, 20, 700)), { minLength: 1, maxLength: 60, size: 'max' }),
      (bitWidth, runs) => {
        const values = Int32Array.from(runs.flatMap(([value, count]) => Array(count).fill(value % 2 ** bitWidth)));
        const writer = new ByteWriter();
        writeRleBitPackedHybrid(writer, values, bitWidth);
        const decoded = new Int32Array(values.length);
        readRuns(writer.getBytes(), bitWidth, decoded);
        deepStrictEqual(decoded, values);
        const encoded = writeRuns(values, bitWidth).slice();
        readRleBitPackedHybrid(
          { view: new DataView(encoded.buffer), offset: 0 },
          bitWidth,
          decoded.fill(-1),
          encoded.length,
        );
        deepStrictEqual(decoded, values);
        expect(() => readRuns(writer.getBytes(), bitWidth, new Int32Array(values.length + 8))).toThrow(
          /a run ends at byte \d+, past the data length of \d+/,
        );
      },
    ),
    { seed: 1 },
  ));

test('packed values wider than 24 bits are read', () =>
  fc.assert(
    fc.property(
      fc.integer({ min: 25, max: 31 }),
      fc.array(fc.nat(), { minLength: 8, maxLength: 8 }),
      (bitWidth, integers) => {
        const values = integers.map((value) => value % 2 ** bitWidth);
        const packed = values.reduceRight(
          (accumulator, value) => (accumulator << BigInt(bitWidth)) | BigInt(value),
          0n,
        );
        const bytes = Buffer.from(packed.toString(16).padStart(2 * bitWidth, '0'), 'hex').reverse();
        const decoded = new Int32Array(8);
        readRuns(Uint8Array.of(3, ...bytes), bitWidth, decoded);
        deepStrictEqual([...decoded], values);
      },
    ),
    { seed: 1 },
  ));

test('text sliced from windows equals per-value decoding, and invalid UTF-8 is rejected', async () => {
  const { createSlicer } = getConversion({ name: 'text', type: 'BYTE_ARRAY', converted_type: 'UTF8' }) ?? {};
  const text = fc.oneof({ arbitrary: fc.string(), weight: 20 }, fc.string({ unit: 'grapheme' }));
  await fc.assert(
    fc.property(fc.array(fc.tuple(text, fc.constantFrom(1, 300, 3000)), { size: 'medium' }), (parts) => {
      const texts = parts.map(([part, repeatCount]) => part.repeat(repeatCount));
      const page = Buffer.concat([Buffer.from(texts.join('')), Uint8Array.of(0xff)]);
      const sliceValue = createSlicer?.(page, true);
      let end = 0;
      for (const expectedText of texts) {
        const start = end;
        end += Buffer.byteLength(expectedText);
        expect(sliceValue?.(start, end)).toBe(expectedText);
      }
      expect(() => sliceValue?.(end, end + 1)).toThrow('not UTF-8');
    }),
    { seed: 1, numRuns: 40 },
  );
});

test('a Snappy block whose declared length differs from its page is rejected', () => {
  expect(decompressSnappy(compressSnappy(new Uint8Array(0)), 0)).toHaveLength(0);
  expect(() => decompressSnappy(Uint8Array.of(0xff, 0xff, 0xff, 0xff, 0x0f, 0), 10)).toThrow(
    'declares 4294967295 bytes, expected 10',
  );
});
