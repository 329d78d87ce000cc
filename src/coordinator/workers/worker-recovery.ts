/**
 * Adds and replaces workers as the cluster changes while stages run. A lost worker's permits and subtasks are
 * reassigned only after the worker is confirmed dead.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { getErrorMessage, MillraceError } from '../../base/errors/errors.ts';
import { formatDuration } from '../../base/settings/units.ts';
import type { ExecutionPlan, RunSpec, UnresponsiveCall } from '../../protocol/rpc.ts';
import type { AsyncCallCoordinator } from '../execution/async-call-coordinator.ts';
import type { RunRequest } from '../request.ts';
import type { WorkerPool } from './worker-pool.ts';

/** The worker loss that ended an attempt. Exempt from the limit if the worker drained or a subtask may be the cause. */
export interface WorkerFailure {
  error: unknown;
  isExemptFromFailureLimit: boolean;
}

export interface WorkerRecoveryOptions {
  request: RunRequest;
  spec: RunSpec;
  executionPlan: ExecutionPlan;
  pool: WorkerPool;
  callCoordinator: AsyncCallCoordinator;
  /** Aborts the attempts that require `worker`. Returns whether there were any. */
  abortAttempts(worker: number, workerFailure: WorkerFailure): boolean;
  onChange(): void;
  onInternalError(error: unknown): void;
}

/** The delay before a dead worker's permits are reissued, so that remote services can detect its closed sockets. */
const REISSUE_MARGIN_MS = 100;

export class WorkerRecovery {
  /** Workers that are being replaced or are joining, and accept no tasks yet. */
  private readonly pendingWorkers = new Map<number, 'terminating' | 'starting'>();
  private idleLossCount = 0;

  constructor(private readonly options: WorkerRecoveryOptions) {}

  /** True if no pending worker is about to become ready. */
  get isStable(): boolean {
    return this.pendingWorkers.keys().every((worker) => !this.options.pool.hasHost(worker));
  }

  isReady(worker: number): boolean {
    return !this.pendingWorkers.has(worker);
  }

  addNewHosts(): void {
    for (const worker of this.options.pool.addNewHosts()) void this.addWorker(worker);
  }

  /** `unresponsiveCall` is set if the worker is being killed deliberately because of that call. */
  onWorkerLost(worker: number, error: unknown, unresponsiveCall?: UnresponsiveCall): void {
    const { request, spec, pool, callCoordinator, abortAttempts, onInternalError } = this.options;
    const { isDraining, isLost } = pool.workers[worker];
    const phase = this.pendingWorkers.get(worker);
    if (phase === 'terminating' || (phase && !isLost)) return;
    if (phase && !request.serverRun && this.options.executionPlan.plannerContext.mode !== 'checkpointed') {
      // The worker died during startup, so a replacement would probably fail too.
      onInternalError(error);
      return;
    }
    const hadSubtasks = callCoordinator.hasOutstandingSubtasks(worker);
    const isExemptFromFailureLimit =
      isDraining || (hadSubtasks && (unresponsiveCall !== undefined || spec.settings['task.failover']));
    if (abortAttempts(worker, { error, isExemptFromFailureLimit })) {
      if (!unresponsiveCall && !isDraining)
        for (const group of callCoordinator.subtaskGroups.values()) group.suspendDispatch();
    } else if (!hadSubtasks && pool.hasHost(worker)) {
      if (++this.idleLossCount >= spec.settings['task.max-crashes'] * pool.workers.length) onInternalError(error);
    }
    const successor = pool.hasHost(worker) ? 'a new worker' : 'the other workers';
    request.onNotice?.(`${getErrorMessage(error)} Its work is reassigned to ${successor}.`);
    this.replaceWorker(worker, error, unresponsiveCall).catch(onInternalError);
  }

  onUnresponsiveCall(worker: number, unresponsiveCall: UnresponsiveCall): void {
    const { request, executionPlan, callCoordinator, onInternalError } = this.options;
    const { name, timeoutMs } = executionPlan.policies[unresponsiveCall.nodeId];
    const reason = timeoutMs < Infinity ? `timed out after ${formatDuration(timeoutMs)}` : 'was stopped';
    const message = `A call of ${name} on ${unresponsiveCall.description} ${reason}, and ignored its signal.`;
    const hint =
      'Pass ctx.signal to the operations that the call awaits. Or use subtasks in a job file, which can kill such a call and continue.';
    const error = new MillraceError('TIMEOUT', message, { hint });
    if (request.cluster.isInThread || !callCoordinator.subtaskGroups.has(unresponsiveCall.nodeId))
      onInternalError(error);
    else this.onWorkerLost(worker, error, unresponsiveCall.isConfirmed ? unresponsiveCall : undefined);
  }

  private async replaceWorker(
    worker: number,
    cause: unknown,
    unresponsiveCall: UnresponsiveCall | undefined,
  ): Promise<void> {
    const { pool, callCoordinator, onChange } = this.options;
    const { isDraining } = pool.workers[worker];
    this.pendingWorkers.set(worker, 'terminating');
    callCoordinator.drainWorker(worker);
    await pool.workers[worker].kill();
    await sleep(REISSUE_MARGIN_MS);
    if (pool.isClosed) return;
    const isReplaced = pool.hasHost(worker);
    callCoordinator.handleWorkerLoss(worker, { cause, unresponsiveCall, wasDrained: isDraining, isReplaced });
    if (isReplaced) {
      pool.replaceWorker(worker);
      return this.addWorker(worker);
    }
    this.pendingWorkers.delete(worker);
    onChange();
  }

  private async addWorker(worker: number): Promise<void> {
    const { pool, callCoordinator, onChange, onInternalError } = this.options;
    const handle = pool.workers[worker];
    this.pendingWorkers.set(worker, 'starting');
    try {
      await callCoordinator.addWorker(worker);
      if (!handle.isLost) this.pendingWorkers.delete(worker);
      onChange();
    } catch (error) {
      if (!handle.isLost) onInternalError(error);
    }
  }
}
