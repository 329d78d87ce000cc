/**
 * Run-wide state of one `subtasks` operator. Loads a window of the journal's backlog into the scheduler, and appends
 * results to the journal. A subtask is persisted before it starts, and a result before it is read.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { systemClock } from '../../base/async/clock.ts';
import { createDeferred, type Deferred } from '../../base/async/deferred.ts';
import { formatErrorChain, type MillraceError, unpackError } from '../../base/errors/errors.ts';
import { MB } from '../../base/settings/units.ts';
import type { Slot } from '../../plan/graph.ts';
import type { CallPolicy } from '../../plan/limits.ts';
import {
  type Assignment,
  createStoppedError,
  type RunnerReport,
  type SubtaskResult,
  type SubtaskServices,
} from '../../plan/subtask.ts';
import type { SubtaskFailure, SubtaskScheduler, WorkerFailure } from '../../scheduler/subtask-scheduler.ts';
import { type Entries, type Journal, NO_WORKER } from '../../store/journal.ts';
import { SubtaskAttempts } from './subtask-attempts.ts';
import { SubtaskBacklog } from './subtask-backlog.ts';
import { createSubtaskFailedError, createWorkerLossError, isFatalEngineError } from './subtask-errors.ts';
import { SubtaskFeed } from './subtask-feed.ts';
import { type FailedSubtask, SubtaskRequests, type SubtaskRequestsOptions } from './subtask-requests.ts';

export interface SubtaskGroupOptions extends Pick<SubtaskRequestsOptions, 'stopSubtask' | 'removeRejects'> {
  policy: CallPolicy;
  scheduler: SubtaskScheduler;
  journal: Journal;
  assignSubtasks(slot: Slot, assignments: Assignment[]): void;
  /** Signals every runner to stop its subtasks. */
  stopRunners(): void;
  /** Returns whether a downstream subtask group has sealed its input. */
  isDownstreamSealed(): boolean;
  onInternalError(error: unknown): void;
}

/** Limits on the part of the backlog that is held in memory. */
const WINDOW_SUBTASKS = 20_000;
const WINDOW_BYTES = 32 * MB;
/** Backpressure threshold: more unfinished subtasks pause the source, and more unread results pause dispatch. */
const MAX_BACKLOG = 100_000;
/** Results that arrive within this time share a transaction. */
const COMMIT_INTERVAL_MS = 5;
/** How long dispatch stays suspended after a replay, so that a repeated crash can be attributed to the stages. */
const QUIET_PERIOD_MS = 250;

const createEmptyEntries = (): Required<Pick<Entries, 'results' | 'inputs' | 'attempts' | 'failures'>> => ({
  results: [],
  inputs: [],
  attempts: [],
  failures: [],
});

export class SubtaskGroup {
  readonly attempts = new SubtaskAttempts((attempt) => this.uncommittedEntries.attempts.push(attempt));
  readonly requests: SubtaskRequests;
  private readonly backlog: SubtaskBacklog;
  /** True while changed input is matched against the journal. No subtask runs and no result is read until then. */
  private isReconciling = false;
  private hasEnded = false;
  private feed: SubtaskFeed | undefined;
  private isLoading = false;
  private uncommittedEntries = createEmptyEntries();
  private commitPromise: Promise<void> | undefined;
  private readPosition = 0;
  private hasReadAll = false;
  /** Set while dispatch is suspended. `feed` belongs to the attempt that crashed. */
  private suspension: { feed: SubtaskFeed | undefined; endsAtMs?: number } | undefined;
  private failure: { error: unknown } | undefined;
  private feedFailure: { error: unknown } | undefined;
  private isStopped = false;
  private isAbandoned = false;
  private changeSignal: Deferred<void> | undefined;
  private cancelTimer: (() => void) | undefined;

  constructor(private readonly options: SubtaskGroupOptions) {
    this.backlog = new SubtaskBacklog(options.journal);
    this.requests = new SubtaskRequests({
      ...options,
      backlog: this.backlog,
      onStopped: (subtask) => {
        this.recordFailure(subtask, NO_WORKER, createStoppedError());
        this.scheduleCommit();
      },
      onChange: () => this.notifyChange(),
    });
  }

  get journal(): Journal {
    return this.options.journal;
  }

  /** True if a new result would still be read downstream. */
  get isOpen(): boolean {
    return (
      !this.isStopped &&
      !this.isAbandoned &&
      !this.hasEnded &&
      !this.isReconciling &&
      !this.options.isDownstreamSealed()
    );
  }

  get hasReruns(): boolean {
    return this.journal.lengths.reruns > 0 && !this.isDrained;
  }

  private get isDrained(): boolean {
    const { total, finished } = this.counts;
    return finished === total && !this.requests.isWriting;
  }

  get isSealed(): boolean {
    return this.options.journal.lengths.sealed > 0;
  }

  get counts(): { total: number; finished: number } {
    return this.backlog.counts;
  }

  async open(): Promise<void> {
    const { journal } = this.options;
    await journal.open();
    if (journal.lengths.failures > 0) await journal.clearList('failures');
    await this.backlog.open();
  }

