/** Generates the loops that encode records of one shape into columns and decode them. */

import { evaluateCode, generateObjectLiteral, quoteString } from '../base/codegen.ts';
import { type Fields, getNestedFields } from '../base/fields.ts';
import { ensureCapacity } from '../base/memory.ts';
import { isJsonSafe, parseJson } from './json-value.ts';
import type { Shape } from './shape.ts';

export const MAX_PAGE_ROWS = 4096;

/** The number of columns of each kind in a shape. */
export interface ColumnWidths {
  floats: number;
  ints: number;
  bytes: number;
  strings: number;
  extras: number;
}

/**
 * Column `c` of row `i` is at index `c * count + i`. A row's strings are contiguous in `text`, so a sort or a join
 * copies them as one range: string `s` ends at `ends[i * strings + s + 1]`.
 */
export interface Columns {
  count: number;
  floats: Float64Array;
  ints: Int32Array;
  bytes: Uint8Array;
  ends: Int32Array;
  text: string;
  extras: unknown[];
}

export interface ShapedColumns extends Columns {
  code: ShapeCode;
}

export const createEmptyColumns = (): Columns => ({
  count: 0,
  floats: new Float64Array(0),
  ints: new Int32Array(0),
  bytes: new Uint8Array(0),
  ends: new Int32Array(1),
  text: '',
  extras: [],
});

/** Resets the reusable `columns` and ensures capacity for `count` rows. */
export function resizeColumns(columns: Columns, widths: ColumnWidths, count: number): void {
  columns.count = count;
  columns.floats = ensureCapacity(columns.floats, widths.floats * count);
  columns.ints = ensureCapacity(columns.ints, widths.ints * count);
  columns.bytes = ensureCapacity(columns.bytes, widths.bytes * count);
  columns.ends = ensureCapacity(columns.ends, widths.strings * count + 1);
  columns.text = '';
  columns.extras = [];
}

export interface ShapeCode {
  /** The shape as JSON, as stored in a page. */
  json: string;
  widths: ColumnWidths;
  /** Whether the shape has a `json` or `any` column, which accepts almost any value. */
  hasUntypedColumn: boolean;
  /** Writes up to `columns.count` rows, stopping at `maxTextLength`. Returns the row count; -1 on a shape mismatch. */
  write(records: readonly unknown[], from: number, columns: Columns, maxTextLength: number): number;
  decodeRows(columns: Columns): unknown[];
  /** Returns a variant of `decodeRows` that may omit fields outside `requiredFields`. */
  getRowDecoder(requiredFields: Fields): ShapeCode['decodeRows'];
}

interface CodeFragment {
  /** Statements that check and store the value. */
  write: string;
  /** Statements that store a placeholder for an absent value. */
  skip: string;
  /** Returns an expression that decodes the `requiredFields` of the value. */
  generateRead(requiredFields: Fields): string;
}

const PRESENT = 0;
const NULL = 1;
const UNDEFINED = 2;

class FragmentGenerator {
  readonly widths: ColumnWidths = { floats: 0, ints: 0, bytes: 0, strings: 0, extras: 0 };
  /** The names of each object's fields. */
  readonly names: string[][] = [];
  hasUntypedColumn = false;
  private variableCount = 0;

  generateFragment(shape: Shape, value: string): CodeFragment {
    if (typeof shape === 'string') return this.generateLeaf(shape, value);
    if ('optional' in shape) {
      const element = this.allocateColumn('bytes');
      const { write, skip, generateRead } = this.generateFragment(shape.optional, value);
      return {
        write: `if (${value} == null) { ${element} = ${value} === null ? ${NULL} : ${UNDEFINED}; ${skip} }
          else { ${element} = ${PRESENT}; ${write} }`,
        skip: `${element} = 0; ${skip}`,
        generateRead: (requiredFields) =>
          `(${element} === ${PRESENT} ? ${generateRead(requiredFields)} : ${element} === ${NULL} ? null : undefined)`,
      };
    }
    const members = 'items' in shape ? shape.items.map((item, i) => [`${i}`, item] as const) : shape.fields;
    const parts = members.map(([name, member]) => {
      const variable = `v${this.variableCount++}`;
      return {
        name,
        loadStatement: `const ${variable} = ${value}[${quoteString(name)}];`,
        ...this.generateFragment(member, variable),
      };
    });
    const fieldNameCheck = `const expected = names[${this.names.push(members.map(([name]) => name)) - 1}];
      let n = 0;
      for (const name in ${value}) if (n === ${parts.length} || name !== expected[n++]) return -1;
      if (n !== ${parts.length}) return -1;`;
    // The prototype is checked after the loads, where V8 already knows the object's hidden class.
    return {
      write: `if (typeof ${value} !== 'object' || ${value} === null) return -1;
        ${parts.map((part) => part.loadStatement).join(' ')}
        if (Object.getPrototypeOf(${value}) !== ${'items' in shape ? 'Array' : 'Object'}.prototype) return -1;
        { ${'items' in shape ? `if (${value}.length !== ${parts.length}) return -1;` : fieldNameCheck} }
        ${parts.map((part) => part.write).join('\n')}`,
      skip: parts.map((part) => part.skip).join(' '),
      generateRead(requiredFields) {
        const reads = parts.map(({ name, generateRead }) => {
          const nestedFields = getNestedFields(requiredFields, name);
          return [name, nestedFields ? generateRead(nestedFields) : ''] as const;
        });
        if ('items' in shape) return `[${reads.map(([, code]) => code || 'undefined').join(', ')}]`;
        return generateObjectLiteral(reads.filter(([, code]) => code));
      },
    };
  }

