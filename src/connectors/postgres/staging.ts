/**
 * The staging table of one write, and the SQL that moves its rows to the target table. One transaction moves the rows
 * and drops the staging table, so a prepared write whose staging table no longer exists has been committed.
 */
import type * as pg from 'pg';
import { createRandomId } from '../../files/temp-directory.ts';
import { quoteIdentifier, type Server } from './connection.ts';
import type { ColumnKind } from './format-values.ts';

export interface Column {
  name: string;
  /** SQL type. A domain is staged as its base type, because its constraints could reject an omitted value. */
  type: string;
  kind: ColumnKind;
  /** SQL expression for the column's default value. */
  fallback: string | null;
}

export interface StagingTable {
  /** `name` and `target` are schema-qualified, quoted SQL identifiers. */
  name: string;
  target: string;
  columns: Column[];
  keys: string[];
}

/** Counts of the rows and values written to a staging table. */
export interface StagedCounts {
  rows: number;
  /** For each column, the number of records that provided a value. */
  given: number[];
}

/** The 1 is the version of the table's layout. */
const TABLE_PREFIX = 'millrace_staging_1_';
/** How long a prepared staging table is retained so that its commit can be retried. */
export const PREPARED_RETENTION_MS = 7 * 86_400_000;
const [SEGMENT_COLUMN, POSITION_COLUMN, NULLS_COLUMN] = [
  '"millrace segment"',
  '"millrace position"',
  '"millrace nulls"',
];

const FIND_TABLE_SQL = `
  SELECT c.oid, format('%I.%I', nspname, relname) AS target, has_any_column_privilege(c.oid, 'INSERT') AS "mayInsert",
    CASE WHEN has_schema_privilege(n.oid, 'CREATE') THEN nspname ELSE coalesce(current_schema(), nspname) END AS schema
  FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = coalesce(to_regclass($1), to_regclass($2))`;

const LIST_COLUMNS_SQL = `
  SELECT attname AS name, format_type(base.oid, greatest(atttypmod, own.typtypmod)) AS type,
    CASE WHEN base.typname IN ('json', 'jsonb') THEN 'json' WHEN base.typname IN ('_json', '_jsonb') THEN 'json[]'
      WHEN base.typcategory = 'A' THEN 'array' ELSE 'other' END AS kind,
    CASE WHEN attidentity <> '' THEN format('nextval(%L)', pg_get_serial_sequence(attrelid::regclass::text, attname))
      ELSE coalesce(pg_get_expr(adbin, adrelid), pg_get_expr(own.typdefaultbin, 0)) END AS fallback
  FROM pg_attribute JOIN pg_type own ON own.oid = atttypid
    JOIN pg_type base ON base.oid = coalesce(nullif(own.typbasetype, 0), own.oid)
    LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
  WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum`;

const LIST_STAGING_SQL = `
  SELECT oid::regclass::text AS name, relname FROM pg_class
  WHERE relkind = 'r' AND relname ~ '^${TABLE_PREFIX}[a-z0-9]{10}$' AND pg_has_role(relowner, 'USAGE')
    AND has_schema_privilege(relnamespace, 'USAGE')`;

/** Drops the staging tables of killed runs. An active run holds an advisory lock on its table's name. */
export async function dropAbandonedTables(client: pg.Client): Promise<void> {
  for (const { name, relname } of (await client.query(LIST_STAGING_SQL)).rows) {
    await client.query("BEGIN; SET LOCAL lock_timeout = '1s'");
    const lock = await client.query('SELECT pg_try_advisory_xact_lock(hashtextextended($1, 0)) AS acquired', [relname]);
    // Read after the lock attempt: the owning run may have prepared the table and released the lock since the listing.
    const { rows } = await client.query("SELECT obj_description(to_regclass($1), 'pg_class') AS prepared_at", [name]);
    const isRetained = Date.now() - Date.parse(rows[0].prepared_at) < PREPARED_RETENTION_MS;
    // A failure to drop another run's table must not fail this run.
    if (lock.rows[0].acquired && !isRetained) await client.query(`DROP TABLE IF EXISTS ${name}`).catch(() => {});
    await client.query('COMMIT');
  }
}

