/** SQL access to one ingest stream. Each method is one transaction, so its result is valid after earlier failures. */
import { hostname } from 'node:os';
import { inspectValue, MillraceError } from '../base/errors/errors.ts';
import { formatBytes, formatCount, KB } from '../base/settings/units.ts';
import { isProcessAlive } from '../files/temp-directory.ts';
import type { Database } from './database.ts';
import type { Sql, Tables } from './schema.ts';

export type StreamRow = Tables['streams'];
export type StreamChunk = Omit<Tables['stream_chunks'], 'log'>;

/** Complete, non-blank NDJSON lines. */
export interface RecordChunk {
  count: number;
  bytes: Uint8Array;
}

export interface IngestRequest {
  chunks: RecordChunk[];
  /** The request's `Idempotency-Key` and a checksum of its records. */
  identity?: { key: string; checksum: number };
}

export type IngestResult = 'accepted' | 'repeat' | MillraceError;

export const CHUNK_BYTES = 64 * KB;
export const KEY_RETENTION = { ms: 24 * 3600_000, count: 1_000_000 };
const CHUNKS_PER_READ = 8;
const KEY_EXPIRY_INTERVAL_MS = 10_000;

const EMPTY_STREAM_ROW = {
  job: '',
  run_id: '',
  generation: 0,
  owner_host: '',
  owner_pid: 0,
  start_position: 0,
  start_byte: 0,
  end_position: 0,
  end_byte: 0,
  key_count: 0,
};

/** Server logs and `millrace run` logs have different prefixes, so that they can share a database. */
const getLogPrefix = (db: Database) => (db.isFenced ? 'server/' : 'run/');
const getTotalBytes = (recordChunks: RecordChunk[]) => recordChunks.reduce((sum, { bytes }) => sum + bytes.length, 0);

/** Returns a map from each stream name to the job that last read the stream. */
export async function readLastReaders(db: Database): Promise<Map<string, string>> {
  const prefix = getLogPrefix(db);
  const rows = await db.read((sql) =>
    sql.selectFrom('streams').select(['log', 'job']).where('log', 'like', `${prefix}%`).execute(),
  );
  return new Map(rows.map(({ log, job }) => [log.slice(prefix.length), job]));
}

export const createStreamInUseError = (name: string, readerDescription: string): MillraceError =>
  new MillraceError(
    'CONFLICT',
    `The stream ${name} is being read by ${readerDescription}, and can have only one reader.`,
    {
      hint: "Stop that run first, or give this job's fromHttp another name.",
    },
  );

function toStreamChunks(recordChunks: RecordChunk[], { end_position, end_byte }: StreamRow): StreamChunk[] {
  const chunks: StreamChunk[] = [];
  for (let index = 0; index < recordChunks.length;) {
    const [position, firstByte] = [end_position, end_byte];
    const parts: Uint8Array[] = [];
    while (index < recordChunks.length && end_byte - firstByte < CHUNK_BYTES) {
      const { count, bytes } = recordChunks[index++];
      parts.push(bytes);
      end_position += count;
      end_byte += bytes.length;
    }
    chunks.push({ position, end_position, end_byte, bytes: Buffer.concat(parts) });
  }
  return chunks;
}

export class StreamStore {
  private readonly logName: string;
  /** The generation of this process's claim. A later claim, possibly from another host, fences off its writes. */
  private generation: number | undefined;
  private lastExpiryMs = 0;

  constructor(
    private readonly db: Database,
    private readonly name: string,
    private readonly limitBytes: number,
  ) {
    this.logName = getLogPrefix(db) + name;
  }

  /** Records `reader` as the owner. Returns the row as it was before the claim. */
  async claimReader(reader: Pick<StreamRow, 'job' | 'run_id'>): Promise<StreamRow> {
    const row = await this.db.write(async (sql) => {
      const row = await this.lockRow(sql);
      const { owner_host, owner_pid } = row;
      const isOtherLocalProcess =
        !this.db.isFenced && owner_host === hostname() && ![0, process.pid].includes(owner_pid);
      if (isOtherLocalProcess && isProcessAlive(owner_pid))
        throw createStreamInUseError(this.name, `the run ${row.run_id}, in process ${owner_pid}`);
      const owner = { generation: row.generation + 1, owner_host: hostname(), owner_pid: process.pid };
      await this.updateRow(sql, { ...reader, ...owner });
      return row;
    });
    if (!this.db.isFenced) this.generation = row.generation + 1;
    // The previous owner may have been killed between a commit and its sync.
    await this.db.sync();
    return row;
  }

  releaseReader(): Promise<void> {
    return this.db.write(async (sql) => {
      await this.lockRow(sql);
      await this.updateRow(sql, { owner_pid: 0 });
    });
  }

