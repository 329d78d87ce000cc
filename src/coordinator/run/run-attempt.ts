/** One attempt at a run, with its own worker pool: loads the job, plans it, runs all stages and commits. */

import { createDeferred } from '../../base/async/deferred.ts';
import { waitWithTimeout } from '../../base/async/timer.ts';
import { getErrorMessage, isMillraceError, MillraceError } from '../../base/errors/errors.ts';
import { getExplicitSettingNames, resolveSettings, type SettingValues } from '../../base/settings/settings.ts';
import { formatDuration } from '../../base/settings/units.ts';
import type { Graph } from '../../plan/graph.ts';
import type { ParamInfo } from '../../plan/job.ts';
import type { RunSpec } from '../../protocol/rpc.ts';
import { preloadDatabase } from '../../store/engines.ts';
import { BatchCommitter, type CommitterOptions, PreparedCommitter } from '../commit/batch-committer.ts';
import { AsyncCallCoordinator } from '../execution/async-call-coordinator.ts';
import { createExecutorCallHandlers } from '../execution/executor-calls.ts';
import { RegionScheduler } from '../execution/region-scheduler.ts';
import type { WorkerUsage } from '../metrics/run-metrics.ts';
import { CheckpointCoordinator } from '../recovery/checkpoint-coordinator.ts';
import { readStoredSplitSets } from '../recovery/checkpoint-files.ts';
import { getSpoolParallelism, SpoolRecord } from '../recovery/spool-record.ts';
import { WorkerPool } from '../workers/worker-pool.ts';
import { getSpoolDirectory } from './run-files.ts';
import type { RunState } from './run-state.ts';
import { checkSharedPaths } from './shared-paths.ts';

export interface JobInspection {
  name: string;
  settings: SettingValues;
  params: ParamInfo[];
  /** The names of the ingest streams that the job reads. Undefined if a required param is missing. */
  endpoints?: string[];
}

/** The timeout for each shutdown step, such as ending calls or closing resources. */
const SHUTDOWN_TIMEOUT_MS = 1000;

const formatInterval = (intervalMs: number | null) => (intervalMs === null ? 'none' : formatDuration(intervalMs));

const createNotCheckpointedError = ({ run, settings }: RunSpec) =>
  new MillraceError(
    'CANNOT_RECOVER',
    `The run ${run.id} is a checkpointed stream, but the job no longer uses checkpoints (execution.mode=${settings['execution.mode']}, checkpoint.interval=${formatInterval(settings['checkpoint.interval'])}).`,
    {
      hint: 'Undo the change, or start a new run.',
    },
  );

function handlePostCommitError(cause: unknown): void {
  if (isMillraceError(cause, 'WORKER_LOST')) return;
  throw new MillraceError(
    'CANNOT_RECOVER',
    `The sinks have committed, but a resource did not close: ${getErrorMessage(cause)}`,
    {
      cause,
      hint: 'The output is complete. Check whether that resource had pending work.',
    },
  );
}

export class RunAttempt {
  /** False if a retry could not read the input again, or once the commit has begun. */
  isRetryable = true;
  /** True if a server run, resumed run or checkpointed run lost a worker during startup or shutdown. */
  hasLostWorker = false;
  private readonly interruption = createDeferred<never>();
  private readonly pool: WorkerPool;
  private callCoordinator: AsyncCallCoordinator | undefined;
  private regionScheduler: RegionScheduler | undefined;
  private planPromise: Promise<BatchCommitter> | undefined;
  /** Set after all stages finish: the only worker, if any, whose loss still fails the attempt. */
  private requiredWorker: { worker: number | undefined } | undefined;
  private checkpoints: CheckpointCoordinator | undefined;
  private committer: PreparedCommitter | undefined;

  constructor(private readonly state: RunState) {
    const { request } = state;
    state.cancellation.catch(this.interruption.reject);
    this.pool = new WorkerPool(request.cluster, {
      createCallHandlers: (slot) =>
        createExecutorCallHandlers(slot, state, () => ({
          callCoordinator: this.callCoordinator,
          regionScheduler: this.regionScheduler,
        })),
      onExchangeError: (executionId, error) => this.regionScheduler?.onExchangeError(executionId, error),
      onUnresponsiveCall: (worker, unresponsiveCall) =>
        this.regionScheduler?.workerRecovery.onUnresponsiveCall(worker, unresponsiveCall),
      onWorkerLost: (worker, error) => {
        if (this.regionScheduler) return this.regionScheduler.workerRecovery.onWorkerLost(worker, error);
        if (this.requiredWorker && this.requiredWorker.worker !== worker) return;
        this.hasLostWorker =
          request.serverRun !== undefined || request.shouldResume === true || this.checkpoints !== undefined;
        this.interruption.reject(error);
      },
      onHostsChanged: () => this.regionScheduler?.notifyChange(),
      onDraining: (worker) => this.callCoordinator?.drainWorker(worker),
      onWaiting(isWaiting) {
        if (isWaiting)
          request.onNotice?.('The run is waiting, because the server has no worker. Start one with "millrace worker".');
        request.onWaiting?.(isWaiting);
      },
    });
  }

