import { once } from 'node:events';
import { type IncomingMessage, request } from 'node:http';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { expect, test } from 'vitest';
import { createJobSource } from '../../support/cli.ts';
import { waitUntilStable } from '../../support/records.ts';
import { startServer } from '../../support/server.ts';

const UPPERCASE_JOB = createJobSource(
  `m.readLines('-').pipe(m.take(params.take), m.map((line) => { if (line === 'bad') throw new Error('a bad line'); return line.toUpperCase() + params.suffix; }))`,
  "params: { suffix: '', take: 1e9 },",
);

async function createPipeFixture() {
  const server = await startServer({ files: { 'job.ts': UPPERCASE_JOB } });
  await server.deployJob();
  const postBody = (query: string, body: string, headers = {}) =>
    server.sendRequest(`/v1/jobs/test/pipe${query}`, { method: 'POST', body, headers });
  function openRequest(query = '') {
    const headers = { authorization: `Bearer ${server.token}` };
    const body = request(`${server.url}/v1/jobs/test/pipe${query}`, { method: 'POST', headers }).on('error', () => {});
    return { body, responsePromise: new Promise<IncomingMessage>((resolve) => body.on('response', resolve)) };
  }
  return { server, postBody, openRequest };
}

test('the job processes a request body of any content type, with params from the query string', async () => {
  const { server, postBody } = await createPipeFixture();
  const response = await postBody('?suffix=s3cret', 'a\nb\n', { 'content-type': 'application/json' });
  expect(await response.text()).toBe('"As3cret"\n"Bs3cret"\n');
  const run = await server.callApi('GET', `/v1/runs/${response.headers.get('millrace-run')}`);
  expect(run).toMatchObject({ state: 'succeeded', trigger: 'pipe' });
  expect(await (await postBody('', '')).text()).toBe('');
  const responseBodies = await Promise.all(['x', 'y', 'z'].map(async (line) => (await postBody('', line)).text()));
  expect(responseBodies).toEqual(['"X"\n', '"Y"\n', '"Z"\n']);
  expect(server.getLog()).not.toContain('s3cret');
});

test('a failure sets the status code before the first result, and aborts the stream after it', async () => {
  const { postBody, openRequest } = await createPipeFixture();
  const failedResponse = await postBody('', 'bad\n');
  expect([failedResponse.status, await failedResponse.text()]).toEqual([422, expect.stringContaining('a bad line')]);
  expect((await postBody('?take=some', 'a\n')).status).toBe(400);

  const { body, responsePromise } = openRequest();
  body.write('good\n');
  const response = await responsePromise;
  body.end('bad\n');
  await expect(text(response)).rejects.toThrow('aborted');
});

test('results stream while the request body is open, and disconnecting cancels the run', async () => {
  const { server, openRequest } = await createPipeFixture();
  const { body, responsePromise } = openRequest();
  body.write('one\n');
  const response = await responsePromise;
  expect(String((await once(response, 'data'))[0])).toBe('"ONE"\n');
  body.destroy();
  const path = `/v1/runs/${response.headers['millrace-run']}`;
  await expect.poll(async () => (await server.callApi('GET', path)).state).toBe('cancelled');
});

const BLOCK = `${'x'.repeat(1023)}\n`.repeat(256);

test('a client that does not read gets backpressure on its request body, and later receives every result', async () => {
  const { openRequest } = await createPipeFixture();
  const { body, responsePromise } = openRequest();
  const blockCount = 1000;
  let sentCount = 0;
  function* generateBlocks() {
    for (; sentCount < blockCount; sentCount++) yield BLOCK;
  }
  Readable.from(generateBlocks()).pipe(body);
  const response = await responsePromise;
  expect(await waitUntilStable(() => sentCount)).toBeLessThan(blockCount / 2);
  let receivedBytes = 0;
  for await (const chunk of response) receivedBytes += chunk.length;
  expect(receivedBytes).toBe(blockCount * 256 * 1026);
});

test('a client that sends its entire body first receives the response of a job that stops reading early', async () => {
  const { openRequest } = await createPipeFixture();
  const { body, responsePromise } = openRequest('?take=1');
  await new Promise<void>((resolve) => body.end(`first\n${BLOCK.repeat(200)}`, resolve));
  expect(await text(await responsePromise)).toBe('"FIRST"\n');
});
