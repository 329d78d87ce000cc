/** Subtask messages exchanged between a stage, the journal and the workers. */
import { MillraceError, type PackedError } from '../base/errors/errors.ts';
import type { CallHost, RejectedRecord } from './limits.ts';

export const createStoppedError = () => new MillraceError('SUBTASK_FAILED', 'The subtask was stopped on request.');

export interface SubtaskInput {
  record: unknown;
  label: string | undefined;
  /** Only the first subtask with this key runs. */
  unique: string | undefined;
}

export interface Assignment {
  id: number;
  attempt: number;
  /** Fencing token that increases with every assignment. A report with an older epoch is rejected. */
  epoch: number;
  input: SubtaskInput;
}

export interface SubtaskOutcome {
  id: number;
  epoch: number;
  value?: unknown;
  children?: SubtaskInput[];
  /** Without `retryInMs`, the failure is final. */
  failure?: { error: PackedError; retryInMs?: number };
}

/** With `task.distribution=pull`, a report also requests more assignments. */
export interface RunnerReport {
  outcomes: SubtaskOutcome[];
  /** The cumulative number of assignments that the thread has started. */
  startedCount: number;
  updates?: SubtaskUpdate[];
}

/** Reports that a subtask is running, with its log output since the previous update. */
export interface SubtaskUpdate {
  id: number;
  log: string;
}

/** The journal entry of a finished subtask. */
export interface SubtaskResult {
  id: number;
  value: unknown;
  reject: RejectedRecord | undefined;
  worker: number;
}

/** Runs one operator's subtasks on one thread. It belongs to the run, and outlives a restart of the stages. */
export interface SubtaskRunner {
  assignSubtasks(assignments: Assignment[]): void;
  /** Fails subtask `id` permanently: immediately if it is queued, otherwise when its function ends. */
  stopSubtask(id: number): void;
  /** Discards queued subtasks, and lets running subtasks finish. */
  dropQueuedSubtasks(): void;
  /** Discards queued subtasks and aborts running ones. Resolves after they have ended and been reported. */
  stop(): Promise<void>;
}

export interface RunnerContext {
  host: CallHost;
  /** The prefix of every idempotency key. */
  keyPrefix: string;
  maxRecordBytes: number;
  sendReport(report: RunnerReport): void;
}

/** A stage's interface to the subtask journal. */
export interface SubtaskServices {
  /** Returns false if the journal needs no input: an earlier attempt submitted it all, or the results are unused. */
  submitInput(event: { inputs: SubtaskInput[] } | { error: PackedError } | 'begin' | 'end'): Promise<boolean>;
  /** Returns the next results in journal order. Rejects with the failure that terminated the results, if any. */
  readResults(): Promise<SubtaskResult[] | 'end'>;
}
