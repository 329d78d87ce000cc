/**
 * Assigns one operator's subtasks to workers, as a pure state machine with no clock, timer or I/O. An assigned subtask
 * either finishes or is requeued. Only a report with its current epoch is accepted, so it finishes exactly once.
 */
import { Queue } from '../base/queue.ts';
import type { Settings } from '../base/settings/settings.ts';
import type { Slot } from '../plan/graph.ts';
import { type CallPolicy, KEY_LOOKAHEAD } from '../plan/limits.ts';
import type { Assignment, RunnerReport, SubtaskInput, SubtaskOutcome } from '../plan/subtask.ts';
import { type Subtask, WorkerQueue } from './worker-queue.ts';

/** Why a worker exited. `unresponsiveSubtaskId` is set if it was killed because that subtask ignored its timeout. */
export interface WorkerFailure {
  unresponsiveSubtaskId?: number;
  /** The worker died of an unhandled error, which may come from a subtask that had already finished. */
  mayBeUnrelated?: boolean;
  /** The worker will not be replaced. */
  isPermanent?: boolean;
}

export interface SubtaskFailure {
  subtask: Subtask;
  cause: 'crashes' | 'lost' | 'unresponsive';
}

/** Subtasks suspected of a crash are rerun in at most this many groups. A group that crashes is split again. */
const MAX_SUSPECT_GROUPS = 64;
/** The fraction of workers that may be quarantined to run suspected subtasks. At least one worker is allowed. */
const QUARANTINE_FRACTION = 1 / 4;
/** Bounds a worker's queue when the operator has no concurrency limit. */
const MAX_CONCURRENCY = 4096;

export class SubtaskScheduler {
  /** Subtasks that have been added and have not finished. */
  size = 0;
  private workerQueues: WorkerQueue[] = [];
  private drainingQueues: WorkerQueue[] = [];
  private readonly ready = new Queue<Subtask>();
  private readonly suspectGroups = new Queue<Subtask[]>();
  /**
   * Subtasks that were the only one on a worker when it died. A leaked timer of an earlier subtask could still be the
   * cause, so each is rerun as the first subtask on the replacement worker.
   */
  private readonly soleSuspects = new Queue<Subtask>();
  private delayed: { subtask: Subtask; dueMs: number }[] = [];
  private roundRobinIndex = 0;
  private batches = new Map<WorkerQueue, Assignment[][]>();

  constructor(
    private readonly policy: CallPolicy,
    private readonly settings: Settings,
    private readonly allocateEpoch: () => number,
  ) {}

  get delayedCount(): number {
    return this.delayed.length;
  }

  /** The time at which the next delayed retry is due for `dispatchSubtasks`. */
  get nextDueMs(): number | undefined {
    return this.delayed[0]?.dueMs;
  }

  addSubtask(id: number, input: SubtaskInput): void {
    this.ready.push({ id, input, attempt: 1, epoch: 0, crashCount: 0 });
    this.size++;
  }

  addWorker(worker: number, threadCount: number): void {
    this.workerQueues.push(new WorkerQueue(worker, threadCount));
  }

  /** Stops assigning subtasks to `worker`. Its outstanding subtasks stay assigned until `removeWorker`. */
  drainWorker(worker: number): void {
    const workerQueue = this.workerQueues.find(({ id }) => id === worker);
    if (!workerQueue) return;
    this.workerQueues = this.workerQueues.filter((candidate) => candidate !== workerQueue);
    this.drainingQueues.push(workerQueue);
    while (workerQueue.roundRobinBacklog.length > 0) this.ready.push(workerQueue.roundRobinBacklog.shift() as Subtask);
  }

  hasOutstandingSubtasks(worker: number): boolean {
    return (this.findWorkerQueue(worker)?.outstandingCount ?? 0) > 0;
  }

  /** Returns the slot that subtask `id` is assigned to, if any. */
  findSlot(id: number): Slot | undefined {
    for (const { id: worker, threads } of [...this.workerQueues, ...this.drainingQueues]) {
      const thread = threads.findIndex(({ outstanding }) => outstanding.has(id));
      if (thread >= 0) return { worker, thread };
    }
    return undefined;
  }

  /** Removes and returns subtask `id` if it is queued in the scheduler and not assigned to a worker. */
  withdrawSubtask(id: number): Subtask | undefined {
    const isMatch = (subtask: Subtask) => subtask.id === id;
    let found = this.delayed.find(({ subtask }) => isMatch(subtask))?.subtask;
    if (found) this.delayed = this.delayed.filter(({ subtask }) => !isMatch(subtask));
    for (const queue of [
      this.ready,
      this.soleSuspects,
      ...this.workerQueues.map(({ roundRobinBacklog }) => roundRobinBacklog),
    ])
      found ??= queue.remove(isMatch);
    const group = this.suspectGroups.remove((suspects) => suspects.some(isMatch));
    if (group && group.length > 1) this.suspectGroups.push(group.filter((suspect) => !isMatch(suspect)));
    found ??= group?.find(isMatch);
    if (found) this.size--;
    return found;
  }

