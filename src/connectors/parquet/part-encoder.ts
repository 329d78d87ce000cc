/** Encodes a task's records as row groups. A large part whose groups all have one shape is a complete Parquet file. */
import { deserialize, serialize } from 'node:v8';
import type { ColumnChunk, ColumnMetaData, RowGroup } from 'hyparquet';
import type { ByteWriter } from 'hyparquet-writer';
import { inspectValue } from '../../base/errors/errors.ts';
import { MB } from '../../base/settings/units.ts';
import { type OpenFile, readSlice } from '../../files/file-system.ts';
import type { PartEncoder } from '../file-sink/sink-format.ts';
import { ColumnBuffer, isPlainObject } from './column-buffer.ts';
import { MAGIC } from './footer.ts';
import { loadByteWriter, loadMetadataWriter } from './library.ts';
import {
  createSchema,
  createShape,
  createWriteError,
  getFields,
  getOrCreateChild,
  isSameShape,
  type Shape,
} from './shape.ts';

const MAX_GROUP_ROWS = 2 ** 17;
const MAX_GROUP_BYTES = 16 * MB;
/** Estimated memory usage of an empty column's buffer and shape. */
const COLUMN_OVERHEAD_BYTES = 1024;
/** Smaller parts store their row group list on disk, because the lists of many parts could exhaust memory. */
const MIN_COMPLETE_FILE_BYTES = MB;

/** A row group in a part. Each column keeps the shape that it had when it was encoded. */
export interface StagedGroup {
  rowCount: number;
  columns: { shape: Shape; chunks: ColumnChunk[] }[];
}

export interface ParquetLayout {
  shape: Shape;
  /** Offset of the serialized row group list at the end of the part, or the list itself for a complete Parquet file. */
  groups: number | { base64: string };
}

export const isCompleteFile = ({ groups }: ParquetLayout): boolean => typeof groups !== 'number';

export async function readStagedGroups(file: OpenFile, { groups }: ParquetLayout): Promise<StagedGroup[]> {
  return deserialize(
    typeof groups === 'number'
      ? await readSlice(file, groups, file.size - groups)
      : Buffer.from(groups.base64, 'base64'),
  );
}

/** Creates a writer that starts at file offset `offset`. At offset 0, the magic number is written first. */
export function createByteWriter(offset: number): ByteWriter {
  const writer = new (loadByteWriter().ByteWriter)();
  if (offset === 0) writer.appendBytes(Buffer.from(MAGIC));
  else writer.offset = offset;
  return writer;
}

export function createRowGroup(rowCount: number, columns: ColumnChunk[]): RowGroup {
  const sumSizes = (sizeField: 'total_compressed_size' | 'total_uncompressed_size') =>
    columns.reduce((sum, chunk) => sum + (chunk.meta_data as ColumnMetaData)[sizeField], 0n);
  return {
    columns,
    num_rows: BigInt(rowCount),
    total_byte_size: sumSizes('total_uncompressed_size'),
    total_compressed_size: sumSizes('total_compressed_size'),
  };
}

export function writeFooter(writer: ByteWriter, shape: Shape, groups: RowGroup[]): void {
  loadMetadataWriter().writeMetadata(writer, {
    version: 2,
    created_by: 'millrace',
    schema: createSchema(getFields(shape)),
    num_rows: groups.reduce((sum, group) => sum + group.num_rows, 0n),
    row_groups: groups,
    metadata_length: 0,
  });
  writer.appendBytes(Buffer.from(MAGIC));
}

export class ParquetEncoder implements PartEncoder<ParquetLayout> {
  private readonly shape = createShape('');
  private readonly columns = new Map<string, ColumnBuffer>();
  /** The columns of the previous record in field order. Avoids map lookups, because most records share the order. */
  private readonly recentColumns: ColumnBuffer[] = [];
  /** Serialized immediately, because shapes are widened in place and a min/max value may retain its column's buffer. */
  private readonly serializedGroups: Buffer[] = [];
  private firstShape: Shape | undefined;
  private rowCount = 0;
  private valueBytes = 0;
  private offset = 0;

  get bufferedBytes(): number {
    return this.groupBytes + COLUMN_OVERHEAD_BYTES * this.columns.size;
  }

  write(records: unknown[]): Uint8Array | undefined {
    let writer: ByteWriter | undefined;
    for (const record of records) {
      this.addRecord(record);
      if (this.rowCount < MAX_GROUP_ROWS && this.groupBytes < MAX_GROUP_BYTES) continue;
      writer ??= createByteWriter(this.offset);
      this.flushRowGroup(writer);
    }
    return writer?.getBytes();
  }

  finish(): { bytes: Uint8Array; layout: ParquetLayout } {
    const writer = createByteWriter(this.offset);
    if (this.rowCount > 0) this.flushRowGroup(writer);
    const { shape } = this;
    const groups = this.serializedGroups.map((group): StagedGroup => deserialize(group));
    const { offset } = writer;
    if (offset < MIN_COMPLETE_FILE_BYTES || !isSameShape(this.firstShape ?? shape, shape)) {
      writer.appendBytes(serialize(groups));
      return { bytes: writer.getBytes(), layout: { shape, groups: offset } };
    }
    const rowGroups = groups.map(({ rowCount, columns }) =>
      createRowGroup(
        rowCount,
        columns.flatMap(({ chunks }) => chunks),
      ),
    );
    writeFooter(writer, shape, rowGroups);
    return { bytes: writer.getBytes(), layout: { shape, groups: { base64: serialize(groups).toString('base64') } } };
  }

  private get groupBytes(): number {
    return this.valueBytes + 8 * this.rowCount * this.columns.size;
  }

  private addRecord(record: unknown): void {
    if (!isPlainObject(record))
      throw createWriteError(
        '',
        `${inspectValue(record)} is not a plain object`,
        'Map each record to an object whose fields are the columns, such as { value }.',
      );
    this.shape.kind = 'object';
    let columnIndex = 0;
    for (const name in record) {
      const value = record[name];
      if (value === undefined) continue;
      if (this.recentColumns[columnIndex]?.shape.name !== name)
        this.recentColumns[columnIndex] = this.getOrCreateColumn(name);
      const column = this.recentColumns[columnIndex++];
      this.valueBytes -= column.estimatedBytes;
      column.setValue(this.rowCount, value);
      this.valueBytes += column.estimatedBytes;
    }
    this.rowCount++;
  }

  private getOrCreateColumn(name: string): ColumnBuffer {
    const column = this.columns.get(name) ?? new ColumnBuffer(getOrCreateChild(this.shape, name, ''));
    this.columns.set(name, column);
    return column;
  }

  private flushRowGroup(writer: ByteWriter): void {
    const { rowCount } = this;
    const columns = [...this.columns.values()].map((column) => ({
      shape: column.shape,
      chunks: column.encodeChunks(writer, rowCount),
    }));
    this.serializedGroups.push(serialize({ rowCount, columns } satisfies StagedGroup));
    this.firstShape ??= structuredClone(this.shape);
    this.rowCount = 0;
    this.valueBytes = 0;
    this.offset = writer.offset;
  }
}