  private generateLeaf(shape: Shape & string, value: string): CodeFragment {
    const createFixedWidthFragment = (
      element: string,
      typeCheck: string,
      encodedValue: string,
      readExpression: string,
    ): CodeFragment => ({
      write: `if (!(${typeCheck})) return -1; ${element} = ${encodedValue};`,
      skip: `${element} = 0;`,
      generateRead: () => readExpression,
    });
    const generateTypeCheck = (type: string) => `typeof ${value} === '${type}'`;
    if (shape === 'string' || shape === 'json') {
      const start = `ends[i * strings + ${this.widths.strings}]`;
      const end = `ends[i * strings + ${++this.widths.strings}]`;
      const skip = `${end} = text.length;`;
      if (shape === 'json') {
        this.hasUntypedColumn = true;
        return {
          write: `if (!isJsonSafe(${value})) return -1; text += JSON.stringify(${value}); ${skip}`,
          skip,
          generateRead: () => `parseJson(text.substring(${start}, ${end}))`,
        };
      }
      return {
        write: `if (!(${generateTypeCheck('string')})) return -1; text += ${value}; ${skip}`,
        skip,
        generateRead: () => `text.substring(${start}, ${end})`,
      };
    }
    if (shape === 'any') {
      this.hasUntypedColumn = true;
      const readExpression = `extras[i * extraWidth + ${this.widths.extras++}]`;
      return { write: `extras.push(${value});`, skip: 'extras.push(0);', generateRead: () => readExpression };
    }
    const element = this.allocateColumn(shape === 'int' ? 'ints' : shape === 'boolean' ? 'bytes' : 'floats');
    if (shape === 'int')
      return createFixedWidthFragment(
        element,
        `${generateTypeCheck('number')} && Object.is(${value}, ${value} | 0)`,
        value,
        element,
      );
    if (shape === 'float') return createFixedWidthFragment(element, generateTypeCheck('number'), value, element);
    if (shape === 'boolean')
      return createFixedWidthFragment(element, generateTypeCheck('boolean'), `${value} ? 1 : 0`, `${element} === 1`);
    const isDate = `${value} instanceof Date && Object.getPrototypeOf(${value}) === Date.prototype`;
    return createFixedWidthFragment(element, isDate, `${value}.getTime()`, `new Date(${element})`);
  }

  private allocateColumn(kind: 'floats' | 'ints' | 'bytes'): string {
    return `${kind}[${this.widths[kind]++} * count + i]`;
  }
}

const MAX_CACHED_SHAPES = 256;
const codeCache = new Map<string, ShapeCode>();

/** Compiles and caches the code for a shape. `json` is the shape as stored in a page. */
export function compileShape(json: string, parseShape: (json: string) => Shape = JSON.parse): ShapeCode {
  let code = codeCache.get(json);
  if (code) return code;
  const generator = new FragmentGenerator();
  const { write, generateRead } = generator.generateFragment(parseShape(json), 'record');
  const { widths, names, hasUntypedColumn } = generator;
  const prologue = 'const { count, floats, ints, bytes, ends, extras } = columns; let { text } = columns;';
  const compileLoop = <T>(signature: string, body: string) =>
    evaluateCode<T>(
      { names, isJsonSafe, parseJson },
      `const strings = ${widths.strings}, extraWidth = ${widths.extras};
      return function ${signature} { ${prologue} ${body} };`,
    );
  const decoders = new WeakMap<object, ShapeCode['decodeRows']>();
  const compileDecoder = (requiredFields: Fields) =>
    compileLoop<ShapeCode['decodeRows']>(
      'decodeRows(columns)',
      `const records = new Array(count);
      for (let i = 0; i < count; i++) records[i] = ${generateRead(requiredFields)};
      return records;`,
    );
  const decodeRows = compileDecoder('all');
  code = {
    json,
    widths,
    hasUntypedColumn,
    write: compileLoop(
      'write(records, from, columns, maxTextLength)',
      `let i = 0;
      for (; i < count && text.length < maxTextLength; i++) { const record = records[from + i]; ${write} }
      columns.text = text;
      return i;`,
    ),
    decodeRows,
    getRowDecoder(requiredFields) {
      if (requiredFields !== 'all' && !decoders.has(requiredFields))
        decoders.set(requiredFields, compileDecoder(requiredFields));
      return decoders.get(requiredFields as object) ?? decodeRows;
    },
  };
  if (codeCache.size >= MAX_CACHED_SHAPES) codeCache.clear();
  codeCache.set(json, code);
  return code;
}
