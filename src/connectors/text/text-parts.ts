/** Adapts text formats to `SinkFormat`. Each part is a complete file. Concatenated parts share a single header. */
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { KB } from '../../base/settings/units.ts';
import { readSlice } from '../../files/file-system.ts';
import { openFile, readBlocks } from '../../files/file-systems.ts';
import type { ShapedColumns } from '../../page/shape-code.ts';
import { type BlockCodec, type Compression, compressBlocks, loadBlockCodec } from '../compression/compress.ts';
import { isAligned, mergeColumns, realignRows } from '../csv/parts.ts';
import type { PartEncoder, SinkFormat, StagedPart } from '../file-sink/sink-format.ts';
import { type Table, TextBuffer, type TextEncoder } from './text-buffer.ts';

export interface TextSyntax {
  name: string;
  extension: string;
  createEncoder(): TextEncoder;
  /** Required if the encoder implements `getTable`. */
  encodeHeader?(columns: string[]): Uint8Array;
}

interface TextLayout {
  /** The header's stored size. When compressed, the header occupies separate blocks. */
  headerBytes: number;
  table?: Table;
  /** Sizes of the compressed blocks after the header, needed to decompress the rows for `realignRows`. */
  blocks?: number[];
}

const FLUSH_BYTES = 256 * KB;

class TextPartEncoder implements PartEncoder<TextLayout> {
  private readonly buffer = new TextBuffer();
  private readonly encoder: TextEncoder;
  private readonly blocks: number[] | undefined;
  private headerBytes = 0;

  constructor(
    private readonly syntax: TextSyntax,
    private readonly codec: BlockCodec | undefined,
  ) {
    this.encoder = syntax.createEncoder();
    this.blocks = codec && syntax.encodeHeader && [];
  }

  get bufferedBytes(): number {
    return this.buffer.bytes.length;
  }

  write(records: unknown[]): Uint8Array | undefined {
    this.encoder.write(records, this.buffer);
    return this.buffer.length >= FLUSH_BYTES ? this.takeBytes() : undefined;
  }

  writeColumns(columns: ShapedColumns): Uint8Array | undefined {
    return this.write(this.encoder.writeColumns?.(columns, this.buffer) ? [] : columns.code.decodeRows(columns));
  }

  finish(): { bytes: Uint8Array; layout: TextLayout } {
    const bytes = this.takeBytes();
    return { bytes, layout: { headerBytes: this.headerBytes, table: this.encoder.getTable?.(), blocks: this.blocks } };
  }

  private takeBytes(): Uint8Array {
    const blocks = encodeBlocks(this.buffer.takeBytes(), this.codec);
    for (const block of blocks) this.blocks?.push(block.length);
    if (this.headerBytes === 0 && this.syntax.encodeHeader) {
      blocks.unshift(
        Buffer.concat(encodeBlocks(this.syntax.encodeHeader(this.encoder.getTable?.().columns ?? []), this.codec)),
      );
      this.headerBytes = blocks[0].length;
    }
    return blocks.length === 1 ? blocks[0] : Buffer.concat(blocks);
  }
}

const encodeBlocks = (text: Uint8Array, codec: BlockCodec | undefined) =>
  codec ? compressBlocks(codec, text) : [text];

async function* decompressPart({ file, layout }: StagedPart<TextLayout>, codec: BlockCodec): AsyncIterable<Buffer> {
  using handle = openFile(file);
  let position = layout.headerBytes;
  for (const size of layout.blocks ?? []) {
    yield codec.decompress(await readSlice(handle, position, size));
    position += size;
  }
}

const mergeLayoutColumns = (layouts: TextLayout[]) => mergeColumns(layouts.flatMap(({ table }) => table ?? []));

export function createTextSinkFormat(syntax: TextSyntax, compression: Compression | undefined): SinkFormat<TextLayout> {
  let codec: BlockCodec | undefined;
  // `assembleParts` receives the same `layouts` array for every output file of a sink.
  const columnCache = new WeakMap<TextLayout[], string[]>();

  async function* concatParts(
    parts: StagedPart<TextLayout>[],
    columns: string[],
    hasHeader = true,
  ): AsyncIterable<Uint8Array> {
    if (parts.length > 0 && hasHeader && syntax.encodeHeader) yield* encodeBlocks(syntax.encodeHeader(columns), codec);
    // Write an empty compressed block, because a 0-byte file is not valid gzip or zstd.
    if (parts.length === 0 && codec) yield codec.compress(new Uint8Array());
    for (const part of parts) {
      const { table, headerBytes } = part.layout;
      if (!table || isAligned(table, columns)) yield* readBlocks(part.file, headerBytes);
      else {
        const text = codec ? decompressPart(part, codec) : readBlocks(part.file, headerBytes);
        for await (const rows of realignRows(text, table.columns, columns)) yield* encodeBlocks(rows, codec);
      }
    }
  }

  return {
    name: syntax.name,
    extension: syntax.extension,
    async loadDependencies() {
      codec ??= compression && (await loadBlockCodec(compression));
    },
    createEncoder: () => new TextPartEncoder(syntax, codec),
    assembleParts(parts, layouts) {
      const columns = columnCache.get(layouts) ?? mergeLayoutColumns(layouts);
      columnCache.set(layouts, columns);
      const isReady = parts.length === 1 && (!parts[0].layout.table || isAligned(parts[0].layout.table, columns));
      return isReady ? undefined : concatParts(parts, columns);
    },
    mergeLayouts: (layouts) => ({ headerBytes: 0, table: { columns: mergeLayoutColumns(layouts), isWhole: true } }),
    appendParts(parts, previousLayout, path) {
      const partColumns = mergeLayoutColumns(parts.map(({ layout }) => layout));
      if (!previousLayout) return concatParts(parts, partColumns);
      const columns = mergeLayoutColumns([previousLayout]);
      const newColumn = partColumns.find((name) => !columns.includes(name));
      if (newColumn === undefined) return concatParts(parts, columns, false);
      throw new MillraceError(
        'BAD_VALUE',
        `A record has the field ${inspectValue(newColumn)}, which the header of ${path} lacks: its columns are ${inspectValue(columns)}.`,
        {
          hint: 'Use the same fields in every record, or write to a directory, where each part has its own header.',
        },
      );
    },
  };
}
