import { once } from 'node:events';
import { get } from 'node:http';
import { connect } from 'node:net';
import { pino } from 'pino';
import { Subject } from 'rxjs';
import { expect, onTestFinished, test } from 'vitest';
import type { ServerEvent } from '../../../src/client/api-types.ts';
import { createApp } from '../../../src/server/http/app.ts';
import { MAX_BODY_BYTES, MAX_DEPLOY_BYTES } from '../../../src/server/http/limits.ts';
import { addEventRoute } from '../../../src/server/http/routes/event-route.ts';
import * as schemas from '../../../src/server/http/schemas.ts';
import { createJobSource } from '../../support/cli.ts';
import { readEvents } from '../../support/events.ts';
import { parseNdjson } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';
import { startServer, type TestServer } from '../../support/server.ts';

const COUNTING_JOB = createJobSource(
  'm.range(0, params.count).pipe(m.concatMap(async (n) => { if (n === params.failAt) { await sleep(300); throw new Error("failed at " + n); } return n; }))',
  'params: { count: 5, failAt: -1 },',
  "import { setTimeout as sleep } from 'node:timers/promises';",
);

async function startServerWithJob(job = COUNTING_JOB, files = {}) {
  const server = await startServer({ files: { 'job.ts': job, ...files } });
  await server.deployJob();
  return server;
}

const startRunAndGetResultsPath = async (server: TestServer, params = {}) =>
  `/v1/runs/${(await server.callApi('POST', '/v1/jobs/test/runs', { params })).id}/results`;

test('results stream as NDJSON or events, from any offset', async () => {
  const server = await startServerWithJob();
  const path = await startRunAndGetResultsPath(server, { count: 3000 });
  const readResults = async (query: string, headers = {}) =>
    (await server.sendRequest(path + query, { headers })).text();
  expect(parseNdjson(await readResults(''))).toEqual(createRange(3000));
  expect(parseNdjson(await readResults('?offset=1234'))).toEqual(createRange(3000).slice(1234));
  expect(await readResults('?offset=3000')).toBe('');
  expect(await readResults('?offset=1', { accept: 'text/event-stream', 'last-event-id': '2998' })).toBe(
    'id: 2999\ndata: 2998\n\nid: 3000\ndata: 2999\n\nevent: end\ndata: {}\n\n',
  );
});

