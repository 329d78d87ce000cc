/** One attempt at a failover region: starts its tasks, sends their events to `StageScheduler`, runs its commands. */

import { createDeferred, type Deferred } from '../../base/async/deferred.ts';
import { waitWithTimeout } from '../../base/async/timer.ts';
import { isInternalError, type MillraceError } from '../../base/errors/errors.ts';
import type { SpoolFile } from '../../exchange/spool-writer.ts';
import { createRandomId } from '../../files/temp-directory.ts';
import type { Checkpoint } from '../../plan/checkpoint.ts';
import { describeStage, EXTERNAL_SLOT, type Slot } from '../../plan/graph.ts';
import type { ResultChunk } from '../../plan/job.ts';
import { EPOCHS_PER_EXECUTION } from '../../plan/limits.ts';
import type { SubtaskServices } from '../../plan/subtask.ts';
import type { DeploymentDescriptor, ExecutionPlan, RunSpec, TaskCommitMessage } from '../../protocol/rpc.ts';
import { needsSockets } from '../../protocol/wiring.ts';
import type { FailoverRegion } from '../../scheduler/failover-regions.ts';
import { assignSlots } from '../../scheduler/placement.ts';
import { type StageEvent, StageScheduler } from '../../scheduler/stage-scheduler.ts';
import type { RejectWriter } from '../commit/reject-writer.ts';
import type { SpoolRecord } from '../recovery/spool-record.ts';
import type { RunState } from '../run/run-state.ts';
import type { WorkerHandle } from '../workers/worker-handle.ts';
import type { WorkerPool } from '../workers/worker-pool.ts';
import type { AsyncCallCoordinator } from './async-call-coordinator.ts';

/** The calls that an attempt makes to a stream's checkpoint coordinator. */
export interface CheckpointListener {
  readonly latestCheckpoint: Checkpoint;
  getDescriptorFields(): Pick<DeploymentDescriptor, 'checkpoints' | 'tickets'>;
  getRejectWriter(interval: number): RejectWriter;
  onAttemptStarted(attempt: RegionAttempt): void;
  completeCheckpoint(
    completed: { checkpoint: Checkpoint; commitMessages: TaskCommitMessage[]; isLast: boolean },
    attempt: RegionAttempt,
  ): void;
  waitForPendingCheckpoints(): Promise<void>;
}

export interface RegionAttemptOptions {
  state: RunState;
  spec: RunSpec;
  executionPlan: ExecutionPlan;
  region: FailoverRegion;
  slots: Slot[];
  pool: WorkerPool;
  callCoordinator: AsyncCallCoordinator;
  spool: SpoolRecord | undefined;
  retriesErrors: boolean;
  checkpoints: CheckpointListener | undefined;
}

/** How long `close` waits for tasks and exchanges to stop. */
const STOP_TIMEOUT_MS = 500;

export class RegionAttempt {
  readonly descriptor: DeploymentDescriptor;
  readonly scheduler: StageScheduler;
  /** Keyed by node id. */
  readonly subtaskServices = new Map<number, SubtaskServices>();
  /** The commit messages received so far, keyed by sink node id and task index. */
  private readonly commitMessagesByTask = new Map<string, TaskCommitMessage>();
  /** The spool files that the tasks wrote. Populated when the attempt finishes. */
  readonly spoolFiles: Record<string, SpoolFile> = {};
  readonly rejectWriter: RejectWriter;
  private readonly slots: Slot[];
  private readonly workers: Map<number, WorkerHandle>;
  private readonly outcome = createDeferred<void>();
  private readonly sharedValues = new Map<number, Deferred<unknown[]>>();
  private isStarted = false;
  private isClosed = false;

