/**
 * An agent on a remote host. It connects to the leader among `servers`. When the connection closes, it kills its
 * processes, which the next coordinator does not track, and then reconnects.
 */
import type { IncomingMessage } from 'node:http';
import { json } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { addJitter, Retrier } from '../base/async/retrier.ts';
import { getErrorMessage, isMillraceError, MillraceError } from '../base/errors/errors.ts';
import { Agent } from './agent.ts';
import type { Handshake } from './agent-connection.ts';
import {
  createSender,
  HANDSHAKE_HEADER,
  LINK_OPTIONS,
  LINK_PATH,
  listenForEnvelopes,
  loadWebSocketModule,
} from './link.ts';

export interface RemoteAgentOptions {
  servers: URL[];
  token: string;
  handshake: Handshake;
  /** When this signal aborts, the agent accepts no more runs and exits once it is idle. */
  drainSignal: AbortSignal;
  log(line: string): void;
}

const RETRY_DELAY_MS = 250;
const HANDSHAKE_TIMEOUT_MS = 3000;
const IDLE_CHECK_MS = 50;

/** Returns a `MillraceError` if the rejection is not retryable, or a plain `Error` for status 429 and 5xx. */
async function readRejectionError(server: URL, response: IncomingMessage): Promise<Error> {
  const { statusCode = 0 } = response;
  const body = (await json(response).catch(() => undefined)) as
    | { error?: { message: string; hint?: string } }
    | undefined;
  const message = `${server.origin} returned HTTP ${statusCode}${body?.error ? `: ${body.error.message}` : '.'}`;
  return statusCode >= 500 || statusCode === 429
    ? new Error(message)
    : new MillraceError('BAD_USAGE', message, { hint: body?.error?.hint });
}

/** Resolves when an established connection closes. Rejects if the connection cannot be established. */
function runSession(
  server: URL,
  { token, handshake, drainSignal, log }: RemoteAgentOptions,
  onDrain: () => void,
): Promise<void> {
  return new Promise((resolve, reject) => {
    const socket = new (loadWebSocketModule().WebSocket)(new URL(LINK_PATH, server), {
      ...LINK_OPTIONS,
      handshakeTimeout: HANDSHAKE_TIMEOUT_MS,
      // The local address of the connection to the server is the most likely to be reachable by other workers.
      finishRequest(request) {
        request.once('socket', (tcp) =>
          tcp.once('connect', () => {
            const localHandshake = { ...handshake, address: handshake.address ?? tcp.localAddress };
            request.setHeader(HANDSHAKE_HEADER, encodeURIComponent(JSON.stringify(localHandshake))).end();
          }),
        );
      },
      headers: { authorization: `Bearer ${token}` },
    });
    socket.on('error', reject);
    socket.on('unexpected-response', (_request, response) => {
      void readRejectionError(server, response)
        .then(reject)
        .then(() => socket.terminate());
    });
    socket.on('open', () => {
      log(`Connected to ${server.origin} as ${handshake.name}.`);
      const agent = new Agent(createSender(socket), onDrain);
      const leaseTimer = setTimeout(() => socket.terminate(), Math.min(2 ** 31 - 1, handshake.leaseMs));
      let idleCheckTimer: NodeJS.Timeout | undefined;
      const startDraining = () => {
        agent.server.call('requestDrain').then(
          () => (idleCheckTimer = setInterval(() => agent.isIdle && socket.close(), IDLE_CHECK_MS)),
          () => {},
        );
      };
      const onEnvelope: Parameters<typeof listenForEnvelopes>[1] = (envelope) => {
        leaseTimer.refresh();
        agent.server.receive(envelope);
      };
      listenForEnvelopes(socket, onEnvelope, (error) =>
        log(`The connection to ${server.origin} failed: ${getErrorMessage(error)}`),
      );
      socket.off('error', reject).on('error', () => {});
      socket.on('close', () => {
        clearTimeout(leaseTimer);
        clearInterval(idleCheckTimer);
        drainSignal.removeEventListener('abort', startDraining);
        agent.server.abort(undefined);
        if (!drainSignal.aborted) log(`Lost the connection to ${server.origin}.`);
        agent.close().then(resolve, reject);
      });
      if (drainSignal.aborted) startDraining();
      else drainSignal.addEventListener('abort', startDraining);
    });
  });
}

export async function runRemoteAgent(options: RemoteAgentOptions): Promise<void> {
  const { servers, log } = options;
  const drainController = new AbortController();
  const drainSignal = AbortSignal.any([options.drainSignal, drainController.signal]);
  drainSignal.addEventListener('abort', () => log('Draining.'));
  const loggedLines = new Set<string>();
  let attemptCount = 0;
  let server: URL;
  const getDelayMs = () => (drainSignal.aborted ? 0 : addJitter(RETRY_DELAY_MS));
  const retrier = new Retrier({
    isRetryable: (error) => !isMillraceError(error),
    getDelayMs,
    onRetry(error) {
      const line = `Cannot join ${server.origin}, retrying: ${getErrorMessage(error) || (error as NodeJS.ErrnoException).code}`;
      if (!loggedLines.has(line)) log(line);
      loggedLines.add(line);
    },
  });
  while (!drainSignal.aborted) {
    await retrier.run(async () => {
      server = servers[attemptCount++ % servers.length];
      if (!drainSignal.aborted) await runSession(server, { ...options, drainSignal }, () => drainController.abort());
    });
    loggedLines.clear();
    await sleep(getDelayMs());
  }
}
