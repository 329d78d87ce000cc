/**
 * Stores the state needed to resume a run. `millrace run` retains it until the run succeeds, and a server until the
 * retention policy removes it. Queries filter on `is_hosted`, so local runs and server runs can share a database.
 */
import { existsSync } from 'node:fs';
import { hostname } from 'node:os';
import { MillraceError } from '../base/errors/errors.ts';
import { isProcessAlive } from '../files/temp-directory.ts';
import { Database, type DatabaseLocation, getSqlitePath } from './database.ts';
import { Journal } from './journal.ts';
import type { Sql, Tables } from './schema.ts';

export type StoredRun = Tables['runs'];
export type RunIdentity = Pick<StoredRun, 'job' | 'params'>;

const FORKED_TABLES: [table: 'journal' | 'unique_keys', columns: string[]][] = [
  ['journal', ['node', 'kind', 'position', 'count', 'brief', 'page']],
  ['unique_keys', ['node', 'key']],
];

const getOwnerColumns = () => ({ owner_host: hostname(), owner_pid: process.pid });
/** The runs that this process owns. The PID alone is insufficient, because a restarted container reuses PIDs. */
const ownedRunIds = new Set<string>();

function isLive({ id, owner_host, owner_pid }: StoredRun): boolean {
  if (owner_pid === 0 || owner_host !== hostname()) return false;
  return owner_pid === process.pid ? ownedRunIds.has(id) : isProcessAlive(owner_pid);
}

/** Marks a successful run retained for inspection. It cannot be resumed, and a later `finishRun` removes it. */
const INSPECTED_RUN_IDENTITY: RunIdentity = { job: '', params: '' };

/** An unreleased run on another host may still be active, so it does not count as abandoned. */
const isAbandoned = (run: StoredRun) => run.owner_pid === 0 || (run.owner_host === hostname() && !isLive(run));

export async function deleteRunRecords(transaction: Sql, ids: string[]): Promise<void> {
  await transaction.deleteFrom('runs').where('id', 'in', ids).execute();
  await transaction.deleteFrom('journal').where('run_id', 'in', ids).execute();
  await transaction.deleteFrom('unique_keys').where('run_id', 'in', ids).execute();
}

export class RunStore {
  constructor(readonly db: Database) {}

  static async open(location: DatabaseLocation): Promise<RunStore> {
    return new RunStore(await Database.open(location));
  }

  static async openIfExists(location: DatabaseLocation): Promise<RunStore | undefined> {
    const sqlitePath = getSqlitePath(location);
    return sqlitePath === undefined || existsSync(sqlitePath) ? RunStore.open(location) : undefined;
  }

  createJournal(runId: string, node: number): Journal {
    return new Journal(this.db, runId, node);
  }

  async createRun(run: Omit<StoredRun, 'owner_host' | 'owner_pid' | 'is_hosted' | 'recovery'>): Promise<StoredRun> {
    const storedRun = { ...run, ...getOwnerColumns(), is_hosted: Number(this.db.isFenced), recovery: null };
    await this.db.write((sql) => sql.insertInto('runs').values(storedRun).execute());
    if (!this.db.isFenced) ownedRunIds.add(run.id);
    return storedRun;
  }

  /** Creates an unowned run with a copy of the journals of `source`, and saves `source.recovery` atomically. */
  async forkRun(source: StoredRun, { id, recovery }: Pick<StoredRun, 'id' | 'recovery'>): Promise<void> {
    await this.db.write(async (sql) => {
      await sql.updateTable('runs').set({ recovery: source.recovery }).where('id', '=', source.id).execute();
      await sql
        .insertInto('runs')
        .values({ ...source, id, owner_pid: 0, recovery })
        .execute();
      for (const [table, columns] of FORKED_TABLES) {
        const selectQuery = sql
          .selectFrom(table)
          .select((builder) => [builder.cast(builder.val(id), 'text').as('run_id'), ...(columns as never[])])
          .where('run_id', '=', source.id);
        await sql
          .insertInto(table)
          .columns(['run_id', ...(columns as never[])])
          .expression(selectQuery)
          .execute();
      }
    });
  }

  /** An `owner_pid` of 0 means that the last owner released the run, so none of its tasks is active. */
  async findRun(runId: string): Promise<StoredRun | undefined> {
    return (await this.findRuns({ id: runId }))[0];
  }

  async findLastUnfinishedRun(identity: RunIdentity): Promise<StoredRun | undefined> {
    return (await this.findRuns(identity))[0];
  }

  /** Makes this process the owner of `run` and increments `generation`. A server's leader overrides any owner. */
  async claimRun(run: StoredRun): Promise<StoredRun> {
    const { isFenced } = this.db;
    const updateOwner = (sql: Sql) =>
      sql
        .updateTable('runs')
        .set((builder) => ({ generation: builder('generation', '+', 1), ...getOwnerColumns() }))
        .where('id', '=', run.id)
        .$if(!isFenced, (query) => query.where('generation', '=', run.generation))
        .returningAll()
        .executeTakeFirst();
    const claimedRun = (isFenced || !isLive(run)) && (await this.db.write(updateOwner));
    if (!claimedRun) {
      throw new MillraceError('BAD_USAGE', `The run ${run.id} is still running in process ${run.owner_pid}.`, {
        hint: 'Wait for that process to exit, or stop it.',
      });
    }
    if (!isFenced) ownedRunIds.add(run.id);
    return claimedRun;
  }

  async saveRecovery(runId: string, recovery: Uint8Array | null): Promise<void> {
    await this.db.write((sql) => sql.updateTable('runs').set({ recovery }).where('id', '=', runId).execute());
  }

  async releaseRun(run: StoredRun): Promise<StoredRun> {
    ownedRunIds.delete(run.id);
    await this.db.write((sql) => sql.updateTable('runs').set({ owner_pid: 0 }).where('id', '=', run.id).execute());
    return { ...run, owner_pid: 0 };
  }

  /** Removes a successful run and the abandoned runs that it makes obsolete. Returns the removed ids. */
  async finishRun(runId: string, identity: RunIdentity, retainsForInspection = false): Promise<string[]> {
    if (retainsForInspection)
      await this.db.write((sql) =>
        sql.updateTable('runs').set(INSPECTED_RUN_IDENTITY).where('id', '=', runId).execute(),
      );
    else ownedRunIds.delete(runId);
    const runs = [...(await this.findRuns(identity)), ...(await this.findRuns(INSPECTED_RUN_IDENTITY))];
    const ids = runs.filter((run) => (run.id === runId ? !retainsForInspection : isAbandoned(run))).map(({ id }) => id);
    await this.removeRuns(ids);
    return ids;
  }

  async removeRuns(ids: string[]): Promise<void> {
    if (ids.length > 0) await this.db.write((transaction) => deleteRunRecords(transaction, ids));
  }

  /** A no-op on a server, where `db` is fenced and its connections are shared. */
  close(): Promise<void> {
    return this.db.close();
  }

  private findRuns(filter: RunIdentity | { id: string }): Promise<StoredRun[]> {
    return this.db.read((sql) =>
      sql
        .selectFrom('runs')
        .selectAll()
        .where((builder) => builder.and({ ...filter, is_hosted: Number(this.db.isFenced) }))
        .orderBy('scheduled_at', 'desc')
        .execute(),
    );
  }
}
