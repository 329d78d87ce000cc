/** Generates the fast-path byte scanner for a file's columns. The scanner stops before any blank or invalid row. */
import { evaluateCode, generateObjectLiteral } from '../../base/codegen.ts';
import { type Chunk, CR, LF, QUOTE, SPACE } from '../text/chunk.ts';
import { generateNumberCode, generateSkipCode, NUMBER_VARIABLES_CODE, POWERS_OF_TEN } from '../text/scan-code.ts';
import type { CellStyle } from './cells.ts';
import type { CsvHeader } from './header.ts';
import { InvalidCell } from './invalid-cell.ts';
import { findClosingQuote, isBlankRow, unquoteCell } from './row.ts';

export type Dialect = Omit<CsvHeader, 'start'> & {
  styles: CellStyle[];
  /** Whether the file's head contains a quote. If false, the number fast path omits the slower quote check. */
  hasQuotes: boolean;
  /** Indexed by field. String fields that are not required are skipped. Fields of other types are still validated. */
  isRequired: boolean[];
};

interface GeneratedScanner<T> {
  /** Appends rows from `offset` to `records`. Returns the offset of the first row that needs `parseRow`. */
  scanSimpleRows(chunk: Chunk, offset: number, records: unknown[]): number;
  /** Builds a record from `values`, which is indexed by field. */
  buildRecord(values: unknown[]): T;
}

/** Wider rows are parsed in a loop, because V8 optimises a very long unrolled function late or not at all. */
const MAX_UNROLLED_CELLS = 16;

/** Returns code for the variable that receives a field's value, and for the field's parser. */
type FieldCodeResolver = (fieldIndex: number, ordinal: number) => { value: string; parser: string };

/** Returns, for each cell, the indexes of the fields that are parsed from it. */
function groupFieldsByCell({ width, fields, isRequired }: Dialect): number[][] {
  const cells = Array.from({ length: width }, (): number[] => []);
  for (const [fieldIndex, { index, type }] of fields.entries())
    if (isRequired[fieldIndex] || !type.startsWith('string')) cells[index].push(fieldIndex);
  return cells;
}

/** Generates code that parses the cell at `offset` into the fields `fieldIndexes` and sets `byte` to the next byte. */
function generateCellCode(
  dialect: Dialect,
  index: number,
  fieldIndexes: number[],
  getFieldCode: FieldCodeResolver,
): string {
  const { delimiter, namedWidth, fields, styles, hasQuotes } = dialect;
  if (index >= namedWidth) return 'byte = bytes[offset];';
  const isCellEndCode = `(byte === ${delimiter} || byte === ${LF} || byte === ${CR})`;
  const generateTextAssignment = (code: string) => (fieldIndexes.length > 0 ? `text = ${code};` : '');
  const generateConversionCode = (fieldIndex: number, ordinal: number) => {
    const { value, parser } = getFieldCode(fieldIndex, ordinal);
    return fields[fieldIndex].type === 'string'
      ? `${value} = text;`
      : `if ((${value} = ${parser}(text)) instanceof InvalidCell) break rows;`;
  };
  const generalCode = `
    if (bytes[offset] === ${QUOTE}) {
      const closeOffset = findClosingQuote(chunk, offset);
      if (closeOffset < 0) break rows;
      ${generateTextAssignment('unquoteCell(chunk, offset, closeOffset)')}
      byte = bytes[offset = closeOffset + 1];
    } else {
      start = offset;
      for (;; offset++) {
        ${generateSkipCode(CR + 1, 0, delimiter)}
        byte = bytes[offset];
        if ${isCellEndCode} break;
      }
      ${generateTextAssignment('chunk.slice(start, offset)')}
    }
    ${fieldIndexes.map(generateConversionCode).join(' ')}`;
  const [fieldIndex] = fieldIndexes;
  if (fieldIndexes.length !== 1 || !fields[fieldIndex].type.startsWith('number') || delimiter === 46)
    return generalCode;
  const { decimal, ambiguousMarks } = styles[fieldIndex];
  // An ambiguous mark falls back to the cell parser. A mark that equals the delimiter is valid only inside quotes.
  const generateMarkCode = (mark: string) => {
    const byte = mark.charCodeAt(0);
    return ambiguousMarks.includes(mark) ? undefined : byte === delimiter ? `(isQuoted ? ${byte} : -1)` : `${byte}`;
  };
  return `{
    const cellStart = offset, isQuoted = ${hasQuotes} && bytes[offset] === ${QUOTE};
    if (isQuoted) offset++;
    let number; ${generateNumberCode('number', generateMarkCode(decimal) ?? '-1', generateMarkCode(decimal === '.' ? ',' : '.'))}
    if (isQuoted) { if (byte === ${QUOTE}) byte = bytes[++offset]; else digitCount = 0; }
    if (digitCount > 0 && ${isCellEndCode}) { ${dialect.isRequired[fieldIndex] ? `${getFieldCode(fieldIndex, 0).value} = number;` : ''} }
    else { offset = cellStart; ${generalCode} }
  }`;
}

