/** Reference implementations of the key semantics and the keyed operators. They share no code with the engine. */
import type { Key } from 'millrace';

/** Two keys have the same string if and only if they are equal. */
export function formatKey(key: Key): string {
  if (key === null || key === undefined) return 'null';
  if (Array.isArray(key)) return `[${key.map(formatKey)}]`;
  if (key instanceof Date) return `date ${key.getTime()}`;
  return typeof key === 'string' ? JSON.stringify(key) : `${typeof key} ${key}`;
}

const KINDS = ['number', 'NaN', 'bigint', 'date', 'string', 'boolean', 'array', 'null'];

function getKeyKind(key: Key): string {
  if (key === null || key === undefined) return 'null';
  if (Number.isNaN(key)) return 'NaN';
  return Array.isArray(key) ? 'array' : key instanceof Date ? 'date' : typeof key;
}

export function compareKeys(a: Key, b: Key): number {
  if (getKeyKind(a) !== getKeyKind(b)) return KINDS.indexOf(getKeyKind(a)) - KINDS.indexOf(getKeyKind(b));
  if (a == null || b == null) return 0;
  if (!Array.isArray(a) || !Array.isArray(b)) return a < b ? -1 : Number(a > b);
  const orders = a.slice(0, b.length).map((part, i) => compareKeys(part, b[i]));
  return orders.find((order) => order !== 0) ?? a.length - b.length;
}

export const compareDescending = (a: Key, b: Key) => (a == null || b == null ? compareKeys(a, b) : compareKeys(b, a));

export function groupRecords<T>(records: readonly T[], getKey: (record: T) => Key): T[][] {
  const groups = new Map<string, T[]>();
  for (const record of records) {
    const text = formatKey(getKey(record));
    if (!groups.get(text)?.push(record)) groups.set(text, [record]);
  }
  return [...groups.values()];
}

export const JOIN_TYPES = ['inner', 'left', 'right', 'full', 'semi', 'anti'] as const;
export const STRATEGIES = ['auto', 'broadcast', 'partitioned'] as const;

export function computeNestedLoopJoin<T extends { key: Key }>(type: string, lefts: T[], rights: T[]): unknown[] {
  const keyTexts = new Map([...lefts, ...rights].map((record) => [record, formatKey(record.key)]));
  const isMatch = (left: T, right: T) => left.key != null && keyTexts.get(left) === keyTexts.get(right);
  const hasMatch = (left: T) => rights.some((right) => isMatch(left, right));
  if (type === 'semi' || type === 'anti') return lefts.filter((left) => hasMatch(left) === (type === 'semi'));
  const unmatchedLefts = lefts.filter((left) => !hasMatch(left));
  const unmatchedRights = rights.filter((right) => !lefts.some((left) => isMatch(left, right)));
  return [
    ...lefts.flatMap((left) => rights.filter((right) => isMatch(left, right)).map((right) => [left, right])),
    ...(type === 'left' || type === 'full' ? unmatchedLefts.map((left) => [left, undefined]) : []),
    ...(type === 'right' || type === 'full' ? unmatchedRights.map((right) => [undefined, right]) : []),
  ];
}
