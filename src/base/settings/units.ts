/** Parses and formats human-readable sizes, durations and rates. Parsers return `undefined` for invalid input. */

/** A number of milliseconds, or a string such as `30s`. */
export type Duration = number | string;

const BYTES_PER_UNIT: Record<string, number> = { b: 1, kb: 2 ** 10, mb: 2 ** 20, gb: 2 ** 30, tb: 2 ** 40 };
const MS_PER_UNIT: Record<string, number> = { ms: 1, s: 1e3, m: 6e4, min: 6e4, h: 36e5, d: 864e5 };

export const KB = BYTES_PER_UNIT.kb;
export const MB = BYTES_PER_UNIT.mb;

function parseQuantity(value: unknown, units: Record<string, number>): number | undefined {
  if (typeof value === 'number') return Number.isFinite(value) && value >= 0 ? value : undefined;
  if (value === '0') return 0;
  const [, amount, unit] = /^(\d+(?:\.\d+)?) ?([a-z]+)$/.exec(String(value).trim().toLowerCase()) ?? [];
  return Object.hasOwn(units, unit) ? Number(amount) * units[unit] : undefined;
}

export function parseBytes(value: unknown): number | undefined {
  const bytes = parseQuantity(value, BYTES_PER_UNIT);
  return bytes && Math.floor(bytes);
}

export const parseDuration = (value: unknown): number | undefined => parseQuantity(value, MS_PER_UNIT);

/** Returns the interval between starts, in milliseconds, for a rate such as `100/s`. */
export function parseRate(value: unknown): number | undefined {
  const [, amount, unit] = /^(\d+(?:\.\d+)?) ?\/ ?(s|min|h)$/.exec(String(value).trim().toLowerCase()) ?? [];
  return Number(amount) > 0 ? MS_PER_UNIT[unit] / Number(amount) : undefined;
}

/** Accepts only decimal notation. `Number` would also accept '', '0x10' and 'Infinity'. */
export function parseNumber(text: string): number | undefined {
  const number = /^[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?$/i.test(text) ? Number(text) : Number.NaN;
  return Number.isFinite(number) ? number : undefined;
}

function formatQuantity(value: number, units: Record<string, number>): string {
  const entries = Object.entries(units).filter(([unit]) => unit !== 'min');
  const [unit, scale] = entries.findLast(([, size]) => value >= size) ?? entries[0];
  return `${Number((value / scale).toFixed(1))}${unit}`;
}

export const formatBytes = (bytes: number): string => formatQuantity(bytes, BYTES_PER_UNIT).toUpperCase();
export const formatDuration = (ms: number): string => formatQuantity(Math.round(ms), MS_PER_UNIT);

/** Formats `ms` in the largest unit that divides it exactly, without rounding. */
export function formatExactDuration(ms: number): string {
  const unit = ['d', 'h', 'm', 's'].find((candidate) => ms % MS_PER_UNIT[candidate] === 0) ?? 'ms';
  return `${ms / MS_PER_UNIT[unit]}${unit}`;
}

/** Avoids `toLocaleString`, whose first call takes about 10% of a small run's duration. */
export const formatCount = (count: number): string => String(count).replace(/\B(?=(\d{3})+$)/g, ',');
