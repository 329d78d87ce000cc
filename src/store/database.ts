/** The SQL database that stores runs. With a `Fence`, a write succeeds only if `fence.epoch` is the leader's epoch. */
import { join } from 'node:path';
import { Retrier } from '../base/async/retrier.ts';
import { isMillraceError, MillraceError } from '../base/errors/errors.ts';
import type { Settings } from '../base/settings/settings.ts';
import { createPostgresEngine, createSqliteEngine, DatabaseOutageError, type Engine } from './engines.ts';
import { FIRST_FORMAT_VERSION, MIGRATIONS, type Sql } from './schema.ts';

export const DATABASE_FILE = 'state.db';
const REOPEN_INTERVAL_MS = 1000;

/** The path of a SQLite file, or the settings that locate the database. */
export type DatabaseLocation = string | Pick<Settings, 'state.url' | 'state.dir'>;

/** Returns the SQLite file path of `location`, or `undefined` for PostgreSQL. */
export function getSqlitePath(location: DatabaseLocation): string | undefined {
  if (typeof location === 'string') return location;
  return location['state.url'] === null ? join(location['state.dir'], DATABASE_FILE) : undefined;
}

export interface Fence {
  epoch: number;
  /** Aborted, with an UNAVAILABLE error, once the epoch may no longer write. */
  signal: AbortSignal;
  /** Must abort `signal`. The outcome of a failed write is unknown, so the leader must step down. */
  onFailure(reason: string): void;
}

const getFormatVersion = () => FIRST_FORMAT_VERSION + MIGRATIONS.length - 1;

function assertSupportedFormat(version: number): void {
  if (version < FIRST_FORMAT_VERSION) {
    throw new MillraceError(
      'BAD_INPUT',
      `The database is in format ${version}, which was never released. Expected format ${FIRST_FORMAT_VERSION} or later.`,
      { hint: 'Delete the database, or set state.dir or state.url to a different location.' },
    );
  }
  if (version <= getFormatVersion()) return;
  throw new MillraceError(
    'BAD_INPUT',
    `The stored state was written by a newer Millrace version, in format ${version}. Expected format ${getFormatVersion()} or earlier.`,
    {
      hint: 'Upgrade Millrace, or set state.dir or state.url to a different location.',
    },
  );
}

/** Throws if a newer Millrace version has migrated the database since this process opened it. */
export async function checkFormat(sql: Sql): Promise<void> {
  assertSupportedFormat((await sql.selectFrom('format').select('version').executeTakeFirstOrThrow()).version);
}

async function createFormatTable(engine: Engine, transaction: Sql): Promise<void> {
  await engine.lockSchema(transaction);
  await transaction.schema.createTable('format').ifNotExists().addColumn('version', 'integer').execute();
}

async function runMigrations(engine: Engine, transaction: Sql): Promise<void> {
  await engine.lockSchema(transaction);
  // Start with a write to take the lock, so that two processes cannot both read the old version.
  const storedFormat = await transaction.deleteFrom('format').returning('version').executeTakeFirst();
  if (storedFormat) assertSupportedFormat(storedFormat.version);
  const pendingMigrations = MIGRATIONS.slice(storedFormat ? storedFormat.version - FIRST_FORMAT_VERSION + 1 : 0);
  // Increment the epoch to fence off a leader that uses the old format. The update waits for its open writes.
  if (storedFormat && pendingMigrations.length > 0)
    await transaction
      .updateTable('leader')
      .set((builder) => ({ epoch: builder('epoch', '+', 1) }))
      .execute();
  for (const migration of pendingMigrations) await migration(transaction, engine);
  await transaction.insertInto('format').values({ version: getFormatVersion() }).execute();
}

/** Rejects when `signal` aborts, so that an unresponsive database cannot block a leader that has stepped down. */
function raceWithAbort<T>(promise: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const onAbort = () => reject(signal.reason);
    signal.addEventListener('abort', onAbort);
    void promise.then(resolve, reject).finally(() => signal.removeEventListener('abort', onAbort));
  });
}

export class Database {
  private constructor(
    readonly engine: Engine,
    private readonly fence?: Fence,
  ) {}

  static async open(location: DatabaseLocation): Promise<Database> {
    const sqlitePath = getSqlitePath(location);
    const url = (location as Settings)['state.url'] as string;
    const engine = await (sqlitePath === undefined ? createPostgresEngine(url) : createSqliteEngine(sqlitePath));
    const db = new Database(engine);
    try {
      await db.runTransaction((transaction) => createFormatTable(engine, transaction));
      await db.runTransaction((transaction) => runMigrations(engine, transaction));
    } catch (error) {
      await db.close().catch(() => {});
      throw error;
    }
    return db;
  }

  /** Retries during an outage until `signal` aborts. Calls `onOutage` whenever the error message changes. */
  static openWithRetry(
    location: DatabaseLocation,
    onOutage: (message: string) => void,
    signal?: AbortSignal,
  ): Promise<Database> {
    let lastMessage = '';
    const retrier = new Retrier({
      isRetryable: (error) => error instanceof DatabaseOutageError,
      getDelayMs: () => REOPEN_INTERVAL_MS,
      onRetry(error) {
        const { message } = error as DatabaseOutageError;
        if (message !== lastMessage) onOutage(message);
        lastMessage = message;
      },
    });
    return retrier.run(() => Database.open(location), signal);
  }

  get isFenced(): boolean {
    return this.fence !== undefined;
  }

  /** Returns a fenced `Database` that shares these connections. Its `close` leaves them open. */
  withFence(fence: Fence): Database {
    return new Database(this.engine, fence);
  }

  async read<T>(callback: (sql: Sql) => Promise<T>): Promise<T> {
    const { engine, fence } = this;
    fence?.signal.throwIfAborted();
    try {
      return await (fence ? raceWithAbort(callback(engine.sql), fence.signal) : callback(engine.sql));
    } catch (error) {
      if (isMillraceError(error)) throw error;
      const databaseError = engine.wrapError(error);
      if (!engine.isStatementError(error)) fence?.onFailure(databaseError.message);
      fence?.signal.throwIfAborted();
      throw databaseError;
    }
  }

  /** Runs `callback` in one transaction. `callback` must await only its own statements. */
  write<T>(callback: (transaction: Sql) => Promise<T>): Promise<T> {
    const { engine, fence } = this;
    return this.runTransaction(async (transaction) => {
      if (fence && !(await engine.lockEpoch(transaction, fence.epoch)))
        fence.onFailure(`Another server has taken over: epoch ${fence.epoch} is stale.`);
      fence?.signal.throwIfAborted();
      const result = await callback(transaction);
      // Check last, because SQLite does not wait for the write lock in a transaction that began with a read.
      if (!fence) await checkFormat(transaction);
      return result;
    });
  }

  /** Makes all previous writes durable across a power failure. Without `sync`, they survive only a process crash. */
  sync(): Promise<void> {
    return this.read(() => this.engine.sync());
  }

  async close(): Promise<void> {
    if (!this.fence) await this.engine.sql.destroy();
  }

  /** Forces READ COMMITTED: each statement must see the commits made while an earlier statement waited for a lock. */
  private runTransaction<T>(callback: (transaction: Sql) => Promise<T>): Promise<T> {
    return this.read((sql) => sql.transaction().setIsolationLevel('read committed').execute(callback));
  }
}
