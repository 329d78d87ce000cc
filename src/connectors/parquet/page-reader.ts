/** Decodes a column chunk one page at a time, so that memory usage depends on page size and not row group size. */

import { brotliDecompressSync, gunzipSync, zstdDecompressSync } from 'node:zlib';
import type { ColumnMetaData, Compressors, PageHeader, SchemaTree } from 'hyparquet';
import { computeCrc32 } from '../../base/codecs.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import { formatBytes, KB, MB } from '../../base/settings/units.ts';
import type { OpenFile } from '../../files/file-system.ts';
import { createDataReader, type DataPage, type Dictionary, decodeDataPage, decodeDictionary } from './data-page.ts';
import { loadDecompressors, loadHeaderReader, loadPageReader } from './library.ts';
import { decompressSnappy } from './snappy.ts';
import type { Conversion } from './values.ts';

const MAX_PAGE_BYTES = 128 * MB;
const MAX_PAGE_VALUES = 2 ** 24;
const READ_AHEAD_BYTES = 256 * KB;
/** Read sizes to try for a page header, which may be large because its statistics contain the min and max values. */
const HEADER_BYTES = [KB, 64 * KB, 16 * MB];

function getDecompressors(codec: string): Compressors {
  if (codec === 'SNAPPY') return { SNAPPY: decompressSnappy };
  if (codec === 'LZO') {
    throw new MillraceError('BAD_INPUT', 'LZO compression is not supported.', {
      hint: 'Export the file with Snappy, zstd, gzip, Brotli or LZ4.',
    });
  }
  return {
    // LZ4_RAW, and the LZ4 codec with its Hadoop framing.
    ...loadDecompressors().compressors,
    GZIP: (bytes, length) => gunzipSync(bytes, { maxOutputLength: length + 1 }),
    BROTLI: (bytes, length) => brotliDecompressSync(bytes, { maxOutputLength: length + 1 }),
    ZSTD: (bytes, length) => zstdDecompressSync(bytes, { maxOutputLength: length + 1 }),
  };
}

export const getChunkOffset = (chunk: ColumnMetaData): number => {
  const { dictionary_page_offset: dictionaryOffset, data_page_offset: dataOffset } = chunk;
  return Number(dictionaryOffset && (dictionaryOffset < dataOffset || !dataOffset) ? dictionaryOffset : dataOffset);
};

export class PageReader {
  private offset: number;
  private readonly endOffset: number;
  private remainingValues: number;
  private readAheadBuffer: Uint8Array = new Uint8Array(0);
  private dictionary: Dictionary | undefined;

  /** `path` lists the schema nodes from the root to the leaf. */
  constructor(
    private readonly file: OpenFile,
    private readonly chunk: ColumnMetaData,
    private readonly path: SchemaTree[],
    private readonly conversion: Conversion,
  ) {
    this.offset = getChunkOffset(chunk);
    this.endOffset = Math.min(file.size, this.offset + Number(chunk.total_compressed_size));
    this.remainingValues = Number(chunk.num_values);
  }

  get isDone(): boolean {
    return this.remainingValues <= 0;
  }

  async readPage(): Promise<DataPage> {
    for (;;) {
      if (this.isDone || this.offset >= this.endOffset)
        throw new Error(
          `the column chunk has ${Number(this.chunk.num_values) - this.remainingValues} values, too few for the rows of its row group`,
        );
      const header = await this.readHeader();
      const bytes = (await this.peekBytes(header.compressed_page_size)).subarray(0, header.compressed_page_size);
      if (bytes.length < header.compressed_page_size)
        throw new Error(`a page of ${header.compressed_page_size} bytes extends past the end of the column chunk`);
      if (header.crc !== undefined && computeCrc32(bytes) !== header.crc >>> 0)
        throw new Error(
          `a page does not match its checksum (CRC-32 ${computeCrc32(bytes)}, expected ${header.crc >>> 0})`,
        );
      this.skipBytes(bytes.length);
      const page = this.decodePage(header, bytes);
      if (!page) continue;
      this.remainingValues -= page.valueCount;
      return page;
    }
  }

  private async peekBytes(length: number): Promise<Uint8Array> {
    const bufferedBytes = this.readAheadBuffer.length;
    const targetBytes = Math.min(length + READ_AHEAD_BYTES, this.endOffset - this.offset);
    if (bufferedBytes < Math.min(length, targetBytes)) {
      const bytes = Buffer.allocUnsafeSlow(targetBytes);
      bytes.set(this.readAheadBuffer);
      await this.file.read(bytes, bufferedBytes, targetBytes - bufferedBytes, this.offset + bufferedBytes);
      this.readAheadBuffer = bytes;
    }
    return this.readAheadBuffer;
  }

  private skipBytes(length: number): void {
    this.offset += length;
    this.readAheadBuffer = this.readAheadBuffer.subarray(length);
  }

  private async readHeader(attempt = 0): Promise<PageHeader> {
    const reader = createDataReader(await this.peekBytes(HEADER_BYTES[attempt]));
    let header: PageHeader;
    try {
      header = loadHeaderReader().parquetHeader(reader);
    } catch (error) {
      if (attempt + 1 === HEADER_BYTES.length) throw error;
      return this.readHeader(attempt + 1);
    }
    this.skipBytes(reader.offset);
    const sizes = [header.compressed_page_size, header.uncompressed_page_size];
    const valueCount = (header.data_page_header ?? header.data_page_header_v2 ?? header.dictionary_page_header)
      ?.num_values;
    if (!header.type || ![...sizes, valueCount ?? 0].every((size) => size >= 0))
      throw new Error(
        `a page header is invalid (type=${header.type}, compressed_page_size=${sizes[0]}, uncompressed_page_size=${sizes[1]}, num_values=${valueCount})`,
      );
    if (Math.max(...sizes) > MAX_PAGE_BYTES || (valueCount ?? 0) > MAX_PAGE_VALUES) {
      const limits = `${formatBytes(MAX_PAGE_BYTES)} or ${MAX_PAGE_VALUES} values`;
      throw new MillraceError(
        'RECORD_TOO_LARGE',
        `a page of ${formatBytes(Math.max(...sizes))} and ${valueCount ?? 0} values exceeds the limit of ${limits}.`,
        {
          hint: 'Export the file with smaller pages or row groups.',
        },
      );
    }
    return header;
  }

  private decodePage(header: PageHeader, bytes: Uint8Array): DataPage | undefined {
    const { path, conversion, dictionary, chunk } = this;
    const decompressors = chunk.codec === 'UNCOMPRESSED' ? undefined : getDecompressors(chunk.codec);
    const decompress = (compressed: Uint8Array, length: number) =>
      loadPageReader().decompressPage(compressed, length, chunk.codec, decompressors);
    if (header.data_page_header || header.data_page_header_v2)
      return decodeDataPage(header, bytes, { path, conversion, dictionary, decompress });
    if (header.dictionary_page_header) {
      const { num_values: valueCount } = header.dictionary_page_header;
      const body = decompress(bytes, header.uncompressed_page_size);
      this.dictionary = decodeDictionary(body, valueCount, path[path.length - 1].element, conversion);
    }
    return undefined;
  }
}
