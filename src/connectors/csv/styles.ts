/** Infers each column's number and date format from the file's head, unless the options specify the format. */
import type { Chunk } from '../text/chunk.ts';
import type { CellStyle } from './cells.ts';
import { inferDateOrder, parseDateOrder } from './dates.ts';
import type { CsvHeader, CsvOptions } from './header.ts';
import { createNumberStyle, inferDecimalMarks } from './numbers.ts';
import { parseRow } from './row.ts';

const [COMMA, SEMICOLON] = [44, 59];

function parseHeadRows(head: Chunk, { start, delimiter, isSpaced, width }: CsvHeader): string[][] {
  const rows: string[][] = [];
  for (let offset = start; offset < head.end;) {
    const row = parseRow(head, offset, delimiter, isSpaced);
    if (row && !row.quoteError && row.cells.length === width) rows.push(row.cells);
    offset = row?.nextOffset ?? head.end;
  }
  return rows;
}

/** Whether the head may contain localized numbers or non-ISO dates. Avoids parsing the head twice for most files. */
function needsStyleInference({ text }: Chunk, delimiter: number, kind: 'number' | 'date'): boolean {
  if (kind === 'date') return /(?<!\d)\d\d?[-/. ]+\d\d?[-/. ]+\d{4}/.test(text);
  if (delimiter === COMMA) return text.includes('"') && /"[^",\n]*\d,\d/.test(text);
  return (delimiter === SEMICOLON ? /\d[.,]\d/ : /\d,\d/).test(text);
}

export function inferCellStyles(head: Chunk, header: CsvHeader, { decimal, dateFormat }: CsvOptions): CellStyle[] {
  const { fields, delimiter } = header;
  let rows: string[][] | undefined;
  const sampleColumns = (kind: 'number' | 'date', typePattern: RegExp) => {
    const needsSample = fields.some(({ type }) => typePattern.test(type)) && needsStyleInference(head, delimiter, kind);
    if (needsSample) rows ??= parseHeadRows(head, header);
    return fields.map(
      ({ type, index }) => (needsSample && typePattern.test(type) && rows?.map((row) => row[index].trim())) || [],
    );
  };
  const decimals = decimal ? [] : sampleColumns('number', /number|bigint/).map(inferDecimalMarks);
  const orders = dateFormat ? [] : sampleColumns('date', /date/).map(inferDateOrder);
  // A column with no unambiguous value inherits the format of the other columns, if they agree.
  const fileDecimals = [...new Set(decimals.flat())];
  const fileOrders = [...new Set(orders.filter(Boolean))];
  return fields.map((_, fieldIndex) => ({
    ...(decimal
      ? { decimal, ambiguousMarks: '' }
      : createNumberStyle(
          decimals[fieldIndex].length > 0 ? decimals[fieldIndex] : fileDecimals,
          delimiter === SEMICOLON,
        )),
    ...(dateFormat
      ? { order: parseDateOrder(dateFormat), isExplicit: true }
      : { order: orders[fieldIndex] ?? (fileOrders.length === 1 ? fileOrders[0] : undefined) }),
  }));
}
