/** The WebSocket upgrade route for workers. It has the same access checks as the other routes. */
import { type IncomingMessage, ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import { MillraceError } from '../../base/errors/errors.ts';
import type { Service } from '../service.ts';
import type { App } from './app.ts';
import { WORKER_LINK_PATH } from './link-aware-request.ts';

export function addWorkerLinkRoute(app: App, service: Service): void {
  const upgradeHeads = new WeakMap<IncomingMessage, Buffer>();
  app.server.on('upgrade', (request, socket: Socket, head) => {
    socket.on('error', () => socket.destroy());
    upgradeHeads.set(request, head);
    const response = new ServerResponse(request);
    response.shouldKeepAlive = false;
    response.assignSocket(socket);
    response.once('finish', () => socket.destroySoon());
    app.routing(request, response);
  });

  const schema = { summary: "A worker's WebSocket, which requires the worker token" };
  app.get(WORKER_LINK_PATH, { config: { token: 'worker' }, schema }, async ({ raw }, reply) => {
    const head = upgradeHeads.get(raw);
    if (!head) {
      throw new MillraceError(
        'BAD_USAGE',
        `GET ${WORKER_LINK_PATH} requires a WebSocket upgrade, but the request has no Upgrade header.`,
        { hint: 'Connect with "millrace worker".' },
      );
    }
    const { agentRegistry } = service;
    reply.hijack().raw.detachSocket(raw.socket);
    agentRegistry.acceptUpgrade(raw, raw.socket, head);
  });
}
