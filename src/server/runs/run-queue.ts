/**
 * Moves runs from queued to running to finished, within `job.concurrency` and the server's limits. Each transition is
 * stored before it takes effect, so the next leader can recover every run. Private methods run with the mutex held.
 */
import { randomBytes } from 'node:crypto';
import { waitWithTimeout } from '../../base/async/timer.ts';
import { isMillraceError, MillraceError } from '../../base/errors/errors.ts';
import type { Overrides, RunTrigger } from '../../client/api-types.ts';
import type { AgentRegistry } from '../../cluster/agent-registry.ts';
import type { RunOutcome, WorkerNames } from '../../coordinator/coordinator.ts';
import { isCheckpointed } from '../../coordinator/recovery/stored-recovery.ts';
import { HANDOVER } from '../../coordinator/request.ts';
import type { RunRow } from '../../store/history-store.ts';
import { RunStore } from '../../store/run-store.ts';
import type { SessionContext } from '../context.ts';
import type { Catalog } from '../jobs/catalog.ts';
import type { IngestStreams } from '../jobs/ingest-streams.ts';
import type { Trigger } from '../jobs/schedule.ts';
import { type JobVersion, toJson } from '../jobs/version.ts';
import { createUnavailableError } from '../leadership/leadership.ts';
import { toRunFailure } from '../views.ts';
import { type Admission, decideAdmission, type RunCounts } from './admission.ts';
import type { AlertSender } from './alerts.ts';
import type { DeployedJob } from './live-run.ts';
import { LiveRun, type PipeRequest } from './live-run.ts';

/** How long a handover waits for runs to stop, so that the next leader knows that none of their tasks is active. */
const HANDOVER_TIMEOUT_MS = 5000;
const UNFINISHED_RUN_COLUMNS = {
  finished_at: null,
  failure: null,
  summary: null,
  alert: null,
  is_cancelled: 0,
  spent: null,
};
/** Worker names are not persisted. They are cached in memory for this many finished runs. */
const MAX_WORKER_NAME_CACHE_SIZE = 1000;

const getConcurrency = (job: DeployedJob) => job.currentVersion.getSettings()['job.concurrency'];
const createQueueFullError = (message: string) =>
  new MillraceError('TOO_MANY', message, { hint: 'Retry after a queued run has started, or raise job.concurrency.' });
const createLeadershipLostError = () => createUnavailableError('This server is no longer the leader.');
const createCancelledOutcome = () => ({ failure: { error: new MillraceError('CANCELLED', 'The run was cancelled.') } });

const createInterruptedPipeOutcome = () => ({
  failure: {
    error: new MillraceError(
      'CANNOT_RECOVER',
      'The server lost leadership during this /pipe run, and the request body is not replayable.',
      {
        hint: 'Retry the request.',
      },
    ),
  },
});

function toStateColumns(admission: Admission): Partial<RunRow> {
  if (admission.decision === 'start') return { state: 'running', started_at: Date.now(), note: null };
  const { decision, note } = admission;
  return decision === 'skip' || decision === 'full'
    ? { state: 'skipped', finished_at: Date.now(), note }
    : { state: 'queued', note };
}

function assertAdmitted({ job }: LiveRun, admission: Admission, hint: string): void {
  if (admission.decision === 'full') throw createQueueFullError(admission.note);
  if (admission.decision === 'skip')
    throw new MillraceError('CONFLICT', `${job.name} is at its job.concurrency of ${getConcurrency(job)}.`, { hint });
}

export class RunQueue {
  readonly liveRuns = new Map<string, LiveRun>();
  readonly queued = new Set<LiveRun>();
  readonly running = new Set<LiveRun>();
  private readonly workerNameCache = new Map<string, WorkerNames>();
  private lastSerial = 0;
  private isStopped = false;

  constructor(
    private readonly context: SessionContext,
    private readonly dependencies: {
      catalog: Catalog;
      agentRegistry: AgentRegistry;
      streams: IngestStreams;
      alerts: AlertSender;
      onFinished(job: DeployedJob): void;
    },
  ) {}

  /** Recovers the unfinished runs of the previous leader. */
  recoverRuns(): Promise<void> {
    const { history, mutex } = this.context;
    const { catalog } = this.dependencies;
    return mutex.runExclusive(async () => {
      this.lastSerial = await history.getLastSerial();
      for (const row of await history.listUnfinishedRuns()) {
        const run = new LiveRun(
          this.context,
          row,
          catalog.getJob(row.job),
          (await catalog.findVersion(row)) as JobVersion,
        );
        run.isResumed = row.started_at !== null;
        this.registerRun(run);
      }
      for (const run of [...this.liveRuns.values()])
        if (run.row.trigger === 'pipe') await this.finishRun(run, createInterruptedPipeOutcome());
      for (const run of this.running) this.launchRun(run);
      await this.startQueuedRuns();
    });
  }

