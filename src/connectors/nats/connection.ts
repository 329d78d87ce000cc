/** NATS connections. The URL is private to this module: errors and plans contain only the host and port. */
import type * as jetStream from '@nats-io/jetstream';
import type * as nats from '@nats-io/transport-node';
import { createExponentialBackoff, Retrier } from '../../base/async/retrier.ts';
import { getErrorMessage, isMillraceError, MillraceError } from '../../base/errors/errors.ts';
import { createPackageLoader } from '../../base/optional-package.ts';
import { formatDuration } from '../../base/settings/units.ts';

const PACKAGES = ['@nats-io/transport-node', '@nats-io/jetstream'];
const loadTransport = createPackageLoader<typeof nats>('@nats-io/transport-node', PACKAGES);
const loadJetStream = createPackageLoader<typeof jetStream>('@nats-io/jetstream', PACKAGES);
export const loadDriver = () => ({
  transport: loadTransport('millrace/nats'),
  jetStream: loadJetStream('millrace/nats'),
});

const REQUEST_TIMEOUT_MS = 10_000;
const OUTAGE_TIMEOUT_MS = 120_000;
const FIRST_RETRY_DELAY_MS = 50;
const MAX_RETRY_DELAY_MS = 2000;
const PING_INTERVAL_MS = 10_000;

const CONNECTIVITY_HINT = 'Check the URL, and that the server is running and reachable.';
/** Error causes and hints, keyed by the `code` that `classifyError` returns. */
const CAUSES: Record<string, [cause: string, hint: string]> = {
  AUTHORIZATION_VIOLATION: [
    'the server refused the credentials',
    'Check the user and password, or the token, in the URL.',
  ],
  PERMISSIONS_VIOLATION: [
    'the user lacks a permission',
    'Grant the user access to the subject, $JS.API.> and _INBOX.>.',
  ],
  CONNECTION_REFUSED: ['the connection was refused', CONNECTIVITY_HINT],
  TIMEOUT: ['the request timed out', CONNECTIVITY_HINT],
  NO_RESPONDERS: [
    'JetStream did not respond',
    'Start the server with JetStream (-js), and check that the stream exists.',
  ],
  10059: ['there is no such stream', 'Check the stream name, or create the stream with "nats stream add".'],
};

/** JetStream error codes for a cluster without a leader, a missing consumer, and an offline stream or consumer. */
const TRANSIENT_API_CODES = [10008, 10014, 10118, 10119];

/**
 * Returns the key of `error` in `CAUSES`, and whether a retry can succeed. Classes are matched by name, because the two
 * packages may each have their own copy of `@nats-io/nats-core`.
 */
function classifyError(error: unknown): { code: string | number; isTransient: boolean } {
  if (isMillraceError(error)) return { code: error.code, isTransient: false };
  // `RequestError` and `JetStreamNotEnabled` only wrap the error that identifies the failure.
  for (let cause = error; cause instanceof Error; cause = cause.cause) {
    const { name, message } = cause;
    if ('apiError' in cause) {
      const { code } = cause as jetStream.JetStreamApiError;
      return { code, isTransient: TRANSIENT_API_CODES.includes(code) };
    }
    // The same class reports an authentication timeout, which is transient.
    if (name === 'AuthorizationError' && /violation/i.test(message))
      return { code: 'AUTHORIZATION_VIOLATION', isTransient: false };
    if (name === 'PermissionViolationError') return { code: 'PERMISSIONS_VIOLATION', isTransient: false };
    if (name === 'NoResponders') return { code: 'NO_RESPONDERS', isTransient: true };
    if (name === 'TimeoutError') return { code: 'TIMEOUT', isTransient: true };
    if (name === 'ConnectionError' && message.startsWith('connection refused'))
      return { code: 'CONNECTION_REFUSED', isTransient: true };
  }
  return { code: 'OTHER', isTransient: true };
}

export interface Session {
  connection: nats.NatsConnection;
  manager: jetStream.JetStreamManager;
  client: jetStream.JetStreamClient;
}