  /** Returns the final outcomes with their subtasks. Calls `onRetry` for each accepted outcome that will be retried. */
  handleReport(
    { worker, thread }: Slot,
    { outcomes, startedCount }: RunnerReport,
    nowMs: number,
    onRetry?: (outcome: SubtaskOutcome) => void,
  ): [Subtask, SubtaskOutcome][] {
    const workerQueue = this.findWorkerQueue(worker);
    if (!workerQueue) return [];
    const threadQueue = workerQueue.threads[thread];
    const finalOutcomes: [Subtask, SubtaskOutcome][] = [];
    threadQueue.startedCount = Math.max(threadQueue.startedCount, startedCount);
    workerQueue.updateThroughput(nowMs, outcomes.length);
    for (const outcome of outcomes) {
      const subtask = threadQueue.outstanding.get(outcome.id);
      if (subtask?.epoch !== outcome.epoch) continue;
      threadQueue.outstanding.delete(outcome.id);
      workerQueue.outstandingCount--;
      if (outcome.failure?.retryInMs === undefined) finalOutcomes.push([subtask, outcome]);
      else {
        onRetry?.(outcome);
        this.scheduleRetry(subtask, nowMs + outcome.failure.retryInMs);
      }
    }
    this.size -= finalOutcomes.length;
    return finalOutcomes;
  }

  /** Requeues the subtasks of the dead `worker`, and returns those that have failed permanently. */
  removeWorker(
    worker: number,
    { unresponsiveSubtaskId, mayBeUnrelated = false, isPermanent = false }: WorkerFailure,
    nowMs: number,
  ): SubtaskFailure[] {
    this.drainWorker(worker);
    const workerQueue = this.findWorkerQueue(worker);
    this.drainingQueues = this.drainingQueues.filter((candidate) => candidate !== workerQueue);
    const failures = workerQueue
      ? this.reclaimSubtasks(workerQueue, { unresponsiveSubtaskId, mayBeUnrelated }, nowMs)
      : [];
    while (isPermanent && this.soleSuspects.length > 0) this.suspectGroups.push([this.soleSuspects.shift() as Subtask]);
    return failures;
  }

  private findWorkerQueue(worker: number): WorkerQueue | undefined {
    return this.workerQueues.find(({ id }) => id === worker) ?? this.drainingQueues.find(({ id }) => id === worker);
  }

  private reclaimSubtasks(
    workerQueue: WorkerQueue,
    { unresponsiveSubtaskId, mayBeUnrelated }: WorkerFailure,
    nowMs: number,
  ): SubtaskFailure[] {
    const lostSubtasks = workerQueue.threads
      .flatMap(({ outstanding }) => [...outstanding.values()])
      .sort((a, b) => a.id - b.id);
    const failures: SubtaskFailure[] = [];
    if (unresponsiveSubtaskId === undefined) for (const subtask of lostSubtasks) subtask.crashCount++;
    const retryOrFail = (subtask: Subtask, cause: SubtaskFailure['cause']) => {
      if (subtask.attempt > this.policy.retries) failures.push({ subtask, cause });
      else this.scheduleRetry(subtask, nowMs + this.policy.retryDelayMs);
    };
    if (unresponsiveSubtaskId !== undefined) {
      for (const subtask of lostSubtasks) {
        if (subtask.id === unresponsiveSubtaskId) retryOrFail(subtask, 'unresponsive');
        else this.ready.push(subtask);
      }
    } else if (!this.settings['task.failover']) for (const subtask of lostSubtasks) retryOrFail(subtask, 'lost');
    else if (lostSubtasks.length !== 1) {
      const groupSize = Math.ceil(lostSubtasks.length / MAX_SUSPECT_GROUPS);
      while (lostSubtasks.length > 0) this.suspectGroups.push(lostSubtasks.splice(0, groupSize));
    } else if (
      lostSubtasks[0].crashCount >= this.settings['task.max-crashes'] &&
      (!mayBeUnrelated || workerQueue.assignedCount === 1)
    ) {
      failures.push({ subtask: lostSubtasks[0], cause: 'crashes' });
    } else this.soleSuspects.push(lostSubtasks[0]);
    this.size -= failures.length;
    return failures;
  }

  dispatchSubtasks(nowMs: number): [Slot, Assignment[]][] {
    const firstPendingIndex = this.delayed.findIndex(({ dueMs }) => dueMs > nowMs);
    for (const { subtask } of this.delayed.splice(0, firstPendingIndex < 0 ? Infinity : firstPendingIndex))
      this.ready.push(subtask);
    for (const workerQueue of this.workerQueues) workerQueue.updateThroughput(nowMs, 0);
    const availableQueues = this.isolateSuspects();
    if (this.settings['task.distribution'] === 'pull') this.servePulls(availableQueues);
    else if (this.settings['task.policy'] === 'worker-load') this.pushByLoad(availableQueues);
    else this.pushRoundRobin(availableQueues);
    const { batches } = this;
    this.batches = new Map();
    return [...batches].flatMap(([{ id: worker }, threads]) =>
      threads.flatMap((batch, thread): [Slot, Assignment[]][] => [[{ worker, thread }, batch]]),
    );
  }

