/** Buffers and encodes one column of a row group. Values are validated and copied as they are added. */
import type { ColumnChunk, SchemaTree } from 'hyparquet';
import type { ByteWriter } from 'hyparquet-writer';
import { inspectValue } from '../../base/errors/errors.ts';
import { PAGE_BYTES, writeFlatChunk } from './flat-chunk.ts';
import { FlatValues, isFlatKind, isInt32 } from './flat-values.ts';
import { loadColumnWriter, loadLevelWriter, loadMetadataReader } from './library.ts';
import { getLeafPaths } from './nesting.ts';
import {
  createSchema,
  createWriteError,
  getOrCreateChild,
  joinFieldPath,
  type Kind,
  type Shape,
  widenShape,
} from './shape.ts';
import { compressSnappy } from './snappy.ts';

const MAX_DEPTH = 32;
const MAX_BOUND_LENGTH = 256;
const STRING_SAMPLE_SIZE = 1000;
const STRING_OVERHEAD_BYTES = 16;
const OBJECT_OVERHEAD_BYTES = 48;

export const createSchemaTree = (columns: Shape[]): SchemaTree =>
  loadMetadataReader().parquetSchema({ schema: createSchema(columns) });

export const isPlainObject = (value: unknown): value is Record<string, unknown> =>
  typeof value === 'object' &&
  value !== null &&
  (Object.getPrototypeOf(value) ?? Object.prototype) === Object.prototype;

function getValueKind(value: unknown): Kind | undefined {
  if (typeof value === 'number') return isInt32(value) ? 'integer' : 'number';
  if (typeof value === 'string') return value.isWellFormed() ? 'string' : undefined;
  if (typeof value === 'boolean') return 'boolean';
  if (typeof value === 'bigint') return BigInt.asIntN(64, value) === value ? 'bigint' : undefined;
  if (value instanceof Date) return Number.isNaN(value.getTime()) ? undefined : 'Date';
  if (value instanceof Uint8Array) return 'Uint8Array';
  if (Array.isArray(value) || (ArrayBuffer.isView(value) && 'length' in value)) return 'array';
  return isPlainObject(value) ? 'object' : undefined;
}

function createUnsupportedValueError(value: unknown, fieldPath: string): Error {
  if (typeof value === 'string')
    return createWriteError(
      fieldPath,
      `${inspectValue(value)} contains a lone surrogate`,
      'Convert the string with toWellFormed() first.',
    );
  if (typeof value === 'bigint')
    return createWriteError(fieldPath, `${value} needs more than 64 bits`, 'Convert the bigint to a string first.');
  return createWriteError(
    fieldPath,
    `Parquet has no type for ${inspectValue(value)}`,
    'Convert the field with map first.',
  );
}

/**
 * Converts mostly distinct strings to views of one buffer, because the library's writer spends most of its time
 * allocating a buffer per string. Repetitive strings are returned unchanged, which is faster for dictionary encoding.
 */
function packStrings(strings: unknown[]): unknown[] {
  const sample = strings.slice(0, STRING_SAMPLE_SIZE).filter((text) => typeof text === 'string');
  if (new Set(sample).size <= 0.9 * sample.length) return strings;
  const bytes = Buffer.from(strings.join(''));
  const isAscii = bytes.length === strings.reduce((sum: number, text) => sum + ((text as string)?.length ?? 0), 0);
  const { buffer } = bytes;
  let end = bytes.byteOffset;
  return strings.map((text) => {
    if (typeof text !== 'string') return text;
    const view = new Uint8Array(buffer, end, isAscii ? text.length : Buffer.byteLength(text));
    end += view.length;
    return view;
  });
}

/** Drops statistics with long min or max values, because statistics stay in memory until the footer is written. */
function dropLongBounds(chunk: ColumnChunk): ColumnChunk {
  const { min_value, max_value } = chunk.meta_data?.statistics ?? {};
  const isLong = [min_value, max_value].some((bound) => (bound as string)?.length > MAX_BOUND_LENGTH);
  return isLong && chunk.meta_data ? { ...chunk, meta_data: { ...chunk.meta_data, statistics: undefined } } : chunk;
}

export class ColumnBuffer {
  /** Stores the values while all have the same `FlatKind`. Otherwise they are stored in `values`. */
  private flatValues: FlatValues | undefined;
  private values: unknown[] = [];
  /** Estimated memory usage of the values, excluding their array slots. */
  estimatedBytes = 0;

  constructor(readonly shape: Shape) {}

