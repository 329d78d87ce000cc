/**
 * Persists one operator's subtasks as append-only lists of pages. A subtask's id is its position in `inputs`.
 * A successful result and its child subtasks are written atomically.
 */

import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import { NO_CODEC } from '../base/codecs.ts';
import { decodeFrameBody, sealFrame, verifyChecksum } from '../page/frame.ts';
import { Page } from '../page/page.ts';
import { PageEncoder } from '../page/page-encoder.ts';
import type { SubtaskInput, SubtaskResult } from '../plan/subtask.ts';
import type { Database } from './database.ts';
import type { Sql } from './schema.ts';
import { UniqueKeys } from './unique-keys.ts';

export interface StoredInput extends SubtaskInput {
  isChild: boolean;
}

/** An attempt that failed or wrote log output. A successful attempt without log output stores only its result. */
export interface StoredAttempt {
  id: number;
  worker: number;
  error: string | null;
  log: string;
}

/** The `worker` value of a subtask that was never dispatched to a worker. */
export const NO_WORKER = -1;

const declareList = <Entry>() => undefined as Entry;

/** The kinds of list, each with the type of its entries. */
const LISTS = {
  inputs: declareList<StoredInput>(),
  results: declareList<SubtaskResult>(),
  /** New inputs that arrived while a restarted stage was still replaying previous inputs. */
  held: declareList<SubtaskInput>(),
  /** Non-empty once the stage has submitted all of its inputs. */
  sealed: declareList<true>(),
  attempts: declareList<StoredAttempt>(),
  /** Subtasks that failed the run. They have no result, so a resume executes them again. */
  failures: declareList<{ id: number }>(),
  /** Each entry cancels the rejection of subtask `id` within the first `results` entries of the `results` list. */
  reruns: declareList<{ id: number; results: number }>(),
  /** Inputs replaced by a rerun of earlier subtasks. Their results are ignored and their unique keys are released. */
  superseded: declareList<{ id: number; unique: string | undefined }>(),
};

type Lists = typeof LISTS;

/** Summaries stored with each page, so that listing subtasks decodes no records. A failure is encoded as `~id`. */
interface IndexEntries {
  inputs: string | null;
  results: number;
  attempts: number;
  failures: number;
  reruns: number;
  superseded: number;
}

const INDEX_ENTRY_BUILDERS: { [List in keyof Lists]?: (entry: Lists[List]) => unknown } = {
  inputs: ({ label }) => label ?? null,
  results: ({ id, reject }) => (reject ? ~id : id),
  attempts: ({ id, error }) => (error === null ? id : ~id),
  failures: ({ id }) => id,
  reruns: ({ id }) => id,
  superseded: ({ id }) => id,
};

/** The approximate number of index entries that `forEachIndexEntry` reads per query. */
const INDEX_ENTRIES_PER_READ = 16_384;

const createListRecord = <T>(createValue: () => T) =>
  Object.fromEntries(Object.keys(LISTS).map((kind) => [kind, createValue()])) as Record<keyof Lists, T>;

export type Entries = { [List in keyof Lists]?: Lists[List][] };

function decodePage<T>(frame: Uint8Array): Page<T> {
  verifyChecksum(frame);
  return new Page(decodeFrameBody(frame));
}

export class Journal {
  /** The number of committed entries in each list. */
  lengths = createListRecord(() => 0);
  private readonly encoders = createListRecord(() => new PageEncoder());
  private readonly keys: UniqueKeys;
  private lastWrite: Promise<unknown> = Promise.resolve();

  constructor(
    readonly db: Database,
    private readonly runId: string,
    readonly node: number,
  ) {
    this.keys = new UniqueKeys(runId, node);
  }

  /** Returns the run's non-empty journals. They are for reading only and do not require `open`. */
  static async listJournals(db: Database, runId: string): Promise<Journal[]> {
    const journals: Journal[] = [];
    for (;;) {
      const nextRow = await db.read((sql) =>
        sql
          .selectFrom('journal')
          .select('node')
          .where('run_id', '=', runId)
          .where('node', '>', journals.at(-1)?.node ?? -1)
          .orderBy('node')
          .limit(1)
          .executeTakeFirst(),
      );
      if (!nextRow) return journals;
      journals.push(new Journal(db, runId, nextRow.node));
    }
  }

  async open(): Promise<void> {
    const lists = await this.db.read((db) =>
      this.createSelectQuery(db)
        .select(({ fn }) => ['kind', fn.sum<number>('count').as('length')])
        .groupBy('kind')
        .execute(),
    );
    for (const { kind, length } of lists) this.lengths[kind as keyof Lists] = Number(length);
  }