function parseConnectionOptions(text: unknown): nats.NodeConnectionOptions | undefined {
  const url = typeof text === 'string' && /^(nats|tls):\/\//.test(text) ? URL.parse(text) : null;
  // A path, query or fragment indicates an unescaped password, part of which would be parsed as the host.
  if (!url?.hostname || /[^/]/.test(url.pathname + url.search + url.hash)) return undefined;
  const { unescape: decode } = process.getBuiltinModule('node:querystring');
  const [user, pass] = [decode(url.username), decode(url.password)];
  return {
    servers: `${url.hostname}:${url.port || 4222}`,
    ...(pass ? { user, pass } : user && { token: user }),
    ...(url.protocol === 'tls:' && { tls: {} }),
  };
}

export class Server {
  readonly address: string;
  readonly #options: nats.NodeConnectionOptions;

  constructor(
    url: string,
    private readonly operatorName: string,
  ) {
    const options = parseConnectionOptions(url);
    if (!options) {
      throw new MillraceError('BAD_JOB', `The first argument of ${operatorName} is not a NATS URL.`, {
        hint: 'Use the format nats://user:password@host:4222, with encodeURIComponent around the password.',
      });
    }
    this.#options = options;
    this.address = options.servers as string;
  }

  /** Runs `callback` on a new connection, without retries. */
  async runInSession<T>(action: string, callback: (session: Session) => Promise<T>): Promise<T> {
    try {
      return await this.connectAndRun(callback);
    } catch (error) {
      throw this.createError(action, error);
    }
  }

  /** Retries `callback` on a new connection after transient errors, for up to `OUTAGE_TIMEOUT_MS` without progress. */
  async runWithRetries<T>(
    action: string,
    callback: (session: Session, onProgress: () => void) => Promise<T>,
    signal?: AbortSignal,
  ): Promise<T> {
    const retrier = new Retrier({
      isRetryable: (error) => !signal?.aborted && classifyError(error).isTransient,
      getDelayMs: createExponentialBackoff(FIRST_RETRY_DELAY_MS, MAX_RETRY_DELAY_MS),
      timeoutMs: OUTAGE_TIMEOUT_MS,
      onRetry: (error, failureCount) => {
        if (failureCount === 1)
          console.error(
            `${this.createError(action, error).message} Retrying for up to ${formatDuration(OUTAGE_TIMEOUT_MS)}.`,
          );
      },
    });
    try {
      return await retrier.run(
        () => this.connectAndRun((session) => callback(session, () => retrier.reset()), signal),
        signal,
      );
    } catch (error) {
      // An aborted retry delay rejects with an `AbortError` whose cause is `signal.reason`. It is not a server failure.
      if (signal?.aborted && error instanceof Error && error.cause === signal.reason) throw error;
      throw this.createError(action, error);
    }
  }

  /** The client library's error is not attached as `cause`, because it may contain the credentials. */
  createError(action: string, error: unknown, hintOverride?: string): MillraceError {
    if (isMillraceError(error)) return error;
    const [cause, hint] = CAUSES[classifyError(error).code] ?? [
      typeof error === 'string' ? error : getErrorMessage(error),
      classifyError(error).isTransient ? CONNECTIVITY_HINT : "Check the stream's subjects and limits.",
    ];
    return new MillraceError('DATABASE_ERROR', `${this.operatorName} cannot ${action} (${this.address}): ${cause}.`, {
      hint: hintOverride ?? hint,
    });
  }

  private async connectAndRun<T>(callback: (session: Session) => Promise<T>, signal?: AbortSignal): Promise<T> {
    const { transport, jetStream } = loadDriver();
    const connection = await transport.connect({
      ...this.#options,
      name: 'millrace',
      // After an automatic reconnect, the client would skip lost messages and publish out of order.
      reconnect: false,
      timeout: REQUEST_TIMEOUT_MS,
      pingInterval: PING_INTERVAL_MS,
      noAsyncTraces: true,
    });
    const closeConnection = () => connection.close();
    signal?.addEventListener('abort', closeConnection);
    try {
      signal?.throwIfAborted();
      const options = { timeout: REQUEST_TIMEOUT_MS, checkAPI: false };
      const session = {
        connection,
        manager: await jetStream.jetstreamManager(connection, options),
        client: jetStream.jetstream(connection, options),
      };
      const connectionLost = connection
        .closed()
        .then((error) => Promise.reject(error ?? new Error('the connection was lost')));
      return await Promise.race([connectionLost, callback(session)]);
    } finally {
      signal?.removeEventListener('abort', closeConnection);
      await closeConnection();
    }
  }
}