  constructor(private readonly options: RegionAttemptOptions) {
    const { state, spec, executionPlan, region, slots, pool, callCoordinator, spool, checkpoints } = options;
    const { graph } = executionPlan;
    const placement = assignSlots(graph, region.tasks, slots);
    const maxTaskCount = Math.max(...region.stages.map((stage) => graph.stages[stage].tasks));
    this.scheduler = new StageScheduler(graph, checkpoints?.latestCheckpoint, region.tasks);
    this.slots = [...new Set(placement.flat())].filter((slot) => slot !== EXTERNAL_SLOT);
    this.workers = new Map(this.slots.map(({ worker }) => [worker, pool.workers[worker]]));
    this.rejectWriter = region.isSingleTask
      ? state.rejects.createStagingWriter(region.tasks[0].task)
      : state.rejects.directWriter;
    // Reset the count: rejects after the last checkpoint were removed from the file, and the replay reproduces them.
    if (checkpoints || executionPlan.isUnbounded) state.metrics.rejectCount = state.rejects.rejectCount;
    this.descriptor = {
      ...executionPlan,
      id: createRandomId(),
      attempt: state.metrics.beginAttempt(region.tasks),
      epoch: callCoordinator.allocateEpochs(EPOCHS_PER_EXECUTION),
      spec,
      placement,
      spooledEdges: spool?.getSpoolWirings(region) ?? {},
      stateMemoryRatio: region.isSingleTask
        ? 1
        : Math.min(1, (slots.length * spec.slotsPerWorker) / spec.budget.threadCount / maxTaskCount),
      retriesErrors: options.retriesErrors,
      bufferMemoryRatio: region.isSingleTask ? 1 / spec.budget.threadCount : 1,
      firstSplits: placement.map((stageSlots, stage) =>
        stageSlots.map((slot) => (slot === EXTERNAL_SLOT ? undefined : this.scheduler.claimSplit(stage))),
      ),
      ...checkpoints?.getDescriptorFields(),
    };
    for (const { feeds, tasks } of region.stages.map((stage) => graph.stages[stage])) {
      const group = callCoordinator.subtaskGroups.get(feeds ?? -1);
      if (group) this.subtaskServices.set(feeds as number, group.beginAttempt(tasks));
    }
  }

  get executors() {
    return this.slots.map((slot) => this.getExecutor(slot));
  }

  getRejectWriter(interval: number): RejectWriter {
    return this.options.checkpoints?.getRejectWriter(interval) ?? this.rejectWriter;
  }

  deliverResults(chunk: ResultChunk, interval: number): Promise<void> {
    const { checkpoints, state } = this.options;
    return checkpoints ? state.streamResults.deliverResults(chunk, interval) : state.resultGuard.deliverResults(chunk);
  }

  get commitMessages(): TaskCommitMessage[] {
    return [...this.commitMessagesByTask.values()];
  }

  /** Resolves once every task has finished. */
  run(): Promise<void> {
    this.start().catch(this.outcome.reject);
    return this.outcome.promise;
  }

  /** Returns whether losing `worker` would prevent the attempt from finishing. */
  requiresWorker(worker: number): boolean {
    const { placement, graph, spooledEdges } = this.descriptor;
    const isStageRequired = (stage: number) =>
      !this.scheduler.isFinished(stage) ||
      graph.edges.some(({ id, from, to }) => from === stage && (spooledEdges[id] || !this.scheduler.isFinished(to)));
    if (!this.isStarted || this.descriptor.checkpoints) return this.workers.has(worker);
    return placement.some((slots, stage) => slots.some((slot) => slot.worker === worker) && isStageRequired(stage));
  }

  abort(error: unknown): void {
    this.outcome.reject(error);
  }

  private async start(): Promise<void> {
    const { descriptor } = this;
    const token = needsSockets(descriptor) ? crypto.randomUUID() : undefined;
    const origins: (string | undefined)[] = [];
    const openExchange = async ({ rpc, id, host }: WorkerHandle) => {
      origins[id] = await rpc.call(
        'openExchange',
        descriptor,
        id,
        token ? { token, address: host.address } : undefined,
      );
    };
    await Promise.all([
      ...[...this.workers.values()].map(openExchange),
      ...this.slots.map((slot) => this.getExecutor(slot).call('setUpTasks', descriptor, slot)),
    ]);
    if (this.isClosed) return;
    this.isStarted = true;
    for (const { stage, task } of this.options.region.tasks) {
      const { worker, thread } = descriptor.placement[stage][task];
      const { name } = this.options.pool.workers[worker];
      this.options.state.metrics.recordTaskStart({ stage, task, attempt: descriptor.attempt, worker: name, thread });
    }
    for (const { rpc } of this.workers.values()) rpc.send('connectExchange', descriptor.id, origins);
    for (const slot of this.slots) this.getExecutor(slot).send('startTasks', descriptor.id);
    this.options.checkpoints?.onAttemptStarted(this);
  }

