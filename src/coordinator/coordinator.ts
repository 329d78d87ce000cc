/**
 * Executes one run, retrying up to `job.retries` times. Every outcome releases all workers and temporary files.
 * The sinks commit only if every task finished.
 */

import { createDeferred } from '../base/async/deferred.ts';
import { Mutex } from '../base/async/mutex.ts';
import { setLongTimeout } from '../base/async/timer.ts';
import { getErrorMessage, isMillraceError, isUsageError, MillraceError } from '../base/errors/errors.ts';
import type { Settings } from '../base/settings/settings.ts';
import { formatDuration } from '../base/settings/units.ts';
import type { Graph } from '../plan/graph.ts';
import type { JobSource } from '../protocol/rpc.ts';
import type { Database } from '../store/database.ts';
import { RejectStore } from './commit/reject-store.ts';
import type { Charts } from './metrics/charts.ts';
import { RunMetrics, type Summary, type WorkerUsage } from './metrics/run-metrics.ts';
import { ResultGuard } from './recovery/result-guard.ts';
import { StreamResults } from './recovery/stream-results.ts';
import { HANDOVER, type RetryState, type RunRequest } from './request.ts';
import { type JobInspection, RunAttempt } from './run/run-attempt.ts';
import { RunInput } from './run/run-input.ts';
import { RunRecord } from './run/run-record.ts';
import type { RunState } from './run/run-state.ts';
import { RunStreams } from './run/run-streams.ts';

export interface RunOutcome {
  summary: Summary;
  /** Set unless the run succeeded. Wrapped in an object because any value, even `undefined`, can be thrown. */
  failure?: { error: unknown };
}

/** Indexed by worker id. An entry is null if attempts used that id for different workers. */
export type WorkerNames = (string | null)[];

const PROGRESS_INTERVAL_MS = 250;
/** The limit on worker losses during a run's startup or shutdown. Losses below it do not consume `job.retries`. */
const MAX_WORKER_LOSSES = 4;

export class Coordinator {
  private readonly cancellation = createDeferred<never>();
  private readonly state: RunState;
  private settings: Settings | undefined;
  private timerCancellers: (() => void)[] = [];
  private isCancelled = false;
  private attempt: RunAttempt | undefined;
  private readonly retryState: RetryState;
  private readonly saveMutex = new Mutex();
  /** Worker names from completed attempts, by id. Undefined if a previous coordinator has used the same ids. */
  private previousWorkerNames: WorkerNames | undefined;

  constructor(private readonly request: RunRequest) {
    this.retryState = { retries: 0, ...request.retryState };
    let job: JobSource | Promise<JobSource> | undefined;
    const record = new RunRecord(request);
    this.state = {
      request: { ...request, loadJob: () => (job ??= request.loadJob()) },
      metrics: new RunMetrics(),
      hasAdvanced: false,
      record,
      ingestStreams: new RunStreams(request, record),
      resultGuard: new ResultGuard(request),
      streamResults: new StreamResults(request),
      rejects: new RejectStore(request.tempDirectory),
      input: new RunInput(request.openInput),
      cancellation: this.cancellation.promise,
      onSettings: (settings) => this.applySettings(settings),
    };
  }

  async run(): Promise<RunOutcome> {
    const { onProgress } = this.request;
    const { metrics, rejects } = this.state;
    const timer = setInterval(() => {
      metrics.workerUsage = this.attempt?.pollWorkerUsage() ?? [];
      const progress = metrics.sampleProgress('running');
      onProgress?.(progress);
    }, PROGRESS_INTERVAL_MS);
    let failure: RunOutcome['failure'];
    try {
      await this.runCancellable(() => this.runWithRetries());
    } catch (error) {
      failure = { error };
    }
    clearInterval(timer);
    const state = !failure ? 'succeeded' : isMillraceError(failure.error, 'CANCELLED') ? 'cancelled' : 'failed';
    const progress = metrics.sampleProgress(state);
    metrics.workerUsage = [];
    onProgress?.(progress);
    return { summary: { ...metrics.getSummary(state), ...rejects.getSummary() }, failure };
  }

  getCharts(): Charts {
    return this.state.metrics.chartRecorder.charts;
  }

  getWorkerUsage(): WorkerUsage[] {
    return this.state.metrics.workerUsage;
  }

  /** Each attempt reassigns worker ids, so an id has a name only if that name is the same in all attempts. */
  getWorkerNames(): WorkerNames {
    if (!this.previousWorkerNames) return [];
    const names = [...this.previousWorkerNames];
    for (const [id, name] of this.attempt?.workerNames.entries() ?? [])
      names[id] = id >= names.length || names[id] === name ? name : null;
    return names;
  }

  /** The database that stores the run's journals, if any. */
  get database(): Database | undefined {
    return this.state.record.database;
  }