test('the result stream of a failed run terminates differently from that of a successful run', async () => {
  const server = await startServerWithJob();
  const path = await startRunAndGetResultsPath(server, { failAt: 3 });
  await expect((await server.sendRequest(path)).text()).rejects.toThrow('terminated');
  const offsetResponse = await server.sendRequest(`${path}?offset=3`);
  expect(offsetResponse.status).toBe(422);
  expect(await offsetResponse.json()).toMatchObject({
    error: { message: expect.stringContaining('failed at 3'), place: expect.stringMatching(/^job\.ts:5:/) },
  });

  const headers = { accept: 'text/event-stream', authorization: `Bearer ${server.token}` };
  const [response] = await once(get(server.url + path, { headers }), 'response');
  let events = '';
  response.on('data', (chunk: Buffer) => (events += chunk));
  await expect(once(response, 'end')).rejects.toThrow('aborted');
  expect(events).toMatch(/event: error\ndata: {"error":.*failed at 3/);
  expect(events).not.toContain('event: end');
});

test('responses match the schemas in the OpenAPI document', async () => {
  const job = createJobSource("m.readNdjson('in.ndjson', { onError: 'reject' })");
  const server = await startServerWithJob(job, { 'in.ndjson': '1\n{invalid\n' });
  const ids: string[] = [];
  for (let i = 0; i < 3; i++) {
    ids.unshift(schemas.Run.parse(await server.callApi('POST', '/v1/jobs/test/runs')).id);
    await (await server.sendRequest(`/v1/runs/${ids[0]}/results`)).text();
  }
  expect(schemas.RunDetail.parse(await server.callApi('GET', `/v1/runs/${ids[0]}`)).summary?.rejects).toBe(1);
  expect(await (await server.sendRequest(`/v1/runs/${ids[0]}/rejects`)).text()).toContain('{invalid');
  const listRunIds = async (query: string) =>
    schemas.Run.array()
      .parse(await server.callApi('GET', `/v1/runs?${query}`))
      .map(({ id }) => id);
  expect(await listRunIds('limit=2&job=test')).toEqual(ids.slice(0, 2));
  expect(await listRunIds(`before=${ids[1]}`)).toEqual(ids.slice(2));
  schemas.JobDetail.parse(await server.callApi('GET', '/v1/jobs/test'));
  expect(schemas.Job.parse(await server.callApi('PATCH', '/v1/jobs/test', { isPaused: true })).isPaused).toBe(true);
  const settings = schemas.Setting.array().parse(await server.callApi('GET', '/v1/settings'));
  expect(settings).toContainEqual({ name: 'worker.threads', value: '1', origin: 'environment' });

  const metrics = await (await server.sendRequest('/metrics')).text();
  expect(metrics).toContain('millrace_runs_finished_total{state="succeeded"} 3');
  expect(metrics).not.toContain(ids[0]);
  const [worker] = schemas.Worker.array().parse(await server.callApi('GET', '/v1/workers'));
  await server.callApi('POST', `/v1/workers/${worker.id}/drain`);
  await server.callApi('DELETE', '/v1/jobs/test');
  expect(await server.callApi('GET', '/v1/jobs')).toEqual([]);
});

test('an invalid request returns its status code and a JSON error with a hint', async () => {
  const server = await startServerWithJob();
  const cases: [request: string, body: string | undefined, status: number, message: string][] = [
    ['GET /unknown', undefined, 404, 'no route'],
    ['GET /v1/runs/%zz', undefined, 400, 'url'],
    ['GET /v1/runs/%00', undefined, 400, "params/id cannot be '\\x00': expected a string without NUL characters."],
    ['GET /v1/runs/none/results', undefined, 404, 'none'],
    [
      'GET /v1/runs/none/results?offset=-1',
      undefined,
      400,
      "querystring/offset cannot be '-1': expected a non-negative integer",
    ],
    ['GET /v1/runs?limit=1001', undefined, 400, "querystring/limit cannot be '1001': expected number to be <=1000."],
    ['GET /v1/runs?state=done', undefined, 400, `querystring/state cannot be 'done': expected one of "queued"|`],
    ['PATCH /v1/jobs/test', '{}', 400, 'body/isPaused is missing: expected type boolean.'],
    ['PATCH /v1/jobs/test', '{"isPaused":1}', 400, 'body/isPaused cannot be 1: expected type boolean.'],
    ['POST /v1/workers/none/drain', undefined, 404, 'none'],
    ['POST /v1/jobs/none/runs', '{}', 404, 'none'],
    ['POST /v1/jobs/test/runs', '{invalid', 400, '(8 bytes) is not valid JSON at position 1.'],
    [
      'POST /v1/jobs/test/runs',
      '{"parms":{}}',
      400,
      "body has the unknown field 'parms': expected only params, settings.",
    ],
    [
      'POST /v1/jobs/test/runs',
      '{"params":{"count":null}}',
      400,
      'body/params/count cannot be null: expected a string, number or boolean.',
    ],
    ['POST /v1/jobs/test/runs', '{"settings":{"job.concurrency":5}}', 400, "received '5', expected '1'."],
    ['POST /v1/jobs/test/runs', '{"params":{"count":"many"}}', 400, 'count'],
    ['POST /v1/jobs/test/runs', '{"settings":{"task.retrys":1}}', 400, 'task.retrys'],
    ['POST /v1/jobs/test/runs', ' '.repeat(MAX_BODY_BYTES + 1), 413, '1MB: Content-Length is 1,048,577 bytes'],
    ['POST /v1/jobs', '{"bundle":"AAAA"}', 400, 'bundle'],
  ];
  for (const [requestLine, body, status, message] of cases) {
    const [method, path] = requestLine.split(' ');
    const response = await server.sendRequest(path, { method, body });
    expect
      .soft([requestLine, response.status, await response.json()])
      .toMatchObject([
        requestLine,
        status,
        { error: { code: expect.any(String), message: expect.stringContaining(message), hint: expect.any(String) } },
      ]);
  }

  // The request is rejected based on its headers alone.
  const socket = connect(Number(new URL(server.url).port), '127.0.0.1');
  socket.write(
    `POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer ${server.token}\r\nContent-Length: ${MAX_DEPLOY_BYTES + 1}\r\n\r\n`,
  );
  expect(String((await once(socket, 'data'))[0])).toMatch(/^HTTP\/1.1 413/);
  socket.destroy();
});

test('the error for an invalid request omits secrets, and has a bounded length', async () => {
  const server = await startServerWithJob();
  const url = 'postgres://user:s3cret@127.0.0.1/database';
  const invalidParams = Object.fromEntries(createRange(100).map((index) => [String(index).padEnd(1000, 'x'), null]));
  const cases: [body: unknown, message: string][] = [
    [{ params: { password: ['s3cret'] } }, 'body/params/password cannot be an array'],
    [{ params: { login: { password: 's3cret' } } }, 'body/params/login cannot be an object'],
    [{ params: 'password=s3cret' }, 'body/params cannot be a string of 15 characters: expected type object.'],
    ['password=s3cret', 'body cannot be a string of 15 characters'],
    [{ [url]: 1 }, "unknown field 'postgres://user:***@127.0.0.1/database'"],
    [{ settings: { 'state.url': url } }, "received 'postgres://127.0.0.1/***', expected 'auto'."],
    [{ params: invalidParams }, 'cannot be null'],
  ];
  for (const [body, message] of cases) {
    const response = await server.sendRequest('/v1/jobs/test/runs', { method: 'POST', body: JSON.stringify(body) });
    const text = await response.text();
    expect([response.status, text]).toEqual([400, expect.stringContaining(message)]);
    expect(text).not.toContain('s3cret');
    expect(text.length).toBeLessThan(1000);
  }
});

test('the event stream reports a run from start to end', async () => {
  const server = await startServerWithJob();
  const response = await server.sendRequest('/v1/events');
  await server.callApi('POST', '/v1/jobs/test/runs');
  const events: string[] = [];
  for await (const { name, data } of readEvents(response)) {
    if (name !== 'progress' && name !== 'workers') events.push(name === 'run' ? data.run.state : name);
    if (events.at(-1) === 'succeeded') break;
  }
  expect([...new Set(events)]).toEqual(['role', 'running', 'succeeded']);
});

test('a client that does not read the event stream is disconnected', async () => {
  const events = new Subject<ServerEvent>();
  const tokens = { admin: 'a', worker: 'b', ingest: 'c' };
  const app = await createApp({ log: pino({ enabled: false }), tokens, host: '127.0.0.1', allowedHosts: [] });
  addEventRoute(app, { events, role: 'leader' });
  const socket = connect(Number(new URL(await app.listen({ host: '127.0.0.1', port: 0 })).port), '127.0.0.1');
  onTestFinished(() => socket.destroy() && app.close());
  socket.write('GET /v1/events HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer a\r\n\r\n');
  await expect.poll(() => events.observed).toBe(true);
  await expect
    .poll(() => {
      events.next({ type: 'job-removed', name: 'x'.repeat(500_000) });
      return !events.observed;
    })
    .toBe(true);
});