  handleEvent(event: StageEvent): void {
    if (event.type === 'finished') {
      this.addCommitMessages(event.commitMessages);
      this.options.state.metrics.recordTaskFinish(event.task);
      this.options.callCoordinator.subtaskGroups
        .get(this.descriptor.graph.stages[event.task.stage].reads ?? -1)
        ?.abandonResults();
    }
    for (const command of this.isClosed ? [] : this.scheduler.handleEvent(event)) {
      if (command.type === 'commit') this.finishOutput().then(this.outcome.resolve, this.outcome.reject);
      else if (command.type === 'share') this.publishSharedValues(command.nodeId, command.values);
      else if (command.type === 'saveCheckpoint') this.options.checkpoints?.completeCheckpoint(command, this);
      else for (const executor of this.executors) executor.send('injectBarrier', this.descriptor.id, command.id);
    }
  }

  getSharedValues(nodeId: number): Deferred<unknown[]> {
    const sharedValues = this.sharedValues.getOrInsertComputed(nodeId, () => createDeferred());
    const storedValues = this.options.spool?.progress.shares[nodeId];
    if (storedValues) sharedValues.resolve(storedValues);
    return sharedValues;
  }

  /** Fails the attempt. Prefixes `stage` to internal error messages that start with "the field" or "a record". */
  handleTaskFailure(stage: number, error: unknown): void {
    if (isInternalError(error) && /^(the field|a record) /.test((error as MillraceError).message)) {
      (error as MillraceError).message =
        `In stage ${describeStage(this.descriptor.graph.stages[stage])}, ${(error as Error).message}`;
    }
    this.outcome.reject(error);
  }

  /** Stops the remaining tasks, and collects final metrics from the workers that respond within `STOP_TIMEOUT_MS`. */
  async close(): Promise<void> {
    const { metrics } = this.options.state;
    const { id } = this.descriptor;
    this.isClosed = true;
    metrics.recordTasksStopped(this.options.region.tasks);
    const responses = [
      ...this.slots.map(async (slot) => {
        const { reports, commitMessages } = await this.getExecutor(slot).call('stopTasks', id);
        metrics.applyTaskReports(reports);
        this.addCommitMessages(commitMessages);
      }),
      ...[...this.workers.values()].map(async ({ rpc }) => {
        const stats = await rpc.call('closeExchange', id);
        if (stats) metrics.addExchangeStats(stats);
      }),
    ];
    await waitWithTimeout(Promise.allSettled(responses), STOP_TIMEOUT_MS);
  }

  /** Publishes `values`. With a spool, also stores them so that tasks in later regions use the same values. */
  private publishSharedValues(nodeId: number, values: unknown[]): void {
    const { spool, region } = this.options;
    if (spool && region.stages.length < this.descriptor.graph.stages.length) spool.progress.shares[nodeId] ??= values;
    this.getSharedValues(nodeId).resolve(values);
  }

  private async finishOutput(): Promise<void> {
    await this.options.checkpoints?.waitForPendingCheckpoints();
    const { id, spooledEdges, placement, graph } = this.descriptor;
    const writerSlots = graph.edges.flatMap((edge) => (spooledEdges[edge.id] ? placement[edge.from] : []));
    for (const [worker, { rpc }] of this.workers)
      if (writerSlots.some((slot) => slot.worker === worker))
        Object.assign(this.spoolFiles, await rpc.call('finishSpool', id));
  }

  private addCommitMessages(commitMessages: TaskCommitMessage[]): void {
    for (const commitMessage of commitMessages)
      this.commitMessagesByTask.set(`${commitMessage.nodeId} ${commitMessage.task}`, commitMessage);
  }

  private getExecutor({ worker, thread }: Slot) {
    return (this.workers.get(worker) as WorkerHandle).getExecutor(thread);
  }
}
