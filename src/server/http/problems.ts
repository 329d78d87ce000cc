/** Serializes errors as `{ error: { code, message, hint } }`. Details of internal errors are not sent to clients. */
import type { FastifyError, FastifyReply, FastifyRequest } from 'fastify';
import { type ErrorCode, isMillraceError, isUsageError } from '../../base/errors/errors.ts';
import { formatBytes, formatCount } from '../../base/settings/units.ts';
import type { RunFailure } from '../../client/api-types.ts';
import { toRunFailure } from '../views.ts';

const STATUS_BY_ERROR_CODE: Partial<Record<ErrorCode, number>> = {
  UNAUTHORIZED: 401,
  FORBIDDEN: 403,
  NOT_FOUND: 404,
  CONFLICT: 409,
  GONE: 410,
  TOO_LARGE: 413,
  TOO_MANY: 429,
  UNAVAILABLE: 503,
};

/** The request was valid, but the run that it refers to failed. */
export class RunFailedError extends Error {
  constructor(readonly failure: Omit<RunFailure, 'packed'>) {
    super(failure.message);
  }
}

export const hasHttpStatus = (error: unknown): boolean => isMillraceError(error) && error.code in STATUS_BY_ERROR_CODE;

export function toProblem(error: unknown, request: FastifyRequest): [status: number, Omit<RunFailure, 'packed'>] {
  if (error instanceof RunFailedError) {
    const {
      code,
      message,
      hint = "Fix the job's code, or the record that it failed on.",
      place: location,
    } = error.failure;
    return [
      code === 'BAD_PARAM' ? 400 : (STATUS_BY_ERROR_CODE[code as ErrorCode] ?? 422),
      { code, message, hint, place: location },
    ];
  }
  if (isMillraceError(error)) {
    const { code, message, hint, place: location } = toRunFailure(error);
    return [
      STATUS_BY_ERROR_CODE[error.code] ?? (isUsageError(error) ? 400 : 500),
      { code, message, hint, place: error.cause === undefined ? undefined : location },
    ];
  }
  const { statusCode = 500, message } = error as FastifyError;
  if (statusCode === 413) {
    const contentLength = request.headers['content-length'];
    const sizeSuffix = contentLength ? `: Content-Length is ${formatCount(Number(contentLength))} bytes` : '';
    const message = `The request's body exceeds the limit of ${formatBytes(request.routeOptions.bodyLimit)}${sizeSuffix}.`;
    return [413, { code: 'TOO_LARGE', message, hint: 'Pass job input in a file or through /pipe.' }];
  }
  if (statusCode < 500)
    return [statusCode, { code: 'BAD_USAGE', message, hint: '/v1/openapi.json describes each request.' }];
  request.log.error({ stack: (error as Error).stack }, 'request failed');
  return [
    500,
    {
      code: 'INTERNAL',
      message: 'The request failed with an internal server error.',
      hint: "The server's log has the stack trace.",
    },
  ];
}

export function sendProblem(thrown: unknown, request: FastifyRequest, reply: FastifyReply): void {
  const [status, error] = toProblem(thrown, request);
  if (status === 401) reply.header('www-authenticate', 'Bearer');
  if (status === 429 || status === 503) reply.header('retry-after', 1);
  reply.code(status).type('application/json').send({ error });
}
