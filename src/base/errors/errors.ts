/**
 * The engine's error type, and serialization of thrown values between threads.
 * An error code's class determines the exit code and whether `catchError` receives the error.
 */

import { inspect } from 'node:util';

const ERROR_CLASSES = {
  BAD_USAGE: 'usage',
  BAD_SETTING: 'usage',
  BAD_PARAM: 'usage',
  BAD_JOB: 'usage',
  TOO_LARGE: 'usage',
  BAD_RECORD: 'data',
  TIMEOUT: 'data',
  SUBTASK_FAILED: 'data',
  CANNOT_RECOVER: 'fault',
  BAD_INPUT: 'fault',
  BAD_KEY: 'fault',
  BAD_VALUE: 'fault',
  RECORD_TOO_LARGE: 'fault',
  OUTPUT_EXISTS: 'fault',
  FILE_ERROR: 'fault',
  DATABASE_ERROR: 'fault',
  FOREIGN_OPERATOR: 'fault',
  CORRUPT_PAGE: 'fault',
  EXCHANGE_FAILED: 'fault',
  WORKER_LOST: 'fault',
  UNHANDLED_ERROR: 'fault',
  UNAVAILABLE: 'fault',
  NOT_FOUND: 'fault',
  CONFLICT: 'fault',
  GONE: 'fault',
  TOO_MANY: 'fault',
  UNAUTHORIZED: 'usage',
  FORBIDDEN: 'usage',
  NO_ANSWER: 'fault',
  CANCELLED: 'fault',
} as const;

export type ErrorCode = keyof typeof ERROR_CLASSES;

export class MillraceError extends Error {
  override readonly name = 'MillraceError';
  /** The suggested fix, shown to the user. */
  readonly hint: string | undefined;

  constructor(
    readonly code: ErrorCode,
    message: string,
    { hint, ...options }: { hint?: string; cause?: unknown } = {},
  ) {
    super(message, options);
    this.hint = hint;
  }
}

/** Compares `name` instead of using `instanceof`: a job and its libraries may each load a copy of the class. */
export function isMillraceError(error: unknown, code?: ErrorCode): error is MillraceError {
  if (!(error instanceof Error) || error.name !== 'MillraceError') return false;
  return code === undefined || (error as MillraceError).code === code;
}

export const isUsageError = (error: unknown): boolean =>
  isMillraceError(error) && ERROR_CLASSES[error.code] === 'usage';

/** An internal error fails the run immediately. Other errors propagate downstream, as in RxJS. */
export const isInternalError = (error: unknown): boolean =>
  isMillraceError(error) && ERROR_CLASSES[error.code] === 'fault';

export const getErrorMessage = (error: unknown): string =>
  error instanceof Error ? error.message : inspectValue(error);

/** Formats `value` for an error message, truncated to 300 characters. */
export const inspectValue = (value: unknown): string =>
  inspect(value, { depth: 2, breakLength: Infinity, maxStringLength: 80, maxArrayLength: 8 }).slice(0, 300);

export interface PackedError {
  id: string;
  callNote?: string;
  value?: unknown;
  error?: { name: string; message: string; stack?: string; fields: Record<string, PackedError> };
}

const MAX_CACHED_ERRORS = 64;
const MAX_CAUSE_DEPTH = 4;
const BUILT_IN_ERRORS = [TypeError, RangeError, SyntaxError, ReferenceError, URIError, EvalError];
/** Preserves the identity and class of an error that is unpacked on the thread that threw it. */
const originalErrors = new Map<string, unknown>();

const callNotes = new Map<unknown, string>();

function addCacheEntry<K, V>(cache: Map<K, V>, key: K, value: V): void {
  cache.set(key, value);
  if (cache.size > MAX_CACHED_ERRORS) cache.delete(cache.keys().next().value as K);
}

/** Records which call failed permanently with `error`, without mutating the user's error object. */
export function setCallNote<E>(error: E, note: string): E {
  addCacheEntry(callNotes, error, note);
  return error;
}

export const getCallNote = (error: unknown): string | undefined => callNotes.get(error);

/** Not retryable: engine errors, which would recur, and errors of calls that have exhausted their own retries. */
export const isRetryableError = (error: unknown): boolean =>
  !isMillraceError(error) && getCallNote(error) === undefined;

export function packError(thrown: unknown): PackedError {
  const id = Math.random().toString(36);
  addCacheEntry(originalErrors, id, thrown);
  return { ...packValue(thrown, 0), id, callNote: getCallNote(thrown) };
}

function packValue(value: unknown, depth: number): PackedError {
  if (value instanceof Error && depth < MAX_CAUSE_DEPTH) {
    const entries = Object.entries(value.cause === undefined ? value : { ...value, cause: value.cause });
    const fields = Object.fromEntries(entries.map(([name, field]) => [name, packValue(field, depth + 1)]));
    return { id: '', error: { name: value.name, message: value.message, stack: value.stack, fields } };
  }
  try {
    return { id: '', value: structuredClone(value) };
  } catch {
    return { id: '', value: inspectValue(value) };
  }
}

export function unpackError(packed: PackedError): unknown {
  const error = originalErrors.has(packed.id) ? originalErrors.get(packed.id) : unpackValue(packed);
  return packed.callNote === undefined ? error : setCallNote(error, packed.callNote);
}

function unpackValue({ value, error }: PackedError): unknown {
  if (!error) return value;
  const { name, message, stack, fields } = error;
  const ErrorClass = BUILT_IN_ERRORS.find((builtInClass) => builtInClass.name === name) ?? Error;
  const copy = name === 'MillraceError' ? new MillraceError('BAD_JOB', message) : new ErrorClass(message);
  for (const [field, packedField] of Object.entries(fields)) Reflect.set(copy, field, unpackValue(packedField));
  if (copy.name !== name) Object.defineProperty(copy, 'name', { value: name, configurable: true, writable: true });
  copy.stack = stack;
  return copy;
}

/** Joins the messages of `error` and its causes, because a message such as `fetch failed` has no detail. */
export function formatErrorChain(error: unknown, depth = 0): string {
  const cause = error instanceof Error && !isMillraceError(error) && depth < MAX_CAUSE_DEPTH ? error.cause : undefined;
  return cause === undefined
    ? getErrorMessage(error)
    : `${getErrorMessage(error)}: ${formatErrorChain(cause, depth + 1)}`;
}
