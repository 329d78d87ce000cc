/**
 * Two-phase commit of a run's sinks. Every opened sink is either committed or aborted. A server run persists the
 * write handles and the commit decision first, so that the next coordinator can complete the commit or the abort.
 */

import { waitWithTimeout } from '../../base/async/timer.ts';
import type { ExecutionPlan, RunSpec, TaskCommitMessage } from '../../protocol/rpc.ts';
import type { SinkState } from '../recovery/stored-recovery.ts';
import type { RunRecord } from '../run/run-record.ts';
import type { WorkerPool } from '../workers/worker-pool.ts';

export interface CommitterOptions {
  spec: RunSpec;
  pool: WorkerPool;
  /** Persists the sink state. Undefined if no other coordinator can take over the run. */
  record: RunRecord | undefined;
  cancellation: Promise<never>;
}

const ABORT_TIMEOUT_MS = 5000;

export class PreparedCommitter {
  protected commitMessages: TaskCommitMessage[] = [];
  /** The commit decision may be persisted. `abort` must then leave the sinks for the next coordinator to commit. */
  private isCommitPending = false;

  constructor(
    protected readonly options: CommitterOptions,
    protected state: SinkState,
  ) {}

  /** Commits sinks sequentially, to track which remain after a failure. A new driver repeats a lost driver's commit. */
  async commit(): Promise<void> {
    const { record } = this.options;
    this.isCommitPending = record !== undefined;
    await this.saveState();
    for (const [nodeId, committable] of Object.entries(this.state.prepared ?? {})) {
      await this.commitSink({ [nodeId]: committable });
      delete this.state.tickets[Number(nodeId)];
    }
    this.isCommitPending = false;
  }

  /** Aborts the uncommitted sinks, waiting at most `ABORT_TIMEOUT_MS`. */
  async abort(): Promise<void> {
    const { spec, pool, record } = this.options;
    const { tickets: writeHandles, abortable, prepared } = this.state;
    if (this.isCommitPending) return;
    const commitMessages = this.commitMessages.splice(0);
    this.state = { tickets: {}, abortable };
    if (!abortable.some((nodeId) => nodeId in writeHandles)) return;
    pool.replaceLostDriver();
    const abortPromise = pool.driver.call('abortSinks', spec, writeHandles, commitMessages);
    const savedState = record?.recovery.sinks;
    const clearSavedState = () =>
      !prepared && record?.recovery.sinks === savedState ? record?.saveRecovery({ sinks: undefined }) : undefined;
    await waitWithTimeout(abortPromise.then(clearSavedState), ABORT_TIMEOUT_MS);
  }

  async saveState(): Promise<void> {
    const { record } = this.options;
    if (Object.keys(this.state.tickets).length > 0) await record?.saveRecovery({ sinks: structuredClone(this.state) });
  }

  private async commitSink(committables: Record<number, unknown>): Promise<void> {
    const { spec, pool, record, cancellation } = this.options;
    for (let crashCount = 1; ; crashCount++) {
      const worker = pool.driverWorker;
      try {
        return await worker.getExecutor(0).call('commitSinks', spec, this.state.tickets, committables);
      } catch (error) {
        if (worker.isLost && crashCount >= spec.settings['task.max-crashes']) throw error;
        if (!worker.isLost) {
          await record?.saveRecovery({ sinks: undefined });
          this.isCommitPending = false;
          throw error;
        }
        // The lost worker may be unreachable but still committing.
        await worker.kill();
        if (pool.driverWorker.isLost && record) await Promise.race([cancellation, pool.waitForHost()]);
        pool.replaceLostDriver();
      }
    }
  }
}

export class BatchCommitter extends PreparedCommitter {
  constructor(
    options: CommitterOptions,
    private currentPlan: ExecutionPlan,
  ) {
    super(options, { tickets: { ...currentPlan.tickets }, abortable: currentPlan.abortable });
  }

  get executionPlan(): ExecutionPlan {
    return { ...this.currentPlan, tickets: { ...this.state.tickets } };
  }

  /** A commit message replaces any from an earlier attempt for the same sink and task. */
  addCommitMessages(commitMessages: TaskCommitMessage[]): void {
    const isReplaced = ({ nodeId, task }: TaskCommitMessage) =>
      commitMessages.some((message) => message.nodeId === nodeId && message.task === task);
    this.commitMessages = [...this.commitMessages.filter((message) => !isReplaced(message)), ...commitMessages];
  }

  /** Opens new write handles for each attempt, so that an earlier attempt's output cannot be committed. */
  async reopenSinks(): Promise<void> {
    const { spec, pool } = this.options;
    await this.abort();
    this.state.tickets = await pool.driver.call('openSinks', spec);
    await this.saveState();
  }

  /** Rebuilds the graph if `workerCount` changed and a stage has one task per worker. Returns whether it did. */
  async updateWorkerCount(workerCount: number): Promise<boolean> {
    const { spec, pool } = this.options;
    if (
      workerCount === this.currentPlan.plannerContext.workerCount ||
      !this.currentPlan.graph.stages.some(({ isPerWorker }) => isPerWorker)
    )
      return false;
    const plannerContext = { ...this.currentPlan.plannerContext, workerCount };
    this.currentPlan = {
      ...this.currentPlan,
      plannerContext,
      graph: await pool.driver.call('buildGraph', spec, plannerContext),
    };
    return true;
  }

  async prepare(): Promise<void> {
    const { spec, pool } = this.options;
    this.state.prepared = await pool.driver.call('prepareSinks', spec, this.executionPlan, this.commitMessages);
  }
}
