/** Lazy loaders for the hyparquet modules, so that a job without Parquet does not load them. */
import { createRequire } from 'node:module';
import type { ColumnChunk, FileMetaData, PageHeader, SchemaTree } from 'hyparquet';
import type { ByteWriter } from 'hyparquet-writer';

function createLazyLoader<T>(name: string): () => T {
  let loaded: T | undefined;
  return () => {
    loaded ??= createRequire(import.meta.url)(name) as T;
    return loaded;
  };
}

export const loadMetadataReader =
  createLazyLoader<typeof import('hyparquet/src/metadata.js')>('hyparquet/src/metadata.js');
export const loadHeaderReader = createLazyLoader<typeof import('hyparquet/src/column.js')>('hyparquet/src/column.js');
export const loadPageReader = createLazyLoader<typeof import('hyparquet/src/datapage.js')>('hyparquet/src/datapage.js');
export const loadConverters = createLazyLoader<typeof import('hyparquet/src/convert.js')>('hyparquet/src/convert.js');
export const loadDecompressors = createLazyLoader<typeof import('hyparquet-compressors')>('hyparquet-compressors');

export const loadByteWriter = createLazyLoader<typeof import('hyparquet-writer/src/bytewriter.js')>(
  'hyparquet-writer/src/bytewriter.js',
);
// Declared here because the types of hyparquet-writer refer to its own copy of hyparquet.
export const loadColumnWriter = createLazyLoader<{
  writeColumn(options: { writer: ByteWriter; column: object; pageData: object }): { chunk: ColumnChunk };
}>('hyparquet-writer/src/column.js');
export const loadLevelWriter = createLazyLoader<{
  encodeNestedValues(path: SchemaTree[], rows: unknown[]): { values: unknown[] };
}>('hyparquet-writer/src/dremel.js');
export const loadMetadataWriter = createLazyLoader<{ writeMetadata(writer: ByteWriter, metadata: FileMetaData): void }>(
  'hyparquet-writer/src/metadata.js',
);
export const loadPageWriter = createLazyLoader<{
  writePageHeader(writer: ByteWriter, header: Partial<PageHeader>): void;
}>('hyparquet-writer/src/datapage.js');
export const loadSnappy = createLazyLoader<typeof import('snappy')>('snappy');
