/** Streams the rows of one query. The socket is paused while a full batch is unread, which applies backpressure. */
import type * as pg from 'pg';
import { MillraceError } from '../../base/errors/errors.ts';
import { formatBytes, KB, MB } from '../../base/settings/units.ts';
import type { Reader } from '../../plan/node.ts';
import { InvalidCell } from '../csv/invalid-cell.ts';
import { loadDriver, type Server } from './connection.ts';
import { getParser } from './parse-values.ts';

export interface RowQuery {
  text: string;
  values: unknown[];
  snapshot: string | undefined;
  maxRowBytes: number;
}

type Cells = (string | null)[];

const BATCH_BYTES = 64 * KB;
/** Upper bound on the bytes returned by one socket read. */
const MAX_SOCKET_READ_BYTES = MB;

export class RowReader<T> implements Reader<T> {
  private client: pg.Client | undefined;
  private rows: T[] = [];
  private bufferedBytes = 0;
  private isEnded = false;
  private failure: { error: unknown } | undefined;
  private wakeReader = () => {};

  constructor(
    private readonly server: Server,
    private readonly query: RowQuery,
  ) {
    this.startQuery().catch((error) => this.endQuery(error));
  }

  async read(): Promise<T[] | 'end'> {
    while (this.rows.length === 0 && !this.isEnded) await new Promise<void>((resolve) => (this.wakeReader = resolve));
    if (this.failure) throw this.server.createError('read', this.failure.error);
    const { rows } = this;
    this.rows = [];
    this.bufferedBytes = 0;
    this.client?.connection.stream.resume();
    return rows.length > 0 ? rows : 'end';
  }

  close(): void {
    this.isEnded = true;
    this.client?.connection.stream.resume();
    void this.client?.end();
  }

  private async startQuery(): Promise<void> {
    const { text, values, snapshot, maxRowBytes } = this.query;
    const client = await this.server.connect();
    this.client = client;
    if (this.isEnded) return this.close();
    await client.query('BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY');
    if (snapshot) {
      await client.query(`SET TRANSACTION SNAPSHOT ${client.escapeLiteral(snapshot)}`).catch((error) => {
        const hint = 'The connection that exported the snapshot was lost. Run the job again, or set job.retries.';
        throw this.server.createError('read', error, hint);
      });
    }
    this.limitMessageSize(client);
    let toRecord: (cells: Cells) => T;
    // The extended protocol allows only one statement. The two handlers replace the row parsing in `pg`.
    const query = Object.assign(new (loadDriver().Query)({ text, values, queryMode: 'extended' } as pg.QueryConfig), {
      handleRowDescription: ({ fields }: { fields: pg.FieldDef[] }) => {
        toRecord = this.createRowParser(fields);
      },
      handleDataRow: ({ fields, length }: { fields: Cells; length: number }) => {
        if (this.isEnded) return;
        try {
          if (length > maxRowBytes) throw this.createRowTooLargeError(length);
          if (this.rows.push(toRecord(fields)) === 1) this.wakeReader();
          this.bufferedBytes += length;
          if (this.bufferedBytes >= BATCH_BYTES) client.connection.stream.pause();
        } catch (error) {
          this.endQuery(error);
        }
      },
    });
    client.query(query.on('error', (error) => this.endQuery(error)).on('end', () => this.endQuery()));
  }

  /** Enforces `maxRowBytes` on the socket, because `pg` buffers an entire row (up to 1 GB) before emitting it. */
  private limitMessageSize({ connection }: pg.Client): void {
    let receivedBytes = 0;
    for (const eventName of ['dataRow', 'notice']) connection.on(eventName, () => (receivedBytes = 0));
    connection.stream.on('data', ({ length }: Buffer) => {
      receivedBytes += length;
      if (receivedBytes <= this.query.maxRowBytes + MAX_SOCKET_READ_BYTES) return;
      this.endQuery(this.createRowTooLargeError());
      connection.stream.destroy();
    });
  }

  private createRowParser(fields: pg.FieldDef[]): (cells: Cells) => T {
    const names = fields.map(({ name }) => name);
    const parsers = fields.map(({ dataTypeID }) => getParser(dataTypeID));
    const emptyRecord = Object.fromEntries(names.map((name): [string, unknown] => [name, null]));
    return (cells) => {
      const record = { ...emptyRecord };
      let i = 0;
      try {
        for (; i < cells.length; i++) {
          const cell = cells[i];
          if (cell !== null) record[names[i]] = parsers[i](cell);
        }
      } catch (error) {
        if (!(error instanceof InvalidCell)) throw error;
        throw this.server.createError(`read the column ${names[i]}`, error.cause, error.hint);
      }
      return record as T;
    };
  }

  /** `rowBytes` is undefined if the row was only partly received. */
  private createRowTooLargeError(rowBytes?: number): MillraceError {
    const sizeText = rowBytes === undefined ? '' : ` of ${formatBytes(rowBytes)}`;
    const message = `A row${sizeText} from ${this.server.address} exceeds ${formatBytes(this.query.maxRowBytes)} (record.max-size).`;
    return new MillraceError('RECORD_TOO_LARGE', message, {
      hint: 'Select fewer or smaller columns, or raise record.max-size.',
    });
  }

  private endQuery(error?: unknown): void {
    if (error && !this.isEnded) this.failure = { error };
    this.isEnded = true;
    this.wakeReader();
  }
}
