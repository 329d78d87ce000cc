/** Finds the part of a value that structured cloning to another thread would not preserve. */
import { MillraceError } from '../base/errors/errors.ts';

const MAX_DEPTH = 1000;

const CLONEABLE_PROTOTYPES = new Set<unknown>(
  [
    ...[Date, RegExp, ArrayBuffer, DataView, Buffer, Boolean, Number, String],
    ...[Int8Array, Uint8Array, Uint8ClampedArray, Int16Array, Uint16Array, Int32Array, Uint32Array],
    ...[Float32Array, Float64Array, BigInt64Array, BigUint64Array],
    ...[Error, TypeError, RangeError, SyntaxError, ReferenceError, URIError, EvalError],
  ].map((Class) => Class.prototype),
);

export interface PortabilityViolation {
  path: (string | number)[];
  description: string;
}

export function describeValueType(value: unknown): string {
  if (typeof value === 'number') return String(value);
  if (typeof value !== 'object') return `a ${typeof value}`;
  return value instanceof Promise ? 'a promise' : `an instance of ${value?.constructor?.name || 'a class'}`;
}

export function findUnportable(
  value: unknown,
  depth = 0,
  visited = new Set<unknown>(),
): PortabilityViolation | undefined {
  if (typeof value === 'function' || typeof value === 'symbol')
    return { path: [], description: describeValueType(value) };
  if (typeof value !== 'object' || value === null) return undefined;
  // `visited` tracks only values at `depth` > 3: a cycle soon reaches that depth, and shallow records skip the set.
  if (depth > 3 && visited.size === visited.add(value).size) return undefined;
  if (depth > MAX_DEPTH) return { path: [], description: `nested more than ${MAX_DEPTH} levels deep` };
  const prototype = Object.getPrototypeOf(value);
  if (prototype === Object.prototype || prototype === null) {
    for (const name in value) {
      const violation = findUnportable((value as Record<string, unknown>)[name], depth + 1, visited);
      if (violation) return prependPathSegment(name, violation);
    }
  } else if (prototype === Array.prototype || prototype === Map.prototype || prototype === Set.prototype) {
    let index = 0;
    for (const item of value as Iterable<unknown>) {
      const violation = findUnportable(item, depth + 1, visited);
      if (violation) return prependPathSegment(index, violation);
      index++;
    }
  } else if (!CLONEABLE_PROTOTYPES.has(prototype)) return { path: [], description: describeValueType(value) };
  else if (value instanceof Error && Object.keys(value).length > 0)
    return { path: [], description: 'an Error with enumerable properties' };
  return undefined;
}

function prependPathSegment(segment: string | number, violation: PortabilityViolation): PortabilityViolation {
  violation.path.unshift(segment);
  return violation;
}

export function describeField(path: PortabilityViolation['path']): string {
  const segments = path.slice(0, 12).map((segment) => (typeof segment === 'number' ? `[${segment}]` : `.${segment}`));
  return path.length === 0 ? 'a record' : `the field ${segments.join('').replace(/^\./, '')}`;
}

export function assertPortable(record: unknown): void {
  const violation = findUnportable(record);
  if (!violation) return;
  throw new MillraceError(
    'BAD_VALUE',
    `${describeField(violation.path)} is ${violation.description}, which cannot be serialized.`,
    {
      hint:
        violation.description === 'a promise'
          ? 'map does not await. Use mergeMap for async work.'
          : 'Convert the value to plain data first: objects, arrays, strings, numbers, Date, Map, Set or typed arrays.',
    },
  );
}
