/** Encodes a task's records as COPY text. Each chunk is sent to the staging table while the next is encoded. */
import type * as pg from 'pg';
import { getErrorMessage, inspectValue } from '../../base/errors/errors.ts';
import { KB } from '../../base/settings/units.ts';
import type { AsyncWriter } from '../async-writer.ts';
import { loadDriver, type Server } from './connection.ts';
import { formatColumnValue } from './format-values.ts';
import type { StagedCounts, StagingTable } from './staging.ts';

const CHUNK_LENGTH = 256 * KB;
const NULL = '\\N';
const SPECIAL_CHARACTERS = /[\\\t\n\r\0]/;
const ESCAPES: Record<string, string> = { '\\': '\\\\', '\t': '\\t', '\n': '\\n', '\r': '\\r' };

function escapeCopyText(text: string): string {
  if (!SPECIAL_CHARACTERS.test(text)) return text;
  // The server also rejects NUL, but its error identifies neither the record nor the column.
  if (text.includes('\0')) throw new Error('the value contains a NUL character, which PostgreSQL does not support');
  return text.replaceAll(/[\\\t\n\r]/g, (char) => ESCAPES[char]);
}

function copyToTable(client: pg.Client, table: string, text: string): Promise<void> {
  const bytes = Buffer.from(text);
  return new Promise((resolve, reject) => {
    const query = Object.assign(new (loadDriver().Query)(`COPY ${table} FROM STDIN`), {
      handleCopyInResponse(connection: { sendCopyFromChunk(chunk: Buffer): void; endCopyFrom(): void }) {
        connection.sendCopyFromChunk(bytes);
        connection.endCopyFrom();
      },
    });
    client.query(query.on('error', reject).on('end', () => resolve()));
  });
}

export class CopyWriter implements AsyncWriter<unknown> {
  private client: pg.Client | undefined;
  private readonly columnIndexes: Map<string, number>;
  private readonly keyIndexes: number[];
  private readonly cells: string[];
  private readonly given: number[];
  private chunk = '';
  private rowCount = 0;
  private pendingSend = Promise.resolve();

  constructor(
    private readonly server: Server,
    private readonly staging: StagingTable,
  ) {
    this.columnIndexes = new Map(staging.columns.map(({ name }, index) => [name, index]));
    this.keyIndexes = staging.keys.map((key) => this.columnIndexes.get(key) as number);
    this.cells = staging.columns.map(() => NULL);
    this.given = staging.columns.map(() => 0);
  }

  async write(records: unknown[], segment: number): Promise<void> {
    for (const record of records) {
      this.chunk += `${segment}\t${this.rowCount++}${this.formatLine(record as Record<string, unknown>)}`;
      if (this.chunk.length >= CHUNK_LENGTH) await this.sendChunk();
    }
  }

  async open(): Promise<void> {
    this.client = await this.server.connect();
  }

  async finish(): Promise<StagedCounts> {
    if (this.chunk !== '') await this.sendChunk();
    await this.pendingSend;
    await this.client?.end();
    return { rows: this.rowCount, given: this.given };
  }

  async abort(idle: Promise<void>): Promise<void> {
    if (!this.client) await idle;
    await this.client?.end();
  }

  private async sendChunk(): Promise<void> {
    const { chunk, staging } = this;
    this.chunk = '';
    await this.pendingSend;
    this.pendingSend = this.server.translateErrors(`write to ${staging.target}`, () =>
      copyToTable(this.client as pg.Client, staging.name, chunk),
    );
    // The next `sendChunk` or `finish` call rethrows the error.
    this.pendingSend.catch(() => {});
  }

  /** The last cell lists the columns with an explicit null, which must not be replaced by the column default. */
  private formatLine(record: Record<string, unknown>): string {
    const { cells, columnIndexes, given: valueCounts } = this;
    const { columns } = this.staging;
    if (
      typeof record !== 'object' ||
      record === null ||
      Symbol.iterator in record ||
      record instanceof Promise ||
      record instanceof Date
    )
      throw this.createRecordError(
        record,
        'the record is not a plain object',
        'Map each record to an object, with a field for each column.',
      );
    let nullIndexes = '';
    for (const name in record) {
      const value = record[name];
      if (value === undefined) continue;
      const index = columnIndexes.get(name);
      if (index === undefined)
        throw this.createRecordError(
          record,
          `the table has no writable column ${name}`,
          `The columns are: ${[...columnIndexes.keys()].join(', ')}.`,
        );
      valueCounts[index]++;
      if (value !== null) cells[index] = this.formatCell(record, value, index);
      else if (columns[index].fallback !== null) nullIndexes += `,${index}`;
    }
    for (const index of this.keyIndexes) {
      if (cells[index] === NULL)
        throw this.createRecordError(
          record,
          `the upsertOn column ${columns[index].name} is ${record[columns[index].name] === null ? 'null' : 'missing'}`,
          'Every record must have a value for each upsertOn column.',
        );
    }
    let line = '';
    for (let i = 0; i < cells.length; i++) {
      line += `\t${cells[i]}`;
      cells[i] = NULL;
    }
    return `${line}\t${nullIndexes === '' ? NULL : `{${nullIndexes.slice(1)}}`}\n`;
  }

  private formatCell(record: unknown, value: unknown, index: number): string {
    const { name, type, kind } = this.staging.columns[index];
    try {
      const text = formatColumnValue(value, kind);
      return typeof value === 'number' ? text : escapeCopyText(text);
    } catch (error) {
      throw this.createRecordError(
        record,
        `column ${name} is ${type}: ${getErrorMessage(error)}`,
        `Convert the field ${name} with map first.`,
      );
    }
  }

  private createRecordError(record: unknown, cause: string, hint: string) {
    return this.server.createError(`write ${inspectValue(record)} to ${this.staging.target}`, cause, hint);
  }
}
