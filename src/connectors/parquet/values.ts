/** Conversions from Parquet types to JavaScript types. A value that cannot be represented exactly is an error. */
import { isAscii, isUtf8 } from 'node:buffer';
import type { SchemaElement } from 'hyparquet';
import { KB } from '../../base/settings/units.ts';
import { isExactNumber } from '../text/exact-number.ts';
import { loadConverters } from './library.ts';

export const READ_TYPES = ['number', 'bigint', 'string', 'date'] as const;
export type ReadType = (typeof READ_TYPES)[number];

/** A value or column cannot be converted as requested. `alternativeTypes` lists the read types that would succeed. */
export class ConversionError extends Error {
  constructor(
    cause: string,
    readonly alternativeTypes: ReadType[] = [],
  ) {
    super(cause);
  }
}

export interface Conversion {
  /** Decodes a stored value. The result may be shared between records. */
  decode?(stored: never): unknown;
  /** Returns an equivalent of `decode` that takes a byte range of `page`. */
  createSlicer?(page: Buffer, isReadInOrder: boolean): (start: number, end: number) => unknown;
  /** Called for each record, so that records do not share mutable objects. */
  materialize?(decoded: never): unknown;
}

type Conversions = { natural: Conversion } & Partial<Record<ReadType, Conversion>>;

const DAY_MS = 86_400_000;
const MAX_DATE_MS = 8.64e15;
const UNIT_DIGITS = { MILLIS: 3, MICROS: 6, NANOS: 9 };
const JULIAN_DAY_OF_1970 = 2_440_588n;
/** A decimal with up to 15 digits round-trips through a double. */
const MAX_EXACT_DECIMAL = 1e15;
const MAX_EXACT_POWER = 22;
const TEXT_WINDOW_BYTES = 8 * KB;

export const toBuffer = (bytes: Uint8Array): Buffer => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
const toDate = (ms: number) => new Date(ms);

function decodeText(page: Buffer, start: number, end: number): string {
  const text = page.toString(undefined, start, end);
  if (text.includes('\ufffd') && !isUtf8(page.subarray(start, end)))
    throw new ConversionError('a value is not UTF-8 text');
  return text;
}

/** Slices values from a decoded window, which is several times faster. A slice retains only its own window. */
function createTextSlicer(page: Buffer): (start: number, end: number) => string {
  let [from, to] = [0, 0];
  let window: string | undefined;
  return (start, end) => {
    if (start < from || end > to) {
      from = start;
      to = Math.max(end, start + TEXT_WINDOW_BYTES);
      window = isAscii(page.subarray(from, to)) ? page.toString('latin1', from, to) : undefined;
    }
    return window === undefined ? decodeText(page, start, end) : window.slice(start - from, end - from);
  };
}

const TEXT_CONVERSION: Conversion = {
  decode: (bytes: Uint8Array) => decodeText(toBuffer(bytes), 0, bytes.length),
  createSlicer: (page, isReadInOrder) =>
    isReadInOrder ? createTextSlicer(page) : (start, end) => decodeText(page, start, end),
};

function toExactNumber(integer: bigint): number {
  const number = Number(integer);
  if (!Number.isSafeInteger(number))
    throw new ConversionError(
      `${integer} is too large for a number (the maximum safe integer is ${Number.MAX_SAFE_INTEGER})`,
      ['bigint', 'string'],
    );
  return number;
}

function createIntegerConversions(bitWidth: number, isSigned: boolean): Conversions {
  if (bitWidth === 64) {
    const applySignedness = (stored: bigint) => (isSigned ? stored : BigInt.asUintN(64, stored));
    const natural = isSigned ? {} : { decode: applySignedness };
    return {
      natural,
      bigint: natural,
      number: { decode: (stored: bigint) => toExactNumber(applySignedness(stored)) },
      string: { decode: (stored: bigint) => String(applySignedness(stored)) },
    };
  }
  const applySignedness = (stored: number) => (isSigned ? stored : stored >>> 0);
  const natural = isSigned ? {} : { decode: applySignedness };
  return {
    natural,
    number: natural,
    bigint: { decode: (stored: number) => BigInt(applySignedness(stored)) },
    string: { decode: (stored: number) => String(applySignedness(stored)) },
  };
}

