/** The engine-specific code for SQLite and PostgreSQL. Their libraries are loaded lazily. */
import { mkdirSync, realpathSync } from 'node:fs';
import { type FileHandle, open } from 'node:fs/promises';
import type { Socket } from 'node:net';
import { dirname } from 'node:path';
import type { SQLInputValue, StatementSync } from 'node:sqlite';
import type { RawBuilder, SqliteDatabase, SqliteStatement } from 'kysely';
import type { Client } from 'pg';
import { getErrorMessage, MillraceError } from '../base/errors/errors.ts';
import { runFileOperation } from '../base/errors/file-error.ts';
import { getPostgresAddress, getPostgresTlsHint, loadPostgresDriver } from '../base/postgres.ts';
import { formatDuration } from '../base/settings/units.ts';
import type { Dialect, Sql, Tables } from './schema.ts';

export interface Engine extends Dialect {
  sql: Sql;
  /** A SQL expression for the database's current time in epoch milliseconds. */
  nowMs: RawBuilder<number>;
  /** Keeps other processes from migrating until this transaction ends. */
  lockSchema(transaction: Sql): Promise<unknown>;
  /** Returns whether `epoch` is the leader's epoch. If so, blocks any takeover until `transaction` ends. */
  lockEpoch(transaction: Sql, epoch: number): Promise<boolean>;
  /** Terminates the open transactions of a leader whose lease has expired. */
  terminateStaleTransactions(epoch: number): Promise<unknown>;
  /** Makes all previous commits durable across a power failure. */
  sync(): Promise<void>;
  /** Returns whether `error` affects only one statement, as opposed to the connection or the database. */
  isStatementError(error: unknown): boolean;
  wrapError(error: unknown): MillraceError;
}

/** A transient error: the database is unreachable or not ready, and may recover without a settings change. */
export class DatabaseOutageError extends MillraceError {}

/** How long a statement waits for the SQLite file lock or for a PostgreSQL response. */
const STATEMENT_TIMEOUT_MS = 30_000;
const CONNECT_TIMEOUT_MS = 5000;
const MAX_CONNECTIONS = 8;
const MAX_PREPARED_STATEMENTS = 200;
/** An arbitrary advisory lock id that other applications are unlikely to use. */
const SCHEMA_LOCK_ID = 0x6d696c6c;
/** SQLITE_ERROR, SQLITE_TOOBIG and SQLITE_CONSTRAINT. The low byte of an extended result code is its primary code. */
const SQLITE_STATEMENT_ERRORS = [1, 18, 19];

const getErrorCode = (error: unknown) => String((error as { code?: string })?.code ?? '');
/** Matches network codes, PostgreSQL startup, shutdown and connection limit codes, and `pg` errors without a code. */
const isOutage = (error: unknown) =>
  /^(E(CONN|HOST|NET|TIMEDOUT|PIPE|NOTFOUND|AI_AGAIN)|57P0|53300)/.test(getErrorCode(error)) ||
  /^(connect ENOENT|Connection terminated|timeout e|Client has encountered a connection error)/.test(
    getErrorMessage(error),
  );
const loadSqlite = () => process.getBuiltinModule('node:sqlite');

/** Rounds bigints to numbers, as on PostgreSQL. Without `readBigInts`, an integer above 2 ** 53 fails the query. */
function convertBigInts(row: Record<string, unknown>): Record<string, unknown> {
  const converted = { ...row };
  for (const column in converted) if (typeof converted[column] === 'bigint') converted[column] = Number(row[column]);
  return converted;
}

const toKyselyStatement = (statement: StatementSync): SqliteStatement => ({
  reader: statement.columns().length > 0,
  all: (parameters) => statement.all(...(parameters as SQLInputValue[])).map(convertBigInts),
  run: (parameters) => statement.run(...(parameters as SQLInputValue[])),
  iterate: (parameters) => statement.iterate(...(parameters as SQLInputValue[])).map(convertBigInts),
});

/** Preloads the database libraries while the coordinator waits for its workers to start. */
export function preloadDatabase(): void {
  import('kysely').then(loadSqlite).catch(() => {});
}

