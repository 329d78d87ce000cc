/** PostgreSQL connections. The URL is private to this module: errors and plans contain only host, port and database. */
import type * as pg from 'pg';
import { getErrorMessage, isMillraceError, MillraceError } from '../../base/errors/errors.ts';
import { getPostgresAddress, getPostgresTlsHint, loadPostgresDriver, POSTGRES_URL_HINT } from '../../base/postgres.ts';

const CONNECT_TIMEOUT_MS = 30_000;

/**
 * Overrides server defaults to fix the text format of values, avoid serialization failures, and keep a session that
 * holds a lock or a snapshot open until its client disconnects. Older servers lack some of the timeout settings.
 */
const SESSION_SETTINGS = `SET client_encoding = 'UTF8'; SET DateStyle = 'ISO'; SET extra_float_digits = 3;
  SET bytea_output = 'hex'; SET default_transaction_isolation = 'read committed'; SET tcp_keepalives_idle = 60;
  SELECT set_config(name, '0', false) FROM pg_settings
  WHERE name IN ('idle_in_transaction_session_timeout', 'idle_session_timeout', 'transaction_timeout')`;

/** Hints by SQLSTATE prefix. The first matching entry is used. */
const HINTS: [code: string, hint: string][] = [
  ['28', 'Check the user and the password in the URL.'],
  ['3D', 'Check the name of the database in the URL.'],
  ['42501', 'Grant that privilege to the user, or connect as another user.'],
  ['42P10', 'upsertOn must name exactly the columns of a primary key or a unique index.'],
  ['42', 'Check the names and the SQL. Names in options are case-sensitive.'],
  ['22', "Fix the value, or change the column's type."],
  ['23505', 'Remove the duplicates, or set upsertOn to replace rows.'],
  ['23', 'Fix or filter out the records that violate the constraint.'],
  [
    '40',
    'The transaction conflicted with another transaction or with replication. Run the job again, or set job.retries.',
  ],
  ['57014', 'If statement_timeout cancelled the statement, add statement_timeout=0 to the parameters of the URL.'],
  ['53300', "Each thread has a connection. Use fewer threads, or raise the server's max_connections."],
  ['', 'Check that the server is running and reachable, and run the job again.'],
];

export const loadDriver = (): typeof pg => loadPostgresDriver('millrace/postgres');

export const quoteIdentifier = (name: string): string => `"${name.replaceAll('"', '""')}"`;

function parseAddress(url: unknown, operatorName: string): string {
  const address = getPostgresAddress(url);
  if (address !== undefined) return address;
  throw new MillraceError('BAD_JOB', `The first argument of ${operatorName} is not a PostgreSQL URL.`, {
    hint: `Expected ${POSTGRES_URL_HINT}, with encodeURIComponent around the password.`,
  });
}

export class Server {
  readonly address: string;
  readonly #url: string;

  constructor(
    url: string,
    private readonly operatorName: string,
  ) {
    this.address = parseAddress(url, operatorName);
    this.#url = url;
  }

  hasSameUrl(other: Server): boolean {
    return this.#url === other.#url;
  }

  async connect(): Promise<pg.Client> {
    let client: pg.Client | undefined;
    try {
      client = new (loadDriver().Client)({
        connectionString: this.#url,
        application_name: 'millrace',
        connectionTimeoutMillis: CONNECT_TIMEOUT_MS,
        keepAlive: true,
        keepAliveInitialDelayMillis: 60_000,
      });
      // Ignored here, because a lost connection also fails the current or next query.
      client.on('error', () => {});
      await client.connect();
      await client.query(SESSION_SETTINGS);
      return client;
    } catch (error) {
      void client?.end();
      throw this.createError('connect', error);
    }
  }

  /** Runs `callback` on a new connection, and closes the connection afterwards. */
  async runInSession<T>(action: string, callback: (client: pg.Client) => Promise<T>): Promise<T> {
    const client = await this.connect();
    try {
      return await this.translateErrors(action, () => callback(client));
    } finally {
      await client.end();
    }
  }

  async translateErrors<T>(action: string, callback: () => Promise<T>): Promise<T> {
    try {
      return await callback();
    } catch (error) {
      throw this.createError(action, error);
    }
  }

  /** The `pg` error is not attached as `cause`, because it may contain the URL. */
  createError(action: string, error: unknown, hintOverride?: string): MillraceError {
    if (isMillraceError(error)) return error;
    const { code = '', detail, where, hint } = error as pg.DatabaseError;
    const column = where?.match(/^COPY .*?, line \d+, (column [^:]*)/)?.[1];
    const reason = typeof error === 'string' ? error : getErrorMessage(error) || code;
    const cause = `${column ? `${column}: ` : ''}${reason}.${detail ? ` ${detail}` : ''}`.slice(0, 1000);
    return new MillraceError('DATABASE_ERROR', `${this.operatorName} cannot ${action} (${this.address}): ${cause}`, {
      hint:
        hintOverride ??
        hint ??
        getPostgresTlsHint(error) ??
        HINTS.find(([codePrefix]) => code.startsWith(codePrefix))?.[1],
    });
  }
}
