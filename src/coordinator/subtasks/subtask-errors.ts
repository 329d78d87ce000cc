/** User-facing errors for subtasks that have failed permanently. */
import {
  formatErrorChain,
  getErrorMessage,
  inspectValue,
  isInternalError,
  isUsageError,
  MillraceError,
} from '../../base/errors/errors.ts';
import { formatDuration } from '../../base/settings/units.ts';
import type { SubtaskFailure } from '../../scheduler/subtask-scheduler.ts';
import type { FailedSubtask } from './subtask-requests.ts';

/** Returns whether `cause` fails the run even with `onFailure: 'reject'`. */
export const isFatalEngineError = (cause: unknown): boolean =>
  isUsageError(cause) || (isInternalError(cause) && (cause as MillraceError).code !== 'WORKER_LOST');

export function createSubtaskFailedError(
  { attempt, input: { record, label } }: FailedSubtask,
  cause: unknown,
): MillraceError {
  const attemptsText = `${attempt} ${attempt === 1 ? 'attempt' : 'attempts'}`;
  const message = `The subtask ${label === undefined ? `for ${inspectValue(record)}` : JSON.stringify(label)} failed after ${attemptsText}: ${formatErrorChain(cause)}`;
  const hint = isFatalEngineError(cause)
    ? (cause as MillraceError).hint
    : `Fix the cause and run again with --resume, or "millrace resume RUN" on a server, which skips the finished subtasks. With onFailure: 'reject', the run continues without the failed subtask.`;
  return new MillraceError(isInternalError(cause) ? (cause as MillraceError).code : 'SUBTASK_FAILED', message, {
    hint,
    cause,
  });
}

/** Creates the error for a subtask that failed because its worker was lost. */
export function createWorkerLossError(
  { subtask, cause }: SubtaskFailure,
  workerError: unknown,
  timeoutMs: number,
): MillraceError {
  if (cause === 'unresponsive') {
    return new MillraceError(
      'TIMEOUT',
      `The attempt timed out after ${formatDuration(timeoutMs)}, ignored its signal, and was killed.`,
    );
  }
  const reason =
    cause === 'crashes'
      ? `The subtask crashed its worker ${subtask.crashCount} times, and has reached task.max-crashes.`
      : "The subtask's worker was lost, and task.failover is false.";
  return new MillraceError('WORKER_LOST', `${reason} ${getErrorMessage(workerError)}`, { cause: workerError });
}
