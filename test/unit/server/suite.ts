/** Server tests that run on every database engine. */
import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { expect, test } from 'vitest';
import { listFileNames, readText, splitLines } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';
import { collectText, createServiceFixture, NEVER_ABORTED_SIGNAL, startWebhook } from './fixture.ts';

const BLOCKING_FLOW = "m.once(async () => { await waitForRelease('release'); return 1; })";
export const BLOCKING_SUBTASKS_FLOW = `m.range(0, 6).pipe(m.subtasks(async (n) => {
  if (n === 3) await waitForRelease('release');
  logEntry(n);
  return n;
}, { global: 1 }))`;

export function defineServiceSuite(createSettings: () => Promise<Record<string, unknown>>): void {
  const createFixture = async () => {
    const fixture = createServiceFixture(await createSettings());
    const unblockJob = (name = 'release') => writeFileSync(join(fixture.directory, name), '');
    const readTrace = () =>
      existsSync(join(fixture.directory, 'trace.log')) ? splitLines(readText(fixture.directory, 'trace.log')) : [];
    const readRows = async (table) =>
      (await fixture.openDatabase()).read((sql) => sql.selectFrom(table).selectAll().execute());
    return { ...fixture, unblockJob, readTrace, readRows };
  };

  test('an invalid deploy is rejected, and a run retains its original version', async () => {
    const { openService, unblockJob, readRows } = await createFixture();
    const service = await openService();
    await service.deployFlow(BLOCKING_FLOW, { settings: { 'job.overlap': 'queue' } });
    const oldRuns = [await service.startRun('j'), await service.startRun('j')];
    for (const [flow, settings, jobOptionsSource, message] of [
      ['missing()', {}, '', 'missing is not defined'],
      ['m.range(0, 1)', { 'job.schedule': '61 * * * *' }, '', 'job.schedule cannot be'],
      ['m.range(0, 1)', { 'job.time-zone': 'Mars/Olympus' }, '', 'job.time-zone cannot be'],
      ['m.range(0, 1)', { 'job.schedule': 'every 1h' }, 'params: { day: String },', 'needs the param day'],
      ['m.range(0, 1)', {}, "settings: { 'state.dir': 'other-directory' },", 'state.dir is the same for every run'],
    ] as const)
      await expect(service.deployFlow(flow, { settings }, jobOptionsSource)).rejects.toThrow(message);
    expect(await service.getJob('j')).toMatchObject({ version: 1, running: 1, queued: 1 });
    await service.deployFlow('m.range(5, 1)');
    await service.deployFlow('m.range(7, 1)');
    expect(await readRows('bundles')).toHaveLength(2);
    await expect(service.removeJob('j')).rejects.toMatchObject({ code: 'CONFLICT' });
    unblockJob();
    for (const { id } of oldRuns) expect(await service.readOutput(id)).toBe('1\n');
    expect(await service.readOutput((await service.startRun('j')).id)).toBe('7\n');
    await service.removeJob('j');
    for (const table of ['jobs', 'versions', 'bundles', 'history', 'chunks', 'runs'])
      expect(await readRows(table)).toEqual([]);
  });

  test('settings report their origin, and passwords are redacted', async () => {
    const service = await (await createFixture()).openService({}, { 'task.retries': 1, 'task.pull-size': 2 });
    const settings = { 'task.pull-size': 3, 'task.max-crashes': 4, 'job.alert-url': 'http://127.0.0.1/s3cret' };
    const jobOptionsSource = "params: { url: String, n: 1 }, settings: { 'task.retries': 9, 'task.timeout': '1m' },";
    const job = await service.deployFlow(
      'm.range(0, 1)',
      { settings, params: { url: 'postgres://u:s3cret@h/d' } },
      jobOptionsSource,
    );
    await expect(service.startRun('j', { settings: { 'state.storage': 'x' } })).rejects.toMatchObject({
      code: 'BAD_SETTING',
    });
    for (const params of [{ m: 1 }, { n: 'one' }])
      await expect(service.startRun('j', { params })).rejects.toMatchObject({ code: 'BAD_PARAM' });
    const run = await service.getRun((await service.startRun('j', { settings: { 'task.max-crashes': 5 } })).id);
    expect(
      Object.fromEntries(run.settings.map(({ name, value, origin }) => [name, `${value} ${origin}`])),
    ).toMatchObject({
      'task.timeout': '1m job',
      'task.retries': '1 set',
      'task.pull-size': '3 deploy',
      'task.max-crashes': '5 start',
    });
    expect(JSON.stringify([job, run])).not.toContain('s3cret');
  });

  test('job.overlap skips, queues or replaces runs above job.concurrency, and the queue is bounded', async () => {
    const { openService, unblockJob } = await createFixture();
    const service = await openService({ limits: { queuedRunsPerJob: 2 } });
    await service.deployFlow(BLOCKING_FLOW);
    const startRun = (overlap: string) => service.startRun('j', { settings: { 'job.overlap': overlap } });
    await startRun('skip');
    await expect(service.readOutput((await startRun('skip')).id)).rejects.toThrow('job.concurrency of 1');
    await startRun('queue');
    const secondRun = await startRun('queue');
    await expect(startRun('queue')).rejects.toMatchObject({ code: 'TOO_MANY' });
    await service.cancelRun(secondRun.id);
    expect(await service.listRunStates()).toEqual(['running', 'skipped', 'queued', 'cancelled']);
    await service.waitForState((await startRun('replace')).id, 'running');
    unblockJob();
    await expect.poll(service.listRunStates).toEqual(['cancelled', 'skipped', 'cancelled', 'cancelled', 'succeeded']);
  });

  test('job.retries=1 with task.retries=2 produces six executions and one alert', async () => {
    const { openService, readTrace, readRows } = await createFixture();
    const { calls, url } = await startWebhook();
    const service = await openService();
    const settings = { 'job.retries': 1, 'job.retry-interval': 0, 'task.retries': 2, 'job.alert-url': url };
    await service.deployFlow(
      "m.range(0, 1).pipe(m.subtasks(() => { logEntry('executed'); throw new RangeError('injected failure'); }))",
      {
        settings,
      },
    );
    const { id } = await service.startRun('j');
    await expect(service.readOutput(id)).rejects.toThrow('injected failure');
    expect((await service.getRun(id)).failure.place).toMatch(/job\.ts:6:/);
    await expect.poll(() => calls.length).toBe(1);
    await service.close();
    await (await openService()).close();
    expect(readTrace()).toHaveLength(6);
    expect(calls).toMatchObject([{ id, job: 'j', reason: 'failed' }]);
    expect(await readRows('history')).toMatchObject([{ alert: 'sent' }]);
  });

  test('job.retries and job.retry-interval persist across a failover, and a resume resets them', async () => {
    const { openService, readTrace, readRows } = await createFixture();
    const [leader, standby] = [await openService(), await openService()];
    const settings = { 'job.retries': 1, 'job.retry-interval': '3s' };
    await leader.deployFlow("m.once(() => { logEntry(Date.now()); throw new Error('injected failure'); })", {
      settings,
    });
    const { id } = await leader.startRun('j');
    await expect.poll(async () => (await readRows('history'))[0].spent).not.toBeNull();
    await leader.close();
    await standby.waitForState(id, 'failed');
    expect(readTrace()).toHaveLength(2);
    expect(Number(readTrace()[1]) - Number(readTrace()[0])).toBeGreaterThanOrEqual(2995);
    await standby.resumeRun(id);
    await standby.waitForState(id, 'failed');
    expect(readTrace()).toHaveLength(4);
  });

  test('job.timeout retains its deadline across a failover, and triggers an alert', async () => {
    const { openService, readTrace, openDatabase, readRows } = await createFixture();
    const { calls, url } = await startWebhook();
    const leader = await openService();
    const settings = { 'job.timeout': '1h', 'job.alert-url': url };
    await leader.deployFlow(
      "m.once(({ signal }) => new Promise((resolve) => { logEntry('executed'); signal.onabort = resolve; }))",
      {
        settings,
      },
    );
    const { id } = await leader.startRun('j');
    await expect.poll(readTrace).toEqual(['executed']);
    await leader.close();
    // An hour passes with no leader.
    const retryState = JSON.parse((await readRows('history'))[0].spent);
    retryState.timeout.endsAt -= 3_600_000;
    await (await openDatabase()).write((sql) =>
      sql
        .updateTable('history')
        .set({ spent: JSON.stringify(retryState) })
        .execute(),
    );
    const nextLeader = await openService();
    await nextLeader.waitForState(id, 'failed');
    expect((await nextLeader.getRun(id)).failure.message).toBe('The run timed out after 1h.');
    expect(readTrace()).toEqual(['executed']);
    await expect.poll(() => calls).toMatchObject([{ id, reason: 'timed-out' }]);
  });

  test('a flow receives the run id and scheduled time', async () => {
    const service = await (await createFixture()).openService();
    const scheduledAtMs = Date.now() + 2000;
    await service.deployFlow('m.from([[run.id, run.scheduledAt.getTime()]])', {
      settings: { 'job.schedule': new Date(scheduledAtMs).toISOString() },
    });
    await expect.poll(service.listRunStates).toEqual(['succeeded']);
    const [{ id }] = await service.listRuns();
    expect(JSON.parse(await service.readOutput(id))).toEqual([id, scheduledAtMs]);
  });

  test('a cron schedule follows job.time-zone', async () => {
    const service = await (await createFixture()).openService();
    const settings = { 'job.schedule': '0 12 1 1 *', 'job.time-zone': 'Asia/Kolkata' };
    expect((await service.deployFlow('m.range(0, 1)', { settings })).nextRunAt).toMatch(/-01-01T06:30:00/);
  });

  test.each([
    ['skip', ['skipped']],
    ['once', ['succeeded']],
    ['catch-up', ['succeeded', 'succeeded', 'succeeded']],
  ])('three missed triggers with job.misfire=%s produce the states %j', async (misfire, states) => {
    const { openService, openDatabase } = await createFixture();
    const previousLeader = await openService();
    await previousLeader.deployFlow('m.range(0, 1)', {
      settings: { 'job.schedule': 'every 1h', 'job.misfire': misfire },
    });
    await previousLeader.close();
    const due_at = Date.now() - 2.5 * 3_600_000;
    await (await openDatabase()).write((sql) => sql.updateTable('jobs').set({ due_at }).execute());
    await expect.poll((await openService()).listRunStates).toEqual(states);
  });

  test('history.policy=last-n-per-state retains a failed run that later successes would evict', async () => {
    const service = await (await createFixture()).openService();
    const settings = { 'history.policy': 'last-n-per-state', 'history.keep': 1 };
    await service.deployFlow(
      'm.once(() => params.shouldFail ? null.x : 1)',
      { settings },
      'params: { shouldFail: false },',
    );
    for (const shouldFail of [true, false, false])
      await service.readOutput((await service.startRun('j', { params: { shouldFail } })).id).catch(() => {});
    await expect.poll(service.listRunStates).toEqual(['failed', 'succeeded']);
  });

  test('a run with no worker reports that it is waiting, and a failed alert is retried', async () => {
    const { calls, url } = await startWebhook(503);
    const service = await (await createFixture()).openService({}, { 'coordinator.executes': false });
    const urlWithPassword = url.replace('//', '//user:100%@');
    await service.deployFlow('m.range(0, 1)', {
      settings: { 'job.alert-url': urlWithPassword, 'worker.lease': '100ms' },
    });
    const { id } = await service.startRun('j');
    await expect.poll(() => calls.map(({ reason }) => reason)).toEqual(['no-worker', 'no-worker']);
    expect((await service.getRun(id)).note).toContain('waits for a worker');
  });

  test('retention skips a run that is in use, and deletes all rows and files of expired runs', async () => {
    const { openService, unblockJob, directory, readRows } = await createFixture();
    const service = await openService();
    const flow = `m.range(0, 2).pipe(m.subtasks(async (n) => {
      if (n === 0) throw new Error('rejected');
      console.log('logged');
      if (params.shouldBlock) await waitForRelease('release');
      return n;
    }, { onFailure: 'reject', unique: (n) => n }))`;
    await service.deployFlow(
      flow,
      { settings: { 'history.keep': 2, 'job.concurrency': 2 } },
      'params: { shouldBlock: false },',
    );
    const ids = [(await service.startRun('j', { params: { shouldBlock: true } })).id];
    for (const _ of createRange(10)) {
      ids.push((await service.startRun('j')).id);
      await service.readOutput(ids.at(-1));
    }
    await expect.poll(service.listRunStates).toEqual(['running', 'succeeded', 'succeeded']);
    unblockJob();
    expect(await service.readOutput(ids[0])).toBe('1\n');
    await expect.poll(service.listRunStates).toEqual(['succeeded', 'succeeded']);
    expect(await collectText(service.readLogs(ids[0], 0, { follow: true }, NEVER_ABORTED_SIGNAL))).toBe('logged\n');
    const retainedIds = [ids[0], ids[10]].sort();
    for (const table of ['history', 'runs', 'journal', 'unique_keys', 'chunks'])
      expect([...new Set((await readRows(table)).map((row) => row.run_id ?? row.id))].sort()).toEqual(retainedIds);
    expect(listFileNames(join(directory, 'rejects'))).toEqual(retainedIds.map((id) => `${id}.ndjson`));
    await service.deployFlow(flow, { settings: { 'history.policy': 'max-age', 'history.max-age': 1 } });
    await expect.poll(service.listRunStates).toEqual([]);
  });

  test('a cancelled run resumes, and a standby continues a run, with no subtask or result repeated', async () => {
    const { openService, unblockJob, readTrace } = await createFixture();
    const [leader, standby] = [await openService(), await openService()];
    await expect(standby.listJobs()).rejects.toMatchObject({ code: 'UNAVAILABLE' });
    await leader.deployFlow(BLOCKING_SUBTASKS_FLOW, { settings: { 'job.overlap': 'queue' } });
    const { id } = await leader.startRun('j');
    await expect.poll(readTrace).toEqual(['0', '1', '2']);
    for await (const { offset, count } of leader.readResults(id, 0, NEVER_ABORTED_SIGNAL))
      if (offset + count === 3) break;
    await leader.cancelRun(id);
    await leader.waitForState(id, 'cancelled');
    await leader.resumeRun(id);
    await leader.deployFlow('m.from([])', { settings: { 'job.overlap': 'queue' } });
    const queuedRun = await leader.startRun('j');
    const pipeResult = leader
      .runPipe('j', { input: Readable.from([]), signal: NEVER_ABORTED_SIGNAL, onResults: async () => {} })
      .catch((error) => error);
    await leader.close();
    expect(await pipeResult).toMatchObject({ code: 'UNAVAILABLE' });
    await expect.poll(() => standby.role).toBe('leader');
    unblockJob();
    expect(await standby.readOutput(id)).toBe('0\n1\n2\n3\n4\n5\n');
    expect(await standby.readOutput(id, 4)).toBe('4\n5\n');
    expect(readTrace()).toEqual(createRange(6).map(String));
    await standby.waitForState(queuedRun.id, 'succeeded');
  });

  test('results above the size limit wait for a reader and are then trimmed, and logs are trimmed', async () => {
    const service = await (await createFixture()).openService({ limits: { resultBytes: 100_000, logBytes: 1000 } });
    await service.deployFlow('m.range(0, 300000).pipe(m.tap((n) => n % 10 || console.log(n)))');
    const { id } = await service.startRun('j');
    await expect.poll(async () => (await service.getRun(id)).note).toContain('waits for its results to be read');
    expect((await service.readOutput(id)) === `${createRange(300_000).join('\n')}\n`).toBe(true);
    await expect(service.readOutput(id)).rejects.toMatchObject({ code: 'GONE' });
    expect(await service.readOutput(id, 299_999)).toBe('299999\n');
    expect(await collectText(service.readLogs(id, 0, { follow: false }, NEVER_ABORTED_SIGNAL))).toMatch(
      /^\[\d+ lines were trimmed/,
    );
  });

  test('/pipe requests are queued, and their results are not stored', async () => {
    const { openService, readRows } = await createFixture();
    const service = await openService();
    await service.deployFlow("m.readLines('-').pipe(m.map((line) => line.length))");
    const responses = createRange(3).map(async (n) => {
      let text = '';
      const onResults = async ({ bytes }) => {
        text += Buffer.from(bytes);
      };
      const { state } = await service.runPipe('j', {
        input: Readable.from([Buffer.from(`${'x'.repeat(n + 1)}\n`)]),
        signal: NEVER_ABORTED_SIGNAL,
        onResults,
      });
      return `${state} ${text}`;
    });
    expect(await Promise.all(responses)).toEqual(['succeeded 1\n', 'succeeded 2\n', 'succeeded 3\n']);
    expect(await readRows('chunks')).toEqual([]);
  });

  test('no trigger is lost or duplicated across a failover', async () => {
    const { openService } = await createFixture();
    const [leader, standby] = [await openService({ workerCount: 0 }), await openService({ workerCount: 0 })];
    await leader.deployFlow('m.range(0, 1)', {
      settings: { 'job.schedule': 'every 100ms', 'job.misfire': 'catch-up' },
    });
    await expect.poll(async () => (await leader.listRuns()).length).toBeGreaterThan(3);
    await leader.close();
    await expect.poll(async () => (await standby.listRuns()).length).toBeGreaterThan(15);
    expect(await standby.setJobPaused('j', true)).toMatchObject({ nextRunAt: null });
    const times = (await standby.listRuns({ limit: 1000 })).map(({ scheduledAt }) => Date.parse(scheduledAt));
    expect(times).toEqual(times.map((_, i) => times[0] - 100 * i));
  });

  test('"after finish" is measured from the end of the previous run', async () => {
    const service = await (await createFixture()).openService();
    await service.deployFlow('m.range(0, 1)', { settings: { 'job.schedule': '50ms after finish' } });
    await expect.poll(async () => (await service.listRuns({ state: 'succeeded' })).length).toBeGreaterThan(1);
    const [first, second] = (await service.listRuns()).reverse();
    expect(Date.parse(second.scheduledAt) - Date.parse(first.finishedAt)).toBeGreaterThanOrEqual(50);
  });
}
