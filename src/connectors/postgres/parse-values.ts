/** Parses PostgreSQL output text. Types with no exact JavaScript representation are returned as strings. */
import { InvalidCell } from '../csv/invalid-cell.ts';
import { isExactNumber } from '../text/exact-number.ts';
import { loadDriver } from './connection.ts';

/** Throws `InvalidCell` for a value that cannot be converted exactly. */
export type Parser = (text: string) => unknown;

const CAST_TO_TEXT_HINT = 'Select that column as text, with ::text.';

const TIMESTAMP = /^(\d+)-(\d\d)-(\d\d)(?: (\d\d):(\d\d):(\d\d)(?:\.(\d+))?(?:([+-])(\d\d):?(\d*):?(\d*))?)?( BC)?$/;

/** Fast path: UTC timestamps without fractional seconds are parsed at fixed character offsets. */
const SIMPLE_TIMESTAMP = /^[12]\d{3}-\d\d-\d\d \d\d:\d\d:\d\d(?:\+00)?$/;
const parseTwoDigits = (text: string, index: number) =>
  (text.charCodeAt(index) - 48) * 10 + text.charCodeAt(index + 1) - 48;

/** A timestamp without an offset is parsed as UTC, regardless of the local time zone. */
const parseTimestamp: Parser = (text) => {
  if (SIMPLE_TIMESTAMP.test(text)) {
    const midnightMs = Date.UTC(
      parseTwoDigits(text, 0) * 100 + parseTwoDigits(text, 2),
      parseTwoDigits(text, 5) - 1,
      parseTwoDigits(text, 8),
    );
    return new Date(
      midnightMs + (parseTwoDigits(text, 11) * 3600 + parseTwoDigits(text, 14) * 60 + parseTwoDigits(text, 17)) * 1000,
    );
  }
  const [
    ,
    year,
    month,
    day,
    hours = 0,
    minutes = 0,
    seconds = 0,
    fraction = '',
    sign,
    zoneHours = 0,
    zoneMinutes = 0,
    zoneSeconds = 0,
    era,
  ] = TIMESTAMP.exec(text) ?? [];
  if (fraction.length > 3) {
    const cast = `::timestamp${sign ? 'tz' : ''}(3)`;
    throw new InvalidCell(
      `${text} exceeds the millisecond precision of a Date`,
      `Select that column with ${cast} to round it, or with ::text to keep every digit. For an array, add [].`,
    );
  }
  const ms = fraction === '' ? 0 : +fraction.padEnd(3, '0');
  const offsetMs = (sign === '-' ? -1000 : 1000) * (+zoneHours * 3600 + +zoneMinutes * 60 + +zoneSeconds);
  // Date.UTC would read the years 0 to 99 as 19xx.
  const midnightMs = new Date(0).setUTCFullYear(era ? 1 - +year : +year, +month - 1, +day);
  const localMs = midnightMs + (+hours * 3600 + +minutes * 60 + +seconds) * 1000 + ms;
  if (Number.isNaN(localMs)) throw new InvalidCell(`${text} is outside the range of a Date`, CAST_TO_TEXT_HINT);
  return new Date(localMs - offsetMs);
};

/** Matches numeric literals that may lose precision as a `number`: 16 or more digits, or a three-digit exponent. */
const LONG_NUMERAL = /[\d.]{16}|\d[eE][+-]?\d{3}/;

const parseJson: Parser = (text) => {
  if (!LONG_NUMERAL.test(text)) return JSON.parse(text);
  for (const [token] of text.replaceAll(/\\./g, '').matchAll(/"[^"]*"|-?\d[\d.eE+-]*/g)) {
    if (token[0] !== '"' && !isExactNumber(token))
      throw new InvalidCell(`${token.slice(0, 40)} exceeds the precision or range of a number`, CAST_TO_TEXT_HINT);
  }
  return JSON.parse(text);
};

const parseText: Parser = (text) => text;

const TYPES: [name: string, oid: number, arrayOid: number, parseValue: Parser][] = [
  ['boolean', 16, 1000, (text) => text === 't'],
  ['bytea', 17, 1001, (text) => Buffer.from(text.slice(2), 'hex')],
  ['bigint', 20, 1016, (text) => BigInt(text)],
  ['smallint', 21, 1005, Number],
  ['integer', 23, 1007, Number],
  ['text', 25, 1009, parseText],
  ['oid', 26, 1028, Number],
  ['json', 114, 199, parseJson],
  ['real', 700, 1021, Number],
  ['double precision', 701, 1022, Number],
  ['char', 1042, 1014, parseText],
  ['varchar', 1043, 1015, parseText],
  ['date', 1082, 1182, parseTimestamp],
  ['timestamp', 1114, 1115, parseTimestamp],
  ['timestamptz', 1184, 1185, parseTimestamp],
  ['numeric', 1700, 1231, parseText],
  ['uuid', 2950, 2951, parseText],
  ['jsonb', 3802, 3807, parseJson],
];
const TEXT_ARRAY_OID: number = 1009;

export function getParser(typeOid: number): Parser {
  const [, oid, , parseValue = parseText] =
    TYPES.find(([, oid, arrayOid]) => typeOid === oid || typeOid === arrayOid) ?? [];
  if (oid === undefined || oid === typeOid) return parseValue;
  const parseTextArray = loadDriver().types.getTypeParser(TEXT_ARRAY_OID);
  return (text) => {
    const parseItem = (item: unknown): unknown =>
      Array.isArray(item) ? item.map(parseItem) : item === null ? null : parseValue(item as string);
    return parseItem(parseTextArray(text));
  };
}
