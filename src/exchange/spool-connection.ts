/** Connects a client to a finished task's spooled output, with the same protocol as the task's output buffer. */

import { setTimeout as sleep } from 'node:timers/promises';
import { computeCrc32 } from '../base/codecs.ts';
import { getErrorMessage, MillraceError } from '../base/errors/errors.ts';
import { readSlice } from '../files/file-system.ts';
import { withOpenFile } from '../files/file-systems.ts';
import { type Frame, FrameKind, verifyChecksum } from '../page/frame.ts';
import { FrameReader } from '../page/frame-reader.ts';
import { ALL_CONSUMERS } from './output-buffer.ts';
import type { Connection, ExchangeStats } from './protocol.ts';
import { INDEX_WORDS, type SpoolFile } from './spool-writer.ts';

interface Entry {
  kind: number;
  from: number;
  to: number;
  rawBytes: number;
  /** The decoded bytes of this frame and all later frames for the same consumer. */
  remainingBytes: number;
}

const readRange = (file: SpoolFile, from: number, to: number) =>
  withOpenFile(file, (openFile) => readSlice(openFile, from, to - from));

/** Not `CORRUPT_PAGE`, which may be retried: reading the file again would return the same bytes. */
const createCorruptSpoolError = ({ path }: SpoolFile, detail: string) =>
  new MillraceError('CANNOT_RECOVER', `The spool file ${path} is corrupt. ${detail}`, {
    hint: 'Check the disk that stores the spool, and start a new run.',
  });

function parseFrames(bytes: Uint8Array, expectedCount: number, file: SpoolFile): Frame[] {
  const frames: Frame[] = [];
  try {
    new FrameReader((frame) => frames.push(frame)).write(bytes);
    frames.forEach(verifyChecksum);
  } catch (error) {
    throw createCorruptSpoolError(file, getErrorMessage(error));
  }
  if (frames.length !== expectedCount)
    throw createCorruptSpoolError(
      file,
      `The range that was read has ${frames.length} frames, expected ${expectedCount}.`,
    );
  return frames;
}

async function readIndex(file: SpoolFile, consumer: number): Promise<Entry[]> {
  const bytes = await readRange(file, file.indexAt, file.size);
  const checksum = computeCrc32(bytes);
  if (checksum !== file.indexChecksum)
    throw createCorruptSpoolError(file, `The index checksum is ${checksum}, expected ${file.indexChecksum}.`);
  const words = new Int32Array(bytes.buffer);
  const entries: Entry[] = [];
  for (
    let offset = words.length - INDEX_WORDS, to = file.indexAt, remainingBytes = 0;
    offset >= 0;
    offset -= INDEX_WORDS
  ) {
    const [target, kind, length, rawBytes] = words.subarray(offset, offset + INDEX_WORDS);
    if (target === consumer || target === ALL_CONSUMERS) {
      remainingBytes += rawBytes;
      entries.push({ kind, from: to - length, to, rawBytes, remainingBytes });
    }
    to -= length;
  }
  return entries.reverse();
}

export function createSpoolConnection(file: SpoolFile, consumer: number, stats: ExchangeStats): Connection {
  let entries: Entry[] | undefined;
  return {
    isRemote: true,
    description: file.path,
    async requestFrames({ token, allowance, waitMs }, onFrame) {
      entries ??= await readIndex(file, consumer);
      // A stream that ends in an error frame is polled until the consumer processes that frame.
      if (token === entries.length) await sleep(waitMs, undefined, { ref: false });
      let endToken = token;
      for (
        let remainingAllowance = allowance;
        endToken < entries.length && entries[endToken].rawBytes <= remainingAllowance;
      ) {
        remainingAllowance -= entries[endToken++].rawBytes;
        // Read one contiguous range, and stop at a segment marker: the client may have to read other producers first.
        if (entries[endToken - 1].kind === FrameKind.segment || entries[endToken - 1].to !== entries[endToken]?.from)
          break;
      }
      if (endToken > token) {
        const bytes = await readRange(file, entries[token].from, entries[endToken - 1].to);
        stats.wireBytes += bytes.length;
        for (const frame of parseFrames(bytes, endToken - token, file)) onFrame(frame);
      }
      return { bytes: entries[endToken]?.remainingBytes ?? 0, firstFrameBytes: entries[endToken]?.rawBytes ?? 0 };
    },
    release: async () => {},
  };
}
