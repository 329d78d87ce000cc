/** Stores jobs and versions. A version and its bundle are retained while it is current or a run references it. */
import type { Database } from './database.ts';
import type { Sql, Tables } from './schema.ts';

export type JobRow = Tables['jobs'];
export type VersionRow = Tables['versions'];

export const updateJob = (transaction: Sql, name: string, change: Partial<JobRow>): Promise<unknown> =>
  transaction.updateTable('jobs').set(change).where('name', '=', name).execute();

export async function deleteUnusedVersions(transaction: Sql, job: string): Promise<void> {
  const currentVersionQuery = transaction.selectFrom('jobs').select('version').where('name', '=', job);
  const removedVersions = await transaction
    .deleteFrom('versions')
    .where('job', '=', job)
    .where('version', 'not in', currentVersionQuery)
    .where(({ not, exists, selectFrom }) =>
      not(
        exists(
          selectFrom('history')
            .select('id')
            .where('history.job', '=', job)
            .whereRef('history.version', '=', 'versions.version'),
        ),
      ),
    )
    .returning('bundle')
    .execute();
  for (const { bundle } of removedVersions) {
    const referenceQuery = transaction.selectFrom('versions').select('job').where('bundle', '=', bundle);
    await transaction
      .deleteFrom('bundles')
      .where('digest', '=', bundle)
      .where(({ not, exists }) => not(exists(referenceQuery)))
      .execute();
  }
}

export class JobStore {
  constructor(private readonly db: Database) {}

  /** Returns each job joined with its current version. */
  listJobs(): Promise<(JobRow & VersionRow)[]> {
    return this.db.read((sql) =>
      sql
        .selectFrom('jobs')
        .innerJoin('versions', (join) => join.onRef('job', '=', 'name').onRef('versions.version', '=', 'jobs.version'))
        .selectAll('jobs')
        .select(['job', 'bundle', 'definition', 'deployed_at'])
        .execute(),
    );
  }

  findVersion(job: string, version: number): Promise<VersionRow | undefined> {
    return this.db.read((sql) =>
      sql.selectFrom('versions').selectAll().where('job', '=', job).where('version', '=', version).executeTakeFirst(),
    );
  }

  async readBundle(digest: string): Promise<Uint8Array | undefined> {
    const row = await this.db.read((sql) =>
      sql.selectFrom('bundles').select('zip').where('digest', '=', digest).executeTakeFirst(),
    );
    return row?.zip;
  }

  saveDeployment(job: JobRow, version: VersionRow, zip: Uint8Array): Promise<void> {
    return this.db.write(async (sql) => {
      await sql
        .insertInto('bundles')
        .values({ digest: version.bundle, zip })
        .onConflict((conflict) => conflict.doNothing())
        .execute();
      await sql.insertInto('versions').values(version).execute();
      await sql
        .insertInto('jobs')
        .values(job)
        .onConflict((conflict) => conflict.column('name').doUpdateSet(job))
        .execute();
      await deleteUnusedVersions(sql, job.name);
    });
  }

  async updateJob(name: string, change: Partial<JobRow>): Promise<void> {
    await this.db.write((sql) => updateJob(sql, name, change));
  }

  /** The caller must first remove the job's runs. */
  removeJob(name: string): Promise<void> {
    return this.db.write(async (sql) => {
      await sql.deleteFrom('jobs').where('name', '=', name).execute();
      await deleteUnusedVersions(sql, name);
    });
  }
}
