/** Streaming decompression, with memory use independent of the compression ratio. Throws on incomplete input. */
import { getErrorMessage, isMillraceError, MillraceError } from '../../base/errors/errors.ts';
import { KB, MB } from '../../base/settings/units.ts';
import type { ByteSource } from '../text/byte-window.ts';

const TRUNCATED_CAUSE = 'unexpected end of input';

export const createCorruptFileError = (name: string, kind: string, cause: string): MillraceError =>
  new MillraceError('BAD_INPUT', `${name} is a truncated or corrupt ${kind} file: ${cause}.`, {
    hint: 'Copy or download the file again after the process that writes it has finished.',
  });

export const loadZlib = () => process.getBuiltinModule('node:zlib');

const DECOMPRESSORS = { gzip: 'createGunzip', zip: 'createInflateRaw', zstd: 'createZstdDecompress' } as const;

/** The magic numbers of a zstd frame and of the 16 kinds of skippable frame. */
const ZSTD_MAGIC_NUMBERS = [
  [0x28, 0xb5, 0x2f, 0xfd],
  ...Array.from({ length: 16 }, (_, index) => [0x50 + index, 0x2a, 0x4d, 0x18]),
];

/**
 * zlib reports no error for input that is truncated inside a later frame's magic number. If `tail` could end that way,
 * this returns the magic number's next byte: the decoder consumes it unless the input ended at a frame boundary.
 */
function getNextMagicByte(tail: number[]): Buffer | undefined {
  for (const magic of ZSTD_MAGIC_NUMBERS)
    for (const length of [1, 2, 3])
      if (magic.slice(0, length).every((byte, index) => byte === tail.at(index - length)))
        return Buffer.of(magic[length]);
  return undefined;
}

/** Node decompresses on its thread pool, so the next chunk is produced while the caller parses the current chunk. */
export async function* decompressStream(
  source: ByteSource,
  name: string,
  kind: keyof typeof DECOMPRESSORS,
): ByteSource {
  const options = { chunkSize: 256 * KB, highWaterMark: MB };
  const stream = loadZlib()[DECOMPRESSORS[kind]](options);
  let isAborted = false;
  let dataBytes = 0;
  let onDrain = () => {};
  stream.on('drain', () => onDrain()).on('close', () => onDrain());

  async function writeInput(): Promise<void> {
    let offset = 0;
    let tail: number[] = [];
    for await (const bytes of source) {
      // zstd has no zero padding.
      const lastDataIndex = kind === 'zstd' ? bytes.length - 1 : bytes.findLastIndex((byte) => byte !== 0);
      if (lastDataIndex >= 0) dataBytes = offset + lastDataIndex + 1;
      offset += bytes.length;
      tail = [...tail, ...bytes.subarray(-3)].slice(-3);
      if (!stream.destroyed && !stream.write(Buffer.from(bytes)))
        await new Promise<void>((resolve) => (onDrain = resolve));
      if (isAborted) return;
    }
    stream.end(kind === 'zstd' ? getNextMagicByte(tail) : undefined);
  }

  const inputPromise = writeInput();
  let sourceError: unknown;
  inputPromise.catch((error) => {
    sourceError = error;
    stream.destroy(error);
  });
  try {
    yield* stream;
    await inputPromise;
    // zlib ignores whatever follows a zero byte after a gzip member, or an unknown magic number after a zstd frame.
    if (stream.bytesWritten < dataBytes)
      throw createCorruptFileError(name, kind, 'unexpected data after the compressed stream');
    if (kind === 'zstd' && stream.bytesWritten > dataBytes) throw createCorruptFileError(name, kind, TRUNCATED_CAUSE);
  } catch (error) {
    if (error === sourceError || isMillraceError(error)) throw error;
    const { code } = error as { code?: string };
    if (code === 'ZSTD_error_frameParameter_windowTooLarge') {
      throw new MillraceError(
        'BAD_INPUT',
        `${name} needs a zstd window of more than 128MB, the decompressor's limit.`,
        {
          hint: 'Recompress the file with zstd --long=27 or less.',
        },
      );
    }
    throw createCorruptFileError(name, kind, code === 'Z_BUF_ERROR' ? TRUNCATED_CAUSE : getErrorMessage(error));
  } finally {
    isAborted = true;
    stream.destroy();
  }
}
