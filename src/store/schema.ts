/** The table types and migrations, shared by SQLite and PostgreSQL. Timestamps are epoch milliseconds. */
import type { ColumnDataType, Kysely } from 'kysely';

export interface Tables {
  format: { version: number };
  /** A single row: the lease of the server that may write. */
  leader: { epoch: number; holder: string; machine: string; pid: number; expires_at: number };
  /** The state that a coordinator needs to resume a run. */
  runs: {
    id: string;
    job: string;
    params: string;
    plan: string;
    inputs: string;
    scheduled_at: number;
    /** Incremented each time a coordinator claims the run. Epochs are derived from it. */
    generation: number;
    owner_host: string;
    /** 0 after the owner has released the run. */
    owner_pid: number;
    /** 1 for a server run, which `millrace run` ignores. */
    is_hosted: number;
    recovery: Uint8Array | null;
  };
  /** Append-only. Each row contains one page of one list, and the page's index entries as JSON in `brief`. */
  journal: {
    run_id: string;
    node: number;
    kind: string;
    position: number;
    count: number;
    brief: string;
    page: Uint8Array;
  };
  unique_keys: { run_id: string; node: number; key: string };
  bundles: { digest: string; zip: Uint8Array };
  versions: { job: string; version: number; bundle: string; definition: string; deployed_at: number };
  jobs: { name: string; version: number; is_paused: number; due_at: number | null };
  /** One row per server run, from admission until the retention policy removes it. */
  history: {
    id: string;
    /** The order in which runs were accepted. */
    serial: number;
    job: string;
    version: number;
    state: string;
    trigger: string;
    overrides: string;
    scheduled_at: number;
    started_at: number | null;
    finished_at: number | null;
    note: string | null;
    failure: string | null;
    summary: string | null;
    /** 1 after a cancel request has been accepted. */
    is_cancelled: number;
    /** `null` if there is no alert, the reason of an unsent alert, or `'sent'`. */
    alert: string | null;
    /** The number of results sent to readers. */
    results_sent: number;
    /** `RetryState` as JSON: how much of `job.retries` and `job.timeout` the run has used since its start or resume. */
    spent: string | null;
  };
  /** The charts of a finished run, as JSON. Separate from `history`, so that listing runs does not read them. */
  charts: { run_id: string; charts: string };
  /** Lines of a run's results or log. `end_position`, `end_byte` and `crc` are cumulative and include this chunk. */
  chunks: {
    run_id: string;
    stream: string;
    bytes: Uint8Array;
    position: number;
    end_position: number;
    end_byte: number;
    crc: number;
  };
  /** The log of an ingest stream. Positions count records. Positions and byte offsets include trimmed records. */
  streams: {
    log: string;
    /** `job` through `owner_pid` describe the last reader. `owner_pid` is 0 after that reader releases the log. */
    job: string;
    run_id: string;
    generation: number;
    owner_host: string;
    owner_pid: number;
    start_position: number;
    start_byte: number;
    end_position: number;
    end_byte: number;
    /** The total number of idempotency keys accepted, including expired keys. */
    key_count: number;
  };
  stream_chunks: { log: string; position: number; end_position: number; end_byte: number; bytes: Uint8Array };
  stream_keys: { log: string; key: string; checksum: number; serial: number; taken_at: number };
}

export type Sql = Kysely<Tables>;

export interface Dialect {
  blob: ColumnDataType;
  canIndexLongText: boolean;
}

