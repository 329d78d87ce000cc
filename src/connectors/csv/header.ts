/** Detects a CSV file's delimiter and header row from its first rows, skipping any title rows. */
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { findClosestName } from '../../base/errors/suggest.ts';
import { type Chunk, countLineBreaks } from '../text/chunk.ts';
import type { Head } from '../text/text-format.ts';
import type { ColumnType } from './cells.ts';
import { parseRow, type Row } from './row.ts';

export interface CsvOptions {
  /** The columns to read, with their types. Without it, every column is read as a string. */
  columns?: Record<string, ColumnType>;
  /** `true`, or the column names of a file that has no header. */
  header?: true | readonly string[];
  /** One character. By default, detected among comma, semicolon, tab and pipe. */
  delimiter?: string;
  /** The decimal mark. By default, inferred from the file's first numbers. */
  decimal?: '.' | ',';
  /** The order of day, month and year, such as `'DD/MM/YYYY'`. By default, inferred from the file's first dates. */
  dateFormat?: string;
}

export interface CsvHeader {
  /** Byte offset of the first record. */
  start: number;
  delimiter: number;
  /** Whether every delimiter is followed by a space, as is common in manually written files. */
  isSpaced: boolean;
  width: number;
  /** Columns from this index on are unnamed and must be empty, as when every row ends with a delimiter. */
  namedWidth: number;
  fields: { name: string; index: number; type: ColumnType }[];
}

const DELIMITERS = [',', ';', '\t', '|'];
const SAMPLE_ROWS = 30;

const normalizeName = (name: string) => name.trim().toLowerCase().normalize();
/** Also removes word separators, except between digits and at either end: `q1_1` is not `q11`, `_id` is not `id`. */
const normalizeNameLoosely = (name: string) =>
  normalizeName(name).replace(/[\p{Zs}\r\n_-]+/gu, (separator, offset: number, text: string) => {
    const [before, after] = [text[offset - 1], text[offset + separator.length]];
    if (!before || !after) return separator;
    return /\d\d/.test(before + after) ? ' ' : '';
  });

interface SampleParse {
  delimiter: string;
  isSpaced: boolean;
  rows: Row[];
  /** The most frequent cell count per row. `matchingRowCount` is the number of rows with that count. */
  width: number;
  matchingRowCount: number;
  /** The first row with a quoting error. If `delimiter` is correct, the scanner reports the error later. */
  malformedRow?: Row;
}

function parseSampleRows(sample: Chunk, start: number, delimiter: string, isSpaced: boolean): SampleParse {
  const candidate: SampleParse = { delimiter, isSpaced, rows: [], width: 0, matchingRowCount: 0 };
  const rowCountByWidth = new Map<number, number>();
  for (let offset = start, rowCount = 0; offset < sample.end && rowCount < SAMPLE_ROWS;) {
    const row = parseRow(sample, offset, delimiter.charCodeAt(0), isSpaced);
    if (!row) break;
    offset = row.nextOffset;
    if (row.isBlank) continue;
    rowCount++;
    if (row.quoteError) candidate.malformedRow ??= row;
    else {
      candidate.rows.push(row);
      rowCountByWidth.set(row.cells.length, (rowCountByWidth.get(row.cells.length) ?? 0) + 1);
    }
  }
  for (const [width, matchingRowCount] of rowCountByWidth)
    if (matchingRowCount > candidate.matchingRowCount) Object.assign(candidate, { width, matchingRowCount });
  return candidate;
}

function parseSample(sample: Chunk, start: number, delimiter: string): SampleParse {
  const candidate = parseSampleRows(sample, start, delimiter, false);
  if (candidate.rows.length < 2 || !findFirstTableRow(candidate).cells[1]?.startsWith(' ')) return candidate;
  const spacedCandidate = parseSampleRows(sample, start, delimiter, true);
  const rows = spacedCandidate.rows.filter(({ cells }) => cells.length > 1);
  return rows.length > 1 && !rows.some(({ hasUnspacedCell }) => hasUnspacedCell) ? spacedCandidate : candidate;
}

const isEmpty = (cell: string) => cell.trim() === '';
const isName = (cell: string) => /^\s*\p{L}/u.test(cell);
const isNumeric = (cell: string) => /\d/.test(cell) && !/\p{L}/u.test(cell);
const getFilledWidth = ({ cells }: Row) => cells.findLastIndex((cell) => !isEmpty(cell)) + 1;

