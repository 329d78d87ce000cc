/** Encoders for CSV and plain lines, whose values are untyped text. Arrays and objects are serialized as JSON. */
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import type { ShapeCode, ShapedColumns } from '../../page/shape-code.ts';
import { JsonEncoder } from '../json/encoder.ts';
import { LF } from '../text/chunk.ts';
import {
  ALL_CHARACTERS,
  createCharacterTable,
  formatIsoDate,
  type Table,
  TextBuffer,
  type TextEncoder,
  UnwritableValue,
} from '../text/text-buffer.ts';
import { getColumnKinds, writeColumns } from './column-writer.ts';
import { isBlankRow } from './row.ts';

const COMMA = 44;
const NEEDS_QUOTES = /[",\r\n]/;
const UNQUOTED_CHARACTERS = createCharacterTable((character) => !NEEDS_QUOTES.test(character));

const jsonEncoder = new JsonEncoder();
const jsonBuffer = new TextBuffer();

function stringifyValue(value: unknown): string {
  if (typeof value === 'string') return value;
  if (value === null || value === undefined) return '';
  if (value instanceof Date) return formatIsoDate(value);
  jsonBuffer.length = 0;
  jsonEncoder.writeValue(value, jsonBuffer);
  return jsonBuffer.takeBytes().toString();
}

export class LinesEncoder implements TextEncoder {
  write(records: readonly unknown[], out: TextBuffer): void {
    try {
      for (const record of records) {
        const line = stringifyValue(record);
        if (!out.tryWritePlain(line, ALL_CHARACTERS)) out.writeText(line);
        out.writeByte(LF);
      }
    } catch (error) {
      throw UnwritableValue.toUserError(error, 'a line of text');
    }
  }
}

const quoteCell = (text: string) => `"${text.replaceAll('"', '""')}"`;

function writeCell(value: unknown, out: TextBuffer): void {
  if (typeof value === 'number') out.writeNumber(value);
  else if (typeof value !== 'string' || !out.tryWritePlain(value, UNQUOTED_CHARACTERS)) {
    const text = stringifyValue(value);
    out.writeText(NEEDS_QUOTES.test(text) ? quoteCell(text) : text);
  }
}

/** Words that spreadsheet applications parse as booleans, depending on the locale. */
const BOOLEAN_WORDS =
  /^(true|false|wahr|falsch|vrai|faux|verdadero|verdadeiro|vero|falso|waar|onwaar|sant|falskt|sand|falsk|sann|usann|tosi|epätosi|prawda|fałsz|pravda|nepravda|igaz|hamis|doğru|yanlış|истина|ложь)\s*$/iu;
/** Starts with a letter and has no digit, so a spreadsheet cannot parse it as a formula, number, date or time. */
const SPREADSHEET_SAFE_TEXT = /^\p{L}\P{Nd}*$/u;
/** Spreadsheets store numbers with 15 significant digits. */
const SPREADSHEET_PRECISION_LIMIT = 10n ** 15n;

function writeSpreadsheetCell(value: unknown, out: TextBuffer): void {
  const isText =
    typeof value === 'bigint'
      ? value >= SPREADSHEET_PRECISION_LIMIT || value <= -SPREADSHEET_PRECISION_LIMIT
      : value !== '' && (typeof value === 'string' || (typeof value === 'object' && value && !(value instanceof Date)));
  if (!isText) writeCell(value, out);
  else {
    const text = stringifyValue(value);
    // Always quoted, since a spreadsheet may also split at a semicolon or a tab.
    out.writeText(quoteCell(SPREADSHEET_SAFE_TEXT.test(text) && !BOOLEAN_WORDS.test(text) ? text : `'${text}`));
  }
}

/** Writes `values` as one row. `names` holds the column names for error messages. */
function writeRow(
  values: readonly unknown[],
  out: TextBuffer,
  names: readonly string[],
  writeValue: typeof writeCell,
): void {
  const start = out.length;
  for (const [index, value] of values.entries()) {
    if (index > 0) out.writeByte(COMMA);
    try {
      writeValue(value, out);
    } catch (error) {
      throw UnwritableValue.toUserError(UnwritableValue.prependPath(names[index], error), 'CSV');
    }
  }
  out.writeByte(LF);
  if (!isBlankRow(out.bytes, start, COMMA)) return;
  // Quote the first cell, because CSV readers skip blank rows.
  out.length = start;
  out.writeText(`${[quoteCell(stringifyValue(values[0])), ...values.slice(1).map(stringifyValue)].join(',')}\n`);
}

export function encodeCsvHeader(columns: string[], isForSpreadsheet: boolean): Buffer {
  const out = new TextBuffer();
  // Without a byte-order mark, Excel reads the file in the system's code page.
  if (isForSpreadsheet) out.writeText('\ufeff');
  writeRow(columns, out, columns, isForSpreadsheet ? writeSpreadsheetCell : writeCell);
  return out.takeBytes();
}

/** Columns are the record fields in order of first appearance. Each row has a cell for every column seen so far. */
export class CsvEncoder implements TextEncoder {
  private readonly columns: string[] = [];
  private readonly columnIndexes = new Map<string, number>();
  private readonly writeCell: typeof writeCell;
  private firstRowWidth = -1;
  private cachedShape: { code: ShapeCode; width: number; kinds: Uint8Array | undefined } | undefined;

  constructor(isForSpreadsheet: boolean) {
    this.writeCell = isForSpreadsheet ? writeSpreadsheetCell : writeCell;
  }

  getTable(): Table {
    return { columns: [...this.columns], isWhole: this.firstRowWidth === this.columns.length };
  }

  write(records: readonly unknown[], out: TextBuffer): void {
    for (let i = 0; i < records.length; i++) {
      const record = records[i] as Record<string, unknown>;
      const prototype = typeof record === 'object' && record !== null && Object.getPrototypeOf(record);
      if (prototype !== Object.prototype && prototype !== null) {
        throw new MillraceError(
          'BAD_VALUE',
          `writeCsv received ${inspectValue(record)}, which is not a plain object.`,
          {
            hint: 'Map each record to an object whose fields are the columns.',
          },
        );
      }
      const start = out.length;
      if (this.tryWriteRegularRecord(record, out)) continue;
      out.length = start;
      this.writeGeneralRecord(record, out);
    }
  }

  writeColumns(rows: ShapedColumns, out: TextBuffer): boolean {
    const { code } = rows;
    const { columns } = this;
    if (this.cachedShape?.code !== code || this.cachedShape.width !== columns.length)
      this.cachedShape = { code, width: columns.length, kinds: getColumnKinds(code, columns) };
    const { kinds } = this.cachedShape;
    return kinds !== undefined && this.writeCell === writeCell && writeColumns(rows, kinds, out);
  }

  /** Fast path for a record whose fields match `columns` in order. Returns false if `writeGeneralRecord` is needed. */
  private tryWriteRegularRecord(record: Record<string, unknown>, out: TextBuffer): boolean {
    const { columns } = this;
    const start = out.length;
    let fieldCount = 0;
    try {
      for (const name in record) {
        if (name !== columns[fieldCount++]) return false;
        this.writeCell(record[name], out);
        out.writeByte(COMMA);
      }
    } catch {
      return false;
    }
    if (fieldCount === 0 || fieldCount !== columns.length) return false;
    out.bytes[out.length - 1] = LF;
    return !isBlankRow(out.bytes, start, COMMA);
  }

  private writeGeneralRecord(record: Record<string, unknown>, out: TextBuffer): void {
    const values = new Array(this.columns.length);
    for (const [name, value] of Object.entries(record)) {
      if (!this.columnIndexes.has(name)) this.columnIndexes.set(name, this.columns.push(name) - 1);
      values[this.columnIndexes.get(name) as number] = value;
    }
    if (this.firstRowWidth < 0) this.firstRowWidth = this.columns.length;
    writeRow(values, out, this.columns, this.writeCell);
  }
}
