/** Opens a file or stream as a sequence of decompressed UTF-8 inputs, one per archive entry. */
import { MillraceError } from '../../base/errors/errors.ts';
import type { OpenFile } from '../../files/file-system.ts';
import { decompressStream } from '../compression/decompress.ts';
import { listZipEntries, readEntryBytes } from '../compression/zip-entries.ts';
import { type ByteSource, readFileBytes } from './byte-window.ts';

export interface TextInput {
  name: string;
  source: ByteSource;
  /** The length of the byte-order mark that `source` starts with. */
  start: number;
  /** Set if `source` yields the file's raw bytes, so that the input is seekable. */
  file?: OpenFile;
  /** Whether the source may stall indefinitely. Records received before a stall must be emitted without delay. */
  isLive?: boolean;
}

export type ContentType = 'gzip' | 'zstd' | 'zip' | 'utf-8' | 'utf-16le' | 'utf-16be';

/** Magic numbers in hex. A dot matches any hex digit. */
const SIGNATURES: [signature: string, contentType: ContentType][] = [
  ['1f8b', 'gzip'],
  ['28b52ffd', 'zstd'],
  ['5.2a4d18', 'zstd'],
  ['504b0304', 'zip'],
  ['504b0506', 'zip'],
  ['efbbbf', 'utf-8'],
  ['fffe', 'utf-16le'],
  ['feff', 'utf-16be'],
];
const EXTENSIONS: [RegExp, ContentType][] = [
  [/\.gz$/i, 'gzip'],
  [/\.zst$/i, 'zstd'],
  [/\.zip$/i, 'zip'],
];
const RECOMPRESS_HINT = 'Decompress the file, or recompress it with gzip or zstd.';
/** Each pattern matches the file's first bytes, in hex. */
const UNSUPPORTED_FORMATS: [start: RegExp, description: string, hint: string][] = [
  [/^5041523115/, 'a Parquet file', 'Read the file with readParquet.'],
  [/^d0cf11e0a1b11ae1/, 'an Office file, such as .xls', 'Save the sheet as CSV.'],
  [/^425a683.314159265359/, 'compressed with bzip2', RECOMPRESS_HINT],
  [/^fd377a585a00/, 'compressed with xz', RECOMPRESS_HINT],
  [/^04224d18/, 'compressed with LZ4', RECOMPRESS_HINT],
  [/^377abcaf271c/, 'a 7z archive', RECOMPRESS_HINT],
  [/^.{198}00.{314}7573746172/, 'a tar archive', 'Extract the archive, and read the directory.'],
];
const MAX_ARCHIVE_DEPTH = 3;

export const getArchiveType = (name: string): ContentType | undefined =>
  EXTENSIONS.find(([pattern]) => pattern.test(name))?.[1];

const matchesSignature = (signature: string, hex: string) =>
  [...signature.slice(0, hex.length)].every((digit, i) => digit === '.' || digit === hex[i]);

/** Detects the type from the first bytes. Waits for more bytes only while `head` is a proper prefix of a signature. */
async function detectContentType(
  source: ByteSource,
): Promise<{ head: Buffer; contentType?: ContentType; source: ByteSource }> {
  let head: Buffer = Buffer.allocUnsafe(0);
  let match: (typeof SIGNATURES)[number] | undefined;
  for (let next = await source.next(); !next.done; next = await source.next()) {
    head = head.length === 0 ? next.value : Buffer.concat([head, next.value]);
    const hex = head.toString('hex', 0, 4);
    const candidates = SIGNATURES.filter(([signature]) => matchesSignature(signature, hex));
    match = candidates.find(([signature]) => signature.length <= hex.length);
    if (match || candidates.length === 0) break;
    head = Buffer.from(head);
  }
  let isHeadPending = head.length > 0;
  const replaySource: ByteSource = {
    [Symbol.asyncIterator]: () => replaySource,
    next() {
      if (!isHeadPending) return source.next();
      isHeadPending = false;
      return Promise.resolve({ value: head });
    },
    return: async () => (await source.return?.()) ?? { done: true, value: undefined },
  };
  return { head, contentType: match?.[1], source: replaySource };
}

