import { type Chunk, CR, decodeUtf8 } from './chunk.ts';
import { createLineLayout, type InvalidRecordCallback, type TextFormat } from './text-format.ts';

const SAMPLE_COUNT = 256;
const MIN_NON_ASCII_SAMPLES = 4;

/** Whether non-ASCII bytes are frequent enough that decoding the entire chunk is faster than decoding each line. */
function hasFrequentNonAscii({ bytes, end }: Chunk): boolean {
  let nonAsciiCount = 0;
  for (let offset = 0, step = Math.ceil(end / SAMPLE_COUNT); offset < end; offset += step)
    nonAsciiCount += bytes[offset] >> 7;
  return nonAsciiCount >= MIN_NON_ASCII_SAMPLES;
}

function splitLines({ bytes, end }: Chunk, lines: string[], hasCarriageReturns: boolean): number {
  const text = decodeUtf8(bytes.subarray(0, end));
  const parts = text.split(hasCarriageReturns ? /\r\n?|\n/ : '\n');
  for (let i = 0; i < parts.length - 1; i++) lines.push(parts[i]);
  return end;
}

function scanLines(chunk: Chunk, lines: string[], onInvalid: InvalidRecordCallback): number {
  const { text, end, isUtf8 } = chunk;
  // Search `bytes`, not `text`: V8 moves `text.includes` into the loop, which would scan the chunk once per line.
  const hasCarriageReturns = chunk.bytes.subarray(0, end).includes(CR);
  if (isUtf8 && hasFrequentNonAscii(chunk)) return splitLines(chunk, lines, hasCarriageReturns);
  for (let offset = 0; offset < end;) {
    const lineEnd = hasCarriageReturns ? chunk.findLineEnd(offset) : text.indexOf('\n', offset);
    const encodingError = isUtf8 ? undefined : chunk.findEncodingError(offset, lineEnd);
    if (encodingError) onInvalid(encodingError, offset, lineEnd);
    else lines.push(chunk.slice(offset, lineEnd));
    offset = chunk.skipLineBreak(lineEnd);
  }
  return end;
}

export const linesFormat: TextFormat<string> = createLineLayout(scanLines);
