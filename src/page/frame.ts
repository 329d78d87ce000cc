/**
 * The unit of every exchange, spill and checkpoint: a 16-byte header and a body, in a dedicated `ArrayBuffer`.
 * Sizes in a header are validated against the size limit before use.
 */
import { type Codec, computeCrc32 } from '../base/codecs.ts';
import { MillraceError } from '../base/errors/errors.ts';
import { KB, MB } from '../base/settings/units.ts';

export type Frame = Uint8Array;

const FORMAT_VERSION = 1;
export const HEADER_BYTES = 16;
/** Reserves space for the end frame within the smallest response size that the settings allow. */
export const MAX_FRAME_BYTES = MB - KB;

export const FrameKind = {
  page: 1,
  /** Part of a body that exceeds the frame size limit. The last part has the kind of the original frame. */
  fragment: 2,
  segment: 3,
  /** A watermark of Infinity ends its stream. */
  watermark: 4,
  barrier: 5,
  error: 6,
  /** The last frame of a response. */
  endOfResponse: 7,
} as const;
export type FrameKind = (typeof FrameKind)[keyof typeof FrameKind];

const CODEC_IDS = { NONE: 0, LZ4: 1, ZSTD: 2 };
const VERSION_OFFSET = 0;
const KIND_OFFSET = 1;
const CODEC_OFFSET = 2;
const WIRE_BYTES_OFFSET = 4;
const RAW_BYTES_OFFSET = 8;
const CHECKSUM_OFFSET = 12;
/** Compression must save at least 20% to justify the cost of decompression. */
const MAX_COMPRESSION_RATIO = 0.8;
const MIN_COMPRESSIBLE_BYTES = 256;

export const createCorruptPageError = (cause: string): MillraceError =>
  new MillraceError('CORRUPT_PAGE', `A page is corrupt: ${cause}.`, {
    hint: 'Check the network and the disks. With exchange.data-integrity-verification=RETRY, the fetch of a page that was corrupted in transit is retried.',
  });

const toDataView = (bytes: Uint8Array) => new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
const readUint32 = (bytes: Uint8Array, offset: number) =>
  (bytes[offset] | (bytes[offset + 1] << 8) | (bytes[offset + 2] << 16) | (bytes[offset + 3] << 24)) >>> 0;

/** The body is uninitialised: the caller must write all `bodyBytes` bytes. */
export function allocateFrame(kind: FrameKind, bodyBytes: number): Buffer {
  const frame = Buffer.allocUnsafeSlow(HEADER_BYTES + bodyBytes).fill(0, 0, HEADER_BYTES);
  frame[VERSION_OFFSET] = FORMAT_VERSION;
  frame[KIND_OFFSET] = kind;
  frame.writeUInt32LE(bodyBytes, WIRE_BYTES_OFFSET);
  frame.writeUInt32LE(bodyBytes, RAW_BYTES_OFFSET);
  return frame;
}

export function createFrame(kind: FrameKind, body: Uint8Array): Frame {
  const frame = allocateFrame(kind, body.length);
  frame.set(body, HEADER_BYTES);
  return frame;
}

export const createNumbersFrame = (kind: FrameKind, ...numbers: number[]): Frame =>
  createFrame(kind, new Uint8Array(Float64Array.from(numbers).buffer));

export function readFrameNumber(frame: Frame, index = 0): number {
  const offset = HEADER_BYTES + 8 * index;
  if (frame.length < offset + 8)
    throw createCorruptPageError(`the control frame has ${frame.length} bytes, expected at least ${offset + 8}`);
  return toDataView(frame).getFloat64(offset, true);
}

export const getFrameKind = (frame: Frame): FrameKind => frame[KIND_OFFSET] as FrameKind;

/** Returns the decompressed size of `frame`, which is the size that buffer limits count. */
export const getRawSize = (frame: Frame): number => HEADER_BYTES + readUint32(frame, RAW_BYTES_OFFSET);

