/** Formats an error for the terminal: the message, the location in user code, and the hint. */

import { getCallNote, getErrorMessage, isMillraceError, isUsageError } from '../base/errors/errors.ts';
import { formatLocation, parseUserLocations, readSourceLines } from '../base/errors/source-location.ts';

const MAX_STACK_FRAMES = 5;

export const getExitCode = (error: unknown): number =>
  isMillraceError(error, 'CANCELLED') ? 130 : isUsageError(error) ? 2 : 1;

function formatUserStack(error: unknown): string[] {
  const [first, ...rest] = error instanceof Error ? parseUserLocations(error.stack).slice(0, MAX_STACK_FRAMES) : [];
  if (!first) return [];
  const [sourceLine = ''] = readSourceLines(first);
  const excerpt = sourceLine.trim() === '' ? [] : [`    ${sourceLine.trim().slice(0, 200)}`];
  return [`  at ${formatLocation(first)}`, ...excerpt, ...rest.map((location) => `  at ${formatLocation(location)}`)];
}

export function describeError(error: unknown): string {
  return [getCallNote(error) ?? [], describeCause(error)].flat().join('\n');
}

function describeCause(error: unknown): string {
  const cause = error instanceof Error ? error.cause : undefined;
  if (isMillraceError(error)) {
    const stackLines = formatUserStack(cause);
    return [
      `Error: ${error.message}`,
      ...(stackLines.length > 0 ? stackLines : formatUserStack(error)),
      error.hint ?? [],
    ]
      .flat()
      .join('\n');
  }
  const stackLines = formatUserStack(error);
  const headline =
    error instanceof Error ? `${error.name}: ${error.message}` : `The job threw ${getErrorMessage(error)}`;
  // Falls back to the full stack trace when no frame is in user code.
  const trace =
    stackLines.length === 0 && error instanceof Error
      ? (error.stack?.split('\n').filter((line) => /^\s+at /.test(line)) ?? [])
      : stackLines;
  const causeLines = cause === undefined ? [] : [`Caused by: ${getErrorMessage(cause)}`];
  return [
    headline,
    ...trace,
    ...causeLines,
    'Fix the code or the record that it failed on, or handle the error inside the callback.',
  ].join('\n');
}