  startRun(name: string, overrides: Overrides, pipe?: PipeRequest): Promise<LiveRun> {
    return this.runExclusive(async () => {
      const job = this.dependencies.catalog.getJob(name);
      job.currentVersion.validateStart(overrides);
      const run = this.createRun(job, pipe ? 'pipe' : 'request', Date.now(), overrides);
      run.pipe = pipe;
      const admission = this.getAdmission(run, this.getRunCounts(job));
      if (admission.decision === 'full') throw createQueueFullError(admission.note);
      await this.context.history.insertRuns([Object.assign(run.row, toStateColumns(admission))]);
      await this.applyAdmission(run, admission);
      return run;
    });
  }

  /** Stores the result of `getDueTriggers` in one transaction, so that no trigger is lost or duplicated. */
  triggerRuns(
    job: DeployedJob,
    getDueTriggers: () => { triggers: Trigger[]; dueMs: number | null } | undefined,
  ): Promise<void> {
    return this.runExclusive(async () => {
      const { triggers, dueMs } = getDueTriggers() ?? {};
      if (!triggers) return;
      const runCounts = this.getRunCounts(job);
      const admitted = triggers.map(({ atMs, misfire }) => {
        const run = this.createRun(job, 'schedule', atMs, {});
        const admission: Admission =
          misfire === 'skip'
            ? { decision: 'skip', note: 'Skipped: the trigger was missed, and job.misfire is skip.' }
            : this.getAdmission(run, runCounts, misfire === 'catch-up' ? 'queue' : undefined);
        Object.assign(run.row, toStateColumns(admission));
        if (run.row.state === 'running')
          Object.assign(runCounts, {
            runningCount: runCounts.runningCount + 1,
            serverRunningCount: runCounts.serverRunningCount + 1,
          });
        if (run.row.state === 'queued')
          Object.assign(runCounts, {
            queuedCount: runCounts.queuedCount + 1,
            serverQueuedCount: runCounts.serverQueuedCount + 1,
          });
        return { run, admission };
      });
      const dueAt = dueMs ?? this.getDueTimeAfterFinish(job, runCounts.runningCount + runCounts.queuedCount);
      await this.context.history.insertRuns(
        admitted.map(({ run }) => run.row),
        { job: job.name, dueAt },
      );
      job.dueAt = dueAt;
      for (const { run, admission } of admitted) await this.applyAdmission(run, admission);
    });
  }

  /** `getRow` returns the run's row, or throws if the run cannot be resumed. */
  resumeRun(getRow: () => Promise<RunRow>): Promise<LiveRun> {
    const { catalog } = this.dependencies;
    return this.runExclusive(async () => {
      const row = await getRow();
      const job = catalog.getJob(row.job);
      const storedRun = await new RunStore(this.context.db).findRun(row.id);
      // A checkpointed run uses the latest version, so that a bug fix applies. Restoring rejects incompatible code.
      const version =
        storedRun && isCheckpointed(storedRun) ? job.currentVersion : ((await catalog.findVersion(row)) as JobVersion);
      const run = new LiveRun(this.context, row, job, version);
      run.isResumed = true;
      const admission = this.getAdmission(run, this.getRunCounts(run.job));
      assertAdmitted(run, admission, 'Resume the run after another run of the job has finished.');
      await this.persistChange(run, {
        ...UNFINISHED_RUN_COLUMNS,
        ...toStateColumns(admission),
        version: version.row.version,
      });
      await this.applyAdmission(run, admission);
      return run;
    });
  }

  /** Creates a run with the version, overrides and `scheduled_at` from `getRow`. `prepareRun` stores its state. */
  repeatRun(getRow: () => Promise<RunRow>, prepareRun: (id: string) => Promise<void>): Promise<LiveRun> {
    const { catalog } = this.dependencies;
    return this.runExclusive(async () => {
      const row = await getRow();
      const version = (await catalog.findVersion(row)) as JobVersion;
      const run = this.createRun(
        catalog.getJob(row.job),
        'request',
        row.scheduled_at,
        JSON.parse(row.overrides),
        version,
      );
      const admission = this.getAdmission(run, this.getRunCounts(run.job));
      assertAdmitted(run, admission, 'Rerun the subtasks after another run of the job has finished.');
      await prepareRun(run.row.id);
      await this.context.history.insertRuns([Object.assign(run.row, toStateColumns(admission))]);
      await this.applyAdmission(run, admission);
      return run;
    });
  }

