/** Starts a server on the state that a released version stored. restore.ts describes how a fixture is relocated. */
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { parseNdjson } from '../../support/files.ts';
import { toMultiset } from '../../support/records.ts';
import { startServer } from '../../support/server.ts';
import { readFixtureJson, restoreFixture } from './restore.ts';

const { runIds, responses } = readFixtureJson('server', 'server.json');

async function restoreServer(args: string[] = []) {
  const fixture = restoreFixture('server');
  const server = await startServer({ project: fixture.project, args });
  const getText = async (path: string) => (await server.sendRequest(path)).text();
  return {
    ...fixture,
    server,
    getText,
    /** Returns the results of run `id`, once the run has ended. */
    getResults: async (id: string) => parseNdjson(await getText(`/v1/runs/${id}/results`)),
    getCalls: (name: string) => fixture.readRecords('calls.ndjson').filter((call) => call.name === name),
  };
}

const listExplicitSettings = ({ settings }: { settings: { name: string; value: string; origin: string }[] }) =>
  settings
    .filter(({ origin }) => ['job', 'deploy', 'start'].includes(origin))
    .map(({ name, value, origin }) => `${origin} ${name}=${value}`);

test('a server shows the jobs, history, results, logs and subtasks that a release stored', async () => {
  const { server, getText, getResults } = await restoreServer(['--workers', '0']);

  const report = await server.callApi('GET', '/v1/jobs/report');
  expect(report).toMatchObject({ version: 2, nextRunAt: '2999-01-01T00:00:00.000Z', params: { prefix: 'second' } });
  expect(report.declaredParams).toEqual([
    { name: 'prefix', type: 'string' },
    { name: 'count', type: 'number', default: '2' },
    { name: 'since', type: 'date', default: '1970-01-01T00:00:00.000Z' },
    { name: 'failAt', type: 'number', default: '-1' },
  ]);
  expect(await server.callApi('GET', '/v1/jobs/scheduled')).toMatchObject({
    isPaused: true,
    schedule: '2020-01-01T00:00:00Z',
  });
  expect(await server.callApi('GET', '/v1/runs?job=scheduled')).toMatchObject([
    { trigger: 'pipe', state: 'succeeded' },
    { trigger: 'schedule', state: 'succeeded', scheduledAt: '2020-01-01T00:00:00.000Z' },
  ]);

  // Summaries, charts and failures, as the release's API returned them.
  for (const [path, response] of Object.entries<object>(responses))
    expect(await server.callApi('GET', path)).toMatchObject(response);

  const succeededRun = await server.callApi('GET', `/v1/runs/${runIds.succeeded}`);
  expect(succeededRun).toMatchObject({ version: 1, state: 'succeeded', params: { prefix: 'first', count: 3 } });
  expect(listExplicitSettings(succeededRun)).toEqual([
    'job history.keep=50',
    'start task.retries=1',
    'deploy task.retry-interval=1ms',
  ]);
  expect(await getResults(runIds.succeeded)).toEqual(['first 0 2020', 'first 1 2020', 'first 2 2020']);
  expect(await getText(`/v1/runs/${runIds.succeeded}/logs`)).toBe('reporting 0\nreporting 1\nreporting 2\n');
  const { stdout, stderr } = await server.runCli(['logs', runIds.failed]);
  for (const text of [
    'reporting 1',
    'The report failed.',
    'It has no data.',
    'concatMap on 1 failed after 1 attempt.',
    'job.mjs:',
  ])
    expect(stdout + stderr).toContain(text);

  const subtasksPath = `/v1/runs/${runIds.secondRerun}/subtasks`;
  const { subtasks } = await server.callApi('GET', subtasksPath);
  expect(subtasks).toMatchObject([
    { label: 'value 1', state: 'succeeded', attempts: 1 },
    { label: 'value 2', state: 'succeeded', attempts: 1 },
    { label: 'value 3', state: 'succeeded', attempts: 2 },
    { label: 'value 4', state: 'failed', attempts: 2 },
    { label: null, state: 'succeeded', attempts: 1 },
  ]);
  expect(await server.callApi('GET', `${subtasksPath}/${subtasks[2].id}`)).toMatchObject({
    input: { text: '3' },
    result: { text: '9' },
    attempts: [
      { worker: '0', error: expect.stringContaining('No 3.'), log: { text: 'squaring 3\n' } },
      { worker: '0', error: null, log: { text: 'squaring 3\n' } },
    ],
  });
  expect((await server.callApi('GET', `/v1/runs/${runIds.failing}/subtasks`)).counts).toEqual({
    waiting: 0,
    running: 0,
    succeeded: 2,
    failed: 1,
  });
  const conflictResponse = await server.sendRequest(`/v1/runs/${runIds.firstRerun}/subtasks/rerun-failed`, {
    method: 'POST',
  });
  expect([conflictResponse.status, await conflictResponse.text()]).toEqual([
    409,
    expect.stringContaining(runIds.secondRerun),
  ]);
});

