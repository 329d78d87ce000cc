/** One operator's in-progress subtask attempts and their logs. An attempt is stored only if it fails or has a log. */

import { formatErrorChain, getErrorMessage } from '../../base/errors/errors.ts';
import { formatLocation, parseUserLocations } from '../../base/errors/source-location.ts';
import type { SubtaskUpdate } from '../../plan/subtask.ts';
import type { StoredAttempt } from '../../store/journal.ts';

export class SubtaskAttempts {
  readonly inProgress = new Map<number, StoredAttempt>();

  constructor(private readonly storeAttempt: (attempt: StoredAttempt) => void) {}

  appendLogs(worker: number, logEntries: SubtaskUpdate[]): void {
    for (const { id, log } of logEntries) {
      const attempt = this.inProgress.get(id);
      if (attempt) attempt.log += log;
      else this.inProgress.set(id, { id, worker, error: null, log });
    }
  }

  recordSuccess(id: number): void {
    const attempt = this.inProgress.get(id);
    if (!attempt) return;
    this.inProgress.delete(id);
    if (attempt.log) this.storeAttempt(attempt);
  }

  recordFailure(id: number, worker: number, cause: unknown): void {
    const [location] = cause instanceof Error ? parseUserLocations(cause.stack) : [];
    this.endAttempt(id, worker, `${formatErrorChain(cause)}${location ? ` (at ${formatLocation(location)})` : ''}`);
  }

  handleWorkerLoss(lostWorker: number, cause: unknown): void {
    for (const { id, worker } of this.inProgress.values())
      if (worker === lostWorker)
        this.endAttempt(id, worker, `The subtask's worker was lost. ${getErrorMessage(cause)}`);
  }

  interruptAll(): void {
    for (const { id, worker } of this.inProgress.values())
      this.endAttempt(id, worker, 'The run stopped before the subtask finished.');
  }

  private endAttempt(id: number, worker: number, error: string): void {
    this.storeAttempt({ id, worker, error, log: this.inProgress.get(id)?.log ?? '' });
    this.inProgress.delete(id);
  }
}