  /** Closes the run store. Required only if the request sets `retainsJournal`. */
  close(): Promise<void> {
    return this.state.record.closeStore();
  }

  explainJob(): Promise<{ graph: Graph; notes: string[] }> {
    return this.runCancellable(() => new RunAttempt(this.state).explainJob());
  }

  /** Loads the job and checks its params and settings, without reading any input. */
  inspectJob(): Promise<JobInspection> {
    return this.runCancellable(() => new RunAttempt(this.state).inspectJob());
  }

  private async runWithRetries(): Promise<void> {
    const { retryState } = this;
    if (!this.state.record.isContinued) this.previousWorkerNames = [];
    if (retryState.timeout) this.scheduleTimeout(retryState.timeout);
    for (let workerLossCount = 0; ;) {
      if (retryState.retryAt) await this.sleepUntil(retryState.retryAt);
      this.previousWorkerNames &&= this.getWorkerNames();
      const attempt = new RunAttempt(this.state);
      this.attempt = attempt;
      try {
        return await attempt.run();
      } catch (error) {
        const isFatal =
          this.isCancelled ||
          isUsageError(error) ||
          isMillraceError(error, 'CANNOT_RECOVER') ||
          !attempt.isRetryable ||
          this.state.input.isOpened;
        if (isFatal) throw error;
        if (this.state.hasAdvanced) [retryState.retries, workerLossCount, this.state.hasAdvanced] = [0, 0, false];
        if (
          attempt.hasLostWorker &&
          ++workerLossCount < MAX_WORKER_LOSSES &&
          this.settings?.['task.failover'] !== false
        ) {
          this.request.onNotice?.(
            `${getErrorMessage(error)} Restarting the run (worker loss ${workerLossCount}, limit ${MAX_WORKER_LOSSES}).`,
          );
          continue;
        }
        if (!this.settings || retryState.retries++ >= this.settings['job.retries']) throw error;
        const waitMs = this.settings['job.retry-interval'];
        this.request.onNotice?.(
          `The run failed. Retrying in ${formatDuration(waitMs)} (retry ${retryState.retries} of job.retries=${this.settings['job.retries']}): ${getErrorMessage(error)}`,
        );
        retryState.retryAt = Date.now() + waitMs;
        await this.saveRetryState();
      }
    }
  }

  private async sleepUntil(timestampMs: number): Promise<void> {
    const waitMs = Math.max(0, timestampMs - Date.now());
    await Promise.race([
      this.cancellation.promise,
      new Promise<void>((resolve) => this.timerCancellers.push(setLongTimeout(waitMs, resolve))),
    ]);
  }

  private async saveRetryState(): Promise<void> {
    await this.saveMutex.runExclusive(async () => this.request.saveRetryState?.(this.retryState));
  }

  private applySettings(settings: Settings): void {
    const timeoutMs = settings['job.timeout'];
    this.settings = settings;
    if (timeoutMs === null || this.retryState.timeout) return;
    this.retryState.timeout = { lengthMs: timeoutMs, endsAt: Date.now() + timeoutMs };
    this.scheduleTimeout(this.retryState.timeout);
    // If the write fails, the server gives up leadership, which also stops this coordinator.
    this.saveRetryState().catch(() => {});
  }

  private scheduleTimeout({ lengthMs: timeoutMs, endsAt: deadlineMs }: NonNullable<RetryState['timeout']>): void {
    const hint = `Raise job.timeout. A job with subtasks, a spool or checkpoints can be resumed with ${this.request.serverRun ? '"millrace resume"' : '--resume'}.`;
    const error = new MillraceError('TIMEOUT', `The run timed out after ${formatDuration(timeoutMs)}.`, { hint });
    this.timerCancellers.push(setLongTimeout(Math.max(0, deadlineMs - Date.now()), () => this.cancel(error)));
  }

  private cancel(error: MillraceError): void {
    // An earlier coordinator may have committed some of the sinks.
    if (this.state.record.mustCommit && error.cause !== HANDOVER) return;
    this.isCancelled = true;
    this.cancellation.reject(error);
  }

  private async runCancellable<T>(operation: () => Promise<T>): Promise<T> {
    const { signal, tempDirectory } = this.request;
    const onAbort = () =>
      this.cancel(new MillraceError('CANCELLED', 'The run was cancelled.', { cause: signal?.reason }));
    try {
      if (this.request.serverRun) await this.state.record.loadServerRun();
      signal?.addEventListener('abort', onAbort);
      if (signal?.aborted) onAbort();
      return await operation();
    } finally {
      signal?.removeEventListener('abort', onAbort);
      for (const cancelTimer of this.timerCancellers) cancelTimer();
      this.state.input.close();
      await this.state.ingestStreams.close();
      if (!this.request.retainsJournal) await this.close();
      tempDirectory.remove();
    }
  }
}