  /** Reopens the journal for input, because upstream subtasks are being rerun. */
  unsealInput(): Promise<void> {
    return this.journal.clearList('sealed');
  }

  /** Allows the input to change: upstream subtasks were rerun, so an aggregate may emit different records. */
  expectInputChanges(): void {
    this.isReconciling = !this.isSealed && this.counts.total > 0;
  }

  /** Resets the group for a new attempt: the input stage restarts at record 0, and the reading stage at result 0. */
  beginAttempt(inputTaskCount: number): SubtaskServices {
    const feed = new SubtaskFeed(this.backlog, {
      taskCount: inputTaskCount,
      previousFeed: this.feed,
      allowsChangedInput: this.isReconciling,
    });
    this.feed = feed;
    this.feedFailure = undefined;
    this.readPosition = 0;
    this.requests.clearReadRejects();
    this.hasReadAll = false;
    this.hasEnded = false;
    this.isAbandoned = false;
    this.notifyChange();
    return {
      submitInput: (event) => this.onFeed(feed, event).catch((error) => this.reportInternalError(error)),
      readResults: () => this.readNextResults(feed),
    };
  }

  /** Called when the stage that reads the results has finished, for example after `take`. */
  abandonResults(): void {
    this.isAbandoned = true;
    this.notifyChange();
  }

  /**
   * Suspends dispatch until the next attempt's stages have replayed to the current position. If stage code is crashing
   * workers, the crash then recurs with no subtask running, and is not attributed to a subtask.
   */
  suspendDispatch(): void {
    this.suspension = { feed: this.feed };
  }

  hasOutstandingSubtasks(worker: number): boolean {
    return this.options.scheduler.hasOutstandingSubtasks(worker);
  }

  join(workers: number[], threadCount: number): void {
    for (const worker of workers) this.options.scheduler.addWorker(worker, threadCount);
    this.notifyChange();
  }

  handleReport(slot: Slot, report: RunnerReport): void {
    const { scheduler } = this.options;
    const { worker } = slot;
    if (report.updates && scheduler.hasOutstandingSubtasks(worker)) this.attempts.appendLogs(worker, report.updates);
    const finishedSubtasks = scheduler.handleReport(slot, report, systemClock.getTimeMs(), ({ id, failure }) =>
      this.attempts.recordFailure(id, worker, failure && unpackError(failure.error)),
    );
    for (const [subtask, { value, children, failure }] of finishedSubtasks) {
      if (failure) this.recordFailure(subtask, worker, unpackError(failure.error));
      else {
        this.attempts.recordSuccess(subtask.id);
        this.uncommittedEntries.results.push({ id: subtask.id, value, reject: undefined, worker });
      }
      if (!children) continue;
      for (const { record, label, unique } of children)
        this.uncommittedEntries.inputs.push({ record, label, unique, isChild: true });
    }
    this.requests.resolvePendingStops();
    this.scheduleCommit();
    this.dispatchSubtasks();
  }

  drainWorker(worker: number): void {
    this.options.scheduler.drainWorker(worker);
    this.notifyChange();
  }

  handleWorkerLoss(worker: number, workerFailure: WorkerFailure, cause: unknown): void {
    const { scheduler } = this.options;
    for (const subtaskFailure of scheduler.removeWorker(worker, workerFailure, systemClock.getTimeMs()))
      this.recordFailure(subtaskFailure.subtask, worker, this.createLossError(subtaskFailure, cause));
    this.attempts.handleWorkerLoss(worker, cause);
    this.requests.resolvePendingStops();
    this.scheduleCommit();
    this.notifyChange();
  }

  stop(): void {
    if (!this.isStopped) this.options.stopRunners();
    this.isStopped = true;
    this.notifyChange();
  }

  /** Resolves once every result that was reported is on disk. */
  async flush(): Promise<void> {
    this.cancelTimer?.();
    this.attempts.interruptAll();
    this.scheduleCommit();
    await this.commitPromise;
  }

  private async onFeed(feed: SubtaskFeed, event: Parameters<SubtaskServices['submitInput']>[0]): Promise<boolean> {
    if (event === 'begin') await feed.waitUntilReady();
    else if (event === 'end') await feed.finishTask();
    else if ('inputs' in event) await feed.addInputs(event.inputs);
    else this.feedFailure ??= { error: unpackError(event.error) };
    if (feed === this.feed && !feed.isReplaying) this.isReconciling = false;
    this.notifyChange();
    const acceptsInput = () =>
      feed === this.feed &&
      !this.isSealed &&
      !this.isStopped &&
      !this.isAbandoned &&
      !this.feedFailure &&
      event !== 'end';
    const isBacklogFull = () => !feed.isReplaying && this.counts.total - this.counts.finished > MAX_BACKLOG;
    while (acceptsInput() && isBacklogFull()) await this.waitForChange();
    return acceptsInput();
  }

