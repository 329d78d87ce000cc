/** Reads a zip archive through its central directory, the only authoritative list of entries and checksums. */
import { MillraceError } from '../../base/errors/errors.ts';
import { formatBytes, KB, MB } from '../../base/settings/units.ts';
import { type OpenFile, readSlice } from '../../files/file-system.ts';
import { type ByteSource, readFileBytes } from '../text/byte-window.ts';
import { createCorruptFileError, decompressStream, loadZlib } from './decompress.ts';

export interface ZipEntry {
  name: string;
  isEncrypted: boolean;
  method: number;
  checksum: number;
  size: number;
  compressedSize: number;
  offset: number;
}

const END_SIGNATURE = Buffer.from('PK\x05\x06');
const ZIP64_LOCATOR_SIGNATURE = 0x07064b50;
const ENTRY_SIGNATURE = 0x02014b50;
/** A 32-bit field set to this sentinel stores its actual value in the ZIP64 extra field. */
const ZIP64_SENTINEL = 0xffffffff;
const MAX_DIRECTORY_BYTES = 64 * MB;
const [STORED, DEFLATED] = [0, 8];

const readUint64 = (bytes: Buffer, offset: number) => Number(bytes.readBigUInt64LE(offset));

async function readCentralDirectory(file: OpenFile): Promise<Buffer> {
  const tail = await readSlice(file, Math.max(0, file.size - 65 * KB), 65 * KB);
  const endRecordOffset = tail.lastIndexOf(END_SIGNATURE, -22);
  if (endRecordOffset < 0)
    throw createCorruptFileError(file.path, 'zip', 'the end of central directory record is missing');
  let [size, offset] = [tail.readUInt32LE(endRecordOffset + 12), tail.readUInt32LE(endRecordOffset + 16)];
  if (endRecordOffset >= 20 && tail.readUInt32LE(endRecordOffset - 20) === ZIP64_LOCATOR_SIGNATURE) {
    const record = await readSlice(file, readUint64(tail, endRecordOffset - 12), 56);
    [size, offset] = [readUint64(record, 40), readUint64(record, 48)];
  }
  if (offset + size > file.size) throw new RangeError();
  if (size <= MAX_DIRECTORY_BYTES) return readSlice(file, offset, size);
  throw new MillraceError(
    'BAD_INPUT',
    `${file.path} has a central directory of ${formatBytes(size)}, which exceeds the limit of ${formatBytes(MAX_DIRECTORY_BYTES)}.`,
    {
      hint: 'Extract the archive, and read the directory.',
    },
  );
}

function* parseEntries(directory: Buffer): Generator<ZipEntry> {
  for (let entryOffset = 0; entryOffset < directory.length;) {
    if (directory.readUInt32LE(entryOffset) !== ENTRY_SIGNATURE) throw new RangeError();
    const nameEnd = entryOffset + 46 + directory.readUInt16LE(entryOffset + 28);
    const extraEnd = nameEnd + directory.readUInt16LE(entryOffset + 30);
    let extraOffset = nameEnd;
    while (extraOffset < extraEnd && directory.readUInt16LE(extraOffset) !== 1)
      extraOffset += 4 + directory.readUInt16LE(extraOffset + 2);
    let zip64FieldCount = 0;
    const [size, compressedSize, offset] = [24, 20, 42]
      .map((fieldOffset) => directory.readUInt32LE(entryOffset + fieldOffset))
      .map((value) =>
        value === ZIP64_SENTINEL ? readUint64(directory, extraOffset + 4 + 8 * zip64FieldCount++) : value,
      );
    yield {
      name: directory.toString('utf8', entryOffset + 46, nameEnd),
      isEncrypted: (directory[entryOffset + 8] & 1) === 1,
      method: directory.readUInt16LE(entryOffset + 10),
      checksum: directory.readUInt32LE(entryOffset + 16),
      size,
      compressedSize,
      offset,
    };
    entryOffset = extraEnd + directory.readUInt16LE(entryOffset + 32);
  }
}

/** Returns the data entries in archive order, excluding directories and hidden files. */
export async function listZipEntries(file: OpenFile): Promise<ZipEntry[]> {
  let entries: ZipEntry[];
  try {
    entries = [...parseEntries(await readCentralDirectory(file))];
  } catch (error) {
    throw error instanceof RangeError
      ? createCorruptFileError(file.path, 'zip', 'the central directory is malformed')
      : error;
  }
  if (entries.some(({ name }) => name === '[Content_Types].xml' || name === 'content.xml')) {
    throw new MillraceError('BAD_INPUT', `${file.path} is a spreadsheet or another office document, not text.`, {
      hint: 'Export the sheet as CSV, and read that file.',
    });
  }
  // As in a directory, names that start with a dot or an underscore are metadata, such as __MACOSX.
  const dataEntries = entries.filter(({ name }) => !/[/\\]$|(^|[/\\])(_|\.(?!\.?[/\\]))/.test(name));
  if (dataEntries.length > 0) return dataEntries;
  throw new MillraceError('BAD_INPUT', `${file.path} contains no data files (entry count: ${entries.length}).`, {
    hint: 'Check the archive. Names that start with a dot or an underscore are skipped.',
  });
}

export async function* readEntryBytes(file: OpenFile, entry: ZipEntry, name: string): ByteSource {
  if (entry.isEncrypted || (entry.method !== STORED && entry.method !== DEFLATED)) {
    const cause = entry.isEncrypted
      ? 'is encrypted'
      : `uses zip compression method ${entry.method}, expected ${STORED} (stored) or ${DEFLATED} (deflate)`;
    throw new MillraceError('BAD_INPUT', `${name} ${cause}.`, { hint: 'Extract the archive, and read the directory.' });
  }
  const header = await readSlice(file, entry.offset, 30);
  const dataOffset =
    header.length < 30 ? Infinity : entry.offset + 30 + header.readUInt16LE(26) + header.readUInt16LE(28);
  if (dataOffset + entry.compressedSize > file.size)
    throw createCorruptFileError(name, 'zip', `the entry extends past the end of the ${file.size}-byte archive`);
  const compressed = readFileBytes(file, dataOffset, dataOffset + entry.compressedSize);
  const { crc32 } = loadZlib();
  let [checksum, size] = [0, 0];
  for await (const bytes of entry.method === STORED ? compressed : decompressStream(compressed, name, 'zip')) {
    checksum = crc32(bytes, checksum);
    size += bytes.length;
    yield bytes;
  }
  if (checksum !== entry.checksum || size !== entry.size)
    throw createCorruptFileError(
      name,
      'zip',
      `checksum or size mismatch (CRC-32 ${checksum} and ${size} bytes, expected ${entry.checksum} and ${entry.size} bytes)`,
    );
}