/** Skips title rows: rows with only a first cell, and short rows followed by a blank row and a row of names. */
function findFirstTableRow({ rows, width }: SampleParse): Row {
  const isTitle = (row: Row, index: number) =>
    getFilledWidth(row) <= 1 ||
    (row.cells.length < width && rows[index + 1]?.from > row.nextOffset && rows[index + 1].cells.every(isName));
  return (width > 1 && rows.find((row, index) => !isTitle(row, index))) || rows[0];
}

/** Detects headings that span several columns: `row` has empty cells, and `nextRow` contains only names. */
function isGroupHeadingRow(row: Row, nextRow: Row | undefined): boolean {
  const names = nextRow?.cells.slice(0, getFilledWidth(nextRow)) ?? [];
  return names.length > 2 && row.cells.slice(1, names.length).some(isEmpty) && names.every(isName);
}

function selectBestCandidate(candidates: SampleParse[]): SampleParse {
  const tables = candidates.filter(
    (candidate) => candidate.rows.length > 0 && findFirstTableRow(candidate).cells.length > 1,
  );
  // The 0.5 breaks ties in favour of a delimiter that splits the first row, over one that implies a title row.
  const computeScore = (candidate: SampleParse) => {
    const header = findFirstTableRow(candidate);
    const matchingRowCount = candidate.rows.filter(({ cells }) => cells.length === header.cells.length).length;
    return matchingRowCount + (header === candidate.rows[0] ? 0.5 : 0) + header.cells.length / 1e6;
  };
  return tables.reduce(
    (best, candidate) => (computeScore(candidate) > computeScore(best) ? candidate : best),
    tables[0] ?? candidates[0],
  );
}

function groupIndexesByName(names: readonly string[]): Map<string, number[]> {
  const indexes = new Map(names.map((name): [string, number[]] => [name, []]));
  for (const [index, name] of names.entries()) indexes.get(name)?.push(index);
  return indexes;
}

function resolveFields(path: string, names: readonly string[], columns: CsvOptions['columns']): CsvHeader['fields'] {
  const createInputError = (cause: string, hint: string) =>
    new MillraceError('BAD_INPUT', `${path}: ${cause}.`, { hint });
  const headerNames = names.map((name, index) => name.trim() || `column${index + 1}`);
  const byName = groupIndexesByName(headerNames);
  const byNormalizedName = groupIndexesByName(headerNames.map(normalizeName));
  // A column that matches a requested name by `normalizeName` is excluded from loose matching.
  const requestedNames = new Set(Object.keys(columns ?? {}).map(normalizeName));
  const byLooseName = groupIndexesByName(
    headerNames.map((name) => (requestedNames.has(normalizeName(name)) ? '' : normalizeNameLoosely(name))),
  );
  byLooseName.delete('');
  const findIndexes = (name: string) =>
    byName.get(name) ?? byNormalizedName.get(normalizeName(name)) ?? byLooseName.get(normalizeNameLoosely(name)) ?? [];
  return Object.entries(columns ?? Object.fromEntries(headerNames.map((name) => [name, 'string' as const]))).map(
    ([name, type]) => {
      const matchingIndexes = findIndexes(name);
      if (matchingIndexes.length > 1)
        throw createInputError(
          `the header has ${matchingIndexes.length} columns named "${name}"`,
          'Rename one of the columns, or exclude them with the columns option.',
        );
      if (matchingIndexes.length === 1) return { name, index: matchingIndexes[0], type };
      const suggestion = findClosestName(
        name,
        headerNames.filter((columnName) => !Object.hasOwn(columns ?? {}, columnName)),
        3,
      );
      const fallbackHint = Object.keys(columns ?? {}).some((columnName) => findIndexes(columnName).length > 0)
        ? 'Use one of those names, or remove the column from the columns option.'
        : 'Use those names. If the file has no header, name its columns with the header option.';
      const hint = suggestion ? `Did you mean "${suggestion}"?` : fallbackHint;
      throw createInputError(
        `there is no column "${name}" among ${headerNames.slice(0, 30).join(', ').slice(0, 400)}`,
        hint,
      );
    },
  );
}

