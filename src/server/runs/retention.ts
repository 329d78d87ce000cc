/** Removes expired finished runs. Deletes a run's files before its rows, so that no file is orphaned. */
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import { getErrorMessage, isMillraceError } from '../../base/errors/errors.ts';
import type { Settings } from '../../base/settings/settings.ts';
import { FINISHED_STATES } from '../../client/api-types.ts';
import { listRunPaths } from '../../coordinator/run/run-files.ts';
import { forEachFile, getFileSystem } from '../../files/file-systems.ts';
import type { ExpiryRule, RunRow } from '../../store/history-store.ts';
import type { SessionContext } from '../context.ts';
import type { Catalog } from '../jobs/catalog.ts';
import type { DeployedJob } from './live-run.ts';

const SWEEP_INTERVAL_MS = 1000;
/** The maximum delay before a job is rechecked for runs that have since expired or whose removal failed. */
const RECHECK_INTERVAL_MS = 60_000;
const BATCH_SIZE = 200;

function getExpiryRules(settings: Settings, nowMs: number): ExpiryRule[] {
  const retainedCount = settings['history.keep'];
  if (settings['history.policy'] === 'last-n') return [{ retainedCount }];
  if (settings['history.policy'] === 'last-n-per-state')
    return FINISHED_STATES.map((state) => ({ retainedCount, state }));
  return [{ retainedCount: 0, finishedBefore: Math.floor(nowMs - (settings['history.max-age'] ?? nowMs)) }];
}

export class RetentionCleaner {
  /** The ids of runs being removed, whose files may already be deleted. */
  readonly removingRunIds = new Set<string>();
  /** The time of each job's next retention check, on the `performance.now()` clock. */
  private readonly nextCheckMsByJob = new Map<string, number>();
  private timer: NodeJS.Timeout | undefined;
  private isStopped = false;

  constructor(
    private readonly context: SessionContext,
    private readonly catalog: Catalog,
    private readonly isInUse: (id: string) => boolean,
  ) {}

  start(): void {
    for (const job of this.catalog.jobs.values()) this.scheduleCheck(job);
    this.scheduleSweep();
  }

  /** Schedules a retention check of the job after `delayMs`, unless an earlier check is scheduled. */
  scheduleCheck({ name }: DeployedJob, delayMs = 0): void {
    this.nextCheckMsByJob.set(name, Math.min(this.nextCheckMsByJob.get(name) ?? Infinity, performance.now() + delayMs));
  }

  stop(): void {
    this.isStopped = true;
    clearTimeout(this.timer);
  }

  /** Removes the finished runs that match `rule`. Returns `false` if any were skipped because they are in use. */
  async removeExpiredRuns(
    job: string,
    rule: ExpiryRule,
    isInUse: (id: string) => boolean = () => false,
  ): Promise<boolean> {
    const { history, mutex } = this.context;
    for (let skippedCount = 0; ;) {
      // Hold the mutex, so that a run cannot be resumed and removed concurrently.
      const { expiredCount, rows } = await mutex.runExclusive(async () => {
        const expiredRows = await history.listExpiredRuns(
          job,
          { ...rule, retainedCount: rule.retainedCount + skippedCount },
          BATCH_SIZE,
        );
        const rows = expiredRows.filter(({ id }) => !isInUse(id));
        for (const { id } of rows) this.removingRunIds.add(id);
        return { expiredCount: expiredRows.length, rows };
      });
      skippedCount += expiredCount - rows.length;
      try {
        await forEachFile(rows, (row) => this.removeFiles(row));
        if (rows.length > 0)
          await mutex.runExclusive(() =>
            history.removeRuns(
              job,
              rows.map(({ id }) => id),
            ),
          );
      } finally {
        for (const { id } of rows) this.removingRunIds.delete(id);
      }
      if (expiredCount < BATCH_SIZE) return skippedCount === 0;
    }
  }

  private async removeFiles(row: RunRow): Promise<void> {
    const version = row.started_at === null ? undefined : await this.catalog.findVersion(row);
    if (!version) return;
    for (const path of listRunPaths(version.getSettings(JSON.parse(row.overrides)), row.id))
      await getFileSystem(path).remove(path);
  }

  private scheduleSweep(): void {
    if (!this.isStopped)
      this.timer = setTimeout(() => this.context.runInBackground(this.sweepJobs()), SWEEP_INTERVAL_MS);
  }

  private async sweepJobs(): Promise<void> {
    for (const [name, checkAtMs] of [...this.nextCheckMsByJob]) {
      if (this.isStopped || checkAtMs > performance.now()) continue;
      this.nextCheckMsByJob.delete(name);
      const job = this.catalog.jobs.get(name);
      if (job) await this.applyRetentionPolicy(job);
      await yieldToEventLoop();
    }
    this.scheduleSweep();
  }

  private async applyRetentionPolicy(job: DeployedJob): Promise<void> {
    const settings = job.currentVersion.getSettings();
    if (settings['history.policy'] === 'max-age')
      this.scheduleCheck(job, Math.min(settings['history.max-age'] ?? Infinity, RECHECK_INTERVAL_MS));
    try {
      for (const rule of getExpiryRules(settings, Date.now()))
        if (!(await this.removeExpiredRuns(job.name, rule, this.isInUse))) this.scheduleCheck(job);
    } catch (error) {
      if (isMillraceError(error, 'UNAVAILABLE')) throw error;
      this.context.log.warn({ job: job.name, cause: getErrorMessage(error) }, 'old runs could not be removed');
      this.scheduleCheck(job, RECHECK_INTERVAL_MS);
    }
  }
}