const generateDelimiterCode = ({ delimiter, isSpaced }: Dialect) =>
  `if (byte !== ${delimiter}) break rows; offset++; ${isSpaced ? `if (bytes[offset] === ${SPACE}) offset++;` : ''}`;

function generateUnrolledRow(dialect: Dialect) {
  const getFieldCode: FieldCodeResolver = (fieldIndex) => ({
    value: `value${fieldIndex}`,
    parser: `parsers[${fieldIndex}]`,
  });
  const cells = groupFieldsByCell(dialect).map((fieldIndexes, index) =>
    generateCellCode(dialect, index, fieldIndexes, getFieldCode),
  );
  const variables = dialect.fields.map((_, fieldIndex) => `let value${fieldIndex};`);
  return { scope: {}, code: variables.join(' ') + cells.join(generateDelimiterCode(dialect)) };
}

/** Cells with identical code share a `switch` case. `fieldOrder` lists the field indexes in cell order. */
function generateLoopedRow(dialect: Dialect) {
  const getFieldCode: FieldCodeResolver = (_, ordinal) => ({
    value: `values[fieldOrder[orderIndex + ${ordinal}]]`,
    parser: `parsers[fieldOrder[orderIndex + ${ordinal}]]`,
  });
  const fieldsByCell = groupFieldsByCell(dialect);
  const cells = fieldsByCell.map(
    (fieldIndexes, index) =>
      `${generateCellCode(dialect, index, fieldIndexes, getFieldCode)} orderIndex += ${fieldIndexes.length};`,
  );
  const cases = [...new Set(cells)];
  const scope = {
    caseIndexes: Int32Array.from(cells, (cell) => cases.indexOf(cell)),
    fieldOrder: Int32Array.from(fieldsByCell.flat()),
    values: dialect.fields.map(() => undefined),
  };
  const code = `for (let index = 0, orderIndex = 0; ; ) {
    switch (caseIndexes[index]) { ${cases.map((cell, caseIndex) => `case ${caseIndex}: { ${cell} break; }`).join('\n')} }
    if (++index === ${dialect.width}) break;
    ${generateDelimiterCode(dialect)}
  }`;
  return { scope, code };
}

/** `parsers` holds the cell parser for each of `dialect.fields`. */
export function generateScanner<T>(dialect: Dialect, parsers: ((cell: string) => unknown)[]): GeneratedScanner<T> {
  const { delimiter, width, fields, isRequired } = dialect;
  const isLooped = width > MAX_UNROLLED_CELLS;
  const row = isLooped ? generateLoopedRow(dialect) : generateUnrolledRow(dialect);
  const generateRecordCode = (getValueCode: (fieldIndex: number) => string) =>
    generateObjectLiteral(
      fields.flatMap(({ name }, fieldIndex) => (isRequired[fieldIndex] ? [[name, getValueCode(fieldIndex)]] : [])),
    );
  return evaluateCode(
    {
      InvalidCell,
      findClosingQuote,
      unquoteCell,
      isBlankRow,
      POWERS_OF_TEN,
      parsers,
      ...row.scope,
    },
    `const buildRecord = (values) => (${generateRecordCode((fieldIndex) => `values[${fieldIndex}]`)});
    return {
      buildRecord,
      scanSimpleRows(chunk, rowStart, records) {
        const { bytes, view, end } = chunk;
        ${NUMBER_VARIABLES_CODE}
        rows: while (rowStart < end && ${width > 0} && chunk.isUtf8) {
          let offset = rowStart, text;
          byte = bytes[offset];
          if ((byte <= ${SPACE} || byte === ${delimiter}) && isBlankRow(bytes, offset, ${delimiter})) break;
          ${row.code}
          if (byte !== ${LF} && byte !== ${CR}) break;
          records[records.length] = ${isLooped ? 'buildRecord(values)' : generateRecordCode((fieldIndex) => `value${fieldIndex}`)};
          rowStart = chunk.skipLineBreak(offset);
        }
        return rowStart;
      },
    };`,
  );
}
