/**
 * Runs a plan's failover regions until each has finished once. A lost or failed task restarts its region. Subtasks are
 * not restarted with it: they belong to the run, and their journal records which have finished.
 */

import { createDeferred, type Deferred } from '../../base/async/deferred.ts';
import { setLongTimeout } from '../../base/async/timer.ts';
import { getErrorMessage, isMillraceError, isRetryableError, MillraceError } from '../../base/errors/errors.ts';
import type { Slot } from '../../plan/graph.ts';
import type { RunSpec } from '../../protocol/rpc.ts';
import { computeFailoverRegions, type FailoverRegion } from '../../scheduler/failover-regions.ts';
import type { BatchCommitter } from '../commit/batch-committer.ts';
import type { RejectOrigin } from '../commit/reject-writer.ts';
import type { CheckpointCoordinator } from '../recovery/checkpoint-coordinator.ts';
import type { SpoolRecord } from '../recovery/spool-record.ts';
import type { RunState } from '../run/run-state.ts';
import type { WorkerPool } from '../workers/worker-pool.ts';
import { type WorkerFailure, WorkerRecovery } from '../workers/worker-recovery.ts';
import type { AsyncCallCoordinator } from './async-call-coordinator.ts';
import { RegionAttempt } from './region-attempt.ts';

export interface RegionSchedulerOptions {
  state: RunState;
  spec: RunSpec;
  pool: WorkerPool;
  callCoordinator: AsyncCallCoordinator;
  committer: BatchCommitter;
  spool: SpoolRecord | undefined;
  checkpoints: CheckpointCoordinator | undefined;
  interruption: Deferred<never>;
}

interface RegionExecution {
  region: FailoverRegion;
  state: 'waiting' | 'active' | 'finished';
  attempt?: RegionAttempt;
  /** The slot that a single-task region occupies while active. */
  slot?: Slot;
  workerFailure?: WorkerFailure;
  startCount: number;
  crashCount: number;
  retryCount: number;
}

export class RegionScheduler {
  readonly workerRecovery: WorkerRecovery;
  private executions: RegionExecution[];
  private readonly activeAttempts = new Set<Promise<void>>();
  private readonly executionsById = new Map<string, RegionExecution>();
  private changeSignal = createDeferred();

  constructor(private readonly options: RegionSchedulerOptions) {
    const { state, spec, pool, callCoordinator, committer, spool, interruption } = options;
    const regions = computeFailoverRegions(committer.executionPlan.graph, spool !== undefined);
    const finishedRegions = spool?.recoverFinishedRegions(regions) ?? [];
    this.executions = regions.map((region) => ({
      region,
      state: finishedRegions.includes(region) ? 'finished' : 'waiting',
      startCount: 0,
      crashCount: 0,
      retryCount: 0,
    }));
    state.metrics.setPlan(
      committer.executionPlan.graph,
      finishedRegions.flatMap(({ tasks }) => tasks),
    );
    this.workerRecovery = new WorkerRecovery({
      request: state.request,
      spec,
      executionPlan: committer.executionPlan,
      pool,
      callCoordinator,
      abortAttempts: (worker, workerFailure) =>
        this.abortAttempts(({ attempt }) => attempt?.requiresWorker(worker) === true, workerFailure),
      onChange: this.notifyChange,
      onInternalError: interruption.reject,
    });
  }

  readonly notifyChange = (): void => {
    this.changeSignal.resolve();
    this.changeSignal = createDeferred();
  };

  /** Returns undefined if the attempt has ended. */
  findAttempt(executionId: string): RegionAttempt | undefined {
    return this.executionsById.get(executionId)?.attempt;
  }

  /** A server run treats `EXCHANGE_FAILED` as transient and restarts the region. Other runs fail. */
  onExchangeError(executionId: string, error: unknown): void {
    const execution = this.executionsById.get(executionId);
    if (execution && this.options.state.request.serverRun && isMillraceError(error, 'EXCHANGE_FAILED'))
      this.abortAttempts((candidate) => candidate === execution, { error, isExemptFromFailureLimit: false });
    else if (execution) this.options.interruption.reject(error);
  }

  async run(): Promise<void> {
    const { state, pool, interruption } = this.options;
    let hasFailed = false;
    interruption.promise.catch((error) => {
      hasFailed = true;
      for (const { attempt } of this.executions) attempt?.abort(error);
      this.notifyChange();
    });
    if (!this.options.checkpoints)
      await this.resetRejects(this.executions.filter((execution) => execution.state === 'waiting'));
    try {
      while (!hasFailed && this.executions.some((execution) => execution.state !== 'finished')) {
        const changePromise = this.changeSignal.promise;
        this.workerRecovery.addNewHosts();
        if (pool.readyWorkers.length === 0) void pool.waitForHost();
        this.startReadyRegions();
        await changePromise;
      }
    } finally {
      await Promise.all(this.activeAttempts);
    }
    if (hasFailed) await interruption.promise;
    state.resultGuard.assertReplayComplete();
  }

