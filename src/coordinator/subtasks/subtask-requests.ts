/** Handles user requests to stop or rerun individual subtasks of one operator during a run. */
import { ensureCapacity } from '../../base/memory.ts';
import type { Slot } from '../../plan/graph.ts';
import type { RejectedRecord } from '../../plan/limits.ts';
import type { SubtaskResult } from '../../plan/subtask.ts';
import type { SubtaskScheduler } from '../../scheduler/subtask-scheduler.ts';
import type { Subtask } from '../../scheduler/worker-queue.ts';
import type { Journal } from '../../store/journal.ts';
import type { SubtaskBacklog } from './subtask-backlog.ts';

export type FailedSubtask = Pick<Subtask, 'id' | 'attempt' | 'input'>;

export interface SubtaskRequestsOptions {
  scheduler: SubtaskScheduler;
  journal: Journal;
  backlog: SubtaskBacklog;
  stopSubtask(slot: Slot, id: number): void;
  /** Removes `rejects` from the run's rejects file. */
  removeRejects(rejects: AsyncIterable<RejectedRecord>): Promise<void>;
  /** Called when `subtask` is stopped while not assigned to a worker. */
  onStopped(subtask: FailedSubtask): void;
  onChange(): void;
  onInternalError(error: unknown): void;
}

export class SubtaskRequests {
  /** The ids of subtasks whose worker has been sent a stop request. */
  private readonly stoppingIds = new Set<number>();
  private pendingRerunWrites = 0;
  /** By subtask id: 1 + the journal position of the reject delivered to the reading stage, or 0 if none. */
  private rejectPositions: Int32Array = new Int32Array(0);
  /** Journal positions of rejects that are still in the rejects file although their subtasks were requeued. */
  private stalePositions: number[] = [];

  constructor(private readonly options: SubtaskRequestsOptions) {}

  get isWriting(): boolean {
    return this.pendingRerunWrites > 0;
  }

  get hasStaleRejects(): boolean {
    return this.stalePositions.length > 0;
  }

  isStopping(id: number): boolean {
    return this.stoppingIds.has(id);
  }

  /** Requeues the rejected subtasks `ids` for normal scheduling. Requires `SubtaskGroup.isOpen`. */
  async rerunSubtasks(ids: number[]): Promise<void> {
    const { backlog, onChange, onInternalError } = this.options;
    this.pendingRerunWrites++;
    await backlog.requeueSubtasks(ids).catch((error) => {
      onInternalError(error);
      throw error;
    });
    for (const id of ids.filter((subtaskId) => this.rejectPositions[subtaskId] > 0)) {
      this.stalePositions.push(this.rejectPositions[id] - 1);
      this.rejectPositions[id] = 0;
    }
    this.pendingRerunWrites--;
    onChange();
  }

  /** Fails a subtask that has not finished, with no retry. */
  async stop(id: number): Promise<void> {
    const { scheduler, backlog, journal, stopSubtask, onStopped } = this.options;
    const slot = scheduler.findSlot(id);
    if (slot) {
      this.stoppingIds.add(id);
      return stopSubtask(slot, id);
    }
    if (backlog.claimSubtask(id)) onStopped({ id, attempt: 1, input: await journal.readEntry('inputs', id) });
    else this.withdrawSubtask(id);
  }

  /** Withdraws subtasks in `stoppingIds` that have been requeued for a retry or after a worker loss. */
  resolvePendingStops(): void {
    for (const id of this.stoppingIds) {
      if (this.options.scheduler.findSlot(id)) continue;
      this.stoppingIds.delete(id);
      this.withdrawSubtask(id);
    }
  }

  /** Records the rejects among the `results` delivered to the reading stage, which start at journal `position`. */
  trackReadRejects(results: SubtaskResult[], position: number): void {
    for (let i = 0; i < results.length; i++) {
      const { id, reject } = results[i];
      if (!reject) continue;
      this.rejectPositions = ensureCapacity(this.rejectPositions, id + 1);
      this.rejectPositions[id] = position + i + 1;
    }
  }

  /** Called when the reading stage restarts, which removes all of its lines from the rejects file. */
  clearReadRejects(): void {
    this.rejectPositions = new Int32Array(0);
    this.stalePositions = [];
  }

  /** Call only while the reading stage waits for results: it has then reported every reject that it received. */
  removeStaleRejects(): Promise<void> {
    return this.options.removeRejects(this.readRejects(this.stalePositions.splice(0).sort((a, b) => a - b)));
  }

  private async *readRejects(positions: number[]): AsyncGenerator<RejectedRecord> {
    let [pageStart, results]: [number, SubtaskResult[]] = [0, []];
    for (const rejectPosition of positions) {
      if (rejectPosition >= pageStart + results.length) {
        const { position, page } = await this.options.journal.findPage('results', rejectPosition);
        [pageStart, results] = [position, page.decodeRows()];
      }
      yield results[rejectPosition - pageStart].reject as RejectedRecord;
    }
  }

  private withdrawSubtask(id: number): void {
    const subtask = this.options.scheduler.withdrawSubtask(id);
    if (subtask) this.options.onStopped(subtask);
  }
}
