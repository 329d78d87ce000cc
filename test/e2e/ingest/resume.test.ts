import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { createJobSource, createProject } from '../../support/cli.ts';
import { listFileNames, parseNdjson, readText } from '../../support/files.ts';
import { startServer } from '../../support/server.ts';
import { postRecords, startIngestRun, TOKENS } from './fixture.ts';

const FREQUENT_CHECKPOINT_ARGS = ['--set', 'checkpoint.interval=50ms'];
const THROWING_STEP = "(view) => { if (view.isInvalid) throw new Error('invalid view'); return view; }";

const createCountingJob = (step: string, window = '1m', sink = '') =>
  createJobSource(`m.fromHttp('events').pipe(
    m.map(${step}),
    m.eventTime((view) => view.at, { lateness: 0 }),
    m.aggregateBy((view) => view.page, { views: m.agg.count() }, { window: m.tumbling('${window}') }),
    ${sink}
  )`);
const formatViews = (...records: object[]) =>
  records.map((view) => `${JSON.stringify({ page: '/', ...view })}\n`).join('');

test('a resumed stream uses the latest version, and retains open windows after an incompatible version is rejected', async () => {
  const server = await startServer({ files: { 'job.ts': createCountingJob(THROWING_STEP) }, env: TOKENS });
  const deploySource = (source: string) => {
    writeFileSync(join(server.project.directory, 'job.ts'), source);
    return server.deployJob('job.ts', ...FREQUENT_CHECKPOINT_ARGS);
  };
  await deploySource(createCountingJob(THROWING_STEP));
  const { id } = await server.callApi('POST', '/v1/jobs/test/runs');
  const getRun = () => server.callApi('GET', `/v1/runs/${id}`);
  await postRecords(server.url, formatViews({ at: 1000 }, { at: 2000 }));
  await expect.poll(async () => (await getRun()).progress?.stages[0]?.recordsIn).toBe(2);
  const checkpointId = (await getRun()).progress.checkpoint?.id ?? 0;
  await expect.poll(async () => (await getRun()).progress.checkpoint?.id).toBeGreaterThan(checkpointId + 1);
  await postRecords(server.url, formatViews({ at: 3000, isInvalid: true }));
  await expect.poll(async () => (await getRun()).failure?.message).toContain('invalid view');

  await deploySource(createCountingJob('(view) => view', '2m'));
  const incompatibleResume = await server.runCli(['resume', id]);
  expect(incompatibleResume.stderr).toContain('version 2 of test, the latest, instead of version 1');
  await expect.poll(getRun).toMatchObject({ version: 2, failure: { code: 'CANNOT_RECOVER' } });

  await deploySource(createCountingJob('(view) => view'));
  const resumed = server.startCli(['resume', id, '--wait']);
  let output = '';
  resumed.child.stdout.on('data', (text) => (output += text));
  await postRecords(server.url, formatViews({ at: 70_000 }));
  await expect.poll(() => output).toContain('\n');
  expect(parseNdjson(output)).toMatchObject([{ views: 3 }]);
  const log = await resumed.waitForLog('version 3 of test, the latest, instead of version 2');
  expect(log.match(/The run resumes from its stored state/g)).toHaveLength(1);
  expect(await getRun()).toMatchObject({ version: 3, state: 'running' });
});

test('a resumed batch run retains its version', async () => {
  const failingJob = createJobSource("m.from([1]).pipe(m.subtasks(() => { throw new Error('injected failure'); }))");
  const server = await startServer({ files: { 'job.ts': failingJob, 'fixed.ts': createJobSource('m.from([1])') } });
  await server.deployJob();
  const { id } = await server.callApi('POST', '/v1/jobs/test/runs');
  await expect.poll(() => server.callApi('GET', `/v1/runs/${id}`)).toMatchObject({ state: 'failed' });
  await server.deployJob('fixed.ts');
  const { code, stderr } = await server.runCli(['resume', id, '--wait']);
  expect({ code, stderr }).toEqual({ code: 1, stderr: expect.stringContaining('injected failure') });
  expect(await server.callApi('GET', `/v1/runs/${id}`)).toMatchObject({ version: 1 });
});

test('a rejected run prints no ingest URL, suggests a resume, and does not block that resume', async () => {
  const createWritingJob = (window: string) => createCountingJob('(view) => view', window, "m.writeNdjson('out')");
  const testProject = createProject({ 'job.ts': createWritingJob('1m') });
  const firstRun = await startIngestRun(testProject, FREQUENT_CHECKPOINT_ARGS);
  await postRecords(firstRun.url, formatViews({ at: 1000 }, { at: 70_000 }));
  await expect.poll(() => listFileNames(join(testProject.directory, 'out'))).not.toEqual([]);
  await firstRun.killProcess();

  const newRunResult = await testProject.runJob(['--port', '0']);
  expect(newRunResult.stderr).toMatch(/out already exists[\s\S]*use --resume.*remove it/);
  writeFileSync(join(testProject.directory, 'job.ts'), createWritingJob('2m'));
  const changedRunResult = await testProject.runJob(['--port', '0', '--resume']);
  expect(changedRunResult.stderr).toContain('The checkpoint holds the state of');
  expect(newRunResult.stderr + changedRunResult.stderr).not.toContain('Post NDJSON');

  writeFileSync(join(testProject.directory, 'job.ts'), createWritingJob('1m'));
  const resumed = await startIngestRun(testProject, ['--resume', ...FREQUENT_CHECKPOINT_ARGS]);
  await postRecords(resumed.url, formatViews({ at: 71_000 }, { at: 130_000 }));
  const readParts = () =>
    listFileNames(join(testProject.directory, 'out')).map((name) => readText(testProject.directory, 'out', name));
  await expect.poll(() => parseNdjson(readParts().join(''))).toMatchObject([{ views: 1 }, { views: 2 }]);
  expect(changedRunResult.stderr + (await resumed.killProcess()).stderr).not.toContain('is not restored');
});

test('a stream counts rejects before the first checkpoint, and reports their path once', async () => {
  const testProject = createProject({ 'job.ts': createCountingJob('(view) => view') });
  const { url, waitForLog } = await startIngestRun(testProject, ['--set', 'checkpoint.interval=1h']);
  await postRecords(url, formatViews({ at: 70_000 }, { at: 1 }, { at: 2 }));
  const log = await waitForLog('; 2 rejected');
  expect(log.match(/A record was rejected. See .millrace.rejects.\w+.ndjson/g)).toHaveLength(1);
});

test('a stream on a server counts each reject once across a resume', async () => {
  const server = await startServer({ files: { 'job.ts': createCountingJob('(view) => view') }, env: TOKENS });
  await server.deployJob('job.ts', ...FREQUENT_CHECKPOINT_ARGS);
  const { id } = await server.callApi('POST', '/v1/jobs/test/runs');
  const getRejectCount = async () => (await server.callApi('GET', `/v1/runs/${id}`)).progress?.rejects;
  await postRecords(server.url, formatViews({ at: 70_000 }, { at: 1 }, { at: 2 }));
  await expect.poll(getRejectCount).toBe(2);
  await server.callApi('POST', `/v1/runs/${id}/cancel`);
  await server.callApi('POST', `/v1/runs/${id}/resume`);
  await postRecords(server.url, formatViews({ at: 3 }));
  await expect
    .poll(async () => parseNdjson(await (await server.sendRequest(`/v1/runs/${id}/rejects`)).text()).length)
    .toBe(3);
  await expect.poll(getRejectCount).toBe(3);
  expect((await server.runCli(['logs', id])).stdout).toContain(`See "millrace rejects ${id}"`);
});
