/** The server's `SubtaskHost`: locates the subtasks of a run, and reruns those of a finished run. */

import { forkRun, getSuccessorRunId } from '../../coordinator/recovery/stored-recovery.ts';
import { SubtaskBacklog } from '../../coordinator/subtasks/subtask-backlog.ts';
import type { RunRow } from '../../store/history-store.ts';
import { RunStore, type StoredRun } from '../../store/run-store.ts';
import { createConflictError } from '../conflict.ts';
import type { SessionContext } from '../context.ts';
import type { RetentionCleaner } from '../runs/retention.ts';
import type { RunQueue } from '../runs/run-queue.ts';
import type { RunReader } from '../runs/run-reader.ts';
import type { FailedSubtasks, SubtaskHost, SubtaskSource } from './subtasks.ts';

/** Throws if run `id` has a successor. A second one would repeat subtasks and reuse their idempotency keys. */
export async function assertNoSuccessor({ db, history }: SessionContext, id: string): Promise<void> {
  const store = new RunStore(db);
  const storedRun = await store.findRun(id);
  const successorId = storedRun && getSuccessorRunId(storedRun);
  if (!successorId) return;
  if (await history.findRun(successorId))
    throw createConflictError(
      `The run ${id} was continued in the run ${successorId}.`,
      `Rerun or resume the run ${successorId}.`,
    );
  // The successor's journals were copied, but it has no `history` row, so remove the orphaned records.
  await store.removeRuns([successorId]);
}

export class ServerSubtasks implements SubtaskHost {
  constructor(
    private readonly term: { context: SessionContext; queue: RunQueue; reader: RunReader; retention: RetentionCleaner },
  ) {}

  async getSource(runId: string): Promise<SubtaskSource> {
    const { context, queue, reader } = this.term;
    const { finished_at } = await reader.getRow(runId);
    return {
      db: context.db,
      groups: queue.liveRuns.get(runId)?.groups,
      isFinished: finished_at !== null,
      workerNames: queue.getWorkerNames(runId),
    };
  }

  /**
   * Resumes the run if no failed subtask was rejected. After a reject, later stages may have committed output without
   * that subtask's result, so a new run copies the journals and regenerates the entire output.
   */
  async rerunFinishedRun(runId: string, failed: FailedSubtasks[]): Promise<string> {
    const { context, queue } = this.term;
    const getRow = () => this.getFinishedRow(runId);
    if (failed.every(({ rejectedIds }) => rejectedIds.length === 0)) return (await queue.resumeRun(getRow)).row.id;
    const store = new RunStore(context.db);
    const run = await queue.repeatRun(getRow, async (id) => {
      await forkRun(store, (await store.findRun(runId)) as StoredRun, id);
      for (const { node, rejectedIds } of failed.filter((group) => group.rejectedIds.length > 0)) {
        const journal = store.createJournal(id, node);
        await journal.open();
        await new SubtaskBacklog(journal).requeueSubtasks(rejectedIds);
      }
    });
    return run.row.id;
  }

  private async getFinishedRow(id: string): Promise<RunRow> {
    const row = await this.term.reader.getRow(id);
    if (row.finished_at === null)
      throw createConflictError(
        `The run ${id} has been resumed: its state is ${row.state}, expected a finished run.`,
        'List its subtasks again, and retry.',
      );
    if (row.trigger === 'pipe')
      throw createConflictError(
        `The results of the /pipe run ${id} cannot be delivered: its request has ended.`,
        'Repeat the /pipe request.',
      );
    if (this.term.retention.removingRunIds.has(id))
      throw createConflictError(`The run ${id} is being removed from the history.`, 'Start a new run.');
    await assertNoSuccessor(this.term.context, id);
    return row;
  }
}
