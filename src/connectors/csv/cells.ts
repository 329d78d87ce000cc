/** General-purpose parsers for typed CSV cells. Ambiguous text is reported as invalid. */

import { createDateParser, type DateStyle } from './dates.ts';
import { InvalidCell, READ_AS_STRING_HINT } from './invalid-cell.ts';
import { type NumberStyle, parseBigint, parseNumberCell } from './numbers.ts';

export type CellType = 'string' | 'number' | 'bigint' | 'boolean' | 'date';
export type ColumnType = CellType | `${CellType}?`;

/** The number and date format of one column in one file. */
export type CellStyle = NumberStyle & DateStyle;

/** Includes localized words, because spreadsheets export booleans in the user's language. */
const TRUE_WORDS = 'true t yes y on 1 wahr vrai verdadero verdadeiro vero waar';
const FALSE_WORDS = 'false f no n off 0 falsch faux falso onwaar';
const BOOLEANS = new Map([
  ...TRUE_WORDS.split(' ').map((word) => [word, true] as const),
  ...FALSE_WORDS.split(' ').map((word) => [word, false] as const),
]);

const PARSER_FACTORIES: Record<Exclude<CellType, 'string'>, (style: CellStyle) => (text: string) => unknown> = {
  number: (style) => (text) => parseNumberCell(text, style),
  date: createDateParser,
  bigint: (style) => (text) => parseBigint(text, style),
  boolean: () => (text) =>
    BOOLEANS.get(text.toLowerCase()) ??
    new InvalidCell('is not a boolean', `Write true or false, ${READ_AS_STRING_HINT}`),
};

export const COLUMN_TYPES = ['string', ...Object.keys(PARSER_FACTORIES)].flatMap((type) => [type, `${type}?`]);

/** Creates a parser that returns the cell's value, or an `InvalidCell`. */
export function createCellParser(type: ColumnType, style: CellStyle): (cell: string) => unknown {
  if (type === 'string') return (cell) => cell;
  if (type === 'string?') return (cell) => cell || null;
  const parseText = PARSER_FACTORIES[type.replace('?', '') as keyof typeof PARSER_FACTORIES](style);
  const emptyResult = type.endsWith('?')
    ? null
    : new InvalidCell(`is empty, expected a ${type}`, `Type the column as '${type}?' to read an empty cell as null.`);
  return (cell) => {
    const text = cell.trim();
    return text === '' ? emptyResult : parseText(text);
  };
}