  async run(): Promise<void> {
    const { record, rejects } = this.state;
    let hasCommitted = false;
    try {
      const spec = await this.loadRunSpec();
      await rejects.open(spec);
      const committer = (await this.recoverSinks(spec)) ?? (await this.runUntilPrepared(spec));
      // The commit is not cancellable, because cancellation could leave only some of the sinks committed.
      this.isRetryable = false;
      await committer.commit();
      hasCommitted = true;
      await committer.abort();
      await Promise.race([this.state.cancellation.catch(() => {}), this.pool.endRun().catch(handlePostCommitError)]);
    } finally {
      const { hasLostWorker } = this;
      this.regionScheduler = undefined;
      this.callCoordinator?.stop();
      // Subtasks that finish during shutdown are still written to the journal.
      await waitWithTimeout(Promise.allSettled([this.pool.endCalls(), this.planPromise]), SHUTDOWN_TIMEOUT_MS);
      await this.committer?.abort();
      await this.checkpoints?.close();
      await waitWithTimeout(this.pool.endRun(), SHUTDOWN_TIMEOUT_MS);
      // An unreachable worker is confirmed dead only when its lease expires. Wait for that only if it may hold permits.
      const killPromise = this.pool.killWorkers(hasCommitted);
      await (this.callCoordinator?.hasPermitAllocators && !hasCommitted
        ? killPromise
        : waitWithTimeout(killPromise, SHUTDOWN_TIMEOUT_MS));
      await this.callCoordinator?.close();
      await rejects.uploadFile().catch((error) => this.state.request.onNotice?.(getErrorMessage(error)));
      await record.close(hasCommitted, {
        shouldDiscard: this.checkpoints !== undefined && !this.state.metrics.hasStarted,
      });
      this.hasLostWorker = hasLostWorker;
    }
  }

  get workerNames(): string[] {
    return this.pool.workers.map(({ name }) => name);
  }

  /** Returns each live worker's last reported usage, and requests an update. */
  pollWorkerUsage(): WorkerUsage[] {
    const liveWorkers = this.pool.isClosed ? [] : this.pool.workers.filter(({ isLost }) => !isLost);
    for (const worker of liveWorkers) void worker.refreshGauges();
    return liveWorkers.map(({ id, name, host, gauges = { usedBytes: 0, bufferUtilizations: [] } }) => ({
      worker: name,
      hostId: host.id,
      permits: this.callCoordinator?.countWorkerPermits(id) ?? 0,
      ...gauges,
    }));
  }

  explainJob(): Promise<{ graph: Graph; notes: string[] }> {
    return this.queryDriver((spec) => this.pool.driver.call('explainJob', spec));
  }

  inspectJob(): Promise<JobInspection> {
    return this.queryDriver(async (spec) => {
      const { name, settings } = await this.pool.driver.call('loadJob', spec.job);
      return { name, settings, ...(await this.pool.driver.call('inspectJob', spec)) };
    });
  }

  private async queryDriver<T>(query: (spec: RunSpec) => Promise<T>): Promise<T> {
    try {
      return await this.raceInterruption(query(await this.loadRunSpec()));
    } finally {
      await waitWithTimeout(this.pool.endRun(), SHUTDOWN_TIMEOUT_MS);
      await this.pool.killWorkers();
    }
  }

  /** Starts the workers without the job's settings, which are available only after an executor has loaded the job. */
  private async loadRunSpec(): Promise<RunSpec> {
    const { request, record, onSettings } = this.state;
    const { loadJob, params, format, tuning = {}, tempDirectory, partitions, serverRun } = request;
    const { pool } = this;
    const initialSettings = resolveSettings(request.layers, true);
    if (request.layers.job) onSettings(initialSettings);
    if (serverRun) {
      await this.raceInterruption(pool.waitForHost());
      pool.startHeartbeats(initialSettings['worker.lease']);
    }
    pool.configureWorkers(initialSettings);
    const job = await this.raceInterruption(loadJob());
    pool.preloadJob(job);
    if ('url' in job && job.mayJournal) preloadDatabase();
    const loadedJob = await this.raceInterruption(pool.driver.call('loadJob', job));
    const layers = { ...request.layers, job: loadedJob.settings };
    const settings = resolveSettings(layers);
    const budget = pool.configureWorkers(settings);
    pool.startHeartbeats(settings['worker.lease']);
    onSettings(settings);
    const run = await record.resolveRunInfo(loadedJob.name, settings);
    const slotsPerWorker = partitions ?? budget.threadCount;
    const workerCount = Math.max(1, pool.readyWorkers.length);
    const slotCount = slotsPerWorker * workerCount;
    const spec = {
      job,
      run,
      firstRunId: record.recovery.firstRunId,
      params,
      format,
      // Workers do not use the database, and its URL may contain a password.
      settings: { ...settings, 'state.url': null },
      explicitSettingNames: getExplicitSettingNames(layers),
      tuning,
      budget,
      workerCount,
      slotsPerWorker,
      parallelism: settings['exchange.spool']
        ? (record.recovery.spool?.parallelism ?? getSpoolParallelism(slotCount))
        : slotCount,
      tempDirectory: serverRun ? undefined : tempDirectory.path,
    };
    if (request.onLoaded) {
      const { params: declaredParams } = await this.raceInterruption(pool.driver.call('inspectJob', spec));
      await request.onLoaded({ name: loadedJob.name, spec, layers, declaredParams });
    }
    return spec;
  }