test("a server continues a release's unfinished runs, and runs its bundles", async () => {
  const { server, directory, readRecords, getResults, getCalls } = await restoreServer();
  const getRun = (id: string) => server.callApi('GET', `/v1/runs/${id}`);
  const waitForRun = (id: string) => expect.poll(() => getRun(id));
  const postRecords = async (name: string, body: string) =>
    expect((await server.sendRequest(`/v1/streams/${name}`, { method: 'POST', body })).status).toBe(200);
  const startRun = async (name: string): Promise<string> =>
    (await server.callApi('POST', `/v1/jobs/${name}/runs`, {})).id;

  await postRecords('amounts', '4\n5\n6\n');
  expect(await getResults(runIds.stream)).toEqual([1, 3, 6, 10, 15, 21].map((state) => ({ key: 'total', state })));
  await postRecords('backlog', '3\n');
  expect(await getResults(await startRun('idle'))).toEqual([1, 2, 3]);
  expect(await getResults(await startRun('report'))).toEqual(['second 0 1970', 'second 1 1970']);

  await server.callApi('POST', `/v1/runs/${runIds.failing}/resume`);
  expect(await getResults(runIds.failing)).toEqual([0, 1, 2]);
  expect(getCalls('failing').filter(({ isResumed }) => isResumed)).toMatchObject([{ value: 2 }]);

  const rerun = await server.callApi('POST', `/v1/runs/${runIds.secondRerun}/subtasks/rerun-failed`);
  expect(await getResults(rerun.run)).toEqual([1 + 4 + 9 + 16]);
  const firstCall = getCalls('rerun').find(({ value }) => value === 4);
  expect(getCalls('rerun').filter(({ isResumed }) => isResumed)).toEqual([{ ...firstCall, isResumed: true }]);

  // The release had decided to commit, so the output is what it had staged.
  await waitForRun(runIds.decided).toMatchObject({ state: 'succeeded' });
  const rows = [0, 1, 2].map((id) => ({ id, isResumed: false }));
  expect(getCalls('decided')).toMatchObject([{ records: rows, isResumed: true }]);
  expect(readRecords('output/decided.ndjson')).toEqual(rows);
  const parts = readdirSync(join(directory, 'output/decided'));
  expect(toMultiset(parts.flatMap((name) => readRecords(`output/decided/${name}`)))).toEqual(toMultiset(rows));

  // One run has used its only retry, one still waits to retry, and one is past its deadline.
  await waitForRun(runIds.retries).toMatchObject({ state: 'failed' });
  expect(getCalls('retries').map(({ isResumed }) => isResumed)).toEqual([false, false, true]);
  expect(await getRun(runIds.retryAt)).toMatchObject({ state: 'running' });
  expect(await getRun(runIds.timeout)).toMatchObject({
    failure: { code: 'TIMEOUT', message: expect.stringContaining('20s') },
  });
  for (const name of ['retryAt', 'timeout']) expect(getCalls(name), name).toEqual([{ name, isResumed: false }]);
});
