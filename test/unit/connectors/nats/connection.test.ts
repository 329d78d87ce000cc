import { once } from 'node:events';
import { type AddressInfo, createServer } from 'node:net';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Server } from '../../../../src/connectors/nats/connection.ts';

/** Returns a `Server` whose connection attempts all fail with a transient error. */
async function startDisconnectingServer(onConnection = () => {}): Promise<Server> {
  const listener = createServer((socket) => {
    onConnection();
    socket.destroy();
  }).listen(0, '127.0.0.1');
  await once(listener, 'listening');
  onTestFinished(() => void listener.close());
  return new Server(`nats://127.0.0.1:${(listener.address() as AddressInfo).port}`, 'fromNats');
}

test('an abort during a retry delay rejects with the AbortError', async () => {
  const controller = new AbortController();
  using errorSpy = vi.spyOn(console, 'error').mockImplementation(() => setImmediate(() => controller.abort()));
  const server = await startDisconnectingServer();
  await expect(server.runWithRetries('read', async () => {}, controller.signal)).rejects.toMatchObject({
    name: 'AbortError',
    code: 'ABORT_ERR',
  });
  expect(errorSpy).toHaveBeenCalledExactlyOnceWith(expect.stringMatching(/\. Retrying for up to 2m\.$/));
});

test('an attempt that fails after an abort rejects with DATABASE_ERROR', async () => {
  const controller = new AbortController();
  const server = await startDisconnectingServer(() => controller.abort());
  await expect(server.runWithRetries('read', async () => {}, controller.signal)).rejects.toMatchObject({
    code: 'DATABASE_ERROR',
  });
});
