/** Encodes `FlatValues` as a column chunk. The library's writer would box and inspect each value several times. */
import type { ColumnChunk, Encoding, PageHeader, SchemaElement } from 'hyparquet';
import type { ByteWriter } from 'hyparquet-writer';
import { ensureCapacity } from '../../base/memory.ts';
import { MB } from '../../base/settings/units.ts';
import { buildDictionary, getValueOffset, type PlainValues } from './dictionary.ts';
import type { FlatValues } from './flat-values.ts';
import { loadPageWriter } from './library.ts';
import { writeRuns } from './runs.ts';
import { compressSnappy } from './snappy.ts';

export const PAGE_BYTES = MB;

function compareStrings(bytes: Uint8Array, starts: Int32Array, a: number, b: number): number {
  const endA = starts[a + 1];
  const endB = starts[b + 1];
  let offsetA = starts[a] + 4;
  let offsetB = starts[b] + 4;
  for (; offsetA < endA && offsetB < endB; offsetA++, offsetB++)
    if (bytes[offsetA] !== bytes[offsetB]) return bytes[offsetA] - bytes[offsetB];
  return endA - offsetA - (endB - offsetB);
}

function getStringBounds({ bytes, starts, count }: Required<PlainValues>): Uint8Array[] {
  let minIndex = 0;
  let maxIndex = 0;
  for (let i = 1; i < count; i++) {
    if (compareStrings(bytes, starts, i, maxIndex) > 0) maxIndex = i;
    else if (compareStrings(bytes, starts, i, minIndex) < 0) minIndex = i;
  }
  return [minIndex, maxIndex].map((i) => new Uint8Array(bytes.subarray(starts[i] + 4, starts[i + 1])));
}

/** Returns `[min, max]`, or `undefined` if there is a NaN, which a reader that filters by statistics would miss. */
function getNumberBounds(numbers: Float64Array): number[] | undefined {
  let min = Infinity;
  let max = -Infinity;
  for (let i = 0; i < numbers.length; i++) {
    const number = numbers[i];
    if (number < min) min = number;
    if (number > max) max = number;
    if (Number.isNaN(number)) return undefined;
  }
  // The Parquet specification requires a zero minimum to be -0 and a zero maximum to be +0.
  return [min === 0 ? -0 : min, max === 0 ? 0 : max];
}

/** Returns `[min, max]`. Compares pairs of 32-bit words to avoid allocating a bigint per value. */
function getBigintBounds(bigints: BigInt64Array): bigint[] {
  const words = new Int32Array(bigints.buffer);
  const isLess = (a: number, b: number) =>
    words[2 * a + 1] === words[2 * b + 1]
      ? words[2 * a] >>> 0 < words[2 * b] >>> 0
      : words[2 * a + 1] < words[2 * b + 1];
  let minIndex = 0;
  let maxIndex = 0;
  for (let i = 1; i < bigints.length; i++) {
    if (isLess(i, minIndex)) minIndex = i;
    if (isLess(maxIndex, i)) maxIndex = i;
  }
  return [bigints[minIndex], bigints[maxIndex]];
}

function toInt64Words(integers: Float64Array): Int32Array {
  const words = new Int32Array(2 * integers.length);
  for (let i = 0; i < integers.length; i++) {
    words[2 * i] = integers[i];
    words[2 * i + 1] = Math.floor(integers[i] / 2 ** 32);
  }
  return words;
}

function toPlainValues({ kind, count, numbers: numberBuffer, strings }: FlatValues): PlainValues {
  if (strings) return { bytes: strings.bytes, count, starts: strings.starts, width: 0 };
  const numbers = numberBuffer.subarray(0, count);
  const { buffer } = kind === 'integer' ? new Int32Array(numbers) : kind === 'Date' ? toInt64Words(numbers) : numbers;
  return { bytes: new Uint8Array(buffer), count, starts: undefined, width: kind === 'integer' ? 4 : 8 };
}

function getBounds({ strings, bigints, numbers, count }: FlatValues, entries: PlainValues): unknown[] | undefined {
  if (strings) return getStringBounds(entries as Required<PlainValues>);
  return bigints ? getBigintBounds(bigints.subarray(0, count)) : getNumberBounds(numbers.subarray(0, count));
}

