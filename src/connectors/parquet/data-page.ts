/** Decodes a data page. Dictionary indexes and byte array offsets use four bytes each until records are built. */
import type { DataPageHeader, PageHeader, SchemaElement, SchemaTree } from 'hyparquet';
import { MB } from '../../base/settings/units.ts';
import { loadPageReader } from './library.ts';
import { readRuns } from './runs.ts';
import { type Conversion, toBuffer } from './values.ts';

export interface DataPage {
  /** Number of values, including nulls. */
  valueCount: number;
  /** Definition and repetition levels. Each array is empty if the column's maximum level is 0. */
  definitions: Uint8Array;
  repetitions: Uint8Array;
  /** The non-null values, or their indexes in `dictionary` if it is set. */
  stored: ArrayLike<unknown>;
  dictionary?: ArrayLike<unknown>;
  /** Decodes an element of `stored`, or of `dictionary` if it is set. */
  decode?: Conversion['decode'];
  /** Estimated memory usage of the values after they are materialized in records. */
  estimatedBytes: number;
}

export interface Dictionary extends Pick<DataPage, 'stored' | 'decode'> {
  bytesPerEntry: number;
}

export interface PageColumn {
  /** Schema nodes from the root to the leaf. */
  path: SchemaTree[];
  conversion: Conversion;
  dictionary?: Dictionary;
  decompress(bytes: Uint8Array, length: number): Uint8Array;
}

/** Entries of a larger dictionary are decoded on each access, which keeps the dictionary off the JavaScript heap. */
const MAX_DECODED_BYTES = MB;

export const createDataReader = (bytes: Uint8Array) => ({
  view: new DataView(bytes.buffer, bytes.byteOffset, bytes.length),
  offset: 0,
});

/** Decodes PLAIN byte arrays, each of which has a four-byte length prefix. */
function decodeByteArrays(
  body: Buffer,
  valueCount: number,
  { decode, createSlicer }: Conversion,
  isReadInOrder: boolean,
): Pick<DataPage, 'stored' | 'decode'> {
  const starts = new Int32Array(valueCount);
  const { view } = createDataReader(body);
  let end = 0;
  for (let i = 0; i < valueCount; i++) {
    starts[i] = end + 4;
    end += 4 + view.getUint32(end, true);
  }
  if (end > body.length) throw new Error(`a value ends at byte ${end}, past the page length of ${body.length}`);
  const getValueEnd = (start: number) => start + view.getUint32(start - 4, true);
  const sliceValue = createSlicer?.(body, isReadInOrder);
  if (sliceValue) return { stored: starts, decode: (start: number) => sliceValue(start, getValueEnd(start)) };
  const getValueBytes = (start: number) => body.subarray(start, getValueEnd(start));
  return { stored: starts, decode: decode ? (start: number) => decode(getValueBytes(start) as never) : getValueBytes };
}

/** Without its levels, a V1 or V2 page body can be decoded as a V1 page of a required column. */
function decodeValues(
  body: Uint8Array,
  header: DataPageHeader,
  leaf: SchemaElement,
  conversion: Conversion,
  isReadInOrder = false,
): Pick<DataPage, 'stored' | 'decode'> {
  if (header.encoding === 'PLAIN' && leaf.type === 'BYTE_ARRAY')
    return decodeByteArrays(toBuffer(body), header.num_values, conversion, isReadInOrder);
  const element = { ...leaf, repetition_type: 'REQUIRED' };
  const { readDataPage } = loadPageReader();
  const column = { type: leaf.type, element, schemaPath: [{ element }, { element }] };
  const { dataPage } = readDataPage(body, header, column as Parameters<typeof readDataPage>[2]);
  return { stored: dataPage, decode: conversion.decode };
}

function countOtherLevels(levels: Uint8Array, level: number): number {
  let count = 0;
  for (let i = 0; i < levels.length; i++) if (levels[i] !== level) count++;
  return count;
}

export function decodeDataPage(header: PageHeader, bytes: Uint8Array, column: PageColumn): DataPage {
  const { path, conversion, dictionary, decompress } = column;
  const headerV2 = header.data_page_header_v2;
  const { num_values: valueCount, encoding } = headerV2 ?? (header.data_page_header as DataPageHeader);
  const repetitionTypes = path.slice(1).map(({ element }) => element.repetition_type);

  // A V2 page stores its levels uncompressed, before the compressed values.
  const pageBytes = headerV2 ? bytes : decompress(bytes, header.uncompressed_page_size);
  const reader = createDataReader(pageBytes);
  const readLevels = (maxLevel: number, length: number | undefined) => {
    const levels = new Uint8Array(maxLevel > 0 ? valueCount : 0);
    // A V1 page prefixes the levels with their byte length.
    const isPrefixed = maxLevel > 0 && length === undefined;
    const from = reader.offset + (isPrefixed ? 4 : 0);
    reader.offset = from + (isPrefixed ? reader.view.getUint32(reader.offset, true) : (length ?? 0));
    readRuns(pageBytes.subarray(from), 32 - Math.clz32(maxLevel), levels);
    return levels;
  };
  const maxDefinition = repetitionTypes.filter((repetitionType) => repetitionType !== 'REQUIRED').length;
  if (maxDefinition > 0 && header.data_page_header?.definition_level_encoding === 'BIT_PACKED')
    throw new Error('the definition levels use the obsolete encoding BIT_PACKED');
  const repetitions = readLevels(
    repetitionTypes.filter((repetitionType) => repetitionType === 'REPEATED').length,
    headerV2?.repetition_levels_byte_length,
  );
  const definitions = readLevels(maxDefinition, headerV2?.definition_levels_byte_length);
  const nonNullCount = valueCount - countOtherLevels(definitions, maxDefinition);

  const page = { valueCount, definitions, repetitions, stored: [], estimatedBytes: header.uncompressed_page_size };
  if (nonNullCount === 0) return page;
  const valueBytes = pageBytes.subarray(reader.offset);
  const body =
    headerV2 && headerV2.is_compressed !== false
      ? decompress(valueBytes, page.estimatedBytes - reader.offset)
      : valueBytes;
  if (encoding.endsWith('_DICTIONARY')) {
    if (!dictionary) throw new Error('the dictionary page is missing');
    const indexes = new Int32Array(nonNullCount);
    if (body[0] !== 0) readRuns(body.subarray(1), body[0], indexes);
    return {
      ...page,
      stored: indexes,
      dictionary: dictionary.stored,
      decode: dictionary.decode,
      estimatedBytes: dictionary.bytesPerEntry * nonNullCount,
    };
  }
  const { element } = path[path.length - 1];
  return {
    ...page,
    ...decodeValues(body, { num_values: nonNullCount, encoding } as DataPageHeader, element, conversion, true),
  };
}

export function decodeDictionary(
  body: Uint8Array,
  valueCount: number,
  leaf: SchemaElement,
  conversion: Conversion,
): Dictionary {
  const { stored, decode } = decodeValues(
    body,
    { num_values: valueCount, encoding: 'PLAIN' } as DataPageHeader,
    leaf,
    conversion,
  );
  const bytesPerEntry = body.length / (valueCount || 1);
  if (!decode || body.length > MAX_DECODED_BYTES) return { stored, decode, bytesPerEntry };
  return { stored: Array.from(stored as ArrayLike<never>, (entry) => decode(entry)), bytesPerEntry };
}
