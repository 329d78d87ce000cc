import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { gzipSync } from 'node:zlib';
import { pino } from 'pino';
import { lastValueFrom } from 'rxjs';
import { expect, onTestFinished, test } from 'vitest';
import { fromHttp } from '../../../dsl/index.ts';
import { createApp, startListening } from '../../../src/server/http/app.ts';
import { MAX_INGEST_BODY_BYTES } from '../../../src/server/http/limits.ts';
import { addIngestRoute } from '../../../src/server/http/routes/ingest-route.ts';
import { createJobSource, createProject } from '../../support/cli.ts';
import { readText, resolveRepoPath } from '../../support/files.ts';
import { toMultiset } from '../../support/records.ts';
import { createServiceFixture } from '../../unit/server/fixture.ts';
import { createIdempotencyHeader, ECHO_JOB_FILES, postRecords, startIngestRun } from './fixture.ts';

const GZIP_HEADERS = { 'content-encoding': 'gzip' };

test('accepts irregularly formatted bodies, and stores no records from an invalid body', async () => {
  const { url, getResults } = await startIngestRun(createProject(ECHO_JOB_FILES));
  const oversizedBody = '1\n'.repeat(MAX_INGEST_BODY_BYTES / 2 + 1);
  const invalidRequests: [string | Buffer, object, number, string][] = [
    ['1\r\n\r\n{"a":\n4', {}, 400, 'Line 3 is not valid JSON'],
    ['1,2', {}, 400, 'Line 1 is not valid JSON'],
    [Buffer.from('1\n"\xff"', 'latin1'), {}, 400, 'Line 2 is not UTF-8'],
    [`1\n${'['.repeat(5000)}${']'.repeat(5000)}`, {}, 400, 'Line 2 exceeds the maximum nesting depth of 64'],
    ['1', GZIP_HEADERS, 400, 'not gzip'],
    ['1', { 'content-encoding': 'br' }, 400, 'Unsupported Content-Encoding'],
    ['1', createIdempotencyHeader('k'.repeat(256)), 400, "headers/idempotency-key cannot be 'kkk"],
    [oversizedBody, {}, 413, 'limit of 8MB: received at least 8,388,610 bytes'],
    [gzipSync(oversizedBody), GZIP_HEADERS, 413, 'gzip bytes decompress to more than that'],
    ['1', { authorization: 'Bearer worker' }, 401, 'ingest token'],
    ['1', { origin: 'https://example.com' }, 403, 'cross-origin requests from'],
  ];
  for (const [body, headers, status, message] of invalidRequests)
    expect(await postRecords(url, body, headers)).toMatchObject({
      status,
      error: { message: expect.stringContaining(message) },
    });
  expect(await postRecords(url, '1', {}, 'other')).toMatchObject({
    status: 404,
    error: { hint: 'The job reads these streams: events.' },
  });

  expect(await postRecords(url, '')).toMatchObject({ status: 200, records: 0 });
  expect(await postRecords(url, '\ufeff{"a":"é\\n"}\r\n\r\n  \nnull\n[1]')).toMatchObject({
    records: 3,
    isRepeat: false,
  });
  await postRecords(url, gzipSync('"zipped"\n'), {
    ...GZIP_HEADERS,
    'content-type': 'application/json',
    authorization: 'Bearer admin',
  });
  await expect.poll(getResults).toEqual([{ a: 'é\n' }, null, [1], 'zipped']);
});

test('rejects a job that cannot receive ingest requests, with a hint', async () => {
  expect(await createProject(ECHO_JOB_FILES).runJob()).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('--port'),
  });
  await expect(lastValueFrom(fromHttp('events'))).rejects.toMatchObject({ hint: expect.stringContaining('--port') });
  expect(() => fromHttp('a/b')).toThrow('The name of fromHttp');
  const duplicateStreamProject = createProject({
    'job.ts': createJobSource("m.merge(m.fromHttp('a'), m.fromHttp('a'))"),
  });
  expect((await duplicateStreamProject.runJob(['--port', '0'])).stderr).toContain('twice');
  const { port } = new URL((await startIngestRun(createProject(ECHO_JOB_FILES))).url);
  expect(await createProject(ECHO_JOB_FILES).runJob(['--port', port])).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('Cannot listen'),
  });
});

test('a job that completes early exits after responding to its last request', async () => {
  const { url, exitResult } = await startIngestRun(
    createProject({ 'job.ts': createJobSource("m.fromHttp('events').pipe(m.take(2))") }),
  );
  expect(await postRecords(url, '1\n2\n3')).toMatchObject({ status: 200 });
  expect(await exitResult).toMatchObject({ code: 0, stdout: '1\n2\n' });
});

test('a full log returns 429 with Retry-After until a run trims it', async () => {
  const service = await createServiceFixture().openService({ limits: { streamBytes: 10 } });
  await service.deployFlow("m.fromHttp('events')");
  const tokens = { admin: 'admin', worker: 'worker', ingest: 'ingest' };
  const app = await createApp({ log: pino({ level: 'silent' }), host: '127.0.0.1', allowedHosts: [], tokens });
  addIngestRoute(app, service);
  await app.ready();
  const url = `http://127.0.0.1:${await startListening(app, '127.0.0.1', 0)}`;
  onTestFinished(() => app.server.close().closeAllConnections());
  await postRecords(url, '1234567');
  expect(await postRecords(url, '1\n2')).toMatchObject({ status: 429, retryAfter: '1' });
  await service.startRun('j');
  await expect.poll(async () => (await postRecords(url, '1\n2')).status).toBe(200);
});

test('the limit on unbounded runs reserves capacity for bounded runs', async () => {
  const service = await createServiceFixture().openService({ limits: { activeRuns: 2, unboundedRuns: 1 } });
  const flow = "params.name === 'none' ? m.range(0, 2) : m.fromHttp(params.name)";
  await service.deployFlow(flow, { settings: { 'job.concurrency': 3 } }, "params: { name: 'none' },");
  const startRun = async (name: string) => (await service.startRun('j', { params: { name } })).id;
  await startRun('a');
  await expect.poll(async () => service.getIngestLog('a')).toBeDefined();
  await expect(service.readOutput(await startRun('b'))).rejects.toThrow('limit of 1 unbounded runs');
  expect(await service.readOutput(await startRun('none'))).toBe('0\n1\n');
});

test('the example accepts the curl command in its comment', async () => {
  const source = readText(resolveRepoPath('examples/page-views.ts'));
  const testProject = createProject({ 'job.ts': source });
  const { url, getResults } = await startIngestRun(testProject, [], { MILLRACE_INGEST_TOKEN: '' });
  const command = (/curl .*/.exec(source) as string[])[0].replace('http://127.0.0.1:7420', url);
  const runCurl = () => promisify(execFile)('sh', ['-c', `${command} --noproxy '*'`], { cwd: testProject.directory });
  for (let i = 0; i < 2; i++) expect(JSON.parse((await runCurl()).stdout)).toEqual({ records: 1, isRepeat: false });
  const slowView = { slow: '/cart', ms: 1800 };
  await expect.poll(() => toMultiset(getResults())).toEqual(toMultiset([slowView, slowView, { newVisitor: 'v1' }]));
});
