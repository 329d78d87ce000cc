/** Owns a run's per-operator permit allocators and subtask groups, and routes their messages to and from executors. */

import { systemClock } from '../../base/async/clock.ts';
import { isMillraceError } from '../../base/errors/errors.ts';
import { PageEncoder } from '../../page/page-encoder.ts';
import { serializeList } from '../../page/serialized-list.ts';
import type { Slot } from '../../plan/graph.ts';
import type { LimiterMessage } from '../../plan/limits.ts';
import type { ExecutionPlan, RunSpec, UnresponsiveCall } from '../../protocol/rpc.ts';
import { PermitAllocator } from '../../scheduler/permit-allocator.ts';
import { SubtaskScheduler } from '../../scheduler/subtask-scheduler.ts';
import type { RejectStore } from '../commit/reject-store.ts';
import type { RunRecord } from '../run/run-record.ts';
import { SubtaskGroup } from '../subtasks/subtask-group.ts';
import type { WorkerPool } from '../workers/worker-pool.ts';

export interface AsyncCallCoordinatorOptions {
  spec: RunSpec;
  executionPlan: ExecutionPlan;
  pool: WorkerPool;
  record: RunRecord;
  rejects: RejectStore;
  onInternalError(error: unknown): void;
}

interface WorkerTermination {
  cause: unknown;
  unresponsiveCall: UnresponsiveCall | undefined;
  /** The worker shut down gracefully, so the loss does not count as a crash of any subtask. */
  wasDrained: boolean;
  isReplaced: boolean;
}

const TICK_INTERVAL_MS = 100;
/** Sentinel for `unresponsiveSubtaskId`: no subtask of this group caused the worker loss. */
const NO_SUBTASK = -1;

export class AsyncCallCoordinator {
  readonly subtaskGroups = new Map<number, SubtaskGroup>();
  private readonly allocators = new Map<number, PermitAllocator>();
  private timer: NodeJS.Timeout | undefined;
  private isDispatchScheduled = false;

  constructor(private readonly options: AsyncCallCoordinatorOptions) {
    const { spec, executionPlan, pool, record, rejects, onInternalError } = options;
    for (const [nodeId, policy] of Object.entries(executionPlan.policies))
      this.allocators.set(
        Number(nodeId),
        new PermitAllocator(policy, record.isContinued ? systemClock.getTimeMs() : undefined),
      );
    for (const nodeId of executionPlan.graph.stages.flatMap(({ feeds }) => feeds ?? [])) {
      const policy = executionPlan.policies[nodeId];
      const readerStage = executionPlan.graph.stages.findIndex(({ reads }) => reads === nodeId);
      const encoder = new PageEncoder();
      const group = new SubtaskGroup({
        policy,
        scheduler: new SubtaskScheduler(policy, spec.settings, record.allocateEpochs),
        journal: record.getJournal(nodeId),
        assignSubtasks: (slot, assignments) =>
          pool.getExecutor(slot).send('assignSubtasks', nodeId, serializeList(assignments, encoder)),
        stopSubtask: (slot, id) => pool.getExecutor(slot).send('stopSubtask', nodeId, id),
        removeRejects: (staleRejects) => rejects.removeRejects(readerStage, staleRejects),
        stopRunners: () => {
          for (const slot of pool.workers.flatMap(({ id }) => this.getWorkerSlots(id)))
            pool.getExecutor(slot).send('stopSubtasks', nodeId);
        },
        isDownstreamSealed: () => this.getDownstreamGroups(nodeId).some(({ isSealed }) => isSealed),
        onInternalError,
      });
      this.subtaskGroups.set(nodeId, group);
    }
  }

  get allocateEpochs(): (count?: number) => number {
    return this.options.record.allocateEpochs;
  }

  async open(): Promise<void> {
    if (this.allocators.size === 0) return;
    this.timer = setInterval(() => {
      for (const allocator of this.allocators.values()) allocator.handleTick(systemClock.getTimeMs());
      this.dispatchPermits();
    }, TICK_INTERVAL_MS);
    for (const group of this.subtaskGroups.values()) await group.open();
    for (const [nodeId, group] of this.subtaskGroups) {
      if (group.journal.lengths.reruns === 0) continue;
      for (const downstreamGroup of this.getDownstreamGroups(nodeId)) {
        if (group.hasReruns) await downstreamGroup.unsealInput();
        downstreamGroup.expectInputChanges();
      }
    }
    // Add all workers at once, so that round-robin assignment includes every worker from the first subtask.
    const workerIds = this.options.pool.readyWorkers.map(({ id }) => id);
    await Promise.all(workerIds.map((id) => this.openExecutors(id)));
    const activeWorkerIds = workerIds.filter((id) => !this.options.pool.workers[id].isDraining);
    for (const group of this.subtaskGroups.values()) group.join(activeWorkerIds, this.options.spec.budget.threadCount);
  }