  /** Appends to several lists in one transaction. Skips inputs whose `unique` key is already claimed. */
  append(entries: Entries): Promise<void> {
    return this.write(async (db) => {
      const lengths = { ...this.lengths };
      if (entries.superseded) await this.keys.releaseKeys(db, entries.superseded);
      for (const [kind, newEntries] of Object.entries({
        ...entries,
        inputs: await this.keys.claimKeys(db, entries.inputs ?? []),
      })) {
        const listKind = kind as keyof Lists;
        const toIndexEntry = INDEX_ENTRY_BUILDERS[listKind] as ((entry: unknown) => unknown) | undefined;
        for (const frame of this.encoders[listKind].encode(newEntries)) {
          const entryCount = Page.readRowCount(decodeFrameBody(frame));
          const startIndex = lengths[listKind] - this.lengths[listKind];
          const row = {
            run_id: this.runId,
            node: this.node,
            kind,
            position: lengths[listKind],
            count: entryCount,
            brief: toIndexEntry
              ? JSON.stringify(newEntries.slice(startIndex, startIndex + entryCount).map(toIndexEntry))
              : '',
            page: sealFrame(frame, NO_CODEC),
          };
          await db.insertInto('journal').values(row).execute();
          lengths[listKind] += entryCount;
        }
      }
      return lengths;
    });
  }

  async waitForWrites(): Promise<void> {
    await this.lastWrite;
  }

  clearList(kind: keyof Lists): Promise<void> {
    return this.write(async (db) => {
      await db
        .deleteFrom('journal')
        .where('run_id', '=', this.runId)
        .where('node', '=', this.node)
        .where('kind', '=', kind)
        .execute();
      return { ...this.lengths, [kind]: 0 };
    });
  }

  /** Returns the page that starts at `position`, which must be a page boundary. */
  async read<List extends keyof Lists>(kind: List, position: number): Promise<Page<Lists[List]>> {
    const row = await this.db.read((db) =>
      this.createSelectQuery(db)
        .select('page')
        .where('kind', '=', kind)
        .where('position', '=', position)
        .executeTakeFirstOrThrow(),
    );
    return decodePage(row.page);
  }

  /** Returns the page that contains the entry at `index`, and the page's start position. */
  async findPage<List extends keyof Lists>(
    kind: List,
    index: number,
  ): Promise<{ position: number; page: Page<Lists[List]> }> {
    const { position, page } = await this.db.read((db) =>
      this.createPageQuery(db, kind, index).select(['position', 'page']).executeTakeFirstOrThrow(),
    );
    return { position, page: decodePage(page) };
  }

  async readEntry<List extends keyof Lists>(kind: List, index: number): Promise<Lists[List]> {
    const { position, page } = await this.findPage(kind, index);
    return page.decodeRows()[index - position];
  }

  /** Returns the labels and the start position of the page that contains the input at `index`. */
  async readPageLabels(index: number): Promise<{ position: number; labels: IndexEntries['inputs'][] }> {
    const { position, brief: labelsJson } = await this.db.read((db) =>
      this.createPageQuery(db, 'inputs', index).select(['position', 'brief']).executeTakeFirstOrThrow(),
    );
    return { position, labels: JSON.parse(labelsJson) };
  }

  /** Returns the length of list `kind` from the database, including entries appended by other writers. */
  async readStoredLength(kind: keyof Lists): Promise<number> {
    const lastRow = await this.db.read((db) =>
      this.createPageQuery(db, kind, Number.MAX_SAFE_INTEGER).select(['position', 'count']).executeTakeFirst(),
    );
    return lastRow ? lastRow.position + lastRow.count : 0;
  }

  /** Calls `callback` for each index entry in [`startIndex`, `endIndex`). Both must be page boundaries. */
  async forEachIndexEntry<List extends keyof IndexEntries>(
    kind: List,
    startIndex: number,
    endIndex: number,
    callback: (indexEntry: IndexEntries[List], index: number) => void,
  ): Promise<void> {
    for (let index = startIndex; index < endIndex;) {
      // Concatenate in SQL: slow subtasks produce one page each, and the client library's per-row cost dominates.
      const { briefs: indexJson } = await this.db.read((db) =>
        db
          .selectFrom(
            this.createSelectQuery(db)
              .select('brief')
              .where('kind', '=', kind)
              .where('position', '>=', index)
              .where('position', '<', Math.min(endIndex, index + INDEX_ENTRIES_PER_READ))
              .orderBy('position')
              .as('pages'),
          )
          .select(({ fn, cast, val }) =>
            fn<string | null>('string_agg', ['brief', cast(val(','), 'text')]).as('briefs'),
          )
          .executeTakeFirstOrThrow(),
      );
      if (indexJson === null) return;
      for (const page of JSON.parse(`[${indexJson}]`)) for (const indexEntry of page) callback(indexEntry, index++);
      // SQLite calls are synchronous, so yield to the runs that share this thread.
      await yieldToEventLoop();
    }
  }

  async *readPages<List extends keyof Lists>(kind: List): AsyncGenerator<Lists[List][]> {
    for (let position = 0, endIndex = this.lengths[kind]; position < endIndex;) {
      const page = await this.read(kind, position);
      position += page.count;
      yield page.decodeRows();
    }
  }

  private createSelectQuery(db: Sql) {
    return db.selectFrom('journal').where('run_id', '=', this.runId).where('node', '=', this.node);
  }

  private createPageQuery(db: Sql, kind: keyof Lists, index: number) {
    return this.createSelectQuery(db)
      .where('kind', '=', kind)
      .where('position', '<=', index)
      .orderBy('position', 'desc')
      .limit(1);
  }

  private write(callback: (db: Sql) => Promise<Journal['lengths']>): Promise<void> {
    const pendingWrite = this.lastWrite.then(async () => {
      this.lengths = await this.db.write(callback);
    });
    this.lastWrite = pendingWrite;
    return pendingWrite;
  }
}
