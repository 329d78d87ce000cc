/**
 * Generates a parser for lines with the same keys, key order and whitespace as a sample line.
 * The parser produces the same value as `JSON.parse`, or stops before the line.
 */
import { evaluateCode, generateObjectLiteral } from '../../base/codegen.ts';
import { type Fields, getNestedFields } from '../../base/fields.ts';
import { type Chunk, CR, LF, QUOTE } from '../text/chunk.ts';
import { generateNumberCode, NUMBER_VARIABLES_CODE, POWERS_OF_TEN } from '../text/scan-code.ts';
import { cursor, IS_JSON_NUMBER_CODE, readValue, SKIP_TEXT_CODE } from './parser.ts';
import { CacheBudget, JsonPathNode } from './path-nodes.ts';

/** Appends consecutive matching lines from `offset` to `records`. Returns the offset of the first mismatching line. */
export type Matcher = (chunk: Chunk, offset: number, records: unknown[]) => number;

/** Limits the size of the generated function, because V8 does not optimise very long functions. */
const MAX_VALUES = 48;
const MAX_DEPTH = 8;

const generateFallbackCode = (variable: string, from: string) =>
  `offset = readValue(chunk, ${from}, ${variable}PathNode, 0, 0); if (offset < 0) break; ${variable} = cursor.value;`;

const generateStringCode = (variable: string, isRequired: boolean) => `
  from = offset;
  byte = 0;
  if (bytes[offset++] === ${QUOTE}) {
    ${SKIP_TEXT_CODE}
    byte = bytes[offset];
  }
  if (byte === ${QUOTE}) ${isRequired ? `${variable} = chunk.slice(from + 1, offset++)` : 'offset++'}; else { ${generateFallbackCode(variable, 'from')} }`;

const generateJsonNumberCode = (variable: string) => `
  from = offset;
  let ${variable}Number; ${generateNumberCode(`${variable}Number`)}
  if (${IS_JSON_NUMBER_CODE}) ${variable} = ${variable}Number; else { ${generateFallbackCode(variable, 'from')} }`;

/** Generates a condition that is true if the bytes at `offset` differ from `text`. */
function generateMismatchCode(text: string): string {
  const bytes = Buffer.from(text);
  const checks: string[] = [];
  // The last word overlaps the previous word. Short-circuiting on a mismatch keeps all reads within the padding.
  if (bytes.length < 4) checks.push(...[...bytes].map((byte, i) => `bytes[offset + ${i}] !== ${byte}`));
  else {
    for (let i = 0; i < bytes.length; i += 4) {
      const wordOffset = Math.min(i, bytes.length - 4);
      checks.push(`view.getInt32(offset + ${wordOffset}, true) !== ${bytes.readInt32LE(wordOffset)}`);
    }
  }
  return checks.join(' || ');
}

const generateLiteralCode = (text: string) =>
  `if (${generateMismatchCode(text)}) break; offset += ${Buffer.byteLength(text)};`;

/** Traverses a valid JSON line and generates code that matches its literal text and parses its values. */
class MatcherBuilder {
  readonly statements: string[] = [];
  /** One node per value, which holds the general parser's key cache for that value. */
  readonly pathNodes: JsonPathNode[] = [];
  private readonly budget = new CacheBudget();
  private readonly tokens: string[];
  private tokenIndex = 0;
  private literal = '';

  constructor(line: string) {
    this.tokens = line.match(/"[^"\\]*(?:\\.[^"\\]*)*"|[ \t]+|[{}[\]:,]|[^{}[\]:," \t]+/g) ?? [];
  }

  /** Returns an expression that builds the next value, projected to `requiredFields`. */
  compileValue(depth: number, requiredFields: Fields | undefined): string {
    const firstToken = this.peekToken();
    if (firstToken === '{' && depth < MAX_DEPTH) return this.compileObject(depth, requiredFields);
    const variable = `value${this.pathNodes.push(new JsonPathNode(requiredFields, this.budget)) - 1}`;
    this.flushLiteral();
    const code =
      firstToken[0] === '"'
        ? generateStringCode(variable, requiredFields !== undefined)
        : /^[-\d]/.test(firstToken)
          ? generateJsonNumberCode(variable)
          : generateFallbackCode(variable, 'offset');
    this.statements.push(`let ${variable}; ${code}`);
    let openBracketCount = 0;
    do {
      const token = this.tokens[this.tokenIndex++];
      openBracketCount += Number(token === '{' || token === '[') - Number(token === '}' || token === ']');
    } while (openBracketCount > 0);
    return variable;
  }

  flushLiteral(): void {
    this.peekToken();
    if (this.literal) this.statements.push(generateLiteralCode(this.literal));
    this.literal = '';
  }

  private compileObject(depth: number, requiredFields: Fields | undefined): string {
    const fields: [string, string][] = [];
    this.consumeToken();
    while (this.peekToken() !== '}') {
      if (this.peekToken() === ',') this.consumeToken();
      const name = JSON.parse(this.consumeToken()) as string;
      this.consumeToken();
      const nestedFields = requiredFields && getNestedFields(requiredFields, name);
      const valueCode = this.compileValue(depth + 1, nestedFields);
      if (nestedFields) fields.push([name, valueCode]);
    }
    this.consumeToken();
    return generateObjectLiteral(fields);
  }

  /** Returns the next token without consuming it. Appends any preceding whitespace to `literal`. */
  private peekToken(): string {
    if (/^[ \t]/.test(this.tokens[this.tokenIndex] ?? '')) this.literal += this.tokens[this.tokenIndex++];
    return this.tokens[this.tokenIndex];
  }

  private consumeToken(): string {
    const token = this.peekToken();
    this.literal += token;
    this.tokenIndex++;
    return token;
  }
}

/** `line` must be valid JSON. Returns undefined if it is not an object, is too long or exceeds `MAX_VALUES`. */
export function compileMatcher(line: string, requiredFields: Fields): Matcher | undefined {
  if (!line.trimStart().startsWith('{') || line.length > 32_768) return undefined;
  const builder = new MatcherBuilder(line);
  const recordCode = builder.compileValue(0, requiredFields);
  builder.flushLiteral();
  if (builder.pathNodes.length > MAX_VALUES) return undefined;
  return evaluateCode<Matcher>(
    {
      readValue,
      cursor,
      POWERS_OF_TEN,
      ...Object.fromEntries(builder.pathNodes.map((pathNode, i) => [`value${i}PathNode`, pathNode])),
    },
    `return function matchLines(chunk, lineStart, records) {
      const { bytes, view, end } = chunk;
      ${NUMBER_VARIABLES_CODE}
      while (lineStart < end) {
        let offset = lineStart, from = 0;
        ${builder.statements.join('\n')}
        if (bytes[offset] !== ${LF} && bytes[offset] !== ${CR}) break;
        records[records.length] = ${recordCode};
        lineStart = chunk.skipLineBreak(offset);
      }
      return lineStart;
    }`,
  );
}
