/**
 * Assembles parts into Parquet files that share one schema. A column chunk that already has the final type is copied
 * unchanged. A chunk is re-encoded only if its type was widened later.
 */
import type { ColumnChunk, ColumnMetaData, RowGroup } from 'hyparquet';
import type { ByteWriter } from 'hyparquet-writer';
import { type OpenFile, readSlice } from '../../files/file-system.ts';
import { openFile } from '../../files/file-systems.ts';
import type { SinkFormat, StagedPart } from '../file-sink/sink-format.ts';
import { ColumnBuffer, createSchemaTree } from './column-buffer.ts';
import { GroupReader } from './group-reader.ts';
import { getChunkOffset } from './page-reader.ts';
import {
  createByteWriter,
  createRowGroup,
  isCompleteFile,
  ParquetEncoder,
  type ParquetLayout,
  readStagedGroups,
  type StagedGroup,
  writeFooter,
} from './part-encoder.ts';
import { assertNoEmptyObject, createShape, isSameShape, mergeShape, type Shape } from './shape.ts';

type StagedColumn = StagedGroup['columns'][number];

async function copyChunk(file: OpenFile, chunk: ColumnChunk, writer: ByteWriter): Promise<ColumnChunk> {
  const metadata = chunk.meta_data as ColumnMetaData;
  const shift = BigInt(writer.offset - getChunkOffset(metadata));
  writer.appendBytes(await readSlice(file, getChunkOffset(metadata), Number(metadata.total_compressed_size)));
  return {
    file_offset: chunk.file_offset + shift,
    meta_data: {
      ...metadata,
      data_page_offset: metadata.data_page_offset + shift,
      dictionary_page_offset: metadata.dictionary_page_offset && metadata.dictionary_page_offset + shift,
    },
  };
}

async function readStagedColumn(
  file: OpenFile,
  rowCount: number,
  { shape, chunks }: StagedColumn,
): Promise<ColumnBuffer> {
  const root = createSchemaTree([shape]);
  const location = { root, group: createRowGroup(rowCount, chunks), firstRow: 0 };
  const reader = new GroupReader<Record<string, unknown>>(file, location, [{ node: root.children[0] }]);
  const buffer = new ColumnBuffer(createShape(shape.name));
  let row = 0;
  while (reader.remainingRows > 0) for (const record of await reader.read()) buffer.setValue(row++, record[shape.name]);
  return buffer;
}

async function writeRowGroup(
  file: OpenFile,
  { rowCount, columns }: StagedGroup,
  shape: Shape,
  writer: ByteWriter,
): Promise<RowGroup> {
  const columnsByName = new Map(columns.map((column) => [column.shape.name, column]));
  const chunks: ColumnChunk[] = [];
  for (const targetShape of shape.children) {
    const staged = columnsByName.get(targetShape.name);
    if (staged && isSameShape(staged.shape, targetShape)) {
      for (const chunk of staged.chunks) chunks.push(await copyChunk(file, chunk, writer));
    } else {
      const buffer = staged ? await readStagedColumn(file, rowCount, staged) : new ColumnBuffer(targetShape);
      chunks.push(...buffer.encodeChunks(writer, rowCount, targetShape));
    }
  }
  return createRowGroup(rowCount, chunks);
}

async function* mergeParts(parts: StagedPart<ParquetLayout>[], shape: Shape): AsyncIterable<Uint8Array> {
  const groups: RowGroup[] = [];
  let writer = createByteWriter(0);
  for (const part of parts) {
    using file = openFile(part.file);
    for (const group of await readStagedGroups(file, part.layout)) {
      groups.push(await writeRowGroup(file, group, shape, writer));
      yield writer.getBytes();
      writer = createByteWriter(writer.offset);
    }
  }
  writeFooter(writer, shape, groups);
  yield writer.getBytes();
}

/** Caches the merged shape, because all files of a sink are assembled with the same `layouts` array. */
const sinkShapes = new WeakMap<ParquetLayout[], Shape>();

function getMergedShape(layouts: ParquetLayout[]): Shape {
  let shape = sinkShapes.get(layouts);
  if (!shape) {
    shape = createShape('');
    for (const layout of layouts) mergeShape(shape, layout.shape);
    assertNoEmptyObject(shape);
    sinkShapes.set(layouts, shape);
  }
  return shape;
}

export const parquetFormat: SinkFormat<ParquetLayout> = {
  name: 'writeParquet',
  extension: 'parquet',
  createEncoder: () => new ParquetEncoder(),
  mergeLayouts: (layouts) => ({ shape: getMergedShape(layouts), groups: 0 }),
  assembleParts(parts, layouts) {
    const shape = getMergedShape(layouts);
    const isReusable =
      parts.length === 1 && isCompleteFile(parts[0].layout) && isSameShape(parts[0].layout.shape, shape);
    return isReusable ? undefined : mergeParts(parts, shape);
  },
};
