/** General-purpose CSV row parser and row boundary search. A cell is quoted only if its first byte is a quote. */

import { KB, MB } from '../../base/settings/units.ts';
import type { OpenFile } from '../../files/file-system.ts';
import { isS3 } from '../../files/file-systems.ts';
import { type Chunk, CR, countLineBreaks, InvalidRecord, LF, QUOTE, SPACE } from '../text/chunk.ts';
import { findNextLine } from '../text/text-format.ts';

export interface Row {
  cells: string[];
  isBlank: boolean;
  /** Whether the row was parsed with `isSpaced` but has an unquoted cell directly after a delimiter. */
  hasUnspacedCell?: boolean;
  from: number;
  nextOffset: number;
  /** The row's first quoting error, if any. */
  quoteError?: InvalidRecord;
}

const QUOTE_HINT = 'Escape a quote inside a quoted cell by doubling it.';

/** Whether the row at `from` has only delimiters and whitespace, which is how spreadsheets export an empty row. */
export function isBlankRow(bytes: Uint8Array, from: number, delimiter: number): boolean {
  let offset = from;
  while (bytes[offset] === delimiter || bytes[offset] === SPACE || bytes[offset] === 9) offset++;
  return bytes[offset] === LF || bytes[offset] === CR;
}

/** Returns the offset of the quote that closes the cell opened at `from`, or -1 if it is not in the chunk. */
export function findClosingQuote({ bytes, text }: Chunk, from: number): number {
  let offset = text.indexOf('"', from + 1);
  while (offset >= 0 && bytes[offset + 1] === QUOTE) offset = text.indexOf('"', offset + 2);
  return offset;
}

export function unquoteCell(chunk: Chunk, openOffset: number, closeOffset: number): string {
  const text = chunk.slice(openOffset + 1, closeOffset);
  return text.includes('"') ? text.replaceAll('""', '"') : text;
}

/** Returns undefined if the row extends past `chunk`. With `isSpaced`, skips one space after each delimiter. */
export function parseRow(chunk: Chunk, from: number, delimiter: number, isSpaced = false): Row | undefined {
  const { bytes } = chunk;
  const isCellEnd = (byte: number) => byte === delimiter || byte === LF || byte === CR;
  const cells: string[] = [];
  let hasUnspacedCell = false;
  let quoteError: InvalidRecord | undefined;
  for (let offset = from; ; offset++) {
    if (isSpaced && offset > from) {
      if (bytes[offset] === SPACE) offset++;
      else hasUnspacedCell ||= !isCellEnd(bytes[offset]) && bytes[offset] !== QUOTE;
    }
    const start = offset;
    if (bytes[offset] === QUOTE) {
      const closeOffset = findClosingQuote(chunk, offset);
      if (closeOffset < 0 && !chunk.isLast) return undefined;
      if (closeOffset < 0) {
        quoteError ??= new InvalidRecord(
          offset,
          'a quoted cell is unterminated',
          `Add the closing quote. ${QUOTE_HINT}`,
        );
        return { cells, isBlank: false, from, nextOffset: chunk.skipLineBreak(chunk.findLineEnd(offset)), quoteError };
      }
      cells.push(unquoteCell(chunk, offset, closeOffset));
      offset = closeOffset + 1;
      if (!isCellEnd(bytes[offset])) {
        const lineBreakCount = countLineBreaks(chunk.text.slice(start, offset));
        const cause = `text follows the closing quote of a cell${lineBreakCount > 0 ? ` that spans ${lineBreakCount + 1} lines` : ''}`;
        quoteError ??= new InvalidRecord(start, cause, `Check for an unclosed quote. ${QUOTE_HINT}`);
        while (!isCellEnd(bytes[offset])) offset++;
      }
    } else {
      while (!isCellEnd(bytes[offset])) offset++;
      cells.push(chunk.slice(start, offset));
    }
    if (bytes[offset] !== delimiter)
      return {
        cells,
        isBlank: isBlankRow(bytes, from, delimiter),
        hasUnspacedCell,
        from,
        nextOffset: chunk.skipLineBreak(offset),
        quoteError,
      };
  }
}

const SEARCH_BYTES = 256 * KB;
/** Larger than `SEARCH_BYTES`, because per-request latency dominates the cost of an S3 read. */
const REMOTE_SEARCH_BYTES = 16 * MB;

/**
 * Whether the non-quote byte at `splitOffset` is inside a quoted cell. Scans backwards over runs of quotes. An
 * even-length run does not change the state. An odd-length run at the start of a cell toggles it. After an odd-length
 * run that follows other text, the state is always unquoted (the run closed a cell or was literal), so the scan stops.
 */
async function isInsideQuotes(
  file: OpenFile,
  splitOffset: number,
  rowOffset: number,
  delimiter: number,
): Promise<boolean> {
  const searchBuffer = Buffer.allocUnsafe(
    Math.min(isS3(file.path) ? REMOTE_SEARCH_BYTES : SEARCH_BYTES, splitOffset - rowOffset),
  );
  let isToggled = false;
  let quoteRunLength = 0;
  for (
    let end = splitOffset, stepBytes = SEARCH_BYTES;
    end > rowOffset;
    end -= stepBytes, stepBytes = searchBuffer.length
  ) {
    const bytes = searchBuffer.subarray(0, Math.min(stepBytes, end - rowOffset));
    await file.read(bytes, 0, bytes.length, end - bytes.length);
    // Searching forwards is several times faster, and most blocks have no quote.
    if (quoteRunLength === 0 && !bytes.includes(QUOTE)) continue;
    for (let offset = bytes.length - 1; offset >= 0; offset--) {
      const byte = bytes[offset];
      if (byte === QUOTE) quoteRunLength++;
      else if (quoteRunLength % 2 === 0) quoteRunLength = 0;
      else if (byte !== delimiter && byte !== LF && byte !== CR) return isToggled;
      else {
        isToggled = !isToggled;
        quoteRunLength = 0;
      }
    }
  }
  return isToggled !== (quoteRunLength % 2 === 1);
}

/** Returns the offset of the first row after `splitOffset`. `rowOffset` is the start of any earlier row. */
export async function findNextRow(
  file: OpenFile,
  splitOffset: number,
  rowOffset: number,
  delimiter: number,
): Promise<number> {
  const lineOffset = await findNextLine(file, splitOffset);
  if (lineOffset === file.size || !(await isInsideQuotes(file, lineOffset - 1, rowOffset, delimiter)))
    return lineOffset;
  let state: 'quoted' | 'opening' | 'plain' = 'quoted';
  // In state `opening`, a quote enters a quoted cell: at the start of a cell, or directly after a closing quote.
  return findNextLine(file, lineOffset, (byte) => {
    if (state === 'quoted') state = byte === QUOTE ? 'opening' : 'quoted';
    else if (byte === QUOTE && state === 'opening') state = 'quoted';
    else state = byte === delimiter || byte === CR ? 'opening' : 'plain';
    return state !== 'quoted';
  });
}
