/** Compresses output in independent blocks. Any concatenation of the blocks is a valid gzip or zstd file. */
import { loadCodec, toBuffer } from '../../base/codecs.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import { KB } from '../../base/settings/units.ts';

export type Compression = 'gz' | 'zst';

export interface BlockCodec {
  compress(raw: Uint8Array): Uint8Array;
  decompress(block: Uint8Array): Buffer;
}

/** Limits the input per block, because the zstd library has a small, fixed-size heap. */
const MAX_BLOCK_BYTES = 512 * KB;
/** The highest compression level that uses zlib's fast algorithm. */
const GZIP_LEVEL = 3;

export const getCompression = (path: string): Compression | undefined =>
  /\.(gz|zst)$/i.exec(path)?.[1].toLowerCase() as Compression | undefined;

export async function loadBlockCodec(compression: Compression): Promise<BlockCodec> {
  if (compression === 'gz') {
    const { gzipSync, gunzipSync } = await import('node:zlib');
    return { compress: (raw) => gzipSync(raw, { level: GZIP_LEVEL }), decompress: (block) => gunzipSync(block) };
  }
  const zstd = await loadCodec('ZSTD');
  const checkOutput = (output: Uint8Array | null, input: Uint8Array) => {
    if (output && output !== input) return toBuffer(output);
    throw new MillraceError('FILE_ERROR', `zstd failed on an output block of ${input.length} bytes.`, {
      hint: 'Use gzip instead: change the extension of the output path to .gz.',
    });
  };
  return {
    compress: (raw) => checkOutput(zstd.compress(raw), raw),
    decompress: (block) => checkOutput(zstd.decompress(block), block),
  };
}

export function compressBlocks(codec: BlockCodec, raw: Uint8Array): Uint8Array[] {
  return Array.from({ length: Math.ceil(raw.length / MAX_BLOCK_BYTES) }, (_, index) =>
    codec.compress(raw.subarray(index * MAX_BLOCK_BYTES, (index + 1) * MAX_BLOCK_BYTES)),
  );
}
