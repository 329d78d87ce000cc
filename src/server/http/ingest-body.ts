/** Parses an ingest request body into record chunks. Validates every line first, so an invalid body stores nothing. */
import { isUtf8 } from 'node:buffer';
import type { IncomingMessage } from 'node:http';
import { promisify } from 'node:util';
import { gunzip } from 'node:zlib';
import { getErrorMessage, inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { formatBytes, formatCount } from '../../base/settings/units.ts';
import { CHUNK_BYTES, type RecordChunk } from '../../store/stream-store.ts';
import { INGEST_TIMEOUT_MS, MAX_INGEST_BODY_BYTES, MAX_INGEST_DEPTH } from './limits.ts';

const createTooLargeError = (sizeDescription: string) =>
  new MillraceError(
    'TOO_LARGE',
    `The request's body exceeds the limit of ${formatBytes(MAX_INGEST_BODY_BYTES)}: ${sizeDescription}.`,
    {
      hint: 'Send the records in several requests.',
    },
  );

const createInvalidLineError = (lineIndex: number, cause: string, hint: string) =>
  new MillraceError('BAD_USAGE', `Line ${lineIndex + 1} ${cause}. No records from the request were stored.`, { hint });

/** Calls `reserveBytes` per chunk, which may throw. After an error, drains the body so the response is delivered. */
function readRawBody(request: IncomingMessage, reserveBytes: (byteCount: number) => void): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    const chunks: Buffer[] = [];
    let receivedBytes = 0;
    const onData = (chunk: Buffer) => {
      try {
        receivedBytes += chunk.length;
        if (receivedBytes > MAX_INGEST_BODY_BYTES)
          throw createTooLargeError(`received at least ${formatCount(receivedBytes)} bytes`);
        reserveBytes(chunk.length);
        chunks.push(chunk);
      } catch (error) {
        chunks.length = 0;
        request.off('data', onData).resume();
        reject(error);
      }
    };
    const timer = setTimeout(() => request.destroy(), INGEST_TIMEOUT_MS).unref();
    const onTruncated = () =>
      reject(
        new MillraceError('BAD_USAGE', `The request's body was truncated after ${formatCount(receivedBytes)} bytes.`, {
          hint: 'Retry the request.',
        }),
      );
    if (request.destroyed) onTruncated();
    request
      .on('data', onData)
      .on('end', () => resolve(Buffer.concat(chunks)))
      .on('error', onTruncated);
    request.on('close', () => clearTimeout(timer));
  });
}

export async function readIngestBody(
  request: IncomingMessage,
  reserveBytes: (byteCount: number) => void,
): Promise<Buffer> {
  const encoding = request.headers['content-encoding']?.toLowerCase() ?? 'identity';
  const hint = 'Send the body uncompressed, or with "Content-Encoding: gzip".';
  const body = await readRawBody(request, reserveBytes);
  if (encoding === 'identity') return body;
  if (encoding !== 'gzip')
    throw new MillraceError(
      'BAD_USAGE',
      `Unsupported Content-Encoding ${inspectValue(encoding)}. Expected gzip or identity.`,
      { hint },
    );
  // Reserve the maximum, because the decompressed size is unknown until the memory is allocated.
  reserveBytes(MAX_INGEST_BODY_BYTES);
  const decompressed = await promisify(gunzip)(body, { maxOutputLength: MAX_INGEST_BODY_BYTES }).catch((error) => {
    if (error.code === 'ERR_BUFFER_TOO_LARGE')
      throw createTooLargeError(`its ${formatCount(body.length)} gzip bytes decompress to more than that`);
    throw new MillraceError('BAD_USAGE', `The request's body is not gzip: ${getErrorMessage(error)}.`, { hint });
  });
  reserveBytes(decompressed.length - MAX_INGEST_BODY_BYTES);
  return decompressed;
}

const exceedsDepth = (value: unknown, maxDepth: number): boolean =>
  typeof value === 'object' &&
  value !== null &&
  (maxDepth === 0 || Object.values(value).some((child) => exceedsDepth(child, maxDepth - 1)));

function validateLine(line: string, lineIndex: number): void {
  let value: unknown;
  try {
    value = JSON.parse(line);
  } catch (error) {
    throw createInvalidLineError(
      lineIndex,
      `is not valid JSON: ${getErrorMessage(error)}`,
      'Send one complete JSON value on each line. With curl, send a file with --data-binary, since -d drops its line breaks.',
    );
  }
  // A record nested too deeply for the engine would fail the job on every read.
  if (line.length > 2 * MAX_INGEST_DEPTH && exceedsDepth(value, MAX_INGEST_DEPTH))
    throw createInvalidLineError(
      lineIndex,
      `exceeds the maximum nesting depth of ${MAX_INGEST_DEPTH}`,
      'Flatten the record.',
    );
}

export function parseRecordChunks(body: Buffer): RecordChunk[] {
  if (!isUtf8(body)) {
    const lineIndex = body
      .toString('latin1')
      .split('\n')
      .findIndex((line) => !isUtf8(Buffer.from(line, 'latin1')));
    throw createInvalidLineError(
      lineIndex,
      'is not UTF-8',
      'Convert the text to UTF-8. A compressed body needs "Content-Encoding: gzip".',
    );
  }
  const chunks: RecordChunk[] = [];
  let [text, recordCount] = ['', 0];
  const flushChunk = () => {
    chunks.push({ count: recordCount, bytes: Buffer.from(text) });
    [text, recordCount] = ['', 0];
  };
  for (const [lineIndex, rawLine] of body.toString().split('\n').entries()) {
    // `trim` also removes a carriage return and a byte-order mark.
    const line = rawLine.trim();
    if (line === '') continue;
    validateLine(line, lineIndex);
    text += `${line}\n`;
    recordCount++;
    if (text.length >= CHUNK_BYTES) flushChunk();
  }
  if (recordCount > 0) flushChunk();
  return chunks;
}
