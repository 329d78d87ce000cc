/**
 * General JSON parser over the bytes of one line, which builds only the required fields. It produces the same value as
 * `JSON.parse`, or returns the offset -1, in which case the caller falls back to `JSON.parse`.
 */
import { evaluateCode } from '../../base/codegen.ts';
import { type Chunk, CR, QUOTE, SPACE } from '../text/chunk.ts';
import { generateNumberCode, generateSkipCode, NUMBER_VARIABLES_CODE, POWERS_OF_TEN } from '../text/scan-code.ts';
import type { JsonPathNode, KeyOrder } from './path-nodes.ts';

const MAX_DEPTH = 64;
const [BACKSLASH, COMMA, COLON] = [92, 44, 58];
const [OPEN_BRACKET, CLOSE_BRACKET, OPEN_BRACE, CLOSE_BRACE] = [91, 93, 123, 125];
const [NULL, TRUE, FALSE_SUFFIX] = ['null', 'true', 'alse'].map((word) => Buffer.from(word).readInt32LE());

/** Holds the most recently parsed value. */
export const cursor: { value: unknown } = { value: undefined };

/** The names and values of the fields parsed so far, for all objects that are still open. */
const nameStack: string[] = [];
const valueStack: unknown[] = [];

/** Advances `offset` to a quote, backslash or control character. XOR 0x02 maps the quote to 0x20, below the bound. */
export const SKIP_TEXT_CODE = generateSkipCode(0x21, 0x02, BACKSLASH);

/**
 * Condition that `generateNumberCode` parsed a complete JSON number. A digit may not follow a leading zero. That check
 * is a single comparison, because a branch that is first taken after optimisation makes V8 recompile the matcher.
 */
export const IS_JSON_NUMBER_CODE =
  'digitCount > 0 && (byte | 32) !== 101 && (view.getUint16(start) - 0x3030) >>> 0 > 9';

const { skipText, readNumber } = evaluateCode<
  Record<'skipText' | 'readNumber', (chunk: Chunk, offset: number) => number>
>(
  { cursor, POWERS_OF_TEN },
  `return {
    skipText({ view }, offset) { ${SKIP_TEXT_CODE} return offset; },
    readNumber({ bytes, view }, offset) {
      ${NUMBER_VARIABLES_CODE}
      let value; ${generateNumberCode('value')}
      cursor.value = value;
      return ${IS_JSON_NUMBER_CODE} ? offset : -1;
    },
  };`,
);

export function skipSpaces(bytes: Buffer, from: number): number {
  let offset = from;
  while (bytes[offset] === SPACE) offset++;
  return offset;
}

function parseToken(chunk: Chunk, from: number, to: number): number {
  try {
    cursor.value = JSON.parse(chunk.slice(from, to));
    return to;
  } catch {
    return -1;
  }
}

/** Slow path for a number with an exponent or more than 15 digits. */
function readLongNumber(chunk: Chunk, from: number): number {
  const { bytes } = chunk;
  let offset = from;
  while (
    bytes[offset] > SPACE &&
    bytes[offset] !== COMMA &&
    bytes[offset] !== CLOSE_BRACE &&
    bytes[offset] !== CLOSE_BRACKET
  )
    offset++;
  return offset > from ? parseToken(chunk, from, offset) : -1;
}

/** Returns the closing quote's offset, or -1. `from` is a result of `skipText`. Does not validate escapes. */
function findClosingQuote(chunk: Chunk, from: number): number {
  const { bytes } = chunk;
  let offset = from;
  while (bytes[offset] === BACKSLASH && bytes[offset + 1] > CR) offset = skipText(chunk, offset + 2);
  return bytes[offset] === QUOTE ? offset : -1;
}

function readString(chunk: Chunk, from: number, pathNode: JsonPathNode): number {
  const { bytes } = chunk;
  const offset = skipText(chunk, from + 1);
  if (bytes[offset] === QUOTE) {
    if (pathNode.requiredFields !== undefined) cursor.value = chunk.slice(from + 1, offset);
    return offset + 1;
  }
  const closeOffset = findClosingQuote(chunk, offset);
  return closeOffset < 0 ? -1 : parseToken(chunk, from, closeOffset + 1);
}