/** Returns undefined if `head` is too short to determine the header. */
export function parseHeader(head: Head, { columns, header = true, delimiter }: CsvOptions): CsvHeader | undefined {
  const { name, chunk: sample, isFinal } = head;
  const [excelLine, excelDelimiter] = /^"?sep=(.)"?(?:\r\n?|\n)/i.exec(sample.text) ?? [''];
  const start = excelLine.length;
  const explicitDelimiter = delimiter ?? excelDelimiter;
  const isTooShort = ({ rows, malformedRow }: SampleParse) =>
    !isFinal && !malformedRow && rows.length < (header === true ? 2 : 1);
  const createHeader = (
    candidate: SampleParse,
    names: readonly string[],
    from: number,
    namedWidth = names.length,
  ): CsvHeader => ({
    start: from,
    delimiter: candidate.delimiter.charCodeAt(0),
    isSpaced: candidate.isSpaced,
    width: names.length,
    namedWidth,
    fields: resolveFields(name, names.slice(0, namedWidth), columns),
  });
  const assertValidRow = ({ quoteError, from, nextOffset }: Row) => {
    const invalidRecord = sample.findEncodingError(from, nextOffset) ?? quoteError;
    if (!invalidRecord) return;
    const location = `${name}:${1 + countLineBreaks(sample.text.slice(0, invalidRecord.offset))}`;
    throw new MillraceError('BAD_RECORD', `${location}: ${invalidRecord.cause}.`, { hint: invalidRecord.hint });
  };
  const createHeaderFromRow = (candidate: SampleParse, row: Row) => {
    assertValidRow(row);
    const tableRows = candidate.rows.filter(({ cells }) => cells.length === row.cells.length);
    return createHeader(
      candidate,
      row.cells,
      row.nextOffset,
      columns ? undefined : Math.max(1, ...tableRows.map(getFilledWidth)),
    );
  };

  const findHeaderRow = ({ rows }: SampleParse, normalize: typeof normalizeName) => {
    const requestedNames = Object.keys(columns ?? {}).map(normalize);
    return rows.find(({ cells }) => {
      const names = new Set(cells.map(normalize));
      return requestedNames.every((name) => names.has(name));
    });
  };
  const candidates: SampleParse[] = [];
  for (const candidateDelimiter of explicitDelimiter ? [explicitDelimiter] : DELIMITERS) {
    if (header === true && candidates.length > 0 && !sample.text.includes(candidateDelimiter)) continue;
    const candidate = parseSample(sample, start, candidateDelimiter);
    candidates.push(candidate);
    if (header !== true || !columns) continue;
    const row = findHeaderRow(candidate, normalizeName) ?? findHeaderRow(candidate, normalizeNameLoosely);
    if (row) return isTooShort(candidate) ? undefined : createHeaderFromRow(candidate, row);
  }
  if (header !== true) {
    const candidate = candidates.find(({ width }) => width === header.length) ?? candidates[0];
    return isTooShort(candidate) ? undefined : createHeader(candidate, header, start);
  }
  const candidate = selectBestCandidate(candidates);
  if (isTooShort(candidate)) return undefined;
  const row = candidate.rows.length > 0 ? findFirstTableRow(candidate) : undefined;
  // Report a malformed header here. Skipping it as a title would make the first record the header.
  if (candidate.malformedRow && (!row || candidate.malformedRow.from < row.from))
    assertValidRow(candidate.malformedRow);
  // Without a header row, the scanner either finds no records or reports the error in the first row.
  if (!row)
    return {
      start,
      delimiter: candidate.delimiter.charCodeAt(0),
      isSpaced: false,
      width: 0,
      namedWidth: 0,
      fields: [],
    };
  const [firstRow] = candidate.rows;
  // Directly above a narrow table or a row with numbers, a title is indistinguishable from a header with too few cells.
  const hasBlankSeparator = countLineBreaks(sample.text.slice(start, row.nextOffset)) > candidate.rows.indexOf(row) + 1;
  const isGroupHeading = !columns && isGroupHeadingRow(row, candidate.rows[candidate.rows.indexOf(row) + 1]);
  if (
    isGroupHeading ||
    (row !== firstRow && !hasBlankSeparator && (row.cells.length < 3 || row.cells.some(isNumeric)))
  ) {
    throw new MillraceError(
      'BAD_INPUT',
      `${name}: ${inspectValue((isGroupHeading ? row : firstRow).cells[0])} could be a title or the header.`,
      {
        hint: 'Specify the column names with the columns option, so that the header row can be identified.',
      },
    );
  }
  return createHeaderFromRow(candidate, row);
}