export async function createSqliteEngine(path: string): Promise<Engine> {
  const { Kysely, SqliteDialect, sql } = await import('kysely');
  runFileOperation(`create the directory ${dirname(path)}`, () =>
    mkdirSync(dirname(path), { recursive: true, mode: 0o700 }),
  );
  let walHandle: Promise<FileHandle> | undefined;
  const openDatabase = async (): Promise<SqliteDatabase> => {
    const connection = new (loadSqlite().DatabaseSync)(path, { timeout: STATEMENT_TIMEOUT_MS, readBigInts: true });
    // A commit survives a process crash immediately, and a power failure after the next WAL checkpoint.
    connection.exec(
      'PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY',
    );
    // Preparing a statement costs more than executing it, in time and in native memory that the GC does not track.
    const statementCache = new Map<string, SqliteStatement>();
    return {
      close() {
        walHandle?.then((handle) => handle.close()).catch(() => {});
        connection.close();
      },
      get inTransaction() {
        return connection.isTransaction;
      },
      prepare(text) {
        if (statementCache.size >= MAX_PREPARED_STATEMENTS) statementCache.clear();
        return statementCache.getOrInsertComputed(text, () => toKyselyStatement(connection.prepare(text)));
      },
    };
  };
  return {
    sql: new Kysely<Tables>({ dialect: new SqliteDialect({ database: openDatabase }) }),
    blob: 'blob',
    canIndexLongText: true,
    nowMs: sql`((julianday('now') - 2440587.5) * 86400000)`,
    // The first write of a transaction locks the whole file.
    lockSchema: async () => {},
    async lockEpoch(transaction, epoch) {
      const lockQuery = transaction.updateTable('leader').set('pid', sql`pid`).where('epoch', '=', epoch);
      return (await lockQuery.executeTakeFirstOrThrow()).numUpdatedRows > 0;
    },
    terminateStaleTransactions: async () => {},
    // Syncs the WAL as `synchronous = FULL` would, but on demand and off-thread. SQLite holds no lock on the WAL file.
    async sync() {
      walHandle ??= open(`${realpathSync.native(path)}-wal`, 'r+');
      const handle = await walHandle.catch((error) => {
        walHandle = undefined;
        throw error;
      });
      await handle.datasync();
    },
    isStatementError: (error) =>
      SQLITE_STATEMENT_ERRORS.includes(((error as { errcode?: number })?.errcode ?? 0) & 0xff),
    wrapError: (error) =>
      new MillraceError('FILE_ERROR', `Cannot use the journal in ${path}: ${getErrorMessage(error)}.`, {
        hint: 'Check the free disk space and permissions, or set state.dir to another directory.',
        cause: error,
      }),
  };
}

export async function createPostgresEngine(url: string): Promise<Engine> {
  const { Kysely, PostgresDialect, sql } = await import('kysely');
  const { Pool, TypeOverrides, types: builtinTypes } = loadPostgresDriver('state.url');
  const types = new TypeOverrides();
  types.setTypeParser(builtinTypes.builtins.INT8, Number);
  // As from SQLite, a BLOB is a Uint8Array with its own ArrayBuffer, and not a slice of Buffer's pool.
  const parseBytea = builtinTypes.getTypeParser(builtinTypes.builtins.BYTEA);
  types.setTypeParser(builtinTypes.builtins.BYTEA, (text) => new Uint8Array(parseBytea(text)));
  const pool = new Pool({
    connectionString: url,
    application_name: 'millrace',
    max: MAX_CONNECTIONS,
    connectionTimeoutMillis: CONNECT_TIMEOUT_MS,
    keepAlive: true,
    types,
  });
  const getSocket = (client: unknown) => (client as Client).connection.stream as Socket;
  // Ignore error events: a lost connection also rejects the current or next query.
  pool.on('error', () => {});
  pool.on('connect', (client) => {
    client.on('error', () => {});
    // Use a socket timeout: `query_timeout` in `pg` would return the connection to the pool with a query pending.
    const socket = getSocket(client).on('timeout', () => {
      const timeoutError = new Error(`no response within ${formatDuration(STATEMENT_TIMEOUT_MS)}`);
      socket.destroy(Object.assign(timeoutError, { code: 'ETIMEDOUT' }));
    });
  });
  pool.on('acquire', (client) => getSocket(client).setTimeout(STATEMENT_TIMEOUT_MS));
  pool.on('release', (_error, client) => getSocket(client).setTimeout(0));
  const db = new Kysely<Tables>({ dialect: new PostgresDialect({ pool }) });
  const nowMs = sql<number>`(extract(epoch from clock_timestamp())::float8 * 1000)`;
  return {
    sql: db,
    blob: 'bytea',
    canIndexLongText: false,
    nowMs,
    lockSchema: (transaction) => sql`select pg_advisory_xact_lock(${SCHEMA_LOCK_ID})`.execute(transaction),
    async lockEpoch(transaction, epoch) {
      // `epoch` is the primary key, so FOR KEY SHARE blocks a takeover but not a lease renewal.
      const lockQuery = transaction.selectFrom('leader').select('epoch').where('epoch', '=', epoch).forKeyShare();
      return (await lockQuery.execute()).length > 0;
    },
    terminateStaleTransactions: (epoch) =>
      sql`select pg_terminate_backend(pid) from pg_locks
        where relation = 'leader'::regclass and mode = 'RowShareLock'
        and database = (select oid from pg_database where datname = current_database())
        and exists (select from leader where epoch = ${epoch} and expires_at < ${nowMs})`.execute(db),
    // PostgreSQL commits are already durable.
    sync: async () => {},
    isStatementError: (error) => /^(22|23|42|54)/.test(getErrorCode(error)),
    // The `pg` error is not attached as `cause`, because it may contain the connection URL.
    wrapError: (error) =>
      new (isOutage(error) ? DatabaseOutageError : MillraceError)(
        'DATABASE_ERROR',
        `Cannot use the database at ${getPostgresAddress(url)}: ${getErrorMessage(error) || getErrorCode(error)}.`,
        { hint: getPostgresTlsHint(error) ?? 'Check state.url, and that PostgreSQL is running and can be reached.' },
      ),
  };
}
