/** Hive-style directory names for `partitionBy`. Each distinct value maps to a distinct, single path segment. */
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { formatCount } from '../../base/settings/units.ts';

export type PartitionValue = string | number | bigint | boolean | Date | null | undefined;
export type PartitionBy<T> = Record<string, (record: T) => PartitionValue>;

const MAX_PARTITIONS = 10_000;
/** A key must start with a letter, because readers skip names that start with a dot or an underscore. */
export const PARTITION_KEY = /^\p{L}[\p{L}\p{N}_-]*$/u;

const MAX_NAME_BYTES = 255;
const NULL_NAME = '__HIVE_DEFAULT_PARTITION__';
/** Also matches a trailing dot, which Windows strips, and the first character of a value that readers parse as null. */
const UNSAFE_CHARACTERS = /[^\p{L}\p{M}\p{N}_.-]|\.$|^[nN](?=[uU][lL][lL]$)|^_(?=_HIVE_DEFAULT_PARTITION__$)/gu;

const percentEncode = (text: string) => Buffer.from(text).toString('hex').toUpperCase().replaceAll(/../g, '%$&');

function formatPartitionValue(key: string, value: unknown): string {
  if (typeof value === 'string' && value.isWellFormed()) return value;
  if (typeof value === 'boolean' || typeof value === 'bigint' || Number.isFinite(value)) return String(value);
  if (value instanceof Date && !Number.isNaN(value.getTime())) return value.toISOString();
  throw new MillraceError(
    'BAD_VALUE',
    `partitionBy.${key} returned ${inspectValue(value)}, which is not a valid partition value.`,
    {
      hint: 'Return a well-formed string, a finite number, a bigint, a boolean, a Date or null.',
    },
  );
}

function validateNameLength(name: string): string {
  if (Buffer.byteLength(name) <= MAX_NAME_BYTES) return name;
  throw new MillraceError(
    'BAD_VALUE',
    `The partition directory name ${inspectValue(name)} has ${Buffer.byteLength(name)} bytes, expected at most ${MAX_NAME_BYTES}.`,
    {
      hint: 'This is the file system limit. Partition by a shorter value, such as a prefix or a hash.',
    },
  );
}

const formatPartitionName = (key: string, value: unknown) =>
  validateNameLength(
    `${key}=${value === null || value === undefined ? NULL_NAME : formatPartitionValue(key, value).replace(UNSAFE_CHARACTERS, percentEncode)}`,
  );

export function checkPartitionCount(partitionCount: number, target: string): void {
  if (partitionCount <= MAX_PARTITIONS) return;
  throw new MillraceError(
    'BAD_VALUE',
    `partitionBy produced at least ${formatCount(partitionCount)} partitions for ${target}, expected at most ${formatCount(MAX_PARTITIONS)}.`,
    {
      hint: 'Use a coarser partition key, such as the month instead of the day.',
    },
  );
}

interface PartitionNode {
  directory: string;
  /** Keyed by the value of the next partition key. `Date` values are in `childrenByTime`, keyed by timestamp. */
  children: Map<unknown, PartitionNode>;
  childrenByTime: Map<unknown, PartitionNode>;
}

const createPartitionNode = (directory: string): PartitionNode => ({
  directory,
  children: new Map(),
  childrenByTime: new Map(),
});

/** Returns a function that groups a batch of records by partition directory. Directory names are cached. */
export function createPartitioner(partitionBy: PartitionBy<never>, target: string) {
  const keys = Object.entries(partitionBy as PartitionBy<unknown>);
  const root = createPartitionNode('');
  const directories = new Set<string>();
  const getDirectory = (record: unknown) => {
    let node = root;
    for (let level = 0; level < keys.length; level++) {
      const value = keys[level][1](record);
      const isDate = value instanceof Date;
      const children = isDate ? node.childrenByTime : node.children;
      const childKey = isDate ? value.getTime() : value;
      let child = children.get(childKey);
      if (!child) {
        child = createPartitionNode(`${node.directory}${formatPartitionName(keys[level][0], value)}/`);
        children.set(childKey, child);
        if (level === keys.length - 1) checkPartitionCount(directories.add(child.directory).size, target);
      }
      node = child;
    }
    return node.directory;
  };
  return (records: unknown[]): Map<string, unknown[]> => groupBy(records, getDirectory);
}

export function groupBy<T>(items: Iterable<T>, getKey: (item: T) => string): Map<string, T[]> {
  const groups = new Map<string, T[]>();
  for (const item of items) {
    const key = getKey(item);
    const group = groups.get(key);
    if (group) group.push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

/**
 * Returns a function that percent-encodes uppercase and non-ASCII characters in directory names that would collide on
 * macOS or Windows, because the names differ only in letter case or Unicode normalization.
 */
export function createDisambiguator(directories: string[]): (directory: string) => string {
  const names = new Set(directories.flatMap((directory) => directory.split('/')));
  const namesByFoldedName = groupBy(names, (name) => name.normalize('NFD').toLowerCase().toUpperCase());
  const collidingNames = new Set([...namesByFoldedName.values()].filter((group) => group.length > 1).flat());
  const escapeName = (name: string) => {
    const [key, value] = name.split('=');
    if (value === NULL_NAME) return name;
    const escapeMatch = (match: string) => (match.startsWith('%') ? match : percentEncode(match));
    return validateNameLength(`${key}=${value.replaceAll(/%..|[^a-z\d_.-]/gu, escapeMatch)}`);
  };
  return (directory) => directory.replaceAll(/[^/]+/g, (name) => (collidingNames.has(name) ? escapeName(name) : name));
}
