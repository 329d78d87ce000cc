/** Tracks one worker's assigned subtasks and throughput, and computes its target queue depth. */
import { Queue } from '../base/queue.ts';
import type { Assignment } from '../plan/subtask.ts';

export interface Subtask extends Assignment {
  /** Worker crashes while this subtask was assigned. It fails for them only after a crash with no other subtask. */
  crashCount: number;
}

export interface ThreadQueue {
  outstanding: Map<number, Subtask>;
  assignedCount: number;
  startedCount: number;
}

/** The time constant of the exponentially decaying `throughput`. */
const THROUGHPUT_WINDOW_MS = 20;
const MAX_EXTRA_DEPTH = 8192;

export class WorkerQueue {
  readonly threads: ThreadQueue[];
  /** With the round-robin policy, the subtasks reserved for this worker and not yet sent to it. */
  readonly roundRobinBacklog = new Queue<Subtask>();
  outstandingCount = 0;
  /** Whether the worker runs only subtasks that are suspected of causing a crash. */
  isQuarantined = false;
  private throughput = 0;
  private throughputUpdatedAtMs = 0;
  private busyMs = 0;
  private finishedCount = 0;

  constructor(
    readonly id: number,
    threadCount: number,
  ) {
    this.threads = Array.from({ length: threadCount }, () => ({
      outstanding: new Map(),
      assignedCount: 0,
      startedCount: 0,
    }));
  }

  /** The total number of subtasks ever assigned to the worker. */
  get assignedCount(): number {
    return this.threads.reduce((sum, { assignedCount }) => sum + assignedCount, 0);
  }

  get unstartedCount(): number {
    return this.threads.reduce((sum, { assignedCount, startedCount }) => sum + assignedCount - startedCount, 0);
  }

  /** The estimated wait of one more subtask, based on the mean time per finished subtask. */
  get expectedWaitMs(): number {
    return ((this.outstandingCount + 1) * (this.busyMs + 1)) / (this.finishedCount + 1);
  }

  /**
   * Fast subtasks need a deep queue to hide message latency. Slow subtasks get a shallow queue, which balances the load
   * and limits the number of suspected subtasks after a crash.
   */
  getTargetDepth(concurrency: number): number {
    return Math.max(2 * concurrency, this.threads.length) + Math.min(MAX_EXTRA_DEPTH, Math.floor(this.throughput));
  }

  /** Call before `outstandingCount` changes. */
  updateThroughput(nowMs: number, finishedCount: number): void {
    const elapsedMs = Math.max(0, nowMs - this.throughputUpdatedAtMs);
    if (this.outstandingCount > 0) this.busyMs += elapsedMs;
    this.finishedCount += finishedCount;
    this.throughput = this.throughput * Math.exp(-elapsedMs / THROUGHPUT_WINDOW_MS) + finishedCount;
    this.throughputUpdatedAtMs = nowMs;
  }

  /** Assigns `subtask` to the thread with the fewest outstanding subtasks, and returns that thread's index. */
  assignToThread(subtask: Subtask): number {
    let leastLoaded = 0;
    for (let i = 1; i < this.threads.length; i++)
      if (this.threads[i].outstanding.size < this.threads[leastLoaded].outstanding.size) leastLoaded = i;
    this.threads[leastLoaded].outstanding.set(subtask.id, subtask);
    this.threads[leastLoaded].assignedCount++;
    this.outstandingCount++;
    return leastLoaded;
  }
}