  private async readNextResults(feed: SubtaskFeed): Promise<SubtaskResult[] | 'end'> {
    const { journal } = this.options;
    while (feed === this.feed) {
      if (this.isReconciling) {
        if (this.feedFailure) throw this.feedFailure.error;
        await this.waitForChange();
        continue;
      }
      if (this.requests.hasStaleRejects) {
        await this.requests.removeStaleRejects();
        continue;
      }
      if (this.readPosition < journal.lengths.results) {
        const page = await journal.read('results', this.readPosition);
        if (feed !== this.feed) break;
        const results = this.backlog.maskStaleResults(page.decodeRows(), this.readPosition);
        this.requests.trackReadRejects(results, this.readPosition);
        this.readPosition += page.count;
        this.dispatchSubtasks();
        return results;
      }
      if (this.failure && !this.commitPromise) throw this.failure.error;
      // Preserve order: throw an upstream error only after the subtasks of the preceding records have finished.
      if (this.feedFailure && this.isDrained) throw this.feedFailure.error;
      this.hasEnded = this.isSealed && this.isDrained;
      if (this.hasEnded) break;
      this.hasReadAll = true;
      if (this.suspension) this.dispatchSubtasks();
      await this.waitForChange();
    }
    return 'end';
  }

  private recordFailure(subtask: FailedSubtask, worker: number, cause: unknown): void {
    const { id, attempt, input } = subtask;
    this.attempts.recordFailure(id, worker, cause);
    const { name, rejectsFailures } = this.options.policy;
    if (rejectsFailures && !isFatalEngineError(cause)) {
      this.uncommittedEntries.results.push({
        id,
        value: undefined,
        reject: {
          operator: name,
          label: input.label,
          record: input.record,
          attempts: attempt,
          error: formatErrorChain(cause),
        },
        worker,
      });
      return;
    }
    this.uncommittedEntries.failures.push({ id });
    this.failure ??= { error: createSubtaskFailedError(subtask, cause) };
    this.stop();
  }

  private createLossError(subtaskFailure: SubtaskFailure, workerError: unknown): MillraceError {
    if (this.requests.isStopping(subtaskFailure.subtask.id)) return createStoppedError();
    return createWorkerLossError(subtaskFailure, workerError, this.options.policy.timeoutMs);
  }

  private scheduleCommit(): void {
    const hasEntries = () => this.uncommittedEntries.results.length + this.uncommittedEntries.attempts.length > 0;
    if (this.commitPromise || !hasEntries()) return;
    const commitEntries = async () => {
      while (hasEntries()) {
        const entries = this.uncommittedEntries;
        this.uncommittedEntries = createEmptyEntries();
        await this.options.journal.append(entries);
        this.notifyChange();
        await sleep(COMMIT_INTERVAL_MS);
      }
      this.commitPromise = undefined;
      this.notifyChange();
    };
    this.commitPromise = commitEntries().catch((error) => void this.reportInternalError(error));
  }

  private dispatchSubtasks(): void {
    const { scheduler, journal, assignSubtasks } = this.options;
    this.cancelTimer?.();
    if (this.isStopped || this.isAbandoned || !this.feed || journal.lengths.results - this.readPosition > MAX_BACKLOG)
      return;
    if (this.isReconciling || this.isDispatchSuspended()) return;
    for (const [slot, assignments] of scheduler.dispatchSubtasks(systemClock.getTimeMs()))
      assignSubtasks(slot, assignments);
    const dueMs = scheduler.nextDueMs;
    this.cancelTimer =
      dueMs === undefined
        ? undefined
        : systemClock.setTimer(dueMs - systemClock.getTimeMs(), () => this.dispatchSubtasks());
    const hasCapacity = scheduler.size < WINDOW_SUBTASKS && scheduler.size * this.backlog.subtaskBytes < WINDOW_BYTES;
    if (hasCapacity && !this.isLoading && this.backlog.hasUnloadedInputs)
      this.loadNextPage().catch((error) => this.reportInternalError(error));
  }

  private isDispatchSuspended(): boolean {
    const { suspension, feed } = this;
    if (!suspension) return false;
    if (feed === suspension.feed || !this.hasReadAll || (feed?.isReplaying && !this.feedFailure)) return true;
    suspension.endsAtMs ??= systemClock.getTimeMs() + QUIET_PERIOD_MS;
    const remainingMs = suspension.endsAtMs - systemClock.getTimeMs();
    if (remainingMs > 0) this.cancelTimer = systemClock.setTimer(remainingMs, () => this.dispatchSubtasks());
    else this.suspension = undefined;
    return remainingMs > 0;
  }

  private async loadNextPage(): Promise<void> {
    this.isLoading = true;
    await this.backlog.loadNextPage((id, input) => this.options.scheduler.addSubtask(id, input));
    this.isLoading = false;
    this.dispatchSubtasks();
  }

  private reportInternalError(error: unknown): false {
    this.options.onInternalError(error);
    return false;
  }

  private notifyChange(): void {
    this.changeSignal?.resolve();
    this.changeSignal = undefined;
    this.dispatchSubtasks();
  }

  private waitForChange(): Promise<void> {
    this.changeSignal ??= createDeferred();
    return this.changeSignal.promise;
  }
}
