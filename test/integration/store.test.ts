import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import { createDeferred } from '../../src/base/async/deferred.ts';
import { Lease } from '../../src/store/lease.ts';
import { createTempDirectory, readText, resolveRepoPath } from '../support/files.ts';
import { createServiceFixture, NEVER_ABORTED_SIGNAL } from '../unit/server/fixture.ts';
import { BLOCKING_SUBTASKS_FLOW, defineServiceSuite } from '../unit/server/suite.ts';
import { createFencedDatabase, defineStoreSuite, openTestDatabase } from '../unit/store/suite.ts';
import { createDatabase, runSql, startDisconnectingProxy } from './support.ts';

const createDatabaseLocation = async () => ({ 'state.url': await createDatabase(), 'state.dir': 'unused' });

describe('the store', () => defineStoreSuite(createDatabaseLocation));
describe('a server', () => defineServiceSuite(async () => ({ 'state.url': await createDatabase() })));

test('a leader that is frozen in a transaction does not block the standby, and cannot commit', async () => {
  const location = await createDatabaseLocation();
  const db = await openTestDatabase(location);
  await new Lease(db, 1).acquire();
  const [frozen, resumed] = [createDeferred(), createDeferred()];
  const pendingWrite = createFencedDatabase(db, 1).write(async (transaction) => {
    await transaction.insertInto('jobs').values({ name: 'j', version: 1, is_paused: 0, due_at: null }).execute();
    frozen.resolve();
    await resumed.promise;
  });
  await frozen.promise;
  const standby = new Lease(await openTestDatabase(location), 60_000);
  await expect.poll(() => standby.acquire()).toBe(2);
  resumed.resolve();
  // The standby has terminated the leader's connection, so its fence reports a database failure.
  await expect(pendingWrite).rejects.toThrow(
    /^Cannot use the database at .*: .*(connection error|terminating connection)/,
  );
  expect(await runSql(location['state.url'], 'select * from jobs')).toEqual([]);
});

test('while the database is down nothing is accepted, and a run finishes when it returns', async () => {
  let isDown = false;
  const url = await startDisconnectingProxy(await createDatabase(), () => isDown);
  const { openService, directory } = createServiceFixture({ 'state.url': url });
  const service = await openService();
  await service.deployFlow(BLOCKING_SUBTASKS_FLOW, { settings: { 'worker.lease': '2s' } });
  const { id } = await service.startRun('j');
  for await (const _ of service.readResults(id, 0, NEVER_ABORTED_SIGNAL)) break;
  isDown = true;
  // No write is in progress, so the failing operation is the lease renewal.
  await expect.poll(() => service.role).toBe('standby');
  await expect(service.startRun('j')).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  isDown = false;
  await expect.poll(() => service.role).toBe('leader');
  isDown = true;
  const rejection = await service.startRun('j').catch((error) => error);
  expect(rejection.code).toBe('UNAVAILABLE');
  expect(rejection.message).not.toContain(new URL(url).password);
  isDown = false;
  writeFileSync(join(directory, 'release'), '');
  await expect.poll(() => service.role).toBe('leader');
  expect(await service.readOutput(id)).toBe('0\n1\n2\n3\n4\n5\n');
  expect(await service.listRunStates()).toEqual(['succeeded']);
});

test('`millrace run` keeps its journal in PostgreSQL, and resumes from it', async () => {
  const url = await createDatabase();
  const directory = createTempDirectory({
    'job.ts': `import * as m from 'millrace';
      import { appendFileSync, existsSync } from 'node:fs';
      export default m.job({ name: 'j', flow: () => m.range(0, 4).pipe(m.subtasks((n) => {
        if (n === 2 && !existsSync('fixed')) throw new Error('injected failure');
        appendFileSync('calls', String(n));
      }, { global: 1 })) });`,
  });
  const env = { ...process.env, MILLRACE_STATE_URL: url };
  const runJob = (...args: string[]) =>
    spawnSync(process.execPath, [resolveRepoPath('dist/cli.cjs'), 'run', 'job.ts', ...args], {
      cwd: directory,
      env,
      encoding: 'utf8',
    });
  expect(runJob().stderr).toContain('requires state.storage, but state.storage is auto');
  expect(runJob('--set', 'state.storage=shared').stderr).toContain('injected failure');
  expect(await runSql(url, 'select job from runs')).toEqual([{ job: 'j' }]);
  writeFileSync(join(directory, 'fixed'), '');
  expect(runJob('--set', 'state.storage=shared', '--resume').status).toBe(0);
  expect([...readText(directory, 'calls')].sort().join('')).toBe('0123');
  expect(await runSql(url, 'select * from journal')).toEqual([]);
});

test('a server that starts while the database is down waits for it, but not for a wrong password', async () => {
  let isDown = true;
  const url = new URL(await startDisconnectingProxy(await createDatabase(), () => isDown));
  const startServer = () => {
    const env = { ...process.env, MILLRACE_STATE_URL: url.href, MILLRACE_STATE_STORAGE: 'shared' };
    const args = [resolveRepoPath('dist/cli.cjs'), 'server', '--port', '0', '--workers', '0'];
    const child = spawn(process.execPath, args, { cwd: createTempDirectory(), env });
    onTestFinished(() => void child.kill('SIGKILL'));
    const server = { child, log: '', exited: once(child, 'exit') };
    child.stdout.on('data', (text) => (server.log += text));
    return server;
  };
  const [waitingServer, stoppedServer] = [startServer(), startServer()];
  for (const server of [waitingServer, stoppedServer])
    await expect.poll(() => server.log).toContain('waiting for the database');
  stoppedServer.child.kill('SIGTERM');
  expect(await stoppedServer.exited).toEqual([0, null]);
  isDown = false;
  await expect.poll(() => waitingServer.log).toContain('listening');
  expect(waitingServer.log).not.toContain(url.password);
  url.password = 'wrong';
  expect(await startServer().exited).toEqual([1, null]);
});

test('an unresponsive connection is not reused', async () => {
  const url = new URL(await createDatabase());
  const { port, hostname } = url;
  const responseBlockers: (() => void)[] = [];
  const proxy = createServer((client) => {
    const upstream = connect(Number(port), hostname).on('error', () => {});
    client.on('error', () => {}).on('close', () => upstream.destroy());
    client.pipe(upstream).pipe(client);
    responseBlockers.push(() => upstream.unpipe(client));
  }).listen(0, '127.0.0.1');
  await once(proxy, 'listening');
  onTestFinished(() => void proxy.close());
  url.port = String(proxy.address().port);
  const lease = new Lease(await openTestDatabase({ 'state.url': url.href, 'state.dir': 'unused' }), 60_000);
  for (const blockResponses of responseBlockers) blockResponses();
  await expect(lease.acquire()).rejects.toThrow('Cannot use the database');
  expect(await lease.acquire()).toBe(1);
}, 90_000);

test('servers start together on a database whose default is serializable', async () => {
  const location = await createDatabaseLocation();
  const url = location['state.url'];
  await runSql(
    url,
    `alter database ${new URL(url).pathname.slice(1)} set default_transaction_isolation = serializable`,
  );
  await Promise.all(Array.from({ length: 4 }, () => openTestDatabase(location)));
  expect(await runSql(url, 'select count(*)::int from format')).toEqual([{ count: 1 }]);
});
