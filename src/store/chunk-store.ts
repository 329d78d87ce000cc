/** Stores a run's results or log as chunks of complete lines, addressed by line number. Trims oldest first. */
import { crc32 } from 'node:zlib';
import { MB } from '../base/settings/units.ts';
import type { Database } from './database.ts';
import type { Sql, Tables } from './schema.ts';

export type Chunk = Tables['chunks'];
/** The line count, byte count and CRC-32 of all data written, including trimmed chunks. */
export type Tail = Pick<Chunk, 'end_position' | 'end_byte' | 'crc'>;

export const EMPTY_TAIL: Tail = { end_position: 0, end_byte: 0, crc: 0 };

const MAX_READ_BYTES = MB;
const NEWLINE = 10;

export function countLines(bytes: Uint8Array): number {
  const buffer = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
  let lineCount = 0;
  for (let byteOffset = buffer.indexOf(NEWLINE); byteOffset >= 0; byteOffset = buffer.indexOf(NEWLINE, byteOffset + 1))
    lineCount++;
  return lineCount;
}

export function sliceChunk<C extends Pick<Chunk, 'position' | 'bytes'>>(chunk: C, offset: number): C {
  const bytes = Buffer.from(chunk.bytes.buffer, chunk.bytes.byteOffset, chunk.bytes.length);
  let [position, byteOffset] = [chunk.position, 0];
  for (; position < offset; position++) byteOffset = bytes.indexOf(NEWLINE, byteOffset) + 1;
  return { ...chunk, position, bytes: bytes.subarray(byteOffset) };
}

export class ChunkStore {
  constructor(
    private readonly db: Database,
    private readonly runId: string,
    private readonly stream: 'results' | 'log',
  ) {}

  readTail(): Promise<Tail> {
    return this.db.read((sql) => this.findTail(sql, Number.MAX_SAFE_INTEGER));
  }

  /** Appends `bytes` after `tail`, then deletes the chunks that lie entirely before the last `retainedBytes`. */
  async append(tail: Tail, bytes: Uint8Array, retainedBytes: number): Promise<Tail> {
    const { runId: run_id, stream } = this;
    const nextTail = {
      end_position: tail.end_position + countLines(bytes),
      end_byte: tail.end_byte + bytes.length,
      crc: crc32(bytes, tail.crc),
    };
    await this.db.write(async (sql) => {
      await sql
        .insertInto('chunks')
        .values({ run_id, stream, position: tail.end_position, ...nextTail, bytes })
        .execute();
      if (nextTail.end_byte > retainedBytes)
        await this.createDeleteQuery(sql)
          .where('end_byte', '<=', nextTail.end_byte - retainedBytes)
          .execute();
    });
    return nextTail;
  }

  /** Returns about `MAX_READ_BYTES` from line `offset`, or from the oldest retained line if `offset` was trimmed. */
  read(offset: number): Promise<Chunk[]> {
    return this.db.read((sql) => this.readChunks(sql, offset));
  }

  /** Like `read`, but also advances `results_sent` before the chunks are returned. */
  readAndMarkSent(offset: number): Promise<Chunk[]> {
    return this.db.write(async (sql) => {
      const sentCount = await this.lockSentCount(sql);
      const chunks = await this.readChunks(sql, offset);
      const results_sent = chunks[0]?.position === offset ? chunks[chunks.length - 1].end_position : 0;
      if (results_sent > sentCount)
        await sql.updateTable('history').set({ results_sent }).where('id', '=', this.runId).execute();
      return chunks;
    });
  }

  getSentBytes(): Promise<number> {
    return this.db.read(async (sql) => {
      const run = await sql
        .selectFrom('history')
        .select('results_sent')
        .where('id', '=', this.runId)
        .executeTakeFirst();
      return (await this.findTail(sql, run?.results_sent ?? 0)).end_byte;
    });
  }

  /** Deletes all results and returns `true`, unless any result has been sent to a reader. */
  retractResults(): Promise<boolean> {
    return this.db.write(async (sql) => {
      if ((await this.lockSentCount(sql)) > 0) return false;
      await this.createDeleteQuery(sql).execute();
      return true;
    });
  }

  /** Returns `results_sent` and locks the run's row, which serializes `readAndMarkSent` and `retractResults`. */
  private async lockSentCount(sql: Sql): Promise<number> {
    const run = await sql
      .updateTable('history')
      .set((builder) => ({ results_sent: builder.ref('results_sent') }))
      .where('id', '=', this.runId)
      .returning('results_sent')
      .executeTakeFirst();
    return run?.results_sent ?? 0;
  }

  private async readChunks(sql: Sql, offset: number): Promise<Chunk[]> {
    const query = this.createSelectQuery(sql).where('end_position', '>', offset).orderBy('end_position');
    const chunkEnds = await query.select(['end_position', 'end_byte']).limit(256).execute();
    const lastChunkEnd = chunkEnds.findLast(({ end_byte }) => end_byte <= chunkEnds[0].end_byte + MAX_READ_BYTES);
    if (!lastChunkEnd) return [];
    const chunks = await query.selectAll().where('end_position', '<=', lastChunkEnd.end_position).execute();
    return chunks.map((chunk) => sliceChunk(chunk, offset));
  }

  private async findTail(sql: Sql, position: number): Promise<Tail> {
    const query = this.createSelectQuery(sql)
      .where('end_position', '<=', position)
      .orderBy('end_position', 'desc')
      .limit(1);
    return (await query.select(['end_position', 'end_byte', 'crc']).executeTakeFirst()) ?? EMPTY_TAIL;
  }

  private createSelectQuery(sql: Sql) {
    return sql.selectFrom('chunks').where('run_id', '=', this.runId).where('stream', '=', this.stream);
  }

  private createDeleteQuery(sql: Sql) {
    return sql.deleteFrom('chunks').where('run_id', '=', this.runId).where('stream', '=', this.stream);
  }
}
