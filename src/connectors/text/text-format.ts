/** The interface that text formats implement, and layout detection for one input. */
import { KB } from '../../base/settings/units.ts';
import { type OpenFile, readSlice } from '../../files/file-system.ts';
import { ByteWindow, CHUNK_BYTES } from './byte-window.ts';
import { type Chunk, CR, createChunk, type InvalidRecord, LF } from './chunk.ts';
import type { TextInput } from './text-input.ts';

/** Receives an invalid record in bytes `[from, to)`. Unless the callback throws, the scan continues at `to`. */
export type InvalidRecordCallback = (invalidRecord: InvalidRecord, from: number, to: number) => void;

/** Appends the chunk's complete records to `records`. Returns the offset after the last complete record. */
export type Scanner<T> = (chunk: Chunk, records: T[], onInvalid: InvalidRecordCallback) => number;

/** Describes how to parse one input. Derived from the input's head, so it is the same for every split. */
export interface Layout<T> {
  /** Byte offset of the first record in the head. */
  start: number;
  scanChunk: Scanner<T>;
  /** Returns the offset of the first record after `splitOffset`. `recordOffset` is the start of any earlier record. */
  findNextRecord(file: OpenFile, splitOffset: number, recordOffset: number): Promise<number>;
}

export interface Head {
  name: string;
  chunk: Chunk;
  /** Whether the head cannot grow, because the input ended or the head exceeds the record size limit. */
  isFinal: boolean;
}

/** A fixed layout, or a function that detects the layout and returns undefined if `head` is too short. */
export type TextFormat<T> = Layout<T> | ((head: Head) => Layout<T> | undefined);

const SEARCH_BYTES = 4 * KB;
/** If a live input is idle for this long, layout detection runs on the bytes received so far. */
const HEAD_IDLE_TIMEOUT_MS = 100;

/** Returns the layout of `text`, and a window at offset 0 that holds the bytes read during detection. */
export async function readLayout<T>(
  text: TextInput,
  format: TextFormat<T>,
  maxRecordBytes: number,
): Promise<{ layout: Layout<T>; window: ByteWindow; start: number }> {
  const window = new ByteWindow(text.source);
  if (typeof format !== 'function') return { layout: format, window, start: text.start };
  for (let length = CHUNK_BYTES; ;) {
    await window.fill(length, text.isLive ? HEAD_IDLE_TIMEOUT_MS : Infinity);
    const chunk = createChunk(window.bytes.subarray(text.start), window.length - text.start, window.hasEnded);
    const layout = format({ name: text.name, chunk, isFinal: window.hasEnded || window.length > maxRecordBytes });
    if (layout) return { layout, window, start: Math.min(window.length, text.start + layout.start) };
    if (window.length === length) length = Math.min(length * 4, maxRecordBytes + 2);
  }
}

/** Returns the offset after the first line break from `from` that satisfies `predicate`, which receives every byte. */
export async function findNextLine(
  file: OpenFile,
  from: number,
  predicate?: (byte: number) => boolean,
): Promise<number> {
  for (
    let position = from, stepBytes = SEARCH_BYTES;
    position < file.size;
    position += stepBytes, stepBytes = CHUNK_BYTES
  ) {
    const bytes = await readSlice(file, position, stepBytes + 1);
    if (!predicate && !bytes.includes(LF) && !bytes.includes(CR)) continue;
    for (let i = 0; i < Math.min(bytes.length, stepBytes); i++) {
      if (predicate && !predicate(bytes[i])) continue;
      if (bytes[i] === LF || (bytes[i] === CR && bytes[i + 1] !== LF)) return position + i + 1;
    }
  }
  return file.size;
}

/** For formats in which every line is a record. */
export const createLineLayout = <T>(scanChunk: Scanner<T>): Layout<T> => ({
  start: 0,
  scanChunk,
  findNextRecord: (file, splitOffset) => findNextLine(file, splitOffset),
});
