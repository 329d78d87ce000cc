/** Serves a worker's output buffers with bearer-token authentication: HTTP on loopback, TLS on any other address. */

import { once } from 'node:events';
import type { IncomingMessage, ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { NO_CODEC } from '../base/codecs.ts';
import { createNumbersFrame, FrameKind, sealFrame } from '../page/frame.ts';
import { InvalidRequestError, type OutputBuffer } from './output-buffer.ts';
import { PATH_PREFIX } from './protocol.ts';
import { createServerTlsOptions } from './shared-key.ts';

export interface Endpoint {
  origin: string;
  close(): void;
}

const ROUTE = new RegExp(
  `^${PATH_PREFIX}([\\w.-]+)/(\\d{1,9})(?:/(\\d{1,15})\\?allowance=(\\d{1,15})&waitMs=(\\d{1,5}))?$`,
);

async function serveRequest(
  request: IncomingMessage,
  response: ServerResponse,
  findOutputBuffer: (name: string) => OutputBuffer | undefined,
) {
  const [, name, consumer, token, allowance, waitMs] = ROUTE.exec(request.url ?? '') ?? [];
  const outputBuffer = request.method === (token === undefined ? 'DELETE' : 'GET') ? findOutputBuffer(name) : undefined;
  if (!outputBuffer) return response.writeHead(404).end('output buffer not found');
  if (token === undefined) {
    outputBuffer.release(Number(consumer));
    return response.end();
  }
  const fetchRequest = { token: Number(token), allowance: Number(allowance), waitMs: Number(waitMs) };
  const { entries, backlog } = await outputBuffer.handleRequest(Number(consumer), fetchRequest);
  const endFrame = createNumbersFrame(
    FrameKind.endOfResponse,
    fetchRequest.token + entries.length,
    backlog.bytes,
    backlog.firstFrameBytes,
  );
  const frames = [...entries.map(({ frame }) => frame), sealFrame(endFrame, NO_CODEC)];
  const contentLength = frames.reduce((sum, frame) => sum + frame.length, 0);
  response.writeHead(200, { 'content-type': 'application/octet-stream', 'content-length': contentLength });
  // Backpressure can be ignored: the socket only references frames that the output buffer already holds and counts.
  for (const frame of frames) response.write(frame);
  return response.end();
}

export async function openEndpoint(
  token: string,
  findOutputBuffer: (name: string) => OutputBuffer | undefined,
  address?: string,
): Promise<Endpoint> {
  const { timingSafeEqual } = process.getBuiltinModule('node:crypto');
  const expected = Buffer.from(`Bearer ${token}`);
  const handleRequest = (request: IncomingMessage, response: ServerResponse) => {
    const provided = Buffer.from(request.headers.authorization ?? '');
    if (provided.length !== expected.length || !timingSafeEqual(provided, expected)) {
      response.writeHead(401, { 'www-authenticate': 'Bearer' }).end('the bearer token is missing or invalid');
      return;
    }
    serveRequest(request, response, findOutputBuffer).catch((error: Error) => {
      response.writeHead(error instanceof InvalidRequestError ? 410 : 500).end(error.message);
    });
  };
  const server = address
    ? process.getBuiltinModule('node:https').createServer(createServerTlsOptions(token), handleRequest)
    : process.getBuiltinModule('node:http').createServer(handleRequest);
  await once(server.listen(0, address ?? '127.0.0.1'), 'listening');
  const host = address ? `https://${address.includes(':') ? `[${address}]` : address}` : 'http://127.0.0.1';
  return {
    origin: `${host}:${(server.address() as AddressInfo).port}`,
    close() {
      server.close();
      server.closeAllConnections();
    },
  };
}
