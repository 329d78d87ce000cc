import { once } from 'node:events';
import { connect } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { fastify } from 'fastify';
import { expect, onTestFinished, test } from 'vitest';
import { MB } from '../../../src/base/settings/units.ts';
import { NDJSON, ResponseStream } from '../../../src/server/http/response-stream.ts';

/** Serves `/failing`, which calls `writeBody` and then throws, and `/slow`, which succeeds after a delay. */
async function startFixture(writeBody: (stream: ResponseStream) => unknown, onFailure = () => {}) {
  const app = fastify({ forceCloseConnections: true });
  onTestFinished(() => app.close());
  app.get('/slow', () => sleep(100, 'slow'));
  app.get('/failing', async (_, reply) => {
    const stream = new ResponseStream(reply, NDJSON);
    await stream.runProducer(async () => {
      await writeBody(stream);
      throw new Error('the producer failed');
    });
    onFailure();
  });
  const { port } = new URL(await app.listen({ host: '127.0.0.1', port: 0 }));

  /** Pipelines a request for each of `paths`, and returns the last chunked body once the server has closed the socket. */
  async function readRawBody(...paths: string[]): Promise<string> {
    const socket = connect(Number(port), '127.0.0.1');
    let received = '';
    socket.on('data', (chunk) => (received += chunk));
    socket.write(paths.map((path) => `GET ${path} HTTP/1.1\r\nHost: localhost\r\n\r\n`).join(''));
    await once(socket, 'close', { signal: AbortSignal.timeout(20_000) });
    return received.split('chunked\r\n\r\n').at(-1) as string;
  }
  return { server: app.server, readRawBody };
}

test.each([
  ['have not been sent', false],
  ['have been sent', true],
])('a write just before a failure arrives without the last chunk, if the headers %s', async (_, isOpen) => {
  const { readRawBody } = await startFixture((stream) => {
    if (isOpen) stream.open();
    return stream.write('last\n');
  });
  expect(await readRawBody('/failing')).toBe('5\r\nlast\n\r\n');
});

test('output that exceeds the socket buffer arrives completely before a failure', async () => {
  const { readRawBody } = await startFixture((stream) => stream.push('x'.repeat(16 * MB)));
  const body = await readRawBody('/failing');
  expect([body.slice(0, 10), body.length, body.slice(-3)]).toEqual(['1000000\r\nx', 16 * MB + 11, 'x\r\n']);
});

test('a write before a failure arrives although the server closes its connections in the same tick', async () => {
  const { server, readRawBody } = await startFixture(
    (stream) => stream.write('last\n'),
    () => server.closeAllConnections(),
  );
  expect(await readRawBody('/failing')).toBe('5\r\nlast\n\r\n');
});

test('a pipelined response that fails before it has the socket is sent and then closed', async () => {
  const { readRawBody } = await startFixture((stream) => stream.write('last\n'));
  expect(await readRawBody('/slow', '/failing')).toBe('5\r\nlast\n\r\n');
});
