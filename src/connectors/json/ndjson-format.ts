/**
 * Parses each line with the fastest parser that accepts it: a matcher generated for the file's typical line, the
 * general parser, or `JSON.parse`, which alone decides that a line is invalid. Blank lines are skipped.
 */
import { getErrorMessage } from '../../base/errors/errors.ts';
import { type Fields, projectFields } from '../../base/fields.ts';
import { type Chunk, CR, InvalidRecord, LF } from '../text/chunk.ts';
import { createLineLayout, type InvalidRecordCallback, type TextFormat } from '../text/text-format.ts';
import { compileMatcher, type Matcher } from './ndjson-matcher.ts';
import { cursor, readValue, skipSpaces } from './parser.ts';
import { CacheBudget, JsonPathNode } from './path-nodes.ts';

/** A parser's backoff resets if it parses at least this many lines between failures. Otherwise the backoff doubles. */
const BACKOFF_RESET_LINES = 8;
const MAX_BACKOFF_LINES = 256;

/** Exponential backoff, measured in lines, for a parser that fails repeatedly. */
class ParserBackoff {
  /** Lines parsed since the last failure. */
  parsedLineCount = 0;
  private backoffLines = 0;
  private remainingLines = 0;

  get isAtMaximum(): boolean {
    return this.backoffLines === MAX_BACKOFF_LINES;
  }

  /** Call once per candidate line: each call decrements `remainingLines`. */
  shouldAttempt(): boolean {
    return this.remainingLines === 0 || --this.remainingLines === 0;
  }

  recordFailure(): void {
    this.backoffLines =
      this.parsedLineCount >= BACKOFF_RESET_LINES ? 0 : Math.min(MAX_BACKOFF_LINES, 2 * this.backoffLines + 1);
    this.remainingLines = this.backoffLines;
    this.parsedLineCount = 0;
  }
}

/** Returns the parsed value of `line`, or an `InvalidRecord`. */
function parseJsonLine(line: string, offset: number): unknown {
  try {
    return JSON.parse(line);
  } catch (error) {
    const hint = /^\s*[[{]\s*$|,\s*$/.test(line)
      ? 'This looks like one JSON document over several lines. readNdjson needs one value on each line, as "jq -c" writes.'
      : 'Fix or remove the line. Each line must contain one complete JSON value.';
    return new InvalidRecord(offset, `this line is not valid JSON: ${getErrorMessage(error)}`, hint);
  }
}

class NdjsonScanner {
  private matcher: Matcher | undefined = undefined;
  private matcherBackoff = new ParserBackoff();
  /** The number of times that a new matcher has been requested. */
  private compileRequestCount = 0;
  private readonly root: JsonPathNode;
  private readonly parserBackoff = new ParserBackoff();

  constructor(private readonly requiredFields: Fields) {
    this.root = new JsonPathNode(requiredFields, new CacheBudget());
  }

  scanChunk(chunk: Chunk, records: unknown[], onInvalid: InvalidRecordCallback): number {
    for (let offset = 0; offset < chunk.end;) {
      const isMatching = chunk.isUtf8 && this.matcherBackoff.shouldAttempt();
      if (isMatching) offset = this.matchLines(chunk, offset, records);
      if (offset === chunk.end) break;
      const previousCount = records.length;
      let lineEnd = chunk.isUtf8 && this.parserBackoff.shouldAttempt() ? this.tryParseLine(chunk, offset, records) : -1;
      if (lineEnd < 0) lineEnd = this.parseFallbackLine(chunk, offset, records, onInvalid);
      if (isMatching && records.length > previousCount) this.onMismatch(chunk.slice(offset, lineEnd));
      offset = chunk.skipLineBreak(lineEnd);
    }
    return chunk.end;
  }

  private matchLines(chunk: Chunk, offset: number, records: unknown[]): number {
    const previousCount = records.length;
    const nextOffset = this.matcher ? this.matcher(chunk, offset, records) : offset;
    this.matcherBackoff.parsedLineCount += records.length - previousCount;
    return nextOffset;
  }

  private onMismatch(line: string): void {
    this.matcherBackoff.recordFailure();
    if (this.compileRequestCount > 0 && !this.matcherBackoff.isAtMaximum) return;
    // Compile only on requests 1, 2, 4, …, so that the cost is logarithmic for a file with no regular shape.
    if ((++this.compileRequestCount & (this.compileRequestCount - 1)) !== 0) return;
    this.matcher = compileMatcher(line, this.requiredFields);
    this.matcherBackoff = new ParserBackoff();
  }

  /** Parses one line with the general parser. Returns the offset of the line's end, or -1 on failure. */
  private tryParseLine(chunk: Chunk, offset: number, records: unknown[]): number {
    const { bytes } = chunk;
    const end = readValue(chunk, skipSpaces(bytes, offset), this.root, 0, 0);
    const lineEnd = end < 0 ? offset : skipSpaces(bytes, end);
    if (end >= 0 && (bytes[lineEnd] === LF || bytes[lineEnd] === CR)) {
      records.push(cursor.value);
      this.parserBackoff.parsedLineCount++;
      return lineEnd;
    }
    // A blank line does not count as a parser failure.
    if (bytes[offset] !== LF && bytes[offset] !== CR) this.parserBackoff.recordFailure();
    return -1;
  }

  private parseFallbackLine(
    chunk: Chunk,
    offset: number,
    records: unknown[],
    onInvalid: InvalidRecordCallback,
  ): number {
    const lineEnd = chunk.findLineEnd(offset);
    const line = chunk.slice(offset, lineEnd);
    const value =
      line.trim() === '' ? undefined : (chunk.findEncodingError(offset, lineEnd) ?? parseJsonLine(line, offset));
    if (value instanceof InvalidRecord) onInvalid(value, offset, lineEnd);
    else if (value !== undefined) records.push(projectFields(value, this.requiredFields));
    return lineEnd;
  }
}

export function createNdjsonFormat<T>(requiredFields: Fields): TextFormat<T> {
  const scanner = new NdjsonScanner(requiredFields);
  return createLineLayout<T>((chunk, records, onInvalid) => scanner.scanChunk(chunk, records, onInvalid));
}
