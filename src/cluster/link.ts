/** The WebSocket between an agent and its server. Each message is one envelope, in V8's serialisation. */
import { createRequire } from 'node:module';
import { deserialize, serialize } from 'node:v8';
import type { WebSocket } from 'ws';
import type { Envelope, SendEnvelope } from '../base/async/rpc-endpoint.ts';
import { MB } from '../base/settings/units.ts';

export const LINK_PATH = '/v1/worker-link';
export const HANDSHAKE_HEADER = 'millrace-worker';
/** `maxPayload` exceeds the largest record size that the settings allow. */
export const LINK_OPTIONS = { maxPayload: 1024 * MB, perMessageDeflate: false };
/** Log messages are dropped while this many bytes are unsent. All other messages are flow-controlled, never dropped. */
const MAX_LOG_BACKLOG_BYTES = 32 * MB;

export const loadWebSocketModule = () => createRequire(import.meta.url)('ws') as typeof import('ws');

export const createSender =
  (socket: WebSocket): SendEnvelope =>
  (envelope) => {
    if (envelope.method !== 'log' || socket.bufferedAmount < MAX_LOG_BACKLOG_BYTES) socket.send(serialize(envelope));
  };

/** Terminates `socket` if a message cannot be deserialised or `onEnvelope` throws. */
export function listenForEnvelopes(
  socket: WebSocket,
  onEnvelope: (envelope: Envelope) => void,
  onError: (error: unknown) => void,
): void {
  socket.on('message', (message) => {
    try {
      onEnvelope(deserialize(message as Buffer));
    } catch (error) {
      onError(error);
      socket.terminate();
    }
  });
}
