import { once } from 'node:events';
import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { run } from 'millrace';
import { expect, onTestFinished, test, vi } from 'vitest';
import { createJobSource } from '../../support/cli.ts';
import { parseNdjson, readText, splitLines } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';
import { startServer } from '../../support/server.ts';

/** `waitForRelease` blocks record 5 until a file named `release` exists. */
const BLOCKING_PRELUDE = `import { existsSync } from 'node:fs'; import { setTimeout as sleep } from 'node:timers/promises';
async function waitForRelease(n) { if (n === 5) console.log('waiting for release'); while (n === 5 && !existsSync('release')) await sleep(20); return n; }`;
const BLOCKING_JOB = createJobSource(
  'm.range(0, 10).pipe(m.subtasks(waitForRelease), m.sortBy((n) => n))',
  '',
  BLOCKING_PRELUDE,
);

test('a deployed job runs without its source files or packages, and its errors report source locations', async () => {
  const server = await startServer({
    files: {
      'app/job.ts': createJobSource(
        'm.range(0, params.count).pipe(m.map(check))',
        'params: { count: 2 },',
        "import { check } from './my lib/check.ts';",
      ),
      'app/my lib/check.ts': `import twice from 'twice'; import { readPostgres } from 'millrace/postgres'; import { fromFetch } from 'rxjs/fetch';
export function check(n: number) {
  console.log('received', n, typeof readPostgres, typeof fromFetch);
  if (n === 2) throw new RangeError('out of range');
  return twice(n);
}`,
      'app/node_modules/twice/index.js': "require('node:os'); module.exports = (n) => n * 2;",
    },
  });
  await server.deployJob('app/job.ts');
  rmSync(join(server.project.directory, 'app'), { recursive: true });

  const successResult = await server.runCli(['start', 'test', '--wait', '--summary', 'summary.json']);
  expect(successResult).toMatchObject({
    code: 0,
    stdout: '0\n2\n',
    stderr: expect.stringMatching(/received 1.*Succeeded/s),
  });
  expect(JSON.parse(readText(server.project.directory, 'summary.json')).state).toBe('succeeded');
  const failureResult = await server.runCli(['start', 'test', '--wait', '-p', 'count=3']);
  expect(failureResult).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('RangeError: out of range\n  at my lib/check.ts:4:'),
  });
  expect(await server.runCli(['start', 'test', '--wait', '-p', 'cont=3'])).toMatchObject({
    code: 2,
    stderr: expect.stringMatching(/\bcont\b/),
  });

  const runJsonCommand = async (...args: string[]) => JSON.parse((await server.runCli([...args, '--json'])).stdout);
  const [succeededRun] = await runJsonCommand('runs', 'test', '--state', 'succeeded');
  expect(await runJsonCommand('logs', succeededRun.id)).toContain('received 0 function function');
  expect(await runJsonCommand('jobs')).toMatchObject([{ name: 'test', version: 1 }]);
  expect((await server.runCli(['runs'])).stdout).toMatch(/^ID +JOB +STATE.* failed .*out of range/s);
  expect(splitLines((await server.runCli(['workers'])).stdout)).toHaveLength(2);
});

test('a rejected deploy leaves the previous version active', async () => {
  const server = await startServer({
    files: {
      'job.ts': createJobSource('m.range(0, 1)'),
      'cron.ts': createJobSource('m.range(0, 2)', "settings: { 'job.schedule': '61 * * * *' },"),
      'syntax.ts': createJobSource('m.range(0, 2) 3'),
      'throws.ts': createJobSource('m.range(0, 2).missingMethod()'),
    },
  });
  await server.deployJob();
  for (const [file, message] of Object.entries({
    'cron.ts': 'job.schedule',
    'syntax.ts': 'syntax.ts:5',
    'throws.ts': 'throws.ts:5',
  }))
    expect
      .soft(await server.runCli(['deploy', file]))
      .toMatchObject({ code: 2, stderr: expect.stringContaining(message) });
  expect((await server.runCli(['start', 'test', '--wait'])).stdout).toBe('0\n');
});

test('Ctrl-C cancels an awaited run, and resume continues it', async () => {
  const server = await startServer({ files: { 'job.ts': BLOCKING_JOB } });
  await server.deployJob();
  const startCommand = server.startCli(['start', 'test', '--wait']);
  await startCommand.waitForLog('waiting for release');
  startCommand.child.kill('SIGINT');
  expect((await startCommand.exitResult).code).toBe(130);
  const [{ id, state }] = await server.callApi('GET', '/v1/runs');
  expect(state).toBe('cancelled');
  writeFileSync(join(server.project.directory, 'release'), '');
  const resumed = await server.runCli(['resume', id, '--wait']);
  expect([resumed.code, parseNdjson(resumed.stdout)]).toEqual([0, createRange(10)]);
});

