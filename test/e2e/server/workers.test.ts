import { once } from 'node:events';
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { runRemoteAgent } from '../../../src/cluster/remote-agent.ts';
import { createLoggingProject, sortNumbers, toSettingArgs } from '../../support/call-jobs.ts';
import { isRunning } from '../../support/cli.ts';
import { startService } from '../../support/counting-service.ts';
import { parseNdjson } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';
import { startServer, type TestServer } from '../../support/server.ts';

const LEASE_ARGS = toSettingArgs('worker.lease=1500ms');

async function startServerWithFlow(flow: string, prelude = '') {
  const job = createLoggingProject(flow, prelude);
  const args = [...toSettingArgs('coordinator.executes=false'), ...LEASE_ARGS];
  const server = await startServer({ project: job, args });
  await server.deployJob();
  const restartServer = () => startServer({ project: job, args: [...args, '--port', new URL(server.url).port] });
  return { job, server, restartServer, touchFile: (name: string) => writeFileSync(join(job.directory, name), '') };
}

async function addWorker(server: TestServer, name: string, shellPrefix?: string) {
  const worker = server.startCli(['worker', '--name', name, ...LEASE_ARGS], {
    env: { WORKER: name, MILLRACE_WORKER_TOKEN: server.readToken('worker') },
    shellSetup: shellPrefix,
  });
  await once(worker.child.stdout, 'data');
  return worker;
}

async function waitForResults(command: ReturnType<TestServer['startCli']>) {
  const { code, stdout, stderr } = await command.exitResult;
  expect(code, stderr).toBe(0);
  return parseNdjson<number>(stdout);
}

const START_ARGS = ['start', 'test', '--wait'];

test('a run reports that it is waiting for a worker, and a worker that joins later receives subtasks', async () => {
  const { job, server } = await startServerWithFlow(`m.once(() => 0).pipe(m.subtasks(async (n, ctx) => {
    logEntry(process.env.WORKER);
    await sleep(20);
    if (process.env.WORKER === 'first') ctx.spawn(n + 1);
    return n;
  }))`);
  const run = server.startCli(START_ARGS);
  await run.waitForLog('has no worker');
  await addWorker(server, 'first');
  await expect.poll(() => job.readLogEntries().length).toBeGreaterThan(0);
  await addWorker(server, 'second');
  expect(sortNumbers(await waitForResults(run))).toEqual(createRange(job.readLogEntries().length));
  expect(new Set(job.readLogEntries())).toEqual(new Set(['first', 'second']));
});

test('on SIGTERM short subtasks finish, and long and queued subtasks are reassigned without using a retry', async () => {
  const { job, server, touchFile } = await startServerWithFlow(`m.range(0, 6).pipe(m.subtasks(async (n, ctx) => {
    logEntry([process.env.WORKER, n, ctx.attempt]);
    if (process.env.WORKER === 'draining') await (n === 0 ? waitForFile('signalled') : waitForever());
    return n;
  }, { perWorker: 2 }))`);
  const drainingWorker = await addWorker(server, 'draining');
  const run = server.startCli([...START_ARGS, ...toSettingArgs('task.failover=false', 'task.max-crashes=1')]);
  await expect.poll(() => job.readLogEntries().length).toBe(2);
  drainingWorker.child.kill('SIGTERM');
  await addWorker(server, 'remaining');
  touchFile('signalled');
  expect(sortNumbers(await waitForResults(run))).toEqual(createRange(6));
  expect(job.readLogEntries().toSorted()).toEqual([
    ['draining', 0, 1],
    ['draining', 1, 1],
    ...[1, 2, 3, 4, 5].map((n) => ['remaining', n, 1]),
  ]);
  expect((await drainingWorker.exitResult).code).toBe(0);
});

test('a worker suspended past its lease loses its subtask, and its stale result and child are rejected', async () => {
  const { job, server, touchFile } = await startServerWithFlow(`m.from([1]).pipe(m.subtasks(async (n, ctx) => {
    logEntry(process.pid);
    if (process.env.WORKER !== 'suspended') { await waitForFile('resumed'); return n; }
    await waitForFile('suspended');
    ctx.spawn(200);
    return 100;
  }))`);
  const suspendedWorker = await addWorker(server, 'suspended');
  const run = server.startCli(START_ARGS);
  await expect.poll(() => job.readLogEntries().length).toBe(1);
  const pids = [suspendedWorker.child.pid, job.readLogEntries()[0]];
  const sendSignal = (name: string) => pids.filter(isRunning).map((pid) => process.kill(pid, name));
  onTestFinished(() => void sendSignal('SIGKILL'));
  sendSignal('SIGSTOP');
  touchFile('suspended');
  await addWorker(server, 'other');
  await expect.poll(() => job.readLogEntries().length).toBe(2);
  sendSignal('SIGCONT');
  await expect.poll(() => isRunning(pids[1])).toBe(false);
  touchFile('resumed');
  expect(await waitForResults(run)).toEqual([1]);
});