  async addWorker(worker: number): Promise<void> {
    if (this.allocators.size === 0) return;
    await this.openExecutors(worker);
    if (this.options.pool.workers[worker].isDraining) return;
    for (const group of this.subtaskGroups.values()) group.join([worker], this.options.spec.budget.threadCount);
  }

  get hasPermitAllocators(): boolean {
    return this.allocators.size > 0;
  }

  /** Stops assigning subtasks to `worker`, and drops its queued subtasks. */
  drainWorker(worker: number): void {
    for (const group of this.subtaskGroups.values()) group.drainWorker(worker);
    for (const slot of this.getWorkerSlots(worker)) this.options.pool.getExecutor(slot).send('dropQueuedSubtasks');
  }

  countWorkerPermits(worker: number): number {
    return this.allocators.values().reduce((sum, allocator) => sum + allocator.getHeldPermits(worker), 0);
  }

  hasOutstandingSubtasks(worker: number): boolean {
    return this.subtaskGroups.values().some((group) => group.hasOutstandingSubtasks(worker));
  }

  /** Releases the permits and subtasks of `worker`. Call only after the worker is confirmed dead. */
  handleWorkerLoss(worker: number, { cause, unresponsiveCall, wasDrained, isReplaced }: WorkerTermination): void {
    for (const allocator of this.allocators.values()) allocator.removeWorker(worker, systemClock.getTimeMs());
    for (const [nodeId, group] of this.subtaskGroups)
      group.handleWorkerLoss(
        worker,
        {
          unresponsiveSubtaskId:
            unresponsiveCall?.nodeId === nodeId
              ? unresponsiveCall.callId
              : unresponsiveCall || wasDrained
                ? NO_SUBTASK
                : undefined,
          isPermanent: !isReplaced,
          mayBeUnrelated: isMillraceError(cause, 'UNHANDLED_ERROR'),
        },
        cause,
      );
    this.dispatchPermits();
  }

  onLimiterMessage(slot: Slot, nodeId: number, message: LimiterMessage): void {
    // A remote clock is not comparable. Use the local time, a conservative upper bound on each start time.
    if (this.isRemote(slot)) for (const start of message.starts) start[1] = systemClock.getTimeMs();
    this.allocators.get(nodeId)?.receive(slot, message);
    // Batch the responses to messages that arrive in the same tick.
    if (!this.isDispatchScheduled) queueMicrotask(() => this.dispatchPermits());
    this.isDispatchScheduled = true;
  }

  stop(): void {
    clearInterval(this.timer);
    for (const group of this.subtaskGroups.values()) group.stop();
  }

  async close(): Promise<void> {
    for (const group of this.subtaskGroups.values()) await group.flush();
  }

  /** Returns the subtask groups whose input depends on the results of the group at `nodeId`. */
  private getDownstreamGroups(nodeId: number): SubtaskGroup[] {
    const { stages, edges } = this.options.executionPlan.graph;
    const findReaderStages = (journalNodeId: number | undefined) =>
      stages.filter(({ reads }) => journalNodeId !== undefined && reads === journalNodeId);
    const reachableStages = new Set(findReaderStages(nodeId));
    for (const { id, feeds } of reachableStages) {
      for (const { from, to } of edges) if (from === id) reachableStages.add(stages[to]);
      for (const stage of findReaderStages(feeds)) reachableStages.add(stage);
    }
    return [...reachableStages].flatMap(({ feeds }) => this.subtaskGroups.get(feeds ?? -1) ?? []);
  }

  private isRemote({ worker }: Slot): boolean {
    return this.options.pool.workers[worker].host.isRemote === true;
  }

  private getWorkerSlots(worker: number): Slot[] {
    return Array.from({ length: this.options.spec.budget.threadCount }, (_, thread) => ({ worker, thread }));
  }

  private async openExecutors(worker: number): Promise<void> {
    const { pool, spec, executionPlan } = this.options;
    await Promise.all(
      this.getWorkerSlots(worker).map((slot) => pool.getExecutor(slot).call('openCalls', spec, executionPlan, worker)),
    );
  }

  private dispatchPermits(): void {
    this.isDispatchScheduled = false;
    for (const [nodeId, allocator] of this.allocators) {
      for (const [slot, message] of allocator.flushMessages())
        this.options.pool
          .getExecutor(slot)
          .send('updatePermits', nodeId, message, this.isRemote(slot) ? systemClock.getTimeMs() : undefined);
    }
  }
}
