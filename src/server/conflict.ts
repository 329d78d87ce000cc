import { MillraceError } from '../base/errors/errors.ts';

/** Creates the error for a request that is invalid in the current state of a job or run. */
export const createConflictError = (message: string, hint: string) => new MillraceError('CONFLICT', message, { hint });