function readLiteral({ view }: Chunk, offset: number, byte: number): number {
  const isFalse = byte === 0x66;
  const word = view.getInt32(isFalse ? offset + 1 : offset, true);
  cursor.value = byte === 0x6e ? null : !isFalse;
  if (isFalse) return word === FALSE_SUFFIX ? offset + 5 : -1;
  return word === NULL || word === TRUE ? offset + 4 : -1;
}

function readArray(chunk: Chunk, from: number, { itemNode }: JsonPathNode, stackTop: number, depth: number): number {
  const { bytes } = chunk;
  const array: unknown[] | undefined = itemNode.requiredFields && [];
  let offset = skipSpaces(bytes, from + 1);
  for (let hasNext = bytes[offset] !== CLOSE_BRACKET; hasNext;) {
    offset = readValue(chunk, offset, itemNode, stackTop, depth);
    if (offset < 0) return -1;
    array?.push(cursor.value);
    offset = skipSpaces(bytes, offset);
    hasNext = bytes[offset] === COMMA;
    if (hasNext) offset = skipSpaces(bytes, offset + 1);
  }
  cursor.value = array;
  return bytes[offset] === CLOSE_BRACKET ? offset + 1 : -1;
}

function buildObject(order: KeyOrder | undefined, from: number, to: number, pathNode: JsonPathNode): object {
  if (order?.buildObject !== undefined) return order.buildObject(valueStack, from);
  order?.recordUse(nameStack, from, to, pathNode.budget);
  const object: Record<string, unknown> = {};
  for (let i = from; i < to; i++) object[nameStack[i]] = valueStack[i];
  return object;
}

function readObject(chunk: Chunk, from: number, pathNode: JsonPathNode, stackBase: number, depth: number): number {
  const { bytes } = chunk;
  let order: KeyOrder | undefined = pathNode.emptyKeyOrder;
  let stackTop = stackBase;
  let offset = skipSpaces(bytes, from + 1);
  for (let hasNext = bytes[offset] !== CLOSE_BRACE; hasNext;) {
    if (bytes[offset] !== QUOTE) return -1;
    const closeOffset = findClosingQuote(chunk, skipText(chunk, offset + 1));
    const key = closeOffset < 0 ? undefined : pathNode.resolveKey(chunk, offset + 1, closeOffset + 1);
    offset = skipSpaces(bytes, closeOffset + 1);
    if (key === undefined || bytes[offset] !== COLON) return -1;
    offset = readValue(chunk, skipSpaces(bytes, offset + 1), key.pathNode, stackTop, depth);
    if (offset < 0) return -1;
    if (key.pathNode.requiredFields !== undefined) {
      nameStack[stackTop] = key.name;
      valueStack[stackTop++] = cursor.value;
      order = order?.getTransition(key, pathNode.budget);
    }
    offset = skipSpaces(bytes, offset);
    hasNext = bytes[offset] === COMMA;
    if (hasNext) offset = skipSpaces(bytes, offset + 1);
  }
  if (pathNode.requiredFields !== undefined) cursor.value = buildObject(order, stackBase, stackTop, pathNode);
  return bytes[offset] === CLOSE_BRACE ? offset + 1 : -1;
}

/** Parses the value at `offset` into `cursor`. Returns its end offset, or -1. `stackTop` is the field stack's size. */
export function readValue(
  chunk: Chunk,
  offset: number,
  pathNode: JsonPathNode,
  stackTop: number,
  depth: number,
): number {
  const byte = chunk.bytes[offset];
  if (byte === QUOTE) return readString(chunk, offset, pathNode);
  if (byte <= 0x39) {
    const end = readNumber(chunk, offset);
    return end >= 0 ? end : readLongNumber(chunk, offset);
  }
  if (byte !== OPEN_BRACE && byte !== OPEN_BRACKET) return readLiteral(chunk, offset, byte);
  if (depth === MAX_DEPTH) return -1;
  return byte === OPEN_BRACE
    ? readObject(chunk, offset, pathNode, stackTop, depth + 1)
    : readArray(chunk, offset, pathNode, stackTop, depth + 1);
}