  /** Deletes the records before `trimPosition` and stores each request atomically. Resolves when they are durable. */
  async write(
    requests: IngestRequest[],
    trimPosition: number,
  ): Promise<{ row: StreamRow; results: IngestResult[]; chunks: StreamChunk[] }> {
    const { logName } = this;
    const writeResult = await this.db.write(async (sql) => {
      const row = await this.lockRow(sql);
      if (trimPosition > row.start_position) await this.trimChunks(sql, row, trimPosition);
      await this.expireKeys(sql, row);
      const results = await this.evaluateRequests(sql, row, requests);
      const accepted = requests.filter((_, i) => results[i] === 'accepted');
      const keys = accepted.flatMap(({ identity }) =>
        identity ? [{ log: logName, ...identity, serial: ++row.key_count, taken_at: Date.now() }] : [],
      );
      if (keys.length > 0) await sql.insertInto('stream_keys').values(keys).execute();
      const chunks = toStreamChunks(
        accepted.flatMap(({ chunks: recordChunks }) => recordChunks),
        row,
      );
      if (chunks.length > 0)
        await sql
          .insertInto('stream_chunks')
          .values(chunks.map((chunk) => ({ log: logName, ...chunk })))
          .execute();
      const { end_position, end_byte } = chunks.at(-1) ?? row;
      const { start_position, start_byte, key_count } = row;
      await this.updateRow(sql, { start_position, start_byte, end_position, end_byte, key_count });
      return { row: { ...row, end_position, end_byte }, results, chunks };
    });
    if (requests.length > 0) await this.db.sync();
    return writeResult;
  }

  /** Returns up to `CHUNKS_PER_READ` chunks between `startPosition` and `endPosition`. */
  read(startPosition: number, endPosition: number): Promise<StreamChunk[]> {
    return this.db.read((sql) =>
      sql
        .selectFrom('stream_chunks')
        .select(['position', 'end_position', 'end_byte', 'bytes'])
        .where('log', '=', this.logName)
        .where('end_position', '>', startPosition)
        .where('end_position', '<=', endPosition)
        .orderBy('end_position')
        .limit(CHUNKS_PER_READ)
        .execute(),
    );
  }

  /** Upserts the stream's row, which locks it until the transaction ends. */
  private async lockRow(sql: Sql): Promise<StreamRow> {
    const { logName, generation } = this;
    const row = await sql
      .insertInto('streams')
      .values({ log: logName, ...EMPTY_STREAM_ROW })
      .onConflict((conflict) => conflict.column('log').doUpdateSet((builder) => ({ job: builder.ref('streams.job') })))
      .returningAll()
      .executeTakeFirstOrThrow();
    if (generation === undefined || generation === row.generation) return row;
    throw createStreamInUseError(this.name, `the run ${row.run_id} on ${row.owner_host}`);
  }

  private updateRow(sql: Sql, change: Partial<StreamRow>): Promise<unknown> {
    return sql.updateTable('streams').set(change).where('log', '=', this.logName).execute();
  }

  private async trimChunks(sql: Sql, row: StreamRow, position: number): Promise<void> {
    const removedChunks = await sql
      .deleteFrom('stream_chunks')
      .where('log', '=', this.logName)
      .where('end_position', '<=', position)
      .returning(['end_position', 'end_byte'])
      .execute();
    for (const { end_position, end_byte } of removedChunks)
      if (end_position > row.start_position) Object.assign(row, { start_position: end_position, start_byte: end_byte });
  }

  private async expireKeys(sql: Sql, { key_count }: StreamRow): Promise<void> {
    if (key_count === 0 || Date.now() - this.lastExpiryMs < KEY_EXPIRY_INTERVAL_MS) return;
    this.lastExpiryMs = Date.now();
    const deleteQuery = sql.deleteFrom('stream_keys').where('log', '=', this.logName);
    await deleteQuery.where('serial', '<=', key_count - KEY_RETENTION.count).execute();
    await deleteQuery.where('taken_at', '<', Date.now() - KEY_RETENTION.ms).execute();
  }

  private async evaluateRequests(sql: Sql, row: StreamRow, requests: IngestRequest[]): Promise<IngestResult[]> {
    const keys = requests.flatMap(({ identity }) => identity?.key ?? []);
    const keyQuery = sql.selectFrom('stream_keys').select(['key', 'checksum']).where('log', '=', this.logName);
    const storedKeys = keys.length === 0 ? [] : await keyQuery.where('key', 'in', keys).execute();
    const checksums = new Map(storedKeys.map(({ key, checksum }) => [key, checksum]));
    let storedBytes = row.end_byte - row.start_byte;
    return requests.map(({ chunks: recordChunks, identity }) => {
      if (identity && checksums.has(identity.key)) {
        if (checksums.get(identity.key) === identity.checksum) return 'repeat';
        return new MillraceError(
          'CONFLICT',
          `The Idempotency-Key ${inspectValue(identity.key)} has already been used for different records: checksum ${identity.checksum}, expected ${checksums.get(identity.key)}.`,
          {
            hint: 'Use a unique key for each request, and reuse a key only with the same body.',
          },
        );
      }
      if (storedBytes + getTotalBytes(recordChunks) > this.limitBytes) {
        return new MillraceError(
          'TOO_MANY',
          `The log of ${this.name} is full: ${formatCount(storedBytes)} stored bytes plus the request's ${formatCount(getTotalBytes(recordChunks))} exceed the limit of ${formatBytes(this.limitBytes)}.`,
          {
            hint: 'Retry the request later. Check that the job is running, and that its lag is not growing.',
          },
        );
      }
      storedBytes += getTotalBytes(recordChunks);
      if (identity) checksums.set(identity.key, identity.checksum);
      return 'accepted';
    });
  }
}