  private startReadyRegions(): void {
    const { pool, interruption } = this.options;
    const slots = pool.slots.filter(({ worker }) => this.workerRecovery.isReady(worker));
    const isSlotOccupied = ({ worker, thread }: Slot) =>
      this.executions.some(({ slot }) => slot?.worker === worker && slot.thread === thread);
    const freeSlots = slots.filter((slot) => !isSlotOccupied(slot));
    const unfinishedStages = new Set(
      this.executions.flatMap(({ state, region }) => (state === 'finished' ? [] : region.stages)),
    );
    for (const execution of this.executions) {
      if (execution.state !== 'waiting' || execution.region.upstreamStages.some((stage) => unfinishedStages.has(stage)))
        continue;
      if (execution.region.isSingleTask ? freeSlots.length === 0 : slots.length === 0 || !this.workerRecovery.isStable)
        continue;
      execution.state = 'active';
      execution.slot = execution.region.isSingleTask ? freeSlots.shift() : undefined;
      const attemptPromise = this.runAttempt(execution, execution.slot ? [execution.slot] : slots)
        .catch(interruption.reject)
        .finally(() => {
          this.activeAttempts.delete(attemptPromise);
          this.notifyChange();
        });
      this.activeAttempts.add(attemptPromise);
    }
  }

  private async runAttempt(execution: RegionExecution, slots: Slot[]): Promise<void> {
    const { state, spec, pool, callCoordinator, committer, spool, checkpoints } = this.options;
    const { region } = execution;
    const workers = [...new Set(slots.map(({ worker }) => pool.workers[worker]))];
    execution.workerFailure = undefined;
    try {
      await this.raceInterruption(this.prepareAttempt(execution, workers.length));
    } catch (error) {
      if (workers.some(({ isLost }) => isLost)) return this.deactivateRegion(execution, 'waiting');
      // A streaming sink may still be unreachable for its pending commit.
      if (checkpoints && !isMillraceError(error, 'CANNOT_RECOVER')) return this.scheduleRestart(execution, error);
      throw error;
    }
    if (workers.some(({ isLost }) => isLost)) return this.deactivateRegion(execution, 'waiting');

    const retriesErrors = this.executions.length > 1 && this.canRetry(execution);
    const attempt = new RegionAttempt({
      state,
      spec,
      executionPlan: committer.executionPlan,
      region: execution.region,
      retriesErrors,
      slots,
      pool,
      callCoordinator,
      spool,
      checkpoints,
    });
    execution.attempt = attempt;
    this.executionsById.set(attempt.descriptor.id, execution);
    const failure = await attempt.run().then(
      () => undefined,
      (error) => ({ error }),
    );
    this.executionsById.delete(attempt.descriptor.id);
    execution.attempt = undefined;
    await attempt.close();
    // Reset the failure counts if the stream made progress, since the failure is then not a crash loop.
    if (await checkpoints?.stop(attempt.commitMessages)) Object.assign(execution, { crashCount: 0, retryCount: 0 });
    await state.rejects.releaseStagingWriter(attempt.rejectWriter, !failure);
    if (!checkpoints && (!failure || !region.isSingleTask)) committer.addCommitMessages(attempt.commitMessages);
    if (!failure) {
      await spool?.recordFinishedRegion(region, attempt.spoolFiles, state.rejects);
      return this.deactivateRegion(execution, 'finished');
    }
    await this.scheduleRestart(execution, failure.error);
  }

  private async scheduleRestart(execution: RegionExecution, error: unknown): Promise<void> {
    await this.raceInterruption(undefined);
    const waitMs = this.getRestartDelayOrThrow(execution, error);
    execution.slot = undefined;
    let cancelTimer = () => {};
    await this.raceInterruption(
      new Promise<void>((resolve) => (cancelTimer = setLongTimeout(waitMs, resolve))),
    ).finally(() => cancelTimer());
    this.deactivateRegion(execution, 'waiting');
  }

  private deactivateRegion(execution: RegionExecution, state: RegionExecution['state']): void {
    execution.state = state;
    execution.slot = undefined;
  }