function createDecimalConversions(scale: number): Conversions {
  type Stored = number | bigint | Uint8Array;
  const decodeUnscaled = (stored: Stored) =>
    typeof stored === 'object'
      ? BigInt.asIntN(8 * stored.length, BigInt(`0x0${toBuffer(stored).toString('hex')}`))
      : stored;
  const formatDecimal = (stored: Stored) => {
    const integer = decodeUnscaled(stored);
    const digits = String(integer < 0 ? -integer : integer).padStart(scale + 1, '0');
    const pointIndex = digits.length - scale;
    return `${integer < 0 ? '-' : ''}${digits.slice(0, pointIndex)}${scale > 0 ? '.' : ''}${digits.slice(pointIndex)}`;
  };
  const factor = Number(`1e${scale}`);
  const decodeExactDecimal = (stored: Stored) => {
    const integer = Number(decodeUnscaled(stored));
    if (Math.abs(integer) < MAX_EXACT_DECIMAL && scale <= MAX_EXACT_POWER) return integer / factor;
    const digits = formatDecimal(stored);
    if (isExactNumber(digits)) return Number(digits);
    throw new ConversionError(`${digits} exceeds the precision of a number`, ['string', 'number']);
  };
  return {
    natural: { decode: decodeExactDecimal },
    number: { decode: (stored: Stored) => Number(formatDecimal(stored)) },
    string: { decode: formatDecimal },
    bigint: scale === 0 ? { decode: (stored: Stored) => BigInt(decodeUnscaled(stored)) } : undefined,
  };
}

function validateDateRange(ms: number, alternativeType: ReadType): number {
  if (Math.abs(ms) > MAX_DATE_MS)
    throw new ConversionError(`the timestamp ${ms} ms is outside the range of a Date (±${MAX_DATE_MS} ms)`, [
      alternativeType,
    ]);
  return ms;
}

/** `getTicks` returns the time since the Unix epoch, in units of `10 ** -fractionDigits` seconds. */
function createTimestampConversions(fractionDigits: number, getTicks = (stored: bigint) => stored): Conversions {
  const ticksPerMs = 10n ** BigInt(fractionDigits - 3);
  const getSubMsTicks = (ticks: bigint) => ((ticks % ticksPerMs) + ticksPerMs) % ticksPerMs;
  const toFlooredMs = (stored: bigint) => {
    const ticks = getTicks(stored);
    return validateDateRange(Number((ticks - getSubMsTicks(ticks)) / ticksPerMs), 'bigint');
  };
  const formatTimestamp = (stored: bigint) => {
    const subMsDigits =
      fractionDigits > 3 ? String(getSubMsTicks(getTicks(stored))).padStart(fractionDigits - 3, '0') : '';
    return toDate(toFlooredMs(stored)).toISOString().replace('Z', `${subMsDigits}Z`);
  };
  const toExactMs = (stored: bigint) => {
    const ticks = getTicks(stored);
    if (ticks % ticksPerMs === 0n) return validateDateRange(Number(ticks / ticksPerMs), 'bigint');
    throw new ConversionError(`${formatTimestamp(stored)} exceeds the millisecond precision of a Date`, [
      'date',
      'string',
      'bigint',
    ]);
  };
  return {
    natural: { decode: toExactMs, materialize: toDate },
    date: { decode: toFlooredMs, materialize: toDate },
    string: { decode: formatTimestamp },
    bigint: { decode: (stored: bigint) => getTicks(stored) * 10n ** BigInt(9 - fractionDigits) },
  };
}

