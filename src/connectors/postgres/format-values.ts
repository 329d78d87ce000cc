/** Formats JavaScript values as PostgreSQL input text. Throws for a value that cannot be represented exactly. */
import { describeValueType } from '../../page/portable.ts';

export type ColumnKind = 'json' | 'json[]' | 'array' | 'other';

function throwUnsupportedValue(value: unknown): never {
  throw new Error(`${Array.isArray(value) ? 'an array' : describeValueType(value)} cannot be converted to that type`);
}

function formatTimestamp(date: Date): string {
  const iso = date.toISOString();
  const year = date.getUTCFullYear();
  if (year >= 1 && year <= 9999) return iso;
  return `${String(year < 1 ? 1 - year : year).padStart(4, '0')}${iso.slice(-20)}${year < 1 ? ' BC' : ''}`;
}

function formatJson(value: unknown): string {
  if (value === undefined || value === null) return 'null';
  if (typeof value === 'bigint' || typeof value === 'boolean' || Number.isFinite(value)) return String(value);
  if (typeof value === 'string') return JSON.stringify(value);
  if (value instanceof Date) return `"${value.toISOString()}"`;
  if (Array.isArray(value) || (ArrayBuffer.isView(value) && 'length' in value))
    return `[${Array.from(value as unknown[], formatJson)}]`;
  if (![Object.prototype, null].includes(Object.getPrototypeOf(value))) throwUnsupportedValue(value);
  const fields = Object.entries(value).filter(([, field]) => field !== undefined);
  return `{${fields.map(([name, field]) => `${JSON.stringify(name)}:${formatJson(field)}`)}}`;
}

function formatArray(items: unknown[], kind: ColumnKind): string {
  const formatItem = (item: unknown) => {
    if (item === null || item === undefined) return 'NULL';
    if (kind === 'array' && Array.isArray(item)) return formatArray(item, kind);
    return `"${formatColumnValue(item, kind === 'array' ? 'other' : 'json').replaceAll(/["\\]/g, '\\$&')}"`;
  };
  return `{${Array.from(items, formatItem)}}`;
}

export function formatColumnValue(value: unknown, kind: ColumnKind): string {
  if (kind === 'json') return formatJson(value);
  if (typeof value === 'string') {
    if (value.isWellFormed()) return value;
    throw new Error('the value contains a lone surrogate, which UTF-8 cannot encode');
  }
  if (typeof value === 'number') return Object.is(value, -0) ? '-0' : String(value);
  if (typeof value === 'bigint' || typeof value === 'boolean') return String(value);
  if (value instanceof Date) return formatTimestamp(value);
  if (value instanceof Uint8Array) return `\\x${Buffer.from(value).toString('hex')}`;
  return kind !== 'other' && Array.isArray(value) ? formatArray(value, kind) : throwUnsupportedValue(value);
}

/** Formats dates in UTC, because `pg` would send a `Date` in the local time zone. */
export function toQueryParameter(value: unknown): unknown {
  return value instanceof Date ? formatTimestamp(value) : Array.isArray(value) ? value.map(toQueryParameter) : value;
}