async function createTables({ schema }: Sql, blob: ColumnDataType): Promise<void> {
  const [text, integer, bigint] = ['text', 'integer', 'bigint'] as const;
  const createTable = <T extends keyof Tables>(
    name: T,
    primaryKey: string[],
    columns: Record<keyof Tables[T], ColumnDataType>,
  ) =>
    Object.entries<ColumnDataType>(columns)
      .reduce((builder, [column, type]) => builder.addColumn(column, type), schema.createTable(name))
      .addPrimaryKeyConstraint(`${name}_key`, primaryKey as never[])
      .execute();
  const createIndex = (name: keyof Tables, ...columns: string[]) =>
    schema
      .createIndex([name, ...columns].join('_'))
      .on(name)
      .columns(columns)
      .execute();

  await createTable('leader', ['epoch'], {
    epoch: bigint,
    holder: text,
    machine: text,
    pid: integer,
    expires_at: 'double precision',
  });
  await createTable('runs', ['id'], {
    id: text,
    job: text,
    params: text,
    plan: text,
    inputs: text,
    scheduled_at: bigint,
    generation: integer,
    owner_host: text,
    owner_pid: integer,
    is_hosted: integer,
    recovery: blob,
  });
  await createTable('journal', ['run_id', 'node', 'kind', 'position'], {
    run_id: text,
    node: integer,
    kind: text,
    position: bigint,
    count: integer,
    brief: text,
    page: blob,
  });
  await createTable('unique_keys', ['run_id', 'node', 'key'], { run_id: text, node: integer, key: text });
  await createTable('bundles', ['digest'], { digest: text, zip: blob });
  await createTable('versions', ['job', 'version'], {
    job: text,
    version: integer,
    bundle: text,
    definition: text,
    deployed_at: bigint,
  });
  await createTable('jobs', ['name'], { name: text, version: integer, is_paused: integer, due_at: bigint });
  await createTable('history', ['id'], {
    id: text,
    serial: bigint,
    job: text,
    version: integer,
    state: text,
    trigger: text,
    overrides: text,
    scheduled_at: bigint,
    started_at: bigint,
    finished_at: bigint,
    note: text,
    failure: text,
    summary: text,
    is_cancelled: integer,
    alert: text,
    results_sent: bigint,
    spent: text,
  });
  await createTable('charts', ['run_id'], { run_id: text, charts: text });
  await createTable('chunks', ['run_id', 'stream', 'end_position'], {
    run_id: text,
    stream: text,
    position: bigint,
    end_position: bigint,
    end_byte: bigint,
    crc: bigint,
    bytes: blob,
  });
  await createTable('streams', ['log'], {
    log: text,
    job: text,
    run_id: text,
    generation: integer,
    owner_host: text,
    owner_pid: integer,
    start_position: bigint,
    start_byte: bigint,
    end_position: bigint,
    end_byte: bigint,
    key_count: bigint,
  });
  await createTable('stream_chunks', ['log', 'end_position'], {
    log: text,
    position: bigint,
    end_position: bigint,
    end_byte: bigint,
    bytes: blob,
  });
  await createTable('stream_keys', ['log', 'key'], {
    log: text,
    key: text,
    checksum: bigint,
    serial: bigint,
    taken_at: bigint,
  });
  await createIndex('stream_keys', 'log', 'serial');
  await createIndex('stream_keys', 'log', 'taken_at');
  await createIndex('versions', 'bundle');
  await createIndex('history', 'serial');
  await createIndex('history', 'job', 'serial');
  await createIndex('history', 'job', 'version');
  await createIndex('history', 'job', 'finished_at', 'serial');
  await createIndex('history', 'state', 'serial');
  await createIndex('chunks', 'run_id', 'stream', 'end_byte');
}

/** The format of the first release, which the first migration creates. Earlier formats were never released. */
export const FIRST_FORMAT_VERSION = 3;

/** The migration at index `i` produces format `FIRST_FORMAT_VERSION + i`. Never modify a released migration. */
export const MIGRATIONS: ((sql: Sql, dialect: Dialect) => Promise<void>)[] = [
  async (sql, { blob, canIndexLongText }) => {
    await createTables(sql, blob);
    await sql.insertInto('leader').values({ epoch: 0, holder: '', machine: '', pid: 0, expires_at: 0 }).execute();
    if (!canIndexLongText) return;
    // A covering index, so that reading `brief` needs no table lookup for each page.
    await sql.schema
      .createIndex('journal_briefs')
      .on('journal')
      .columns(['run_id', 'node', 'kind', 'position', 'brief'])
      .execute();
  },
];
