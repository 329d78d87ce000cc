/** The type shared by all records of a page. It determines the columns, and is stored in the page as JSON. */
import { isJsonSafe } from './json-value.ts';

/** A value without a column type is `json` (stored as text) if JSON-safe, or else `any` (V8-serialised). */
const LEAF_TYPES = ['int', 'float', 'string', 'boolean', 'date', 'json', 'any'] as const;

export type Shape =
  | (typeof LEAF_TYPES)[number]
  | { fields: [name: string, shape: Shape][] }
  | { items: Shape[] }
  /** A value of the nested shape, `null` or `undefined`. */
  | { optional: Shape };

const MAX_DEPTH = 6;
const MAX_ITEMS = 32;
const MAX_COLUMNS = 1024;

const isInt = (value: unknown) => Object.is(value, (value as number) | 0);
const hasPrototype = (value: unknown, prototype: object) =>
  typeof value === 'object' && Object.getPrototypeOf(value) === prototype;

export function inferShape(values: readonly unknown[], depth = 0, budget = { columns: MAX_COLUMNS }): Shape {
  const nonNullValues = values.filter((value) => value !== null && value !== undefined);
  const inferred = nonNullValues.length === 0 ? 'boolean' : inferNonNullShape(nonNullValues, depth, budget);
  const shape = inferred === 'any' && nonNullValues.every(isJsonSafe) ? 'json' : inferred;
  return nonNullValues.length === values.length || shape === 'any' ? shape : { optional: shape };
}

function inferNonNullShape(values: unknown[], depth: number, budget: { columns: number }): Shape {
  const [first] = values;
  const type = typeof first;
  if (values.some((value) => typeof value !== type)) return 'any';
  if (type === 'number') return values.every(isInt) ? 'int' : 'float';
  if (type === 'string' || type === 'boolean') return type;
  if (type !== 'object' || depth >= MAX_DEPTH) return 'any';
  const prototype = Object.getPrototypeOf(first);
  if (!values.every((value) => hasPrototype(value, prototype))) return 'any';
  if (prototype === Date.prototype) return 'date';
  const isArray = prototype === Array.prototype;
  if (isArray ? (first as unknown[]).length > MAX_ITEMS : prototype !== Object.prototype) return 'any';

  const objects = values as Record<string, unknown>[];
  const names = Object.keys(objects[0]);
  const hasSameKeys = (object: object) => {
    const keys = Object.keys(object);
    if (isArray && ((object as unknown[]).length !== keys.length || keys.some((name, i) => name !== `${i}`)))
      return false;
    return keys.length === names.length && keys.every((name, i) => name === names[i]);
  };
  if (names.length > budget.columns || !objects.every(hasSameKeys)) return 'any';
  budget.columns -= names.length;
  const inferFieldShape = (name: string) =>
    inferShape(
      objects.map((object) => object[name]),
      depth + 1,
      budget,
    );
  return isArray
    ? { items: names.map(inferFieldShape) }
    : { fields: names.map((name) => [name, inferFieldShape(name)]) };
}

/** Validates untrusted `json` from a page. Must be strict, because code is generated from the shape. */
export function isShape(json: unknown, depth = 0): json is Shape {
  if (typeof json === 'string') return (LEAF_TYPES as readonly string[]).includes(json);
  if (typeof json !== 'object' || json === null || depth > 2 * MAX_DEPTH || Object.keys(json).length !== 1)
    return false;
  const { fields, items, optional } = json as Record<string, unknown>;
  const isField = (field: unknown) =>
    Array.isArray(field) && typeof field[0] === 'string' && isShape(field[1], depth + 1);
  if (Array.isArray(fields)) return fields.every(isField);
  if (Array.isArray(items)) return items.every((item) => isShape(item, depth + 1));
  return isShape(optional, depth + 1);
}
