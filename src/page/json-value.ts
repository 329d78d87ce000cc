/** Stores irregular values as JSON text, which unlike V8-serialised values can be held and copied without decoding. */
import { createCorruptPageError } from './frame.ts';

/** Approximate value count limit. Stops at cycles, and leaves long number arrays to V8's faster serialiser. */
const MAX_COST = 1000;
const FRACTION_COST = 8;

/** Returns `budget` minus the cost of `value`. Negative if `value` is too large or JSON cannot represent it. */
function subtractJsonCost(value: unknown, budget: number): number {
  if (typeof value === 'string') return budget - 1 - (value.length >> 6);
  if (typeof value === 'number') {
    if (Object.is(value, -0) || !Number.isFinite(value)) return -1;
    return budget - (Number.isInteger(value) ? 1 : FRACTION_COST);
  }
  if (value === null || typeof value === 'boolean') return budget - 1;
  if (typeof value !== 'object' || (value as { toJSON?: unknown }).toJSON !== undefined) return -1;
  const prototype = Object.getPrototypeOf(value);
  let remaining = budget - 1;
  if (Array.isArray(value)) {
    for (let i = 0; i < value.length && remaining >= 0; i++) remaining = subtractJsonCost(value[i], remaining);
    return remaining >= 0 && prototype === Array.prototype && Object.keys(value).length === value.length
      ? remaining
      : -1;
  }
  if (prototype !== Object.prototype) return -1;
  for (const name in value) if (remaining >= 0) remaining = subtractJsonCost(value[name as keyof object], remaining);
  return remaining;
}

/** Whether `value` is within `MAX_COST` and a JSON round trip returns the same result as `structuredClone`. */
export const isJsonSafe = (value: unknown): boolean => subtractJsonCost(value, MAX_COST) >= 0;

export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    throw createCorruptPageError(`a json column has a value of ${text.length} characters that is not valid JSON`);
  }
}
