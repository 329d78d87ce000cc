/** Value types for settings and operator options. */
import { type ErrorCode, inspectValue, MillraceError } from '../errors/errors.ts';
import { getPostgresAddress, POSTGRES_URL_HINT } from '../postgres.ts';
import { formatBytes, formatDuration, parseBytes, parseDuration, parseRate } from './units.ts';

export interface ValueType<T> {
  /** Describes the valid values, for the hint "It must be …". */
  expected: string;
  parse(value: unknown): T | undefined;
  /** The value may contain a password, so it is redacted in output. */
  isSecret?: boolean;
}

const filterByMinimum = (value: number | undefined, min: number) =>
  value !== undefined && value >= min ? value : undefined;

export const createIntegerType = (min: number, max = Number.MAX_SAFE_INTEGER): ValueType<number> => ({
  expected: `an integer, ${max === Number.MAX_SAFE_INTEGER ? `at least ${min}` : `from ${min} to ${max}`}`,
  parse: (value) =>
    /^-?\d+$/.test(String(value)) && Number(value) <= max ? filterByMinimum(Number(value), min) : undefined,
});

export const createSizeType = (min: number, max = Infinity): ValueType<number> => ({
  expected: `a size such as 32MB, at least ${formatBytes(min)}${max < Infinity ? ` and at most ${formatBytes(max)}` : ''}`,
  parse(value) {
    const bytes = filterByMinimum(parseBytes(value), min);
    return bytes !== undefined && bytes <= max ? bytes : undefined;
  },
});

export const createDurationType = (minMs = 0): ValueType<number> => ({
  expected: `a duration such as 30s${minMs > 0 ? `, at least ${formatDuration(minMs)}` : ''}`,
  parse: (value) => filterByMinimum(parseDuration(value), minMs),
});

/** Parses a rate into the interval between starts, in milliseconds. */
export const rateType: ValueType<number> = { expected: 'a rate such as 100/s or 600/min', parse: parseRate };

export const createEnumType = <const T extends string>(...names: T[]): ValueType<T> => ({
  expected: `one of ${names.join(', ')}`,
  parse: (value) => names.find((name) => name.toLowerCase() === String(value).toLowerCase()),
});

export const booleanType: ValueType<boolean> = {
  expected: 'true or false',
  parse: (value) => (/^(true|false)$/i.test(String(value)) ? String(value).toLowerCase() === 'true' : undefined),
};

export const stringType: ValueType<string> = {
  expected: 'a non-empty string',
  parse: (value) => (typeof value === 'string' && value !== '' ? value : undefined),
};

export const postgresUrlType: ValueType<string> = {
  expected: POSTGRES_URL_HINT,
  isSecret: true,
  parse: (value) => (getPostgresAddress(value) === undefined ? undefined : String(value)),
};

export const webhookUrlType: ValueType<string> = {
  expected: 'an http:// or https:// URL',
  isSecret: true,
  parse: (value) => (/^https?:\/\//.test(String(value)) && URL.canParse(String(value)) ? String(value) : undefined),
};

/** Extends `type` to parse `nullKeyword` as `null`. */
export const createNullableType = <T>(nullKeyword: 'none' | 'auto', type: ValueType<T>): ValueType<T | null> => ({
  ...type,
  expected: `${type.expected}, or ${nullKeyword}`,
  parse: (value) => (value === null || String(value).toLowerCase() === nullKeyword ? null : type.parse(value)),
});

export function parseValue<T>(type: ValueType<T>, value: unknown, subject: string, code: ErrorCode = 'BAD_JOB'): T {
  const parsed = type.parse(value);
  if (parsed !== undefined) return parsed;
  throw new MillraceError(
    code,
    `${subject} cannot be ${type.isSecret ? 'the provided value (redacted)' : inspectValue(value)}.`,
    {
      hint: `It must be ${type.expected}.`,
    },
  );
}
