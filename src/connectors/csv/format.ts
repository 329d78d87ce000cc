/** Reads CSV with a byte scanner generated for the file's columns. Irregular rows fall back to `parseRow`. */
import { inspectValue } from '../../base/errors/errors.ts';
import { type Fields, getNestedFields } from '../../base/fields.ts';
import { InvalidRecord } from '../text/chunk.ts';
import type { Layout, Scanner, TextFormat } from '../text/text-format.ts';
import { createCellParser } from './cells.ts';
import { type CsvOptions, parseHeader } from './header.ts';
import { InvalidCell } from './invalid-cell.ts';
import { findNextRow, parseRow, type Row } from './row.ts';
import { type Dialect, generateScanner } from './scanner.ts';
import { inferCellStyles } from './styles.ts';

function createCsvScanner<T>(dialect: Dialect): Scanner<T> {
  const { delimiter, isSpaced, width, namedWidth, fields, styles } = dialect;
  const parsers = fields.map(({ type }, fieldIndex) => createCellParser(type, styles[fieldIndex]));
  const { scanSimpleRows, buildRecord } = generateScanner<T>(dialect, parsers);

  function parseRecord({ cells, from: offset }: Row): T | InvalidRecord {
    if (cells.length !== width) {
      const delimiterText = String.fromCharCode(delimiter);
      // A single-column file with semicolon delimiters contains no semicolon, and its commas are unquoted.
      const hint =
        width === 1 && delimiterText === ','
          ? "If the file has one column and its commas belong to the cells, pass delimiter: ';'. Otherwise fix the row."
          : `Fix the row. A cell that contains ${JSON.stringify(delimiterText)} or a line break must be in quotes.`;
      return new InvalidRecord(
        offset,
        `this row has ${cells.length} ${cells.length === 1 ? 'cell' : 'cells'}, and the header has ${width}`,
        hint,
      );
    }
    const unnamedCell = cells.slice(namedWidth).find((cell) => cell.trim() !== '');
    if (unnamedCell !== undefined) {
      const hint = 'Name that column in the header, or select the other columns with the columns option.';
      return new InvalidRecord(
        offset,
        `${inspectValue(unnamedCell)} is in a column without a name (column ${cells.indexOf(unnamedCell, namedWidth) + 1})`,
        hint,
      );
    }
    const values = fields.map(({ index }, fieldIndex) => parsers[fieldIndex](cells[index]));
    const fieldIndex = values.findIndex((value) => value instanceof InvalidCell);
    if (fieldIndex < 0) return buildRecord(values);
    const [{ name, index }, { cause, hint }] = [fields[fieldIndex], values[fieldIndex] as InvalidCell];
    const cellText = cells[index].trim() === '' ? 'the cell' : inspectValue(cells[index]);
    return new InvalidRecord(offset, `${cellText} in the column "${name}" ${cause}`, hint);
  }

  return (chunk, records, onInvalid) => {
    let offset = scanSimpleRows(chunk, 0, records);
    while (offset < chunk.end) {
      const row = parseRow(chunk, offset, delimiter, isSpaced);
      if (!row) break;
      if (!row.isBlank) {
        const record = chunk.findEncodingError(offset, row.nextOffset) ?? row.quoteError ?? parseRecord(row);
        if (record instanceof InvalidRecord) onInvalid(record, offset, row.nextOffset);
        else records.push(record);
      }
      offset = scanSimpleRows(chunk, row.nextOffset, records);
    }
    return offset;
  };
}

const MAX_CACHED_SCANNERS = 16;

export function createCsvFormat<T>(options: CsvOptions, requiredFields: Fields): TextFormat<T> {
  // Files with the same dialect share a scanner, to reuse the code that V8 has already optimised.
  const scanners = new Map<string, Scanner<T>>();
  return (head) => {
    const header = parseHeader(head, options);
    if (!header) return undefined;
    const { start, ...dialect } = {
      ...header,
      hasQuotes: head.chunk.text.includes('"'),
      isRequired: header.fields.map(({ name }) => getNestedFields(requiredFields, name) !== undefined),
      styles: inferCellStyles(head.chunk, header, options),
    };
    const key = JSON.stringify(dialect);
    const scanChunk = scanners.get(key) ?? createCsvScanner<T>(dialect);
    if (scanners.size >= MAX_CACHED_SCANNERS) scanners.clear();
    scanners.set(key, scanChunk);
    // `findNextRow` recognises only quotes directly after a delimiter, so a file with `isSpaced` is a single split.
    const findNextRecord: Layout<T>['findNextRecord'] = async (file, splitOffset, recordOffset) =>
      dialect.isSpaced ? file.size : findNextRow(file, splitOffset, recordOffset, dialect.delimiter);
    return { start, scanChunk, findNextRecord };
  };
}