test('logs --follow exits when the run is cancelled', async () => {
  const server = await startServer({ files: { 'job.ts': BLOCKING_JOB } });
  await server.deployJob();
  const id = (await server.runCli(['start', 'test'])).stdout.trim();
  const logsCommand = server.startCli(['logs', id, '--follow']);
  await once(logsCommand.child.stdout, 'data');
  expect((await server.runCli(['cancel', id])).code).toBe(0);
  expect((await logsCommand.exitResult).code).toBe(0);
});

test.each(['SIGTERM', 'SIGKILL'] as const)(
  'start --wait receives each result once across a %s of the server',
  async (signal) => {
    const server = await startServer({
      files: { 'job.ts': createJobSource('m.range(0, 10).pipe(m.concatMap(waitForRelease))', '', BLOCKING_PRELUDE) },
    });
    await server.deployJob();
    const startCommand = server.startCli(['start', 'test', '--wait']);
    await once(startCommand.child.stdout, 'data');
    expect((await server.stop(signal)).code).toBe(signal === 'SIGTERM' ? 0 : null);
    writeFileSync(join(server.project.directory, 'release'), '');
    await startServer({ project: server.project, args: ['--port', new URL(server.url).port] });
    expect(await startCommand.exitResult).toMatchObject({ code: 0, stdout: `${createRange(10).join('\n')}\n` });
  },
);

test('a client skips an unreachable server, and reports an error when all servers are unreachable', async () => {
  const [stoppedServer, runningServer] = await Promise.all([startServer(), startServer()]);
  await stoppedServer.stop();
  expect(
    await runningServer.runCli(['jobs', '--json', '--server', `${stoppedServer.url},${runningServer.url}`]),
  ).toMatchObject({
    stdout: '[]\n',
  });
  expect(await stoppedServer.runCli(['jobs'])).toMatchObject({
    code: 1,
    stderr: expect.stringContaining(`Cannot reach the server at ${stoppedServer.url}`),
  });
  const portConflictResult = await stoppedServer.runCli(['server', '--port', new URL(runningServer.url).port]);
  expect(portConflictResult).toMatchObject({ code: 2, stderr: expect.stringContaining('Cannot listen') });
});

test('run() with a server deploys the job and runs it there', async () => {
  const job = createJobSource(
    'm.range(0, params.count).pipe(m.map((n) => ({ n: n < 3 ? n : null.x })))',
    'params: { count: Number },',
  );
  const server = await startServer({ files: { 'job.ts': job } });
  vi.stubEnv('MILLRACE_TOKEN', server.token);
  onTestFinished(() => void vi.unstubAllEnvs());
  const runJob = (count: number) =>
    run(join(server.project.directory, 'job.ts'), { server: server.url, params: { count } });
  const { results, summary } = runJob(2);
  const records: unknown[] = [];
  for await (const record of results) records.push(record);
  expect(records).toEqual([{ n: 0 }, { n: 1 }]);
  expect((await summary).state).toBe('succeeded');
  await expect(runJob(4).summary).rejects.toThrow(TypeError);
});

test('every command accepts --server and --json, and the server accepts --workers', async () => {
  const job = createJobSource(
    'm.range(0, params.count).pipe(m.subtasks(waitForRelease))',
    'params: { count: Number },',
    BLOCKING_PRELUDE,
  );
  const server = await startServer({ files: { 'job.ts': job }, args: ['--workers', '2', '--set', 'history.keep=7'] });
  async function runJsonCommand(...args: string[]) {
    const { code, stdout, stderr } = await server.project.runCli([...args, '--json', '--server', server.url]);
    expect(code, stderr).toBe(0);
    return JSON.parse(stdout);
  }
  const expectedSetting = expect.objectContaining({ name: 'history.keep', value: '7', origin: 'set' });
  expect(await runJsonCommand('settings')).toContainEqual(expectedSetting);
  expect(JSON.parse((await server.runCli(['settings', '--json'])).stdout)).toContainEqual(expectedSetting);
  expect(await runJsonCommand('workers')).toHaveLength(2);
  expect(await runJsonCommand('deploy', 'job.ts', '-p', 'count=6')).toMatchObject({ name: 'test', version: 1 });
  const { id, params } = await runJsonCommand('start', 'test');
  expect(params).toEqual({ count: '6' });
  await expect.poll(() => runJsonCommand('logs', id)).toContain('waiting for release');
  expect(await runJsonCommand('cancel', id)).toMatchObject({ id });
  await expect.poll(() => runJsonCommand('runs')).toMatchObject([{ id, state: 'cancelled' }]);
  expect(await runJsonCommand('resume', id)).toMatchObject({ id, state: 'running' });
  await once(server.project.startCli(['worker', '--server', server.url]).child.stdout, 'data');
  await expect.poll(() => runJsonCommand('workers')).toHaveLength(3);
});