test("a saturated limit is enforced across a coordinator restart, while a suspended worker's process keeps running", async () => {
  const service = await startService({ blockUntilPeaks: { global: 3 } });
  const { server, restartServer } = await startServerWithFlow(
    'm.range(0, 150).pipe(m.subtasks(callService, { global: 3, retries: 2 }))',
    service.clientSource,
  );
  const [agent] = await Promise.all([addWorker(server, 'a'), addWorker(server, 'b')]);
  const { id } = await server.callApi('POST', '/v1/jobs/test/runs', {});
  await expect.poll(() => service.arrivals.length).toBeGreaterThan(20);
  agent.child.kill('SIGSTOP');
  await server.stop('SIGKILL');
  const results = await (await (await restartServer()).sendRequest(`/v1/runs/${id}/results`)).text();
  expect(sortNumbers(parseNdjson(results))).toEqual(createRange(150));
  expect(service.peaks.global).toBe(3);
});

test('a worker process terminates itself when its coordinator is suspended past the lease', async () => {
  const { job, server } = await startServerWithFlow(
    "m.once(async () => { logEntry(process.pid); if (isFirstCall('blocked')) await waitForever(); return 7; })",
  );
  await addWorker(server, 'a');
  const run = server.startCli(START_ARGS);
  await expect.poll(() => job.readLogEntries().length).toBe(1);
  server.child.kill('SIGSTOP');
  await expect.poll(() => isRunning(job.readLogEntries()[0])).toBe(false);
  server.child.kill('SIGCONT');
  expect(await waitForResults(run)).toEqual([7]);
});

test('after a coordinator crashes during a commit, its successor repeats only the commit', async () => {
  const { job, server, restartServer } = await startServerWithFlow(`m.range(0, 3).pipe(m.sink({
    open: () => { logEntry('open'); return []; }, write: (buffered, records) => buffered.push(...records), prepare: (buffered) => buffered,
    async commit(buffered) { logEntry(buffered); if (isFirstCall('committing')) await waitForever(); }, abort: () => logEntry('abort'),
  }))`);
  await addWorker(server, 'a');
  const { id } = await server.callApi('POST', '/v1/jobs/test/runs', {});
  await expect.poll(() => job.readLogEntries().length).toBe(2);
  await server.stop('SIGKILL');
  const restartedServer = await restartServer();
  await (await restartedServer.sendRequest(`/v1/runs/${id}/results`)).text();
  expect((await restartedServer.callApi('GET', `/v1/runs/${id}`)).state).toBe('succeeded');
  expect(job.readLogEntries()).toEqual(['open', [0, 1, 2], [0, 1, 2]]);
});

test('eachWorker runs once on each remaining worker after a worker crashes', async () => {
  const { job, server } = await startServerWithFlow(`m.from([0]).pipe(m.eachWorker(async () => {
    logEntry(process.env.WORKER);
    if (process.env.WORKER === 'c') await waitForever();
    return process.env.WORKER;
  }), m.sortBy((name) => name))`);
  const workers = await Promise.all(['a', 'b', 'c'].map((name) => addWorker(server, name)));
  const run = server.startCli(START_ARGS);
  await expect.poll(() => job.readLogEntries().length).toBe(3);
  workers[2].child.kill('SIGKILL');
  expect(await waitForResults(run)).toEqual(['a', 'b']);
});

test('a local file that one worker cannot access is rejected before any task starts', async () => {
  const { job, server } = await startServerWithFlow("m.readLines('input.txt').pipe(m.tap(logEntry))");
  writeFileSync(join(job.directory, 'input.txt'), 'line\n');
  mkdirSync(join(job.directory, 'other'));
  await addWorker(server, 'with-file');
  await addWorker(server, 'without-file', 'cd other');
  const { stderr } = await server.runCli(START_ARGS);
  expect(stderr).toContain('The worker without-file cannot access input.txt');
  expect(job.readLogEntries()).toEqual([]);
});

test('a worker of another version is rejected by name, and a worker with an invalid token receives 401', async () => {
  const server = await startServer();
  const handshake = {
    name: 'outdated',
    version: '0.0.1',
    capacity: { threads: 1, memoryBytes: 2 ** 30 },
    leaseMs: 1000,
  };
  const connectAgent = (token: string) =>
    runRemoteAgent({
      servers: [new URL(server.url)],
      token,
      handshake,
      drainSignal: new AbortController().signal,
      log() {},
    });
  await expect(connectAgent(server.readToken('worker'))).rejects.toThrow('The worker outdated runs Millrace 0.0.1');
  await expect(connectAgent(server.token)).rejects.toThrow('returned HTTP 401');
});

test("a job cannot read the server's tokens during a deploy or a run", async () => {
  const job = createLoggingProject('m.from([1])', "logEntry(process.env.MILLRACE_TOKEN ?? 'unset');");
  const server = await startServer({ project: job, env: { MILLRACE_TOKEN: 'a-long-and-secret-admin-token' } });
  await server.deployJob();
  await waitForResults(server.startCli(START_ARGS));
  expect(job.readLogEntries()).toEqual(['unset', 'unset']);
});
