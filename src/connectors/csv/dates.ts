/** Parses common date formats. A time without a zone is UTC, so the result does not depend on the host's time zone. */
import { InvalidCell, READ_AS_STRING_HINT } from './invalid-cell.ts';

export type DateOrder = 'ymd' | 'dmy' | 'mdy';

export interface DateStyle {
  order?: DateOrder;
  /** The order comes from `dateFormat`, so a year may have two digits. */
  isExplicit?: boolean;
}

const MONTHS = 'january february march april may june july august september october november december'.split(' ');
const WEEKDAY = /(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?/.source;
const PART = /(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?/.source;
const SEPARATOR = /(?:[-/. ]|[.,] )/.source;
const TIME = /(?:(?:T|,? +| at )(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?(?:\s?([ap])\.?m\.?)?)?/.source;
const ZONE = /(?: ?(?:Z|UTC|GMT)?(?:(?<=:\d\d.*)([+-])(\d\d):?(\d\d)?)?)/.source;
const DATE = new RegExp(`^${WEEKDAY}${PART}${SEPARATOR}${PART}${SEPARATOR}${PART}${TIME}${ZONE}$`, 'i');
const ISO_DATE = /^\d{4}-\d\d-\d\d(?:T\d\d:\d\d:\d\d(?:\.\d{3})?Z)?$/;
const MAX_DATE_LENGTH = 80;
/** As in POSIX: 69 is 1969, and 68 is 2068. */
const CENTURY_PIVOT = 69;

const INVALID_DATE = new InvalidCell(
  'is not a date',
  `Write it as 2026-03-04 or 2026-03-04T10:00:00Z, specify the field order with dateFormat, ${READ_AS_STRING_HINT}`,
);
const AMBIGUOUS_ORDER = new InvalidCell(
  'is ambiguous: the day or the month could come first',
  "Specify the order with dateFormat: 'DD/MM/YYYY' or dateFormat: 'MM/DD/YYYY'.",
);
const AMBIGUOUS_YEAR = new InvalidCell(
  'is ambiguous: no field is a four-digit year',
  "Specify the order with dateFormat, such as 'DD/MM/YY' or 'MM/DD/YY'.",
);

/** Returns the field order of a `format` such as `DD/MM/YYYY`, `M/d/yy h:mm` or `%d.%m.%Y`. */
export function parseDateOrder(format: string): DateOrder | undefined {
  const order = /^[^a-z]*([dmy])\1*[^a-z]*([dmy])\2*[^a-z]*([dmy])/.exec(format.toLowerCase())?.slice(1).join('');
  return (['ymd', 'dmy', 'mdy'] as const).find((candidate) => candidate === order);
}

const isMonthName = (part: string) => part[0] > '9';
const parseMonthIndex = (part: string) =>
  isMonthName(part) ? MONTHS.findIndex((name) => name.startsWith(part.toLowerCase())) : Number(part) - 1;

function createDate(match: RegExpExecArray, order: DateOrder): Date | undefined {
  const [year, month, day] = [
    match[1 + order.indexOf('y')],
    match[1 + order.indexOf('m')],
    match[1 + order.indexOf('d')],
  ];
  const [hours = 0, minute = 0, second = 0, fraction = '', meridiem, sign, zoneHours = 0, zoneMinutes = 0] =
    match.slice(4);
  if (year.length !== 2 && year.length !== 4) return undefined;
  const century = year.length === 4 ? 0 : Number(year) < CENTURY_PIVOT ? 2000 : 1900;
  const date = new Date(0);
  date.setUTCFullYear(century + Number(year), parseMonthIndex(month), Number(day));
  const isValidDay = date.getUTCMonth() === parseMonthIndex(month) && date.getUTCDate() === Number(day);
  const isValidTime =
    Number(hours) < (meridiem ? 13 : 24) && Number(zoneHours) < 24 && Math.max(+minute, +second, +zoneMinutes) < 60;
  if (!isValidDay || !isValidTime) return undefined;
  const hour = meridiem ? (Number(hours) % 12) + (meridiem.toLowerCase() === 'p' ? 12 : 0) : Number(hours);
  const zoneOffsetMinutes = (sign === '-' ? -1 : 1) * (Number(zoneHours) * 60 + Number(zoneMinutes));
  date.setUTCHours(
    hour,
    Number(minute) - zoneOffsetMinutes,
    Number(second),
    Number(fraction.padEnd(3, '0').slice(0, 3)),
  );
  return date;
}

function matchDateParts(text: string, { order, isExplicit }: DateStyle): RegExpExecArray | null {
  if (text.length > MAX_DATE_LENGTH) return null;
  if (!/^\d{8}$/.test(text)) return DATE.exec(text);
  if (isExplicit && order !== 'ymd') return DATE.exec(text.replace(/(..)(..)/, '$1-$2-'));
  return /^(19|20)/.test(text) || isExplicit ? DATE.exec(text.replace(/(....)(..)/, '$1-$2-')) : null;
}

/** Returns the field order implied by the unambiguous dates in `cells`, or undefined if none exist or they conflict. */
export function inferDateOrder(cells: string[]): DateOrder | undefined {
  const orders = new Set<DateOrder>();
  for (const cell of new Set(cells)) {
    const [, first, second] = /^(\d\d?)\D+(\d\d?)\D+\d{4}/.exec(cell) ?? [];
    if (Number(first) > 12 !== Number(second) > 12 && parseDate(cell, {}) instanceof Date)
      orders.add(Number(first) > 12 ? 'dmy' : 'mdy');
  }
  return orders.size === 1 ? [...orders][0] : undefined;
}

/** Without `style`, accepts only numeric year-month-day dates. */
export function parseDate(text: string, style?: DateStyle): Date | InvalidCell {
  const isoDate = ISO_DATE.test(text) && new Date(text);
  // Check the day, because the `Date` constructor rolls 30 February over into March.
  if (isoDate && isoDate.getUTCDate() === Number(text.slice(8, 10))) return isoDate;
  const match = style || /^\d{4}[-/]\d\d?[-/]\d/.test(text) ? matchDateParts(text, style ?? {}) : null;
  if (!match) return INVALID_DATE;
  const [, first, second, third] = match;
  if (first.length === 4 && !isMonthName(first)) return createDate(match, 'ymd') ?? INVALID_DATE;
  if (third.length !== 4) {
    if (style?.isExplicit && style.order) return createDate(match, style.order) ?? INVALID_DATE;
    return createDate(match, 'dmy') || createDate(match, 'mdy') || createDate(match, 'ymd')
      ? AMBIGUOUS_YEAR
      : INVALID_DATE;
  }
  const order = isMonthName(first) ? 'mdy' : isMonthName(second) ? 'dmy' : style?.order;
  const [dayFirst, monthFirst] = [
    order !== 'mdy' && createDate(match, 'dmy'),
    order !== 'dmy' && createDate(match, 'mdy'),
  ];
  if (order === 'ymd') return INVALID_DATE;
  if (dayFirst && monthFirst && Number(first) !== Number(second)) return AMBIGUOUS_ORDER;
  return dayFirst || monthFirst || INVALID_DATE;
}

const MAX_CACHED_DATES = 4096;

/** Creates a parser that caches dates without a time, because such columns have few distinct values. */
export function createDateParser(style: DateStyle): (text: string) => Date | InvalidCell {
  const timestampCache = new Map<string, number>();
  return (text) => {
    if (text.includes(':')) return parseDate(text, style);
    const cachedMs = timestampCache.get(text);
    if (cachedMs !== undefined) return new Date(cachedMs);
    const date = parseDate(text, style);
    if (timestampCache.size === MAX_CACHED_DATES) timestampCache.clear();
    // Copy `text`, because a sliced string would retain its entire chunk in memory.
    if (date instanceof Date) timestampCache.set(Buffer.from(text).toString(), date.getTime());
    return date;
  };
}
