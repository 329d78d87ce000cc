/** Starts scheduled runs, with one timer for all jobs. */
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import type { SessionContext } from '../context.ts';
import type { DeployedJob } from '../runs/live-run.ts';
import type { RunQueue } from '../runs/run-queue.ts';
import type { Catalog } from './catalog.ts';
import { getDueTriggers } from './schedule.ts';

/** The wall clock is polled at this interval, because timers are monotonic and ignore clock changes. */
const MAX_SLEEP_MS = 1000;

const getDueTime = ({ schedule, isPaused, dueAt }: DeployedJob) =>
  !schedule || isPaused ? Infinity : (dueAt ?? Infinity);

export class TriggerScheduler {
  private readonly upSinceMs = Date.now();
  private timer: NodeJS.Timeout | undefined;
  private wakeAtMs = Infinity;
  private state: 'sleeping' | 'firing' | 'stopped' = 'stopped';

  constructor(
    private readonly context: SessionContext,
    private readonly catalog: Catalog,
    private readonly queue: RunQueue,
  ) {}

  start(): void {
    this.state = 'sleeping';
    this.scheduleWakeup(0);
  }

  /** Reschedules the timer if `job` is now due earlier. */
  onJobChanged(job: DeployedJob): void {
    this.scheduleWakeup(getDueTime(job));
  }

  stop(): void {
    this.state = 'stopped';
    clearTimeout(this.timer);
  }

  private scheduleWakeup(dueMs: number): void {
    const nowMs = Date.now();
    const wakeAtMs = Math.min(dueMs, nowMs + MAX_SLEEP_MS);
    if (this.state !== 'sleeping' || wakeAtMs >= this.wakeAtMs) return;
    this.wakeAtMs = wakeAtMs;
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.context.runInBackground(this.fireDueTriggers()), Math.max(0, wakeAtMs - nowMs));
  }

  private async fireDueTriggers(): Promise<void> {
    const { jobs } = this.catalog;
    this.state = 'firing';
    for (const job of jobs.values()) {
      if (getDueTime(job) > Date.now()) continue;
      await this.queue.triggerRuns(job, () => this.findDueTriggers(job));
      // SQLite calls are synchronous, so yield to keep a large batch of triggers from blocking requests.
      await yieldToEventLoop();
    }
    if (this.state !== 'firing') return;
    this.state = 'sleeping';
    this.wakeAtMs = Infinity;
    this.scheduleWakeup(jobs.values().reduce((earliestMs, job) => Math.min(earliestMs, getDueTime(job)), Infinity));
  }

  /** Called with the mutex held, because a deploy, pause or removal may have changed `job` in the meantime. */
  private findDueTriggers(job: DeployedJob) {
    const times = { dueMs: getDueTime(job), nowMs: Date.now(), upSinceMs: this.upSinceMs };
    if (!job.schedule || times.dueMs > times.nowMs || this.catalog.jobs.get(job.name) !== job) return undefined;
    return getDueTriggers(job.schedule, job.currentVersion.getSettings()['job.misfire'], times);
  }
}