/** Creates a staging table, and holds its advisory lock until `releaseStagingLock` or until `client` disconnects. */
export async function createStagingTable(
  server: Server,
  client: pg.Client,
  { table, keys, isDurable }: { table: string; keys: string[]; isDurable: boolean },
): Promise<StagingTable> {
  const createWriteError = (cause: string, hint: string) => server.createError(`write to ${table}`, cause, hint);
  const qualifiedName = table
    .split(/(?<=^[^.]+)\.(?=.)/)
    .map(quoteIdentifier)
    .join('.');
  const [targetTable] = (await client.query(FIND_TABLE_SQL, [quoteIdentifier(table), qualifiedName])).rows;
  if (!targetTable)
    throw createWriteError('there is no such table', 'Create the table, or check its schema and letter case.');
  if (!targetTable.mayInsert) throw createWriteError('permission denied', 'Grant INSERT on the table to the user.');
  const columns: Column[] = (await client.query(LIST_COLUMNS_SQL, [targetTable.oid])).rows;
  const names = columns.map(({ name }) => name);
  const missingKey = keys.find((key) => !names.includes(key));
  if (missingKey)
    throw createWriteError(
      `the table has no column ${missingKey} for upsertOn`,
      `The table's columns are: ${names.join(', ')}.`,
    );
  // EXPLAIN fails if no unique index matches `keys`, and inserts nothing.
  if (keys.length > 0)
    await client.query(
      `EXPLAIN INSERT INTO ${targetTable.target} DEFAULT VALUES ON CONFLICT (${formatIdentifierList(keys)}) DO NOTHING`,
    );
  const relname = TABLE_PREFIX + createRandomId();
  const name = `${quoteIdentifier(targetTable.schema)}.${relname}`;
  const definitions = columns.map((column) => `, ${quoteIdentifier(column.name)} ${column.type}`).join('');
  await client.query('SELECT pg_advisory_lock(hashtextextended($1, 0))', [relname]);
  await client.query(`CREATE ${isDurable ? '' : 'UNLOGGED'} TABLE ${name} (${SEGMENT_COLUMN} bigint, ${POSITION_COLUMN} bigint${definitions}, ${NULLS_COLUMN} int[])
    WITH (autovacuum_enabled = false)`);
  return { name, target: targetTable.target, columns, keys };
}

/** Releases the advisory lock that `createStagingTable` acquired. */
export async function releaseStagingLock(client: pg.Client, { name }: StagingTable): Promise<void> {
  await client.query('SELECT pg_advisory_unlock(hashtextextended($1, 0))', [name.slice(name.lastIndexOf('.') + 1)]);
}

/** Stores `preparedAt` in the table comment, so that `dropAbandonedTables` retains the table. */
export async function markPrepared(client: pg.Client, { name }: StagingTable, preparedAt: Date): Promise<void> {
  await client.query(`COMMENT ON TABLE ${name} IS '${preparedAt.toISOString()}'`);
}

const formatIdentifierList = (names: string[]) => names.map(quoteIdentifier).join(', ');

function buildInsertSql({ name, target, columns, keys }: StagingTable, valueCounts: number[]): string {
  const writtenColumns = columns.filter((_, index) => valueCounts[index] > 0);
  const names = writtenColumns.map((column) => column.name);
  const values = writtenColumns.map((column) => {
    const value = quoteIdentifier(column.name);
    const omittedCondition = `${value} IS NULL AND (${columns.indexOf(column)} = ANY (${NULLS_COLUMN})) IS NOT TRUE`;
    return column.fallback === null ? value : `CASE WHEN ${omittedCondition} THEN ${column.fallback} ELSE ${value} END`;
  });
  const latestRowsSql = `(SELECT DISTINCT ON (${formatIdentifierList(keys)}) * FROM ${name}
    ORDER BY ${formatIdentifierList(keys)}, ${SEGMENT_COLUMN} DESC, ${POSITION_COLUMN} DESC) AS latest`;
  // Insertion order is observable only through a sequence default, so rows are sorted only in that case.
  const usesSequence = columns.some(({ name, fallback }) => fallback?.includes('nextval(') && !keys.includes(name));
  const insertSql = `INSERT INTO ${target} ${names.length > 0 ? `(${formatIdentifierList(names)})` : ''} SELECT ${values.join(', ')}
    FROM ${keys.length > 0 ? latestRowsSql : name} ${usesSequence ? `ORDER BY ${SEGMENT_COLUMN}, ${POSITION_COLUMN}` : ''}`;
  if (keys.length === 0) return insertSql;
  const updates = names.flatMap((columnName) =>
    keys.includes(columnName) ? [] : `${quoteIdentifier(columnName)} = excluded.${quoteIdentifier(columnName)}`,
  );
  return `${insertSql} ON CONFLICT (${formatIdentifierList(keys)}) DO ${updates.length > 0 ? `UPDATE SET ${updates.join(', ')}` : 'NOTHING'}`;
}

/** Must run inside a transaction. Also checks deferred constraints, so that they cannot fail the commit. */
export async function moveRows(
  client: pg.Client,
  staging: StagingTable,
  { rows: rowCount, given: valueCounts }: StagedCounts,
): Promise<void> {
  // PostgreSQL truncates unlogged tables after a crash.
  const [{ count }] = (await client.query(`SELECT count(*) FROM ${staging.name}`)).rows;
  if (Number(count) !== rowCount)
    throw new Error(`the staging table ${staging.name} contains ${count} rows, expected ${rowCount}`);
  if (rowCount > 0) await client.query(buildInsertSql(staging, valueCounts));
  await client.query(`SET CONSTRAINTS ALL IMMEDIATE; DROP TABLE ${staging.name}`);
}

export async function dropStagingTable(client: pg.Client, { name }: StagingTable): Promise<void> {
  // A statement keeps running after its client disconnects, and would block DROP TABLE.
  await client.query(
    `SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE relation = to_regclass($1)
      AND datname = current_database() AND usename = session_user AND application_name = 'millrace'`,
    [name],
  );
  await client.query(`DROP TABLE IF EXISTS ${name}`);
}