const convertInt96ToNanos = (stored: bigint) =>
  ((stored >> 64n) - JULIAN_DAY_OF_1970) * BigInt(DAY_MS) * 1_000_000n + BigInt.asUintN(64, stored);

function createDateConversions(): Conversions {
  const convertDaysToMs = (days: number) => validateDateRange(days * DAY_MS, 'number');
  const natural = { decode: convertDaysToMs, materialize: toDate };
  const formatDate = (days: number) => toDate(convertDaysToMs(days)).toISOString().split('T')[0];
  return { natural, date: natural, string: { decode: formatDate }, number: {} };
}

function formatTimeOfDay(stored: number | bigint, fractionDigits: number): string {
  const seconds = Math.floor(Number(stored) / 10 ** fractionDigits);
  const timeFields = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map((n) =>
    String(Math.floor(n)).padStart(2, '0'),
  );
  const fraction = String(stored).padStart(fractionDigits, '0').slice(-fractionDigits);
  return `${timeFields.join(':')}${`.${fraction}`.replace(/\.?0*$/, '')}`;
}

function decodeInterval(bytes: Uint8Array): object {
  const [months, days, milliseconds] = [0, 4, 8].map((offset) => toBuffer(bytes).readUInt32LE(offset));
  return { months, days, milliseconds };
}

const createSingleTypeConversions = (type: ReadType, decode?: Conversion['decode']): Conversions => ({
  natural: { decode },
  [type]: { decode },
});

/** Checks both annotations: older writers set only `converted_type`, and some newer ones only `logical_type`. */
function getConversions({
  type,
  converted_type: convertedType,
  logical_type: logicalType,
  scale,
}: SchemaElement): Conversions {
  const hasType = (name: string) => logicalType?.type === name || convertedType === name;
  const fractionDigits =
    logicalType && 'unit' in logicalType ? UNIT_DIGITS[logicalType.unit] : convertedType?.endsWith('MILLIS') ? 3 : 6;
  if (hasType('DECIMAL'))
    return createDecimalConversions(logicalType?.type === 'DECIMAL' ? logicalType.scale : (scale ?? 0));
  if (hasType('DATE')) return createDateConversions();
  if (['TIMESTAMP', 'TIMESTAMP_MILLIS', 'TIMESTAMP_MICROS'].some(hasType))
    return createTimestampConversions(fractionDigits);
  if (['TIME', 'TIME_MILLIS', 'TIME_MICROS'].some(hasType))
    return createSingleTypeConversions('string', (ticks: bigint) => formatTimeOfDay(ticks, fractionDigits));
  if (['STRING', 'UTF8', 'ENUM', 'JSON'].some(hasType)) return { natural: TEXT_CONVERSION, string: TEXT_CONVERSION };
  if (hasType('UUID')) return createSingleTypeConversions('string', loadConverters().DEFAULT_PARSERS.uuidFromBytes);
  if (hasType('FLOAT16')) return createSingleTypeConversions('number', loadConverters().parseFloat16);
  if (hasType('INTERVAL')) return { natural: { materialize: decodeInterval } };
  if (type === 'INT96') return createTimestampConversions(9, convertInt96ToNanos);
  if (type === 'INT32' || type === 'INT64')
    return createIntegerConversions(
      type === 'INT32' ? 32 : 64,
      logicalType?.type === 'INTEGER' ? logicalType.isSigned : !convertedType?.startsWith('UINT'),
    );
  if (type === 'FLOAT' || type === 'DOUBLE') return createSingleTypeConversions('number');
  if (type === 'BOOLEAN') return { natural: {} };
  return { natural: { materialize: (bytes: Uint8Array) => new Uint8Array(bytes) }, string: TEXT_CONVERSION };
}

/** Returns `undefined` if `element` cannot be converted to `requestedType`. */
export const getConversion = (element: SchemaElement, requestedType?: ReadType): Conversion | undefined =>
  getConversions(element)[requestedType ?? 'natural'];