/** Returns the cumulative row count and value count at the end of each page. */
function findPageEnds(present: Uint8Array, plainValues: PlainValues): [rowCount: number, values: number][] {
  const ends: [number, number][] = [];
  const { count } = plainValues;
  if (getValueOffset(plainValues, count) > PAGE_BYTES) {
    for (let row = 0, valueIndex = 0, firstValueIndex = 0; valueIndex < count; valueIndex += present[row++]) {
      if (getValueOffset(plainValues, valueIndex) - getValueOffset(plainValues, firstValueIndex) < PAGE_BYTES) continue;
      ends.push([row, valueIndex]);
      firstValueIndex = valueIndex;
    }
  }
  return [...ends, [present.length, count]];
}

export function writeFlatChunk(
  writer: ByteWriter,
  values: FlatValues,
  rowCount: number,
  { name, type }: SchemaElement,
): ColumnChunk {
  const { count } = values;
  const present = ensureCapacity(values.present, rowCount).subarray(0, rowCount);
  const plainValues = toPlainValues(values);
  const { entries, indexes } = buildDictionary(plainValues) ?? { entries: plainValues };
  const sliceEntries = (from: number, to: number) =>
    entries.bytes.subarray(getValueOffset(entries, from), getValueOffset(entries, to));
  const encoding: Encoding = indexes ? 'RLE_DICTIONARY' : 'PLAIN';
  const start = writer.offset;
  let savedBytes = 0;

  const writePage = (header: Partial<PageHeader>, body: Uint8Array, levels: Uint8Array = new Uint8Array(0)) => {
    const compressed = compressSnappy(body);
    savedBytes += body.length - compressed.length;
    loadPageWriter().writePageHeader(writer, {
      ...header,
      uncompressed_page_size: levels.length + body.length,
      compressed_page_size: levels.length + compressed.length,
    });
    writer.appendBytes(levels);
    writer.appendBytes(compressed);
  };

  if (indexes) {
    const header = { num_values: entries.count, encoding: 'PLAIN' } as const;
    writePage({ type: 'DICTIONARY_PAGE', dictionary_page_header: header }, sliceEntries(0, entries.count));
  }
  const dataStart = writer.offset;
  const bitWidth = Math.max(1, 32 - Math.clz32(entries.count - 1));
  let [row, valueIndex] = [0, 0];
  for (const [endRow, endValueIndex] of indexes ? [[rowCount, count]] : findPageEnds(present, plainValues)) {
    const levels = writeRuns(present.subarray(row, endRow), 1);
    const header = {
      num_values: endRow - row,
      num_rows: endRow - row,
      num_nulls: endRow - row - (endValueIndex - valueIndex),
      encoding,
      definition_levels_byte_length: levels.length,
      repetition_levels_byte_length: 0,
      is_compressed: true,
    };
    const body = indexes
      ? writeRuns(indexes, bitWidth, 1).fill(bitWidth, 0, 1)
      : sliceEntries(valueIndex, endValueIndex);
    writePage({ type: 'DATA_PAGE_V2', data_page_header_v2: header }, body, levels);
    [row, valueIndex] = [endRow, endValueIndex];
  }

  const size = writer.offset - start;
  const bounds = getBounds(values, entries);
  const statistics = bounds && {
    min_value: bounds[0],
    max_value: bounds[1],
    null_count: BigInt(rowCount - count),
    nan_count: type === 'DOUBLE' ? 0n : undefined,
  };
  return {
    file_offset: BigInt(start),
    meta_data: {
      type,
      encodings: indexes ? ['PLAIN', encoding] : [encoding],
      path_in_schema: [name],
      codec: 'SNAPPY',
      num_values: BigInt(rowCount),
      total_compressed_size: BigInt(size),
      total_uncompressed_size: BigInt(size + savedBytes),
      data_page_offset: BigInt(dataStart),
      dictionary_page_offset: indexes && BigInt(start),
      statistics,
    },
  } as ColumnChunk;
}
