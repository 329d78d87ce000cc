/** The deployed jobs, cached in memory with write-through to `JobStore`. */
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { findClosestName } from '../../base/errors/suggest.ts';
import type { Job, JobDetail } from '../../client/api-types.ts';
import type { RunRow } from '../../store/history-store.ts';
import { JobStore } from '../../store/job-store.ts';
import type { SessionContext } from '../context.ts';
import type { DeployedJob, LiveRun } from '../runs/live-run.ts';
import { formatTimestamp, redactDeclaredParam, redactParams } from '../views.ts';
import { getFirstDueTime, getNextDueTime, parseSchedule, type Schedule } from './schedule.ts';
import { type JobDefinition, JobVersion, toJson } from './version.ts';

const createEmptyRunSets = () => ({ running: new Set<LiveRun>(), queued: new Set<LiveRun>() });

function getSchedule(version: JobVersion): Schedule | undefined {
  const settings = version.getSettings();
  return parseSchedule(settings['job.schedule'], settings['job.time-zone']);
}

export const toJobView = ({ name, currentVersion, isPaused, dueAt, running, queued }: DeployedJob): Job => ({
  name,
  version: currentVersion.row.version,
  deployedAt: formatTimestamp(currentVersion.row.deployed_at) as string,
  schedule: currentVersion.getSettings()['job.schedule'],
  timeZone: currentVersion.getSettings()['job.time-zone'],
  isPaused,
  nextRunAt: isPaused ? null : formatTimestamp(dueAt),
  running: running.size,
  queued: queued.size,
});

export const toJobDetail = (job: DeployedJob): JobDetail => ({
  ...toJobView(job),
  declaredParams: job.currentVersion.definition.declaredParams.map(redactDeclaredParam),
  params: redactParams(job.currentVersion.getParams()),
  settings: job.currentVersion.getSettingViews(),
});

export class Catalog {
  readonly jobs = new Map<string, DeployedJob>();
  readonly store: JobStore;

  constructor(
    private readonly context: SessionContext,
    private readonly onChange: (job: DeployedJob) => void,
  ) {
    this.store = new JobStore(context.db);
  }

  async loadJobs(): Promise<void> {
    for (const { name, is_paused, due_at: dueAt, ...row } of await this.store.listJobs()) {
      const currentVersion = new JobVersion(row, this.context.layers);
      const schedule = getSchedule(currentVersion);
      this.jobs.set(name, {
        name,
        currentVersion,
        schedule,
        isPaused: is_paused === 1,
        dueAt,
        ...createEmptyRunSets(),
      });
    }
  }

  getJob(name: string): DeployedJob {
    const job = this.jobs.get(name);
    if (job) return job;
    const suggestion = findClosestName(name.slice(0, 200), [...this.jobs.keys()], 3);
    throw new MillraceError('NOT_FOUND', `There is no job named ${inspectValue(name)}.`, {
      hint: suggestion
        ? `Did you mean ${suggestion}?`
        : 'Deploy it with "millrace deploy". "millrace jobs" lists the deployed jobs.',
    });
  }

  /** Returns the job version of a run, or `undefined` if the run was removed concurrently. */
  async findVersion({ job, version }: RunRow): Promise<JobVersion | undefined> {
    const currentVersion = this.jobs.get(job)?.currentVersion;
    if (currentVersion?.row.version === version) return currentVersion;
    const row = await this.store.findVersion(job, version);
    return row && new JobVersion(row, this.context.layers);
  }

  deployJob(
    name: string,
    definition: JobDefinition,
    bundle: { digest: string; zip: Uint8Array },
  ): Promise<DeployedJob> {
    return this.context.mutex.runExclusive(async () => {
      const existingJob = this.jobs.get(name);
      const version = (existingJob?.currentVersion.row.version ?? 0) + 1;
      const row = {
        job: name,
        version,
        bundle: bundle.digest,
        definition: toJson(definition),
        deployed_at: Date.now(),
      };
      const currentVersion = new JobVersion(row, this.context.layers);
      const schedule = getSchedule(currentVersion);
      currentVersion.validateDeploy();
      // Keep `dueAt` if the schedule is unchanged, so that a redeploy neither skips nor repeats a trigger.
      const isSameSchedule = existingJob && toJson(existingJob.schedule) === toJson(schedule);
      const dueAt = isSameSchedule ? existingJob.dueAt : schedule ? getFirstDueTime(schedule, row.deployed_at) : null;
      const isPaused = existingJob?.isPaused ?? false;
      await this.store.saveDeployment({ name, version, is_paused: Number(isPaused), due_at: dueAt }, row, bundle.zip);
      const job = Object.assign(existingJob ?? { name, ...createEmptyRunSets() }, {
        currentVersion,
        schedule,
        isPaused,
        dueAt,
      });
      this.jobs.set(name, job);
      this.onChange(job);
      return job;
    });
  }

  setJobPaused(name: string, isPaused: boolean): Promise<DeployedJob> {
    return this.context.mutex.runExclusive(async () => {
      const job = this.getJob(name);
      let { dueAt, schedule } = job;
      // Skip the triggers that were due during the pause. They do not count as misfires.
      if (job.isPaused && !isPaused && dueAt !== null && schedule && schedule.kind !== 'after-finish')
        dueAt = getNextDueTime(schedule, dueAt, Date.now());
      await this.store.updateJob(name, { is_paused: Number(isPaused), due_at: dueAt });
      this.onChange(Object.assign(job, { isPaused, dueAt }));
      return job;
    });
  }
}
