/** Admission control: decides whether a new run starts, is queued or is skipped, given the job and server limits. */
import type { Settings } from '../../base/settings/settings.ts';
import { formatCount } from '../../base/settings/units.ts';
import type { Limits } from '../limits.ts';

export interface RunCounts {
  /** `runningCount` and `queuedCount` count only the runs of one job. */
  runningCount: number;
  queuedCount: number;
  serverRunningCount: number;
  serverQueuedCount: number;
}

export type Admission =
  | { decision: 'start' }
  /** `replace` queues the new run and cancels older runs to stay within `job.concurrency`. */
  | { decision: 'queue' | 'replace' | 'skip' | 'full'; note: string };

export function decideAdmission(
  runCounts: RunCounts,
  { concurrency, overlap, isPipe }: { concurrency: number; overlap: Settings['job.overlap']; isPipe: boolean },
  limits: Limits,
): Admission {
  const isJobFull = runCounts.runningCount + runCounts.queuedCount >= concurrency;
  if (!isJobFull && runCounts.serverRunningCount < limits.activeRuns) return { decision: 'start' };
  const policy = isJobFull && !isPipe ? overlap : 'queue';
  const reason = isJobFull
    ? `the job is at its job.concurrency of ${concurrency}`
    : `the server is at its limit of ${limits.activeRuns} concurrent runs`;
  if (policy === 'skip') return { decision: 'skip', note: `Skipped: ${reason}.` };
  const jobQueueLimit = isPipe ? limits.queuedPipesPerJob : limits.queuedRunsPerJob;
  if (runCounts.queuedCount >= jobQueueLimit)
    return {
      decision: 'full',
      note: `The job's queue is full: the limit is ${formatCount(jobQueueLimit)} queued runs.`,
    };
  if (runCounts.serverQueuedCount >= limits.queuedRuns)
    return {
      decision: 'full',
      note: `The server's queue is full: the limit is ${formatCount(limits.queuedRuns)} queued runs.`,
    };
  return { decision: policy, note: `The run is queued: ${reason}.` };
}
