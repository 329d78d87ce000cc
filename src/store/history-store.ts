/** Stores the server's runs. A run and its job's next due time are updated in the same transaction. */
import type { Database } from './database.ts';
import { deleteUnusedVersions, updateJob } from './job-store.ts';
import { deleteRunRecords } from './run-store.ts';
import type { Tables } from './schema.ts';

export type RunRow = Tables['history'];
export type NextTrigger = { job: string; dueAt: number | null };

/** Selects a job's finished runs that match the filters, except the `retainedCount` most recently finished. */
export interface ExpiryRule {
  retainedCount: number;
  state?: string;
  finishedBefore?: number;
}

export const ALERT_SENT = 'sent';

export class HistoryStore {
  constructor(private readonly db: Database) {}

  async getLastSerial(): Promise<number> {
    return (await this.listRuns({ limit: 1 }))[0]?.serial ?? 0;
  }

  listUnfinishedRuns(): Promise<RunRow[]> {
    return this.db.read((sql) =>
      sql.selectFrom('history').selectAll().where('state', 'in', ['queued', 'running']).orderBy('serial').execute(),
    );
  }

  async listUnsentAlertRunIds(): Promise<string[]> {
    const rows = await this.db.read((sql) =>
      sql.selectFrom('history').select('id').where('alert', '<>', ALERT_SENT).execute(),
    );
    return rows.map(({ id }) => id);
  }

  findRun(id: string): Promise<RunRow | undefined> {
    return this.db.read((sql) => sql.selectFrom('history').selectAll().where('id', '=', id).executeTakeFirst());
  }

  listRuns({
    job,
    state,
    before,
    limit,
  }: {
    job?: string;
    state?: string;
    before?: number;
    limit: number;
  }): Promise<RunRow[]> {
    return this.db.read((sql) => {
      let query = sql.selectFrom('history').selectAll();
      if (job !== undefined) query = query.where('job', '=', job);
      if (state !== undefined) query = query.where('state', '=', state);
      if (before !== undefined) query = query.where('serial', '<', before);
      return query.orderBy('serial', 'desc').limit(limit).execute();
    });
  }

  insertRuns(rows: RunRow[], nextTrigger?: NextTrigger): Promise<void> {
    return this.db.write(async (sql) => {
      for (const row of rows) await sql.insertInto('history').values(row).execute();
      if (nextTrigger) await updateJob(sql, nextTrigger.job, { due_at: nextTrigger.dueAt });
    });
  }

  /** Removes the records of reruns whose journals were copied but whose `history` row was never inserted. */
  removeOrphanedRuns(): Promise<void> {
    return this.db.write(async (sql) => {
      const runs = await sql
        .selectFrom('runs')
        .leftJoin('history', 'history.id', 'runs.id')
        .select('runs.id')
        .where('is_hosted', '=', 1)
        .where('history.id', 'is', null)
        .execute();
      for (const { id } of runs) await deleteRunRecords(sql, [id]);
    });
  }

  async readCharts(id: string): Promise<string | undefined> {
    const row = await this.db.read((sql) =>
      sql.selectFrom('charts').select('charts').where('run_id', '=', id).executeTakeFirst(),
    );
    return row?.charts;
  }

  updateRun(id: string, change: Partial<RunRow>, nextTrigger?: NextTrigger, charts?: string): Promise<void> {
    return this.db.write(async (sql) => {
      await sql.updateTable('history').set(change).where('id', '=', id).execute();
      if (charts)
        await sql
          .insertInto('charts')
          .values({ run_id: id, charts })
          .onConflict((conflict) => conflict.column('run_id').doUpdateSet({ charts }))
          .execute();
      if (nextTrigger) await updateJob(sql, nextTrigger.job, { due_at: nextTrigger.dueAt });
    });
  }

  /** Sets `alert` to `replacement` if it equals `expected`. Returns whether the row was updated. */
  async compareAndSetAlert(id: string, expected: string, replacement: string): Promise<boolean> {
    const { numUpdatedRows } = await this.db.write((sql) =>
      sql
        .updateTable('history')
        .set({ alert: replacement })
        .where('id', '=', id)
        .where('alert', '=', expected)
        .executeTakeFirstOrThrow(),
    );
    return numUpdatedRows > 0;
  }

  listExpiredRuns(
    job: string,
    { retainedCount, state, finishedBefore = Number.MAX_SAFE_INTEGER }: ExpiryRule,
    limit: number,
  ): Promise<RunRow[]> {
    return this.db.read((sql) => {
      const query = sql
        .selectFrom('history')
        .selectAll()
        .where('job', '=', job)
        .where('finished_at', '<', finishedBefore);
      return (state === undefined ? query : query.where('state', '=', state))
        .orderBy('finished_at', 'desc')
        .orderBy('serial', 'desc')
        .limit(limit)
        .offset(retainedCount)
        .execute();
    });
  }

  /** Deletes all rows of the runs in `ids`, and the job versions that only those runs referenced. */
  removeRuns(job: string, ids: string[]): Promise<void> {
    return this.db.write(async (sql) => {
      await sql.deleteFrom('history').where('id', 'in', ids).execute();
      await sql.deleteFrom('chunks').where('run_id', 'in', ids).execute();
      await sql.deleteFrom('charts').where('run_id', 'in', ids).execute();
      await deleteRunRecords(sql, ids);
      await deleteUnusedVersions(sql, job);
    });
  }
}