  /** Sets the value at index `row`. Skipped rows are null. */
  setValue(row: number, value: unknown): void {
    if (value === null || value === undefined) return;
    if (!this.flatValues?.addValue(row, value)) this.validateAndSetValue(row, value);
    else if (typeof value === 'string') this.estimatedBytes += STRING_OVERHEAD_BYTES + value.length;
  }

  /** Appends the column chunks to `writer`, encoded as `shape`, which must be at least as wide as the values. */
  encodeChunks(writer: ByteWriter, rowCount: number, shape = this.shape): ColumnChunk[] {
    const { flatValues, values: bufferedValues } = this;
    this.flatValues = undefined;
    this.values = [];
    this.estimatedBytes = 0;
    const root = createSchemaTree([shape]);
    if (flatValues?.kind === 'integer' && shape.kind === 'number') flatValues.kind = 'number';
    if (flatValues?.kind === shape.kind)
      return [dropLongBounds(writeFlatChunk(writer, flatValues, rowCount, root.children[0].element))];
    const values = flatValues?.toArray(rowCount) ?? bufferedValues;
    while (values.length < rowCount) values.push(null);
    return getLeafPaths([root]).map((path) => {
      const schemaPath = path.map(({ element }) => element);
      const element = schemaPath[schemaPath.length - 1];
      const pageData = loadLevelWriter().encodeNestedValues(path, values);
      const leafValues = pageData.values;
      if (element.type === 'INT64')
        pageData.values = leafValues.map((value) => (typeof value === 'number' ? BigInt(value) : value));
      if (element.converted_type === 'UTF8') pageData.values = packStrings(leafValues);
      // Dictionary encoding would convert -0 to 0, and a reader that filters by min/max statistics would miss a NaN.
      const hasNegativeZeroOrNaN =
        element.type === 'DOUBLE' && leafValues.some((value) => Object.is(value, -0) || Number.isNaN(value));
      const column = {
        columnName: shape.name,
        element,
        schemaPath,
        codec: 'SNAPPY',
        compressors: { SNAPPY: compressSnappy },
        stats: !hasNegativeZeroOrNaN,
        encoding: hasNegativeZeroOrNaN ? 'PLAIN' : undefined,
        pageSize: PAGE_BYTES,
        columnIndex: false,
        offsetIndex: false,
      };
      return dropLongBounds(loadColumnWriter().writeColumn({ writer, column, pageData }).chunk);
    });
  }

  private validateAndSetValue(row: number, value: unknown): void {
    const { shape } = this;
    const copy = this.copyValue(value, shape, shape.name, 0);
    if (this.values.length === 0 && isFlatKind(shape.kind)) {
      this.flatValues ??= new FlatValues(shape.kind);
      if (shape.kind === 'number') this.flatValues.kind = 'number';
      if (this.flatValues.addValue(row, value)) return;
      this.values = this.flatValues.toArray(row);
      this.flatValues = undefined;
    }
    const { values } = this;
    while (values.length < row) values.push(null);
    values.push(copy);
  }

  private copyValue(value: unknown, shape: Shape, fieldPath: string, depth: number): unknown {
    if (value === null || value === undefined) return null;
    const kind = getValueKind(value);
    if (!kind) throw createUnsupportedValueError(value, fieldPath);
    if (kind !== shape.kind && !(kind === 'integer' && shape.kind === 'number'))
      widenShape(shape, kind, fieldPath, value);
    if (typeof value === 'string') this.estimatedBytes += STRING_OVERHEAD_BYTES + value.length;
    if (typeof value !== 'object') return value;
    if (value instanceof Date) return value.getTime();
    this.estimatedBytes += OBJECT_OVERHEAD_BYTES;
    if (value instanceof Uint8Array) {
      this.estimatedBytes += value.length;
      return new Uint8Array(value);
    }
    if (depth === MAX_DEPTH)
      throw createWriteError(
        fieldPath,
        `the value is nested more than ${MAX_DEPTH} levels deep`,
        'Flatten the value, or write it as a JSON string.',
      );
    if (kind === 'array') {
      const items = value as ArrayLike<unknown>;
      const element = getOrCreateChild(shape, 'element', fieldPath);
      this.estimatedBytes += 16 * items.length;
      return Array.from(items, (item) => this.copyValue(item, element, fieldPath, depth + 1));
    }
    // A null prototype prevents a missing field such as `constructor` from resolving to an inherited property.
    const fields = Object.create(null);
    for (const [name, field] of Object.entries(value))
      if (field !== undefined)
        fields[name] = this.copyValue(
          field,
          getOrCreateChild(shape, name, fieldPath),
          joinFieldPath(fieldPath, name),
          depth + 1,
        );
    this.estimatedBytes += 32 * shape.children.length;
    return fields;
  }
}
