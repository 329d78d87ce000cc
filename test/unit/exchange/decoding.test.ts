import * as fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { type Codec, loadCodec, NO_CODEC } from '../../../src/base/codecs.ts';
import { isMillraceError } from '../../../src/base/errors/errors.ts';
import { KB } from '../../../src/base/settings/units.ts';
import {
  createFrame,
  type Frame,
  FrameKind,
  HEADER_BYTES,
  sealFrame,
  splitFrame,
  verifyChecksum,
} from '../../../src/page/frame.ts';
import { FrameReader } from '../../../src/page/frame-reader.ts';
import { PageEncoder } from '../../../src/page/page-encoder.ts';
import { END } from '../../../src/plan/operator.ts';
import { createTaskStats } from '../../../src/plan/stats.ts';
import { ExchangeInput } from '../../../src/runtime/exchange-input.ts';
import { createRange } from './observed-run.ts';

const records = createRange(40).map((id) => ({
  id,
  price: id / 4,
  name: id % 3 ? `name ${id % 5}` : null,
  createdAt: new Date(0),
  untypedValue: new Map([[id % 2, [1n]]]),
}));
const createPage = () => new PageEncoder().encode(records)[0];
const CORRUPT = expect.objectContaining({ code: 'CORRUPT_PAGE' });

/** Decodes the frames, followed by the end of the stream, as a task does but without checksum verification. */
function decodeFrames(frames: Frame[], codec: Codec): unknown[] {
  const input = new ExchangeInput({
    edge: { id: 0, from: 0, to: 1, route: 'gather', isOrdered: false, spills: false },
    codec,
    maxBodyBytes: 64 * KB,
    stats: createTaskStats(),
    onProcessed() {},
    release() {},
  });
  for (const frame of frames) input.receive({ kind: 'frame', frame, producer: 0 });
  input.receive(END);
  const decoded = [];
  for (let element = input.poll(); element; element = input.poll())
    if (element.kind === 'batch') decoded.push(...element.records);
  return decoded;
}

function parseFrames(...chunks: Uint8Array[]): Frame[] {
  const frames: Frame[] = [];
  const reader = new FrameReader((frame) => frames.push(frame));
  for (const chunk of chunks) reader.write(chunk);
  return frames;
}

describe.each(['NONE', 'LZ4', 'ZSTD'] as const)('under the codec %s', async (name) => {
  const codec = await loadCodec(name);
  const sealedFrame = sealFrame(createPage(), codec);

  test('a valid page decodes to its records', () => {
    expect(sealedFrame.length < createPage().length).toBe(name !== 'NONE');
    expect(decodeFrames([sealedFrame], codec)).toEqual(records);
  });

  test('a page truncated at any offset is rejected, even if its header sizes match', () => {
    for (const length of createRange(sealedFrame.length)) {
      const truncated = Buffer.from(sealedFrame.subarray(0, length));
      expect(() => decodeFrames([truncated], codec)).toThrow(CORRUPT);
      if (length < HEADER_BYTES) continue;
      for (const byteOffset of name === 'NONE' ? [4, 8] : [4])
        truncated.writeUInt32LE(length - HEADER_BYTES, byteOffset);
      expect(() => decodeFrames([truncated], codec)).toThrow(CORRUPT);
    }
  });

  test('a header that declares an excessive size is rejected before its body is awaited', () => {
    for (const fieldOffsets of [[4], [8], [4, 8]]) {
      const header = Buffer.from(sealedFrame.subarray(0, HEADER_BYTES));
      for (const byteOffset of fieldOffsets) header.writeUInt32LE(2 ** 31, byteOffset);
      expect(() => parseFrames(header)).toThrow(CORRUPT);
    }
  });

  test('the checksum detects a flipped bit in any byte', () => {
    for (const byteOffset of createRange(sealedFrame.length)) {
      const frame = Buffer.from(sealedFrame);
      frame[byteOffset] ^= 1 << (byteOffset % 8);
      expect(() => verifyChecksum(frame)).toThrow(CORRUPT);
    }
  });

  test('without the checksum, a mutated page is decoded or rejected, and the decoder remains usable', async () => {
    const offset = fc.oneof(fc.nat(60), fc.nat(sealedFrame.length - 1));
    await fc.assert(
      fc.property(fc.array(fc.tuple(offset, fc.nat(255)), { minLength: 1, maxLength: 4 }), (changes) => {
        const frame = Buffer.from(sealedFrame);
        for (const [byteOffset, value] of changes) frame[byteOffset] = value;
        try {
          decodeFrames([frame], codec);
        } catch (error) {
          if (!isMillraceError(error, 'CORRUPT_PAGE')) throw error;
        }
      }),
      { seed: 1, numRuns: 3000 },
    );
    expect(decodeFrames([sealedFrame], codec)).toEqual(records);
  });
});

test.each(['LZ4', 'ZSTD'] as const)('a %s block with a wrong size prefix never reaches the library', async (name) => {
  const codec = await loadCodec(name);
  const sealedFrame = sealFrame(createPage(), codec);
  let callCount = 0;
  const spyCodec: Codec = { ...codec, decompress: (block) => (++callCount ? block : null) };
  for (const size of [0, 1, 2 ** 31 - 1, 2 ** 32 - 1]) {
    const frame = Buffer.from(sealedFrame);
    // An LZ4 block starts with its size. In ZSTD it follows a magic number and a descriptor, here set to a 4-byte size.
    if (name === 'ZSTD') frame[HEADER_BYTES + 4] = 0xa0;
    frame.writeUInt32LE(size, HEADER_BYTES + (name === 'ZSTD' ? 5 : 0));
    expect(() => decodeFrames([frame], spyCodec)).toThrow(CORRUPT);
  }
  expect(callCount).toBe(0);
});

test('frames are the same wherever the stream is split, and each owns its buffer', () =>
  fc.assert(
    fc.property(fc.array(fc.uint8Array({ maxLength: 40 })), fc.integer({ min: 1, max: 90 }), (bodies, chunkBytes) => {
      const sent = bodies.map((body) => createFrame(FrameKind.page, body));
      const stream = Buffer.concat(sent);
      const frames = parseFrames(
        ...createRange(Math.ceil(stream.length / chunkBytes)).map((i) =>
          stream.subarray(i * chunkBytes, (i + 1) * chunkBytes),
        ),
      );
      expect(frames).toEqual(sent);
      for (const frame of frames) expect(frame.buffer.byteLength).toBe(frame.length);
    }),
    { seed: 1 },
  ));

test('another format version is rejected with its version number', () => {
  const frame = createPage();
  frame[0] = 2;
  expect(() => parseFrames(frame)).toThrow(/format version is 2/);
});

test('fragments are reassembled up to the maximum record size', () => {
  expect(decodeFrames(splitFrame(createPage(), 100), NO_CODEC)).toEqual(records);
  const oversizedFragments = createRange(65).map(() => createFrame(FrameKind.fragment, new Uint8Array(KB)));
  expect(() => decodeFrames(oversizedFragments, NO_CODEC)).toThrow(/record\.max-size/);
});

test('a stream that ends in the middle of a record is rejected', () => {
  expect(() => decodeFrames(splitFrame(createPage(), 100).slice(0, -1), NO_CODEC)).toThrow(CORRUPT);
});

test('an unreadable error frame is a corrupt page, not an error of the job', () => {
  expect(() => decodeFrames([createFrame(FrameKind.error, new Uint8Array(9))], NO_CODEC)).toThrow(CORRUPT);
});