  /** Discards the rejects and sink output of the region's previous attempt, or restores the latest checkpoint. */
  private async prepareAttempt(execution: RegionExecution, workerCount: number): Promise<void> {
    const { state, committer } = this.options;
    const stages = execution.region.stages.map((id) => committer.executionPlan.graph.stages[id]);
    const isRestart = execution.startCount++ > 0;
    if (execution.region.isSingleTask) return;
    this.options.pool.reassignDriver();
    if (this.executions.length === 1 && (await committer.updateWorkerCount(workerCount))) {
      [execution.region] = computeFailoverRegions(committer.executionPlan.graph, false);
      state.metrics.setPlan(committer.executionPlan.graph, []);
    }
    if (this.options.checkpoints) return this.options.checkpoints.restoreLatestCheckpoint();
    if (isRestart) await this.resetRejects([execution]);
    if (isRestart && stages.some(({ sink }) => sink === 'whole' || (sink && this.executions.length === 1)))
      await committer.reopenSinks();
    if (stages.some(({ delivers }) => delivers)) await state.resultGuard.beginReplay();
  }

  private resetRejects(executions: RegionExecution[]): Promise<void> {
    const isRecomputed = ({ stage, task }: RejectOrigin) =>
      executions.some(
        ({ region }) =>
          region.stages.includes(stage) &&
          (!region.isSingleTask || task === undefined || region.tasks[0].task === task),
      );
    const skippedStages = executions
      .flatMap(({ region }) => region.stages)
      .filter((stage) => this.isStageSkipped(stage));
    return this.options.state.rejects.retainLines((origin) => !isRecomputed(origin), skippedStages);
  }

  private abortAttempts(
    predicate: (execution: RegionExecution) => boolean,
    { error, isExemptFromFailureLimit }: WorkerFailure,
  ): boolean {
    const affected = this.executions.filter(predicate);
    for (const execution of affected) {
      execution.workerFailure = {
        error,
        isExemptFromFailureLimit:
          isExemptFromFailureLimit && (execution.workerFailure?.isExemptFromFailureLimit ?? true),
      };
      execution.attempt?.abort(error);
    }
    return affected.length > 0;
  }

  /** Returns the restart delay in milliseconds. Throws if the region cannot be restarted. */
  private getRestartDelayOrThrow(execution: RegionExecution, error: unknown): number {
    const { state, spec } = this.options;
    const { settings } = spec;
    const { workerFailure, region } = execution;
    const readOnceStage = this.findReadOnceStage(region);
    if (workerFailure && readOnceStage) {
      throw new MillraceError(
        'CANNOT_RECOVER',
        `${getErrorMessage(workerFailure.error)} The run cannot recover, because ${readOnceStage.steps[0]} is not replayable.`,
        {
          hint: 'Use a replayable source: a file, an array, once() or source().',
          cause: workerFailure.error,
        },
      );
    }
    if (workerFailure?.isExemptFromFailureLimit) return 0;
    if (workerFailure && settings['task.failover']) {
      if (++execution.crashCount >= settings['task.max-crashes']) throw workerFailure.error;
      return 0;
    }
    if (!(workerFailure || isRetryableError(error)) || !this.canRetry(execution))
      throw workerFailure ? workerFailure.error : error;
    execution.retryCount++;
    state.request.onNotice?.(
      `A task failed. Retrying (retry ${execution.retryCount} of task.retries=${settings['task.retries']}): ${getErrorMessage(error)}`,
    );
    return settings['task.retry-interval'];
  }

  private canRetry({ region, retryCount }: RegionExecution): boolean {
    const { spec, spool } = this.options;
    return retryCount < spec.settings['task.retries'] && !this.findReadOnceStage(region) && !spool?.containsError;
  }

  private findReadOnceStage({ stages }: FailoverRegion) {
    const { graph } = this.options.committer.executionPlan;
    return graph.stages.find(({ id, isReadOnce }) => isReadOnce && stages.includes(id) && !this.isStageSkipped(id));
  }

  /** A stage is skipped if all of its output goes to sealed journals, which already contain that output. */
  private isStageSkipped(stage: number): boolean {
    const { committer, callCoordinator } = this.options;
    const { graph } = committer.executionPlan;
    const { feeds } = graph.stages[stage];
    const outputEdges = graph.edges.filter(({ from }) => from === stage);
    if (feeds !== undefined) return callCoordinator.subtaskGroups.get(feeds)?.isSealed === true;
    return outputEdges.length > 0 && outputEdges.every(({ to }) => this.isStageSkipped(to));
  }

  private raceInterruption<T>(operation: T | Promise<T>): Promise<T> {
    return Promise.race([this.options.interruption.promise, operation]);
  }
}