  cancelRun(run: LiveRun): Promise<void> {
    return this.runExclusive(() => this.stopRun(run));
  }

  getWorkerNames(id: string): WorkerNames | undefined {
    return this.liveRuns.has(id) ? this.liveRuns.get(id)?.coordinator?.getWorkerNames() : this.workerNameCache.get(id);
  }

  /** Starts any queued runs that a change to `job.concurrency` now permits. */
  rescheduleQueuedRuns(): Promise<void> {
    return this.context.mutex.runExclusive(() => this.startQueuedRuns());
  }

  /** Stops every run so that the next leader can continue it. */
  interruptRuns(): void {
    this.isStopped = true;
    for (const run of this.running) run.abortController.abort(HANDOVER);
  }

  /** Interrupts all runs and waits up to `HANDOVER_TIMEOUT_MS` for them to stop. */
  async stopForHandover(): Promise<void> {
    this.interruptRuns();
    const waitForRuns = async () => {
      await this.context.mutex.runExclusive(async () => {});
      await Promise.allSettled([...this.running].map((run) => run.finished.promise));
    };
    await waitWithTimeout(waitForRuns(), HANDOVER_TIMEOUT_MS);
    for (const run of this.liveRuns.values()) run.finished.reject(createLeadershipLostError());
  }

  private runExclusive<T>(callback: () => Promise<T>): Promise<T> {
    return this.context.mutex.runExclusive(() =>
      this.isStopped ? Promise.reject(createLeadershipLostError()) : callback(),
    );
  }

  private createRun(
    job: DeployedJob,
    trigger: RunTrigger,
    scheduledAt: number,
    overrides: Overrides,
    version = job.currentVersion,
  ): LiveRun {
    const row: RunRow = {
      ...UNFINISHED_RUN_COLUMNS,
      id: randomBytes(8).toString('hex'),
      serial: ++this.lastSerial,
      job: job.name,
      version: version.row.version,
      state: 'queued',
      trigger,
      overrides: toJson(overrides),
      scheduled_at: scheduledAt,
      started_at: null,
      note: null,
      results_sent: 0,
    };
    return new LiveRun(this.context, row, job, version);
  }

  private getRunCounts({ running, queued }: DeployedJob): RunCounts {
    return {
      runningCount: running.size,
      queuedCount: queued.size,
      serverRunningCount: this.running.size,
      serverQueuedCount: this.queued.size,
    };
  }

  private getAdmission(run: LiveRun, runCounts: RunCounts, overlap = run.settings['job.overlap']): Admission {
    return decideAdmission(
      runCounts,
      { concurrency: getConcurrency(run.job), overlap, isPipe: run.pipe !== undefined },
      this.context.limits,
    );
  }

  /** Enforces `unboundedRuns` after planning. Throws instead of queueing, since unbounded runs never free a slot. */
  private admitUnboundedRun(run: LiveRun): void {
    const { unboundedRuns } = this.context.limits;
    run.isUnbounded ||= [...this.running].filter(({ isUnbounded }) => isUnbounded).length < unboundedRuns;
    if (run.isUnbounded) return;
    throw new MillraceError('TOO_MANY', `The server is at its limit of ${unboundedRuns} unbounded runs.`, {
      hint: 'Cancel an unbounded run, merge several streams into one job, or use another server.',
    });
  }

  /** Applies an admission decision that is already stored. */
  private async applyAdmission(run: LiveRun, { decision }: Admission): Promise<void> {
    const { job } = run;
    const replaceableRuns =
      decision === 'replace' ? [...job.running, ...job.queued].filter(({ row }) => !row.is_cancelled) : [];
    if (run.row.state === 'skipped') this.dependencies.onFinished(job);
    else this.registerRun(run);
    run.emitRunEvent();
    if (decision === 'start') this.launchRun(run);
    for (const replacedRun of replaceableRuns.slice(0, Math.max(0, replaceableRuns.length + 1 - getConcurrency(job))))
      await this.stopRun(replacedRun, `Replaced by the run ${run.row.id}.`);
  }

  private registerRun(run: LiveRun): void {
    const state = run.row.state as 'queued' | 'running';
    this.liveRuns.set(run.row.id, run);
    this[state].add(run);
    run.job[state].add(run);
  }

