/**
 * Column types inferred from values. Shapes only widen, and widening is lossless, so a sink's final shape does not
 * depend on how its records are distributed among tasks.
 */
import type { SchemaElement } from 'hyparquet';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';

const LEAF_TYPES = {
  null: { type: 'INT32', logical_type: { type: 'NULL' } },
  boolean: { type: 'BOOLEAN' },
  integer: { type: 'INT32' },
  number: { type: 'DOUBLE' },
  bigint: { type: 'INT64' },
  string: { type: 'BYTE_ARRAY', converted_type: 'UTF8', logical_type: { type: 'STRING' } },
  Date: {
    type: 'INT64',
    converted_type: 'TIMESTAMP_MILLIS',
    logical_type: { type: 'TIMESTAMP', isAdjustedToUTC: true, unit: 'MILLIS' },
  },
  Uint8Array: { type: 'BYTE_ARRAY' },
} satisfies Record<string, Partial<SchemaElement>>;

export type Kind = keyof typeof LEAF_TYPES | 'array' | 'object';

/** A serializable type tree. An array has one child, and an object has one child per field. */
export interface Shape {
  name: string;
  kind: Kind;
  children: Shape[];
}

const MAX_FIELDS = 4096;

export const createShape = (name: string, kind: Kind = 'null'): Shape => ({ name, kind, children: [] });

export const createWriteError = (fieldPath: string, cause: string, hint: string): MillraceError =>
  new MillraceError(
    'BAD_VALUE',
    `writeParquet cannot write ${fieldPath ? `the field ${fieldPath}` : 'a record'}: ${cause}.`,
    {
      hint,
    },
  );

export const joinFieldPath = (fieldPath: string, name: string): string => (fieldPath ? `${fieldPath}.${name}` : name);

export function widenShape(shape: Shape, kind: Kind, fieldPath: string, example?: unknown): void {
  const isWider = (wide: Kind, narrow: Kind) =>
    narrow === 'null' || (narrow === 'integer' && (wide === 'number' || wide === 'bigint'));
  if (isWider(kind, shape.kind)) shape.kind = kind;
  else if (kind !== shape.kind && !isWider(shape.kind, kind)) {
    const exampleText = example === undefined ? '' : `, such as ${inspectValue(example)}`;
    const cause = `the field has both ${shape.kind} and ${kind} values${exampleText}`;
    throw createWriteError(fieldPath, cause, 'A Parquet column has one type. Convert the field with map first.');
  }
}

const childrenByName = new WeakMap<Shape, Map<string, Shape>>();

export function getOrCreateChild(shape: Shape, name: string, fieldPath: string): Shape {
  let children = childrenByName.get(shape);
  if (!children) {
    children = new Map(shape.children.map((child) => [child.name, child]));
    childrenByName.set(shape, children);
  }
  let child = children.get(name);
  if (!child) {
    if (children.size === MAX_FIELDS) {
      const hint = 'Each field becomes a column. Convert an object with dynamic keys to an array of entries.';
      throw createWriteError(fieldPath, `the objects have more than ${MAX_FIELDS} distinct field names`, hint);
    }
    child = createShape(name);
    children.set(name, child);
    shape.children.push(child);
  }
  return child;
}

export function mergeShape(shape: Shape, other: Shape, fieldPath = ''): void {
  widenShape(shape, other.kind, fieldPath);
  for (const child of other.children)
    mergeShape(getOrCreateChild(shape, child.name, fieldPath), child, joinFieldPath(fieldPath, child.name));
}

export const isSameShape = (a: Shape, b: Shape): boolean => JSON.stringify(a) === JSON.stringify(b);

/** Parquet does not allow an empty group, so an object without fields gets the always-null column `_empty`. */
export const getFields = (shape: Shape): Shape[] =>
  shape.children.length > 0 ? shape.children : [createShape('_empty')];

function toSchemaElements(shape: Shape): SchemaElement[] {
  const baseElement = { name: shape.name, repetition_type: 'OPTIONAL' } as const;
  if (shape.kind === 'object')
    return [{ ...baseElement, num_children: getFields(shape).length }, ...getFields(shape).flatMap(toSchemaElements)];
  if (shape.kind !== 'array') return [{ ...baseElement, ...LEAF_TYPES[shape.kind] }];
  return [
    { ...baseElement, converted_type: 'LIST', logical_type: { type: 'LIST' }, num_children: 1 },
    { name: 'list', repetition_type: 'REPEATED', num_children: 1 },
    ...toSchemaElements(shape.children[0]),
  ];
}

export const createSchema = (columns: Shape[]): SchemaElement[] => [
  { name: 'schema', num_children: columns.length },
  ...columns.flatMap(toSchemaElements),
];

/** Rejects an object without fields, which would be read back with the placeholder field `_empty`. */
export function assertNoEmptyObject(shape: Shape, fieldPath = ''): void {
  if (shape.kind === 'object' && shape.children.length === 0)
    throw createWriteError(
      fieldPath,
      'every value is an object with no fields',
      'Parquet cannot store an empty object. Add a field to the object, or omit it.',
    );
  for (const child of shape.children) assertNoEmptyObject(child, joinFieldPath(fieldPath, child.name));
}
