/** `createSharedReadOptions` depends on how undici reads a socket. These tests fail if a release changes that. */
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, onTestFinished, test } from 'vitest';
import { createHttpTransport } from '../../../src/exchange/transport.ts';

/** Serves `bodies[index]` at `/index`, with a pause inside a header name and another inside its value. */
async function startServer(bodies: Buffer[]) {
  const sockets: Socket[] = [];
  const server = createServer({ noDelay: true }, (socket) => {
    sockets.push(socket);
    socket.on('data', async (request) => {
      const body = bodies[Number(/^GET \/(\d+)/.exec(String(request))?.[1])];
      for (const part of ['HTTP/1.1 200 OK\r\ncontent-', 'length: 0']) {
        socket.write(part);
        await sleep(10);
      }
      socket.write(Buffer.concat([Buffer.from(`${body.length}\r\n\r\n`), body]));
    });
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  onTestFinished(() => {
    for (const socket of sockets) socket.destroy();
    server.close();
  });
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

test('concurrent responses with split headers arrive intact through one buffer', async () => {
  const bodies = [3_000_000, 1, 2_000_000, 16_384, 300_000].map((length) => randomBytes(length));
  const origin = await startServer(bodies);
  const { transport, close } = createHttpTransport('token', 30_000);
  onTestFinished(close);
  const largeChunkBuffers = new Set<ArrayBufferLike>();
  async function downloadBody(index: number): Promise<Buffer> {
    const chunks: Buffer[] = [];
    await transport({ method: 'GET', origin, path: `/${index}` }, (chunk) => {
      if (chunk.length >= 16_384) largeChunkBuffers.add(chunk.buffer);
      chunks.push(Buffer.from(chunk));
    });
    return Buffer.concat(chunks);
  }
  // The second round reuses the connections.
  for (let round = 0; round < 2; round++) {
    const received = await Promise.all(bodies.map((_body, index) => downloadBody(index)));
    expect(received.map((body, index) => body.equals(bodies[index]))).toEqual(bodies.map(() => true));
  }
  expect(largeChunkBuffers.size).toBe(1);
});

test("the global fetch works once the transport has loaded undici's own copy", async () => {
  const origin = await startServer([Buffer.from('body')]);
  onTestFinished(createHttpTransport('token', 30_000).close);
  expect(await (await fetch(`${origin}/0`)).text()).toBe('body');
});