  private unregisterRun(run: LiveRun): void {
    this.liveRuns.delete(run.row.id);
    for (const runs of [this.queued, this.running, run.job.queued, run.job.running]) runs.delete(run);
  }

  private async persistChange(run: LiveRun, change: Partial<RunRow>, dueAt?: number | null): Promise<void> {
    const { row, job, coordinator } = run;
    const nextTrigger = dueAt === undefined ? undefined : { job: job.name, dueAt };
    const charts = change.summary && coordinator ? toJson(coordinator.getCharts()) : undefined;
    await this.context.history.updateRun(row.id, change, nextTrigger, charts);
    Object.assign(row, change);
    if (dueAt !== undefined) job.dueAt = dueAt;
  }

  private async startQueuedRuns(): Promise<void> {
    for (const run of this.queued) {
      if (this.isStopped || this.running.size >= this.context.limits.activeRuns) return;
      if (run.job.running.size >= getConcurrency(run.job)) continue;
      await this.persistChange(run, toStateColumns({ decision: 'start' }));
      this.unregisterRun(run);
      this.registerRun(run);
      run.emitRunEvent();
      this.launchRun(run);
    }
  }

  private launchRun(run: LiveRun): void {
    const { agentRegistry, streams, alerts } = this.dependencies;
    const { mutex, runInBackground } = this.context;
    if (run.row.is_cancelled) run.abortController.abort();
    else if (this.isStopped) run.abortController.abort(HANDOVER);
    const sendNoWorkerAlert = async () => {
      if (!this.running.has(run) || !alerts.shouldAlert(run)) return;
      await this.persistChange(run, { alert: 'no-worker' });
      alerts.sendAlert(run.row.id);
    };
    const handleOutcome = async (outcome: RunOutcome) => {
      const isHandover = outcome.failure && run.abortController.signal.reason === HANDOVER;
      if (isHandover && !run.pipe) return;
      await this.finishRun(run, isHandover ? createInterruptedPipeOutcome() : outcome);
      await this.startQueuedRuns();
    };
    runInBackground(
      run
        .executeRun({
          agentRegistry,
          streams,
          onNoWorker: () => runInBackground(mutex.runExclusive(sendNoWorkerAlert)),
          onUnboundedSource: () => this.admitUnboundedRun(run),
        })
        .then((outcome) => mutex.runExclusive(() => handleOutcome(outcome)))
        .finally(() => this.liveRuns.has(run.row.id) && run.finished.reject(createLeadershipLostError())),
    );
  }

  private async stopRun(run: LiveRun, note: string | null = null): Promise<void> {
    if (!this.liveRuns.has(run.row.id) || run.row.is_cancelled) return;
    await this.persistChange(run, { is_cancelled: 1, note });
    if (this.running.has(run)) run.abortController.abort();
    else await this.finishRun(run, createCancelledOutcome());
  }

  private async finishRun(run: LiveRun, { summary, failure }: Partial<RunOutcome>): Promise<void> {
    const { row, job } = run;
    const { alerts, onFinished } = this.dependencies;
    const state = !failure ? 'succeeded' : isMillraceError(failure.error, 'CANCELLED') ? 'cancelled' : 'failed';
    const shouldAlert = state === 'failed' && alerts.shouldAlert(run);
    const change = {
      state,
      finished_at: Date.now(),
      note: state === 'cancelled' ? row.note : null,
      failure: failure ? toJson(toRunFailure(failure.error)) : null,
      summary: summary ? toJson(summary) : null,
      ...(shouldAlert && { alert: isMillraceError(failure?.error, 'TIMEOUT') ? 'timed-out' : 'failed' }),
    };
    const dueAt = job.dueAt === null ? this.getDueTimeAfterFinish(job, job.running.size + job.queued.size - 1) : null;
    await this.persistChange(run, change, dueAt ?? undefined);
    this.workerNameCache.set(row.id, this.getWorkerNames(row.id) ?? []);
    const [oldestRunId] = this.workerNameCache.keys();
    if (this.workerNameCache.size > MAX_WORKER_NAME_CACHE_SIZE) this.workerNameCache.delete(oldestRunId);
    this.unregisterRun(run);
    run.emitRunEvent(summary);
    run.finished.resolve();
    if (shouldAlert) alerts.sendAlert(row.id);
    onFinished(job);
  }

  private getDueTimeAfterFinish({ schedule }: DeployedJob, unfinishedCount: number): number | null {
    return schedule?.kind === 'after-finish' && unfinishedCount === 0 ? Date.now() + schedule.delayMs : null;
  }
}
