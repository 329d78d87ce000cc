/** Parses localized numbers: with a decimal point or comma, and with optional thousands separators. */
import { parseNumber } from '../../base/settings/units.ts';
import { InvalidCell, READ_AS_STRING_HINT } from './invalid-cell.ts';

export type DecimalMark = '.' | ',';

export interface NumberStyle {
  decimal: DecimalMark;
  /** Marks that could be a decimal mark or a thousands separator when they occur once, as in `1,234`. */
  ambiguousMarks: string;
}

/** Matches digits in groups of three, or in Indian grouping (groups of two above the thousands). */
const createGroupedPattern = (separators: string, decimal: DecimalMark) =>
  new RegExp(`^[+-]?[1-9]\\d{0,2}([${separators}])(?:(?:\\d{3}\\1)*|(?:\\d\\d\\1)+)\\d{3}(?:[${decimal}]\\d+)?$`);
const SPACES = " '’\u00a0\u2009\u202f";
const GROUPED_PATTERNS = { '.': createGroupedPattern(`,${SPACES}`, '.'), ',': createGroupedPattern(`.${SPACES}`, ',') };
const AMBIGUOUS_NUMBER = /^[+-]?[1-9]\d{0,2}([.,])\d{3}$/;
const INTEGER = /^[+-]?\d+$/;

const getOppositeMark = (decimal: DecimalMark) => (decimal === '.' ? ',' : '.');

/** Converts `cell` to JavaScript number syntax, assuming the decimal mark `decimal`. Does not validate the result. */
function normalizeNumber(cell: string, decimal: DecimalMark): string {
  const text = cell[0] === '−' ? `-${cell.slice(1)}` : cell;
  const separator = GROUPED_PATTERNS[decimal].exec(text)?.[1];
  const digits = separator ? text.replaceAll(separator, '') : text;
  return decimal === '.' ? digits : digits.includes('.') ? '' : digits.replace(',', '.');
}

const isValidNumber = (text: string, decimal: DecimalMark) => parseNumber(normalizeNumber(text, decimal)) !== undefined;

/** Returns each decimal mark for which some cell is valid with that mark and invalid with the other. */
export function inferDecimalMarks(cells: string[]): DecimalMark[] {
  const cellsWithMarks = cells.filter((cell) => /[.,]/.test(cell));
  return (['.', ','] as const).filter((mark) =>
    cellsWithMarks.some((cell) => isValidNumber(cell, mark) && !isValidNumber(cell, getOppositeMark(mark))),
  );
}

/** A single point is a possible thousands separator only with semicolon delimiters or an inferred decimal comma. */
export function createNumberStyle(inferredMarks: DecimalMark[], hasSemicolons: boolean): NumberStyle {
  if (inferredMarks.length !== 1) return { decimal: '.', ambiguousMarks: hasSemicolons ? '.,' : ',' };
  return { decimal: inferredMarks[0], ambiguousMarks: inferredMarks[0] === ',' && !hasSemicolons ? '.' : '' };
}

function findAmbiguity(text: string, { ambiguousMarks }: NumberStyle): InvalidCell | undefined {
  const mark = ambiguousMarks && AMBIGUOUS_NUMBER.exec(text)?.[1];
  if (!mark || !ambiguousMarks.includes(mark)) return undefined;
  return new InvalidCell(
    `is ambiguous: "${mark}" could be the decimal mark or a thousands separator`,
    "Specify the decimal mark with decimal: '.' or decimal: ','.",
  );
}

export function parseNumberCell(text: string, style: NumberStyle): number | InvalidCell {
  const ambiguity = findAmbiguity(text, style);
  if (ambiguity) return ambiguity;
  const digits = normalizeNumber(text, style.decimal);
  const number = parseNumber(digits);
  if (number === undefined) {
    const mark = getOppositeMark(style.decimal);
    const hintPrefix = isValidNumber(text, mark)
      ? `If "${mark}" is the decimal mark, pass decimal: '${mark}'. Otherwise fix`
      : 'Fix';
    return new InvalidCell('is not a number', `${hintPrefix} the cell, ${READ_AS_STRING_HINT}`);
  }
  const losesPrecision =
    !Number.isSafeInteger(number) &&
    INTEGER.test(digits) &&
    BigInt(digits) !== BigInt(number) &&
    String(number) !== digits;
  return losesPrecision
    ? new InvalidCell(
        `has too many digits for a number (the maximum safe integer is ${Number.MAX_SAFE_INTEGER})`,
        "Type the column as 'bigint' or 'string'.",
      )
    : number;
}

/** Without `style`, accepts only digits and an optional sign. */
export function parseBigint(text: string, style?: NumberStyle): bigint | InvalidCell {
  if (INTEGER.test(text)) return BigInt(text);
  const digits = style ? normalizeNumber(text, style.decimal) : '';
  const notIntegerError = new InvalidCell('is not an integer', `Fix the cell, ${READ_AS_STRING_HINT}`);
  return (style && findAmbiguity(text, style)) ?? (INTEGER.test(digits) ? BigInt(digits) : notIntegerError);
}