test('run() with a server accepts settings and an abort signal', async () => {
  const server = await startServer({ files: { 'job.ts': BLOCKING_JOB } });
  vi.stubEnv('MILLRACE_TOKEN', server.token);
  onTestFinished(() => void vi.unstubAllEnvs());
  const file = join(server.project.directory, 'job.ts');
  const abortController = new AbortController();
  const { progress$, summary } = run(file, { server: server.url, signal: abortController.signal });
  progress$.subscribe(() => abortController.abort());
  await expect(summary).rejects.toMatchObject({ code: 'CANCELLED' });
  await expect.poll(() => server.callApi('GET', '/v1/runs')).toMatchObject([{ state: 'cancelled' }]);
  const timedRun = run(file, { server: server.url, settings: { 'job.timeout': '100ms' } });
  await expect(timedRun.summary).rejects.toMatchObject({ code: 'TIMEOUT' });
});

test('a schedule can be paused and resumed, and a deploy reports when it changes or removes the schedule', async () => {
  const server = await startServer({ files: { 'job.ts': createJobSource('m.range(0, 1)') } });
  const deployJob = (...settings: string[]) =>
    server.runCli(['deploy', 'job.ts', ...settings.flatMap((setting) => ['--set', setting])]);
  const nightlySchedule = 'job.schedule=30 2 * * *';
  expect((await deployJob(nightlySchedule, 'job.time-zone=Europe/Paris')).stderr).toBe('');
  expect((await server.runCli(['pause', 'test'])).stdout).toContain('millrace unpause test');
  expect(await server.callApi('GET', '/v1/jobs')).toMatchObject([{ isPaused: true, nextRunAt: null }]);
  expect((await deployJob(nightlySchedule)).stderr).toContain('was 30 2 * * * (Europe/Paris), and is now 30 2 * * *.');
  expect((await server.runCli(['unpause', 'test'])).stdout).toContain('Its next run is at');
  expect((await deployJob()).stderr).toContain('is now removed');
  expect(await server.runCli(['pause', 'tset'])).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('no job'),
  });
});

test("a finished run's results, rejects and failure can be read", async () => {
  const flow = `m.range(0, params.count).pipe(
    m.subtasks(async (n) => { if (n === 1) throw new Error('injected failure'); return n; }, { onFailure: params.onFailure }),
    m.sortBy((n) => n))`;
  const server = await startServer({
    files: {
      'job.ts': createJobSource(
        flow,
        "params: { count: 3, onFailure: 'reject' }, settings: { 'job.overlap': 'queue' },",
      ),
    },
  });
  await server.deployJob();
  const startRun = async (...args: string[]) => (await server.runCli(['start', 'test', ...args])).stdout.trim();
  const succeededRunId = await startRun();
  expect(await server.runCli(['results', succeededRunId])).toMatchObject({ code: 0, stdout: '0\n2\n' });
  expect(parseNdjson((await server.runCli(['rejects', succeededRunId])).stdout)).toMatchObject([
    { record: 1, error: 'injected failure' },
  ]);

  const failedRunId = await startRun('-p', 'onFailure=fail');
  const stderr = expect.stringMatching(/injected failure.*job\.ts:\d+.*millrace resume/s);
  expect(await server.runCli(['logs', failedRunId, '--follow'])).toMatchObject({ code: 0, stderr });
  expect(await server.runCli(['logs', failedRunId])).toMatchObject({ code: 0, stderr });
  expect(await server.runCli(['results', failedRunId])).toMatchObject({ code: 1, stdout: '', stderr });

  const resultsCommand = server.startCli(['results', await startRun('-p', 'count=50000')]);
  await once(resultsCommand.child.stdout, 'data');
  resultsCommand.child.stdout.destroy();
  expect(await resultsCommand.exitResult).toMatchObject({ code: 0, stderr: '' });
});

test('drain accepts a worker name, and that worker disconnects', async () => {
  const server = await startServer();
  const worker = server.startCli(['worker', '--name', 'remote']);
  await expect.poll(() => server.callApi('GET', '/v1/workers')).toHaveLength(2);
  expect(await server.runCli(['drain', 'unknown-worker'])).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('unknown-worker'),
  });
  expect((await server.runCli(['drain', 'remote'])).code).toBe(0);
  expect((await worker.exitResult).code).toBe(0);
});
