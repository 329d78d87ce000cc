/** Reads a Parquet file's footer, and diagnoses a missing footer. */
import type { FileMetaData } from 'hyparquet';
import { getErrorMessage, isMillraceError, MillraceError } from '../../base/errors/errors.ts';
import { formatBytes, MB } from '../../base/settings/units.ts';
import { type OpenFile, readSlice } from '../../files/file-system.ts';
import { loadMetadataReader } from './library.ts';

export const MAGIC = 'PAR1';
const TAIL_BYTES = 8;
const MAX_FOOTER_BYTES = 64 * MB;

/** Converts an error thrown while decoding `location` to a user-facing `MillraceError`. */
export const toCorruptionError = (location: string, error: unknown): MillraceError =>
  isMillraceError(error)
    ? error
    : new MillraceError('BAD_INPUT', `${location} is corrupt: ${getErrorMessage(error)}.`, {
        hint: 'Copy or export the file again.',
      });

async function explainMissingFooter(file: OpenFile): Promise<[cause: string, hint: string]> {
  const magic = (await readSlice(file, 0, MAGIC.length)).toString('latin1');
  if (magic === 'PARE') return ['is encrypted', 'Export the file again without encryption.'];
  if (magic === MAGIC || file.size === 0)
    return [
      `is truncated at ${file.size} bytes: the Parquet footer is missing`,
      'Wait until the file is completely written, or copy it again.',
    ];
  return [
    'is not a Parquet file',
    'If the file is an archive, extract it. For text, use readCsv, readNdjson or readLines.',
  ];
}

export async function readFooter(file: OpenFile): Promise<FileMetaData> {
  const tail = await readSlice(file, Math.max(0, file.size - TAIL_BYTES), TAIL_BYTES);
  if (tail.toString('latin1', 4) !== MAGIC) {
    const [cause, hint] = await explainMissingFooter(file);
    file.assertUnchanged();
    throw new MillraceError('BAD_INPUT', `${file.path} ${cause}.`, { hint });
  }
  try {
    const length = tail.readUInt32LE(0) + TAIL_BYTES;
    if (length > file.size)
      throw new Error(`the declared length of ${length} bytes exceeds the file size of ${file.size} bytes`);
    if (length > MAX_FOOTER_BYTES) {
      throw new MillraceError(
        'BAD_INPUT',
        `${file.path}: the footer of ${formatBytes(length)} exceeds the limit of ${formatBytes(MAX_FOOTER_BYTES)}.`,
        {
          hint: 'Export the data as several files, or with larger row groups.',
        },
      );
    }
    return loadMetadataReader().parquetMetadata(await readSlice(file, file.size - length, length), {
      geoparquet: false,
    });
  } catch (error) {
    throw toCorruptionError(`${file.path}: the footer`, error);
  } finally {
    file.assertUnchanged();
  }
}
