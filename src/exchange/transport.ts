/** HTTP requests between workers, through undici. */

import { createRequire } from 'node:module';
import type { Socket } from 'node:net';
import { MillraceError } from '../base/errors/errors.ts';
import { createClientTlsOptions } from './shared-key.ts';
import { createSharedReadOptions } from './shared-read.ts';

export interface TransportRequest {
  method: 'GET' | 'DELETE';
  origin: string;
  path: string;
}

/** Streams the response body to `onChunk`, which must copy bytes that it retains. An exception rejects the request. */
export type Transport = (request: TransportRequest, onChunk: (chunk: Uint8Array) => void) => Promise<void>;

const MAX_REASON_LENGTH = 200;

export function createHttpTransport(
  token: string,
  timeoutMs: number,
): { transport: Transport; close(): Promise<void> } {
  // Loaded lazily, because loading undici takes longer than a small run.
  const { Agent, buildConnector } = createRequire(import.meta.url)('undici') as typeof import('undici');
  const connectSocket: ReturnType<typeof buildConnector> = (target, callback) => {
    let socket: Socket;
    const options =
      target.protocol === 'https:' ? createClientTlsOptions(token) : { onread: createSharedReadOptions(() => socket) };
    // The endpoint supports only HTTP/1.1, and undici offers HTTP/2 by default.
    buildConnector({ timeout: timeoutMs, allowH2: false, ...options })(target, (...callbackArgs) => {
      socket = callbackArgs[1] as Socket;
      callback(...callbackArgs);
    });
  };
  // A response is never paused, since its bytes are reserved. A timeout therefore always means an unresponsive peer.
  const agent = new Agent({ headersTimeout: timeoutMs, bodyTimeout: timeoutMs, connect: connectSocket });
  const headers = { authorization: `Bearer ${token}` };
  const sendRequest: Transport = (request, onChunk) =>
    new Promise((resolve, reject) => {
      let status = 0;
      let reason = '';
      agent.dispatch(
        { ...request, headers },
        {
          onRequestStart() {},
          onResponseStart(_controller, statusCode) {
            status = statusCode;
          },
          onResponseData(controller, chunk) {
            try {
              if (status === 200) onChunk(chunk);
              else reason = `${reason}${chunk}`.slice(0, MAX_REASON_LENGTH);
            } catch (error) {
              controller.abort(error as Error);
            }
          },
          onResponseEnd() {
            const message = `The worker at ${request.origin} returned HTTP ${status} for ${request.method} ${request.path}: ${reason}`;
            const hint = 'The worker may have been restarted. Run the job again.';
            if (status === 200) resolve();
            else reject(status >= 500 ? new Error(message) : new MillraceError('EXCHANGE_FAILED', message, { hint }));
          },
          onResponseError: (_controller, error) => reject(error),
        },
      );
    });
  return { transport: sendRequest, close: () => agent.destroy() };
}