  /** Quarantines workers to run only suspected subtasks, so a crash is attributable. Returns the other workers. */
  private isolateSuspects(): WorkerQueue[] {
    for (const workerQueue of this.workerQueues)
      if (workerQueue.outstandingCount === 0) workerQueue.isQuarantined = false;
    for (const workerQueue of this.soleSuspects.length > 0 ? this.workerQueues : []) {
      const subtask = workerQueue.assignedCount === 0 ? this.soleSuspects.shift() : undefined;
      if (!subtask) continue;
      workerQueue.isQuarantined = true;
      this.assignSubtask(workerQueue, subtask);
    }
    if (this.suspectGroups.length > 0) {
      const availableQueues = this.workerQueues.filter(({ isQuarantined }) => !isQuarantined);
      const maxQuarantined = Math.max(1, Math.floor(this.workerQueues.length * QUARANTINE_FRACTION));
      const additionalCount =
        Math.min(this.suspectGroups.length, maxQuarantined) - (this.workerQueues.length - availableQueues.length);
      if (additionalCount > 0)
        for (const workerQueue of availableQueues
          .sort((a, b) => a.outstandingCount - b.outstandingCount)
          .slice(0, additionalCount))
          workerQueue.isQuarantined = true;
    }
    for (const workerQueue of this.workerQueues) {
      if (workerQueue.isQuarantined && workerQueue.outstandingCount === 0)
        for (const subtask of this.suspectGroups.shift() ?? []) this.assignSubtask(workerQueue, subtask);
    }
    return this.workerQueues.filter(({ isQuarantined }) => !isQuarantined);
  }

  private servePulls(workerQueues: WorkerQueue[]): void {
    const pullSize = this.settings['task.pull-size'];
    const canPull = (workerQueue: WorkerQueue) =>
      workerQueue.unstartedCount + pullSize <= this.settings['task.queue-capacity'];
    for (
      let pullingQueues = workerQueues.filter(canPull);
      pullingQueues.length > 0 && this.ready.length > 0;
      pullingQueues = pullingQueues.filter(canPull)
    ) {
      for (const workerQueue of pullingQueues.sort((a, b) => a.outstandingCount - b.outstandingCount)) {
        for (let i = 0; i < pullSize && this.ready.length > 0; i++)
          this.assignSubtask(workerQueue, this.ready.shift() as Subtask);
      }
    }
  }

  private pushByLoad(workerQueues: WorkerQueue[]): void {
    const availableQueues = workerQueues.filter((workerQueue) => this.hasCapacity(workerQueue));
    while (availableQueues.length > 0 && this.ready.length > 0) {
      const workerQueue = availableQueues.reduce((best, candidate) =>
        candidate.expectedWaitMs < best.expectedWaitMs ? candidate : best,
      );
      this.assignSubtask(workerQueue, this.ready.shift() as Subtask);
      if (!this.hasCapacity(workerQueue)) availableQueues.splice(availableQueues.indexOf(workerQueue), 1);
    }
  }

  private pushRoundRobin(workerQueues: WorkerQueue[]): void {
    while (this.ready.length > 0 && this.workerQueues.length > 0)
      this.workerQueues[this.roundRobinIndex++ % this.workerQueues.length].roundRobinBacklog.push(
        this.ready.shift() as Subtask,
      );
    for (const workerQueue of workerQueues)
      while (workerQueue.roundRobinBacklog.length > 0 && this.hasCapacity(workerQueue))
        this.assignSubtask(workerQueue, workerQueue.roundRobinBacklog.shift() as Subtask);
  }

  private hasCapacity(workerQueue: WorkerQueue): boolean {
    const { perWorker, global, keyLimit, keyIntervalMs } = this.policy;
    const concurrency = Math.min(perWorker, Math.ceil(global / this.workerQueues.length), MAX_CONCURRENCY);
    return (
      workerQueue.outstandingCount <
      workerQueue.getTargetDepth(concurrency) + (keyLimit < Infinity || keyIntervalMs > 0 ? KEY_LOOKAHEAD : 0)
    );
  }

  private assignSubtask(workerQueue: WorkerQueue, subtask: Subtask): void {
    subtask.epoch = this.allocateEpoch();
    const thread = workerQueue.assignToThread(subtask);
    const threads = this.batches.get(workerQueue) ?? [];
    const { id, attempt, epoch, input } = subtask;
    threads[thread] ??= [];
    threads[thread].push({ id, attempt, epoch, input });
    this.batches.set(workerQueue, threads);
  }

  private scheduleRetry(subtask: Subtask, dueMs: number): void {
    subtask.attempt++;
    this.delayed.splice(this.delayed.findLastIndex((candidate) => candidate.dueMs <= dueMs) + 1, 0, { subtask, dueMs });
  }
}