/** Validates an untrusted `header` and returns the frame's size on the wire, including the header. */
export function parseWireSize(header: Uint8Array, maxBytes = MAX_FRAME_BYTES): number {
  if (header.length < HEADER_BYTES)
    throw createCorruptPageError(`the frame header has ${header.length} bytes, expected ${HEADER_BYTES}`);
  if (header[VERSION_OFFSET] !== FORMAT_VERSION)
    throw createCorruptPageError(`the format version is ${header[VERSION_OFFSET]}, expected ${FORMAT_VERSION}`);
  if (header[KIND_OFFSET] < FrameKind.page || header[KIND_OFFSET] > FrameKind.endOfResponse)
    throw createCorruptPageError(
      `the frame kind is ${header[KIND_OFFSET]}, expected ${FrameKind.page} to ${FrameKind.endOfResponse}`,
    );
  const wireBytes = HEADER_BYTES + readUint32(header, WIRE_BYTES_OFFSET);
  const rawBytes = getRawSize(header);
  if (rawBytes > maxBytes)
    throw createCorruptPageError(`the header declares ${rawBytes} bytes, which exceeds the limit of ${maxBytes}`);
  const isCompressed = header[CODEC_OFFSET] !== CODEC_IDS.NONE;
  if (isCompressed ? wireBytes > rawBytes : wireBytes !== rawBytes)
    throw createCorruptPageError(`wireBytes is ${wireBytes}, expected ${isCompressed ? 'at most ' : ''}${rawBytes}`);
  return wireBytes;
}

const computeChecksum = (frame: Frame) =>
  computeCrc32(frame.subarray(HEADER_BYTES), computeCrc32(frame.subarray(0, CHECKSUM_OFFSET)));

/** Prepares `frame` to leave the process: compresses it if that saves enough bytes, and writes its checksum. */
export function sealFrame(frame: Frame, codec: Codec): Frame {
  let sealed = frame;
  const rawBytes = frame.length - HEADER_BYTES;
  if (codec.name !== 'NONE' && rawBytes >= MIN_COMPRESSIBLE_BYTES) {
    const block = codec.compress(frame.subarray(HEADER_BYTES));
    if (block.length <= rawBytes * MAX_COMPRESSION_RATIO) {
      sealed = createFrame(getFrameKind(frame), block);
      sealed[CODEC_OFFSET] = CODEC_IDS[codec.name];
      toDataView(sealed).setUint32(RAW_BYTES_OFFSET, rawBytes, true);
    }
  }
  toDataView(sealed).setUint32(CHECKSUM_OFFSET, computeChecksum(sealed), true);
  return sealed;
}

export function verifyChecksum(frame: Frame): void {
  const expected = readUint32(frame, CHECKSUM_OFFSET);
  const actual = computeChecksum(frame);
  if (actual !== expected) throw createCorruptPageError(`the checksum is ${actual}, expected ${expected}`);
}

/** Returns the decompressed body of `frame`. */
export function decodeFrameBody(frame: Frame, codec?: Codec): Uint8Array {
  const isCompressed = frame[CODEC_OFFSET] !== CODEC_IDS.NONE;
  const wireBytes = parseWireSize(frame, isCompressed ? MAX_FRAME_BYTES : Infinity);
  if (wireBytes !== frame.length)
    throw createCorruptPageError(`the frame has ${frame.length} bytes, expected ${wireBytes}`);
  const block = frame.subarray(HEADER_BYTES);
  if (!isCompressed) return block;
  if (!codec || frame[CODEC_OFFSET] !== CODEC_IDS[codec.name])
    throw createCorruptPageError(
      `the codec id is ${frame[CODEC_OFFSET]}, expected ${CODEC_IDS[codec?.name ?? 'NONE']}`,
    );
  const rawBytes = getRawSize(frame) - HEADER_BYTES;
  let body: Uint8Array | null = null;
  try {
    if (codec.getDeclaredSize(block) === rawBytes) body = codec.decompress(block);
  } catch {
    // A decompression failure is reported by the size check below.
  }
  if (body?.length !== rawBytes)
    throw createCorruptPageError(`the ${codec.name} block does not decompress to the declared ${rawBytes} bytes`);
  return body;
}

/** Splits an unsealed `frame` into frames of at most `maxBytes`. */
export function splitFrame(frame: Frame, maxBytes: number): Frame[] {
  if (frame.length <= maxBytes) return [frame];
  const fragments: Frame[] = [];
  const maxBodyBytes = maxBytes - HEADER_BYTES;
  for (let offset = HEADER_BYTES; offset < frame.length; offset += maxBodyBytes) {
    fragments.push(
      createFrame(
        offset + maxBodyBytes < frame.length ? FrameKind.fragment : getFrameKind(frame),
        frame.subarray(offset, offset + maxBodyBytes),
      ),
    );
  }
  return fragments;
}