async function* transcodeToUtf8(source: ByteSource, name: string, encoding: string): ByteSource {
  const decoder = new TextDecoder(encoding, { fatal: true });
  let offset = 0;
  const decodeBytes = (bytes?: Buffer) => {
    try {
      return Buffer.from(decoder.decode(bytes, { stream: bytes !== undefined }));
    } catch {
      const location = bytes ? `between bytes ${offset} and ${offset + bytes.length}` : 'at its end';
      throw new MillraceError('BAD_INPUT', `${name} is not valid ${encoding} ${location}.`, {
        hint: 'Specify the correct encoding with the encoding option, or save the file again as UTF-8.',
      });
    }
  };
  for await (const bytes of source) {
    const text = decodeBytes(bytes);
    offset += bytes.length;
    if (text.length > 0) yield text;
  }
  const finalBytes = decodeBytes();
  if (finalBytes.length > 0) yield finalBytes;
}

/** Throws for known binary formats, which would otherwise cause a misleading encoding error or garbled records. */
function assertSupportedFormat(name: string, head: Buffer): void {
  const hex = head.toString('hex', 0, 262);
  const [, description, hint] = UNSUPPORTED_FORMATS.find(([signature]) => signature.test(hex)) ?? [];
  if (hint) throw new MillraceError('BAD_INPUT', `${name} is ${description}.`, { hint });
}

/** Throws for UTF-16 without a byte-order mark, which can be valid UTF-8 and would yield lines with NUL bytes. */
function assertNotBinary(name: string, head: Buffer): void {
  if ((head[0] === 0 && head[2] === 0) || (head[1] === 0 && head[3] === 0)) {
    throw new MillraceError('BAD_INPUT', `${name} starts with NUL bytes, so it is not UTF-8 text.`, {
      hint: "If the input is UTF-16, pass encoding: 'utf-16le' or 'utf-16be'.",
    });
  }
}

/** A byte-order mark overrides `encoding`, as in a browser. */
export async function* openTexts(
  raw: Omit<TextInput, 'start'>,
  encoding = 'utf-8',
  depth = 0,
): AsyncGenerator<TextInput> {
  const { name, file, isLive } = raw;
  try {
    const { head, source, contentType: detectedType } = await detectContentType(raw.source);
    if (!detectedType) assertSupportedFormat(name, head);
    // Fall back to the file extension, so that an archive truncated to 0 bytes is not read as an empty text file.
    const contentType = detectedType ?? (file && getArchiveType(name));
    if (depth > MAX_ARCHIVE_DEPTH || (contentType === 'zip' && !file)) {
      const cause =
        depth > MAX_ARCHIVE_DEPTH
          ? `has more than ${MAX_ARCHIVE_DEPTH} nested levels of compression`
          : 'contains a zip archive, which cannot be read as a stream';
      throw new MillraceError('BAD_INPUT', `${name} ${cause}.`, {
        hint: 'Save the archive to a file or extract it, and read the result.',
      });
    }
    if (contentType === 'zip' && file) {
      for (const entry of await listZipEntries(file)) {
        const path = `${name}/${entry.name}`;
        yield* openTexts({ name: path, source: readEntryBytes(file, entry, path) }, encoding, depth + 1);
      }
    } else if (contentType === 'gzip' || contentType === 'zstd') {
      yield* openTexts({ name, source: decompressStream(source, name, contentType), isLive }, encoding, depth + 1);
    } else if ((contentType ?? encoding) === 'utf-8') {
      assertNotBinary(name, head);
      yield { ...raw, source, start: contentType ? 3 : 0 };
    } else {
      const decoded = await detectContentType(transcodeToUtf8(source, name, contentType ?? encoding));
      assertNotBinary(name, decoded.head);
      yield { name, source: decoded.source, start: 0, isLive };
    }
  } finally {
    // Not awaited: a live source may be blocked on a read indefinitely.
    raw.source.return?.().catch(() => {});
  }
}

export const openFileTexts = (file: OpenFile, encoding?: string): AsyncGenerator<TextInput> =>
  openTexts({ name: file.path, source: readFileBytes(file), file }, encoding);