  private getCommitterOptions(spec: RunSpec): CommitterOptions {
    const { request, record, cancellation } = this.state;
    return { spec, pool: this.pool, record: request.serverRun && record, cancellation };
  }

  /** Returns a committer if a previous coordinator decided to commit. Otherwise aborts any sinks that it opened. */
  private async recoverSinks(spec: RunSpec): Promise<PreparedCommitter | undefined> {
    const { record } = this.state;
    const { sinks: previousState } = record.recovery;
    if (!previousState) return undefined;
    await record.acquireOwnership();
    this.committer = new PreparedCommitter(this.getCommitterOptions(spec), structuredClone(previousState));
    await (previousState.prepared ? this.raceInterruption(record.waitForLeaseExpiry()) : this.committer.abort());
    return previousState.prepared && this.committer;
  }

  private async runUntilPrepared(spec: RunSpec): Promise<BatchCommitter> {
    this.planPromise = this.createPlan(spec);
    const committer = await this.raceInterruption(this.planPromise);
    await this.runStages(spec, committer);
    await this.raceInterruption(this.pool.endCalls());
    // Close resources first, so that a close error prevents the commit. The driver's stay open for the sinks.
    const hasSinks = Object.keys(committer.executionPlan.tickets).length > 0;
    await this.raceInterruption(this.pool.endRun({ excludesDriver: hasSinks }));
    this.requiredWorker = { worker: hasSinks ? this.pool.driverWorker.id : undefined };
    await this.raceInterruption(committer.prepare());
    await this.state.rejects.uploadFile();
    return committer;
  }

  private async createPlan(spec: RunSpec): Promise<BatchCommitter> {
    const {
      request: { cluster },
      record,
    } = this.state;
    const executionPlan = await this.pool.driver.call(
      'planJob',
      spec,
      await readStoredSplitSets(record.recovery.stream),
    );
    const committer = new BatchCommitter(this.getCommitterOptions(spec), executionPlan);
    this.committer = committer;
    this.isRetryable = !cluster.isInThread || executionPlan.graph.stages.every(({ isReadOnce }) => !isReadOnce);
    return committer;
  }

  private async runStages(spec: RunSpec, committer: BatchCommitter): Promise<void> {
    const { executionPlan } = committer;
    const { request, record, resultGuard, rejects, metrics } = this.state;
    const { pool, interruption } = this;
    const { settings } = spec;
    await this.state.ingestStreams.open(spec, executionPlan);
    await record.open(executionPlan);
    await committer.saveState();
    if (Object.keys(executionPlan.policies).length > 0) await this.raceInterruption(record.waitForLeaseExpiry());
    const spoolDirectory = executionPlan.plannerContext.hasSpool && getSpoolDirectory(settings, spec.run.id);
    const spool = spoolDirectory ? new SpoolRecord(spoolDirectory, spec, executionPlan, record) : undefined;
    if (executionPlan.plannerContext.mode === 'checkpointed')
      this.checkpoints = new CheckpointCoordinator({ state: this.state, spec, pool, committer });
    else if (record.recovery.stream) throw createNotCheckpointedError(spec);
    const { checkpoints } = this;
    const recoveryStore = spool ?? checkpoints;
    await this.raceInterruption(
      checkSharedPaths(pool.readyWorkers, [
        ...executionPlan.paths,
        ...(recoveryStore ? [await recoveryStore.open()] : []),
      ]),
    );
    resultGuard.isEnabled = !request.cluster.isInThread || settings['task.retries'] + settings['job.retries'] > 0;
    const callCoordinator = new AsyncCallCoordinator({
      spec,
      executionPlan,
      pool,
      record,
      rejects,
      onInternalError: interruption.reject,
    });
    this.callCoordinator = callCoordinator;
    metrics.getSubtaskCounts = (nodeId) => callCoordinator.subtaskGroups.get(nodeId)?.counts;
    await this.raceInterruption(callCoordinator.open());
    request.onSubtasks?.(callCoordinator.subtaskGroups);
    this.regionScheduler = new RegionScheduler({
      state: this.state,
      spec,
      pool,
      callCoordinator,
      committer,
      spool,
      checkpoints,
      interruption,
    });
    await this.regionScheduler.run();
    await checkpoints?.close();
    this.regionScheduler = undefined;
    callCoordinator.stop();
  }

  private raceInterruption<T>(operation: T | Promise<T>): Promise<T> {
    return Promise.race([this.interruption.promise, operation]);
  }
}
