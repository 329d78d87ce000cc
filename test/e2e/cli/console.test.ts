import { existsSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { LocalLog } from '../../../src/server/local/local-log.ts';
import { Database } from '../../../src/store/database.ts';
import { createJobSource, createProject } from '../../support/cli.ts';
import { readEvents } from '../../support/events.ts';
import { readText } from '../../support/files.ts';
import { startLocalConsole } from '../../support/local-console.ts';

const CONSOLE_OPEN_MESSAGE = 'The console stays open';
const BLOCKING_PRELUDE = `import { existsSync } from 'node:fs'; const waitForRelease = async (n) => { console.log('blocked'); while (!existsSync('released')) await new Promise((resolve) => setTimeout(resolve, 20)); return n; };`;
const BLOCKING_JOB = createJobSource('m.once(() => [1]).pipe(rx.concatMap(waitForRelease))', '', BLOCKING_PRELUDE);

test('serves a run while it executes, and after it ends until Ctrl-C', async () => {
  const { id, url, sendRequest, callApi, waitForLog, child, exitResult, directory } = await startLocalConsole(
    { 'job.ts': BLOCKING_JOB },
    ['--set=task.retries=1'],
  );
  expect((await fetch(`${url}/v1/runs`)).status).toBe(401);
  expect(await callApi('/v1/jobs')).toMatchObject([{ name: 'test', running: 1 }]);
  expect((await callApi('/v1/jobs/test')).settings).toContainEqual({ name: 'task.retries', value: '1', origin: 'set' });
  expect(await callApi('/v1/runs?job=test')).toMatchObject([{ id, state: 'running' }]);
  expect(await callApi('/v1/runs?state=failed')).toEqual([]);
  await expect.poll(() => callApi('/v1/workers')).toMatchObject([{ isLocal: true, runs: 1 }]);

  const log = await sendRequest(`/v1/runs/${id}/logs?follow=true`);
  for await (const { name } of readEvents(await sendRequest('/v1/events'))) {
    if (name === 'progress') writeFileSync(join(directory, 'released'), '');
    if (name === 'run') break;
  }
  expect(await log.text()).toBe('blocked\n');
  await waitForLog(CONSOLE_OPEN_MESSAGE);
  expect(await callApi(`/v1/runs/${id}`)).toMatchObject({
    state: 'succeeded',
    summary: { rejects: 0 },
    progress: null,
  });
  expect((await callApi(`/v1/runs/${id}/charts`)).tasks).toMatchObject([{ state: 'finished' }]);
  expect(existsSync(join(directory, '.millrace'))).toBe(false);
  child.kill('SIGINT');
  expect(await exitResult).toMatchObject({ code: 0, stdout: '1\n' });
});

test("preserves a failure's exit code, shows its source line and rejects, and reports which actions require a server", async () => {
  const flow = `m.readNdjson('in.ndjson', { onError: 'reject', maxRejects: 5 }).pipe(rx.toArray(), rx.map(() => { throw new Error('map failed'); }))`;
  const files = { 'job.ts': createJobSource(flow), 'in.ndjson': '{"a":1}\nnot json\n' };
  const { id, sendRequest, callApi, waitForLog, child, exitResult } = await startLocalConsole(files);
  await waitForLog(CONSOLE_OPEN_MESSAGE);
  expect((await callApi(`/v1/runs/${id}`)).failure).toMatchObject({
    message: 'map failed',
    place: expect.stringContaining('job.ts:5'),
  });
  expect(await (await sendRequest(`/v1/runs/${id}/rejects`)).text()).toContain('not json');
  for (const [method, path, status, hint] of [
    ['POST', `/v1/runs/${id}/resume`, 409, '--resume'],
    ['POST', `/v1/runs/${id}/cancel`, 409, 'Only a queued or running run can be cancelled'],
    ['GET', `/v1/runs/${id}/results`, 409, 'standard output'],
    ['POST', '/v1/jobs/test/runs', 409, 'millrace server'],
    ['POST', '/v1/workers/0/drain', 409, 'Cancel the run'],
    ['GET', '/v1/runs/other', 404, id],
  ] as const) {
    const response = await sendRequest(path, { method });
    expect([response.status, await response.text()]).toEqual([status, expect.stringContaining(hint)]);
  }
  child.kill('SIGINT');
  expect((await exitResult).code).toBe(1);
});

test('keeps serving after a cancellation from the console, but exits on Ctrl-C during the run', async () => {
  const cancelled = await startLocalConsole({ 'job.ts': BLOCKING_JOB });
  expect(await cancelled.callApi(`/v1/runs/${cancelled.id}/cancel`, 'POST')).toMatchObject({ state: 'cancelled' });
  await cancelled.waitForLog(CONSOLE_OPEN_MESSAGE);
  const interrupted = await startLocalConsole({ 'job.ts': BLOCKING_JOB });
  for (const { child, exitResult } of [cancelled, interrupted]) {
    child.kill('SIGINT');
    expect((await exitResult).code).toBe(130);
  }
  expect((await interrupted.exitResult).stderr).not.toContain(CONSOLE_OPEN_MESSAGE);
});

test('reruns a subtask during the run, and retains the journal only until Ctrl-C', async () => {
  const subtaskSource = `async (name) => { if (name === 'slow') await waitForRelease(); else if (name === 'failing' || !existsSync('fixed')) throw new Error('subtask failed'); return name; }`;
  const flow = `m.once(() => ['slow', 'flaky', 'failing']).pipe(m.subtasks(${subtaskSource}, { label: (name) => name, onFailure: 'reject' }))`;
  const { id, callApi, waitForLog, child, exitResult, directory, runJob } = await startLocalConsole({
    'job.ts': createJobSource(flow, '', BLOCKING_PRELUDE),
  });
  const subtasksPath = `/v1/runs/${id}/subtasks`;
  const waitForCounts = (counts: object) => expect.poll(() => callApi(subtasksPath)).toMatchObject({ counts });
  await waitForCounts({ failed: 2 });
  const [, flaky, alwaysFailing] = (await callApi(subtasksPath)).subtasks;
  writeFileSync(join(directory, 'fixed'), '');
  expect(await callApi(`${subtasksPath}/${flaky.id}/rerun`, 'POST')).toEqual({ run: id, count: 1 });
  await waitForCounts({ succeeded: 1 });
  writeFileSync(join(directory, 'released'), '');
  await waitForLog(CONSOLE_OPEN_MESSAGE);
  await waitForCounts({ succeeded: 2, failed: 1 });
  expect((await callApi(`${subtasksPath}/${alwaysFailing.id}/rerun`, 'POST')).error.hint).toContain(
    'Run the command again',
  );
  expect((await runJob(['--resume'])).stderr).toContain('nothing to resume');

  child.kill('SIGINT');
  expect(await exitResult).toMatchObject({ code: 0, stdout: '"flaky"\n"slow"\n' });
  const db = await Database.open(join(directory, '.millrace/state.db'));
  for (const table of ['runs', 'journal'] as const)
    expect(await db.read((sql) => sql.selectFrom(table).selectAll().execute())).toEqual([]);
  await db.close();
});

test('writes its token to a private file instead of the log, and deletes the file on exit', async () => {
  const { token, linkFile, waitForLog, child, exitResult } = await startLocalConsole({
    'job.ts': createJobSource('m.range(0, 1)'),
  });
  await waitForLog(CONSOLE_OPEN_MESSAGE);
  if (process.platform !== 'win32') expect(statSync(linkFile).mode & 0o777).toBe(0o600);
  child.kill('SIGINT');
  expect((await exitResult).stderr).not.toContain(token);
  expect(existsSync(linkFile)).toBe(false);
});

test('shares --port with HTTP ingest', async () => {
  const { url, waitForLog, directory } = await startLocalConsole(
    { 'job.ts': createJobSource("m.fromHttp('clicks')") },
    ['--port=0'],
  );
  await waitForLog(`Post NDJSON to ${url}/`);
  const headers = { authorization: `Bearer ${readText(directory, '.millrace/tokens/ingest').trim()}` };
  expect((await fetch(`${url}/v1/streams/clicks`, { method: 'POST', headers, body: '{"a":1}\n' })).ok).toBe(true);
  expect((await fetch(`${url}/v1/runs`, { headers })).status).toBe(401);

  const secondRun = await createProject({ 'job.ts': BLOCKING_JOB }).runJob(['--console', '--port', new URL(url).port]);
  expect(secondRun).toMatchObject({ code: 2, stderr: expect.stringContaining('Cannot listen') });
});

test('exits immediately if the job fails to load', async () => {
  expect(await createProject({ 'job.ts': 'export default 1;' }).runJob(['--console'])).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('export default'),
  });
});

test('retains only the tail of a long log, and reports the truncation', async () => {
  const log = new LocalLog();
  for (let line = 0; line < 10_000; line++) log.write(`${String(line).padEnd(999)}\n`);
  log.write('last');
  log.close();
  const readLog = async (offset: number) => {
    let text = '';
    for await (const { bytes } of log.read(offset, true, new AbortController().signal)) text += Buffer.from(bytes);
    return text;
  };
  expect(await readLog(0)).toMatch(/^\[(\d+) lines were trimmed.*\n\1 /);
  expect(await readLog(9999)).toBe(`${'9999'.padEnd(999)}\nlast\n`);
});
