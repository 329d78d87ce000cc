/** The `millrace/postgres` entry point. The `pg` driver loads only when a run connects. */
import type { OperatorFunction } from 'rxjs';
import { Server } from '../src/connectors/postgres/connection.ts';
import { createPostgresSinkNode } from '../src/connectors/postgres/sink.ts';
import { createPostgresSource } from '../src/connectors/postgres/source.ts';
import type { ReadPostgresOptions } from '../src/connectors/postgres/source-options.ts';
import { checkArgument, checkOptions } from './checks.ts';
import { Flow, NODE } from './flow.ts';
import { createSourceFlow, from } from './sources.ts';

export type { ReadPostgresOptions };

export interface WritePostgresOptions {
  /** `name` or `schema.name`, case-sensitive and unquoted. */
  table: string;
  /** The columns of a unique index. For duplicate keys, the last record in stream order is written. */
  upsertOn?: string | readonly string[];
}

const isNonBlankString = (value: unknown): boolean =>
  typeof value === 'string' && value.trim() !== '' && !value.includes('\0');

/** Emits each row of `options.query` as an object. */
export function readPostgres<T = Record<string, unknown>>(url: string, options: ReadPostgresOptions): Flow<T> {
  const server = new Server(url, 'readPostgres');
  checkOptions(options, ['query', 'values', 'splitBy'], 'readPostgres');
  const { query, values = [], splitBy } = options;
  checkArgument(isNonBlankString(query), "readPostgres's query", query, 'a SELECT statement');
  checkArgument(
    Array.isArray(values),
    "The type of readPostgres's values",
    typeof values,
    'an array, with the values of $1, $2 and so on',
  );
  checkArgument(
    splitBy === undefined || isNonBlankString(splitBy),
    "readPostgres's splitBy",
    splitBy,
    "the name of one of the query's columns",
  );
  return createSourceFlow(`readPostgres(${server.address})`, createPostgresSource<T>(server, options));
}

/** Inserts the records into an existing table in one transaction. Fields map to columns by name. */
export function writePostgres<T extends object>(
  url: string,
  options: WritePostgresOptions,
): OperatorFunction<T, never> {
  const server = new Server(url, 'writePostgres');
  checkOptions(options, ['table', 'upsertOn'], 'writePostgres');
  const { table, upsertOn } = options;
  const keys = upsertOn === undefined ? [] : [upsertOn].flat();
  checkArgument(isNonBlankString(table), "writePostgres's table", table, 'the name of a table');
  const isValidKey = keys.length > 0 && keys.every(isNonBlankString);
  checkArgument(
    upsertOn === undefined || isValidKey,
    "writePostgres's upsertOn",
    upsertOn,
    'the name of a column, or an array of names',
  );
  return (source) => new Flow(createPostgresSinkNode(from(source)[NODE], server, table, keys));
}
