import { expect, test } from 'vitest';
import { PATH_PREFIX } from '../../../src/exchange/protocol.ts';
import { Producer, startEndpoint, startReader, TOKEN } from './fixture.ts';

const FETCH_PATH = '0/0/0?allowance=4096&waitMs=0';

async function createFixture() {
  const producer = new Producer().sendPages(3);
  const { origin } = await startEndpoint([producer]);
  const sendRequest = async (path: string, { token = TOKEN, method = 'GET' } = {}) => {
    const headers = token ? { authorization: `Bearer ${token}` } : undefined;
    const response = await fetch(`${origin}${PATH_PREFIX}${path}`, { method, headers });
    return { status: response.status, body: Buffer.from(await response.arrayBuffer()) };
  };
  return { producer, origin, sendRequest };
}

test.each(['', 'wrong', TOKEN.toUpperCase()])('the token "%s" gets 401 and changes nothing', async (token) => {
  const { producer, sendRequest } = await createFixture();
  expect((await sendRequest(FETCH_PATH, { token })).status).toBe(401);
  expect((await sendRequest('0/0/3?allowance=0&waitMs=0', { token })).status).toBe(401);
  expect((await sendRequest('0/0', { token, method: 'DELETE' })).status).toBe(401);
  expect(producer.outputBuffer.retainedBytes).toBe(3072);
});

test.each([
  ['an unknown task', '7/0/0?allowance=4096&waitMs=0', 404],
  ['an unknown consumer', '0/5/0?allowance=4096&waitMs=0', 410],
  ['a frame token that is out of range', '0/0/4?allowance=4096&waitMs=0', 410],
  ['a negative allowance', '0/0/0?allowance=-1&waitMs=0', 404],
  ['a path without a frame token', '0/0', 404],
])('a request for %s is an error, never an empty success', async (_, path, status) => {
  const { producer, sendRequest } = await createFixture();
  expect((await sendRequest(path)).status).toBe(status);
  expect(producer.outputBuffer.retainedBytes).toBe(3072);
});

test('a request can be repeated until a later one acknowledges it', async () => {
  const { producer, sendRequest } = await createFixture();
  const first = await sendRequest(FETCH_PATH);
  expect(first.body.length).toBeGreaterThan(3072);
  expect(await sendRequest(FETCH_PATH)).toEqual(first);
  await sendRequest('0/0/2?allowance=0&waitMs=0');
  expect(producer.outputBuffer.retainedBytes).toBe(1024);
  expect((await sendRequest(FETCH_PATH)).status).toBe(410);
});

test('a client with the wrong token, or of an unknown task, fails without retrying', async () => {
  const { origin } = await createFixture();
  const unauthorizedReader = startReader(origin, { token: 'wrong' });
  await expect(unauthorizedReader.ended).rejects.toThrow(/401/);
  expect(unauthorizedReader.traffic.requestCount).toBe(1);
  await expect(startReader(origin, { producerCount: 2 }).ended).rejects.toThrow(
    /404 for GET \/v1\/exchange\/1\/0\/0\?\S+: output buffer not found/,
  );
});
