import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import type { SubtaskDetail, SubtaskList } from '../../../src/client/api-types.ts';
import { RunStore } from '../../../src/store/run-store.ts';
import { createJobSource } from '../../support/cli.ts';
import { parseNdjson } from '../../support/files.ts';
import { startServer } from '../../support/server.ts';
import { openTestDatabase } from '../../unit/store/suite.ts';

/** Items 3 and 7 fail until the file `fixed` exists. Items from `blockFrom` onward wait for the file `release`. */
const WORK_PRELUDE = `
import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
const createSubtask = (params) => async ({ n }, ctx) => {
  if (n === params.hangAt) await sleep(1e9);
  ctx.log('item', n, 'key', ctx.idempotencyKey);
  while (n >= params.blockFrom && !existsSync(params.directory + '/release')) await sleep(10, 0, { signal: ctx.signal });
  if ((n === 3 || n === 7) && !existsSync(params.directory + '/fixed')) throw new Error('failed at ' + n);
  return n;
};`;

/** Uses SQLite unless a database is provided. */
export function defineSubtaskTests(createDatabase?: () => Promise<string>) {
  async function startSubtaskRun({
    options = "onFailure: 'reject'",
    downstreamOperators = '',
    paddingLength = 0,
    ...params
  }: Record<string, unknown> = {}) {
    const flow = `m.range(0, params.count).pipe(
    rx.map((n) => ({ n, padding: 'x'.repeat(${paddingLength}) })),
    m.subtasks(createSubtask(params), { label: ({ n }) => 'Ítem <' + n + '>', ${options} }), ${downstreamOperators}
    m.aggregate({ total: m.agg.sum((n) => n) }))`;
    const env = createDatabase && { MILLRACE_STATE_URL: await createDatabase(), MILLRACE_STATE_STORAGE: 'shared' };
    const server = await startServer({
      env,
      files: {
        'job.ts': createJobSource(
          flow,
          "params: { count: 10, blockFrom: 1e9, hangAt: -1, directory: '' },",
          WORK_PRELUDE,
        ),
      },
    });
    const { directory } = server.project;
    await server.deployJob();
    const { id } = await server.callApi('POST', '/v1/jobs/test/runs', { params: { ...params, directory } });
    const listSubtasks = (query = '', runId = id) =>
      server.callApi<SubtaskList>('GET', `/v1/runs/${runId}/subtasks?${query}`);
    const getSubtaskPath = async (n: number, runId = id) =>
      `/v1/runs/${runId}/subtasks/${(await listSubtasks(`search=<${n}>`, runId)).subtasks[0].id}`;
    return {
      server,
      env,
      id,
      listSubtasks,
      getSubtaskPath,
      getDetail: async (n: number, runId = id, query = '') =>
        server.callApi<SubtaskDetail>('GET', (await getSubtaskPath(n, runId)) + query),
      postAction: async (n: number, action: string) =>
        server.sendRequest(`${await getSubtaskPath(n)}/${action}`, { method: 'POST' }),
      touchFile: (name: string) => writeFileSync(join(directory, name), ''),
      readResults: async (runId = id) =>
        parseNdjson(await (await server.sendRequest(`/v1/runs/${runId}/results`)).text()),
      waitForCounts: (counts: object) => expect.poll(async () => (await listSubtasks()).counts).toMatchObject(counts),
    };
  }

  test('subtasks can be counted, searched and paginated', async () => {
    const { server, id, listSubtasks, readResults } = await startSubtaskRun({ count: 2500 });
    await readResults();
    expect((await listSubtasks()).counts).toEqual({ waiting: 0, running: 0, succeeded: 2498, failed: 2 });
    expect((await listSubtasks('state=failed')).subtasks).toMatchObject([
      { label: 'Ítem <3>', attempts: 1 },
      { label: 'Ítem <7>', attempts: 1 },
    ]);
    expect(await listSubtasks('search=íTEM <24&state=succeeded&limit=1')).toMatchObject({
      matches: 111,
      subtasks: [{}],
    });
    expect(await listSubtasks('search=%25')).toMatchObject({ matches: 0, next: null });
    const labels = new Set();
    for (let cursorQuery: string | null = ''; cursorQuery !== null;) {
      const { subtasks, next } = await listSubtasks(`limit=1000${cursorQuery}`);
      for (const { label } of subtasks) labels.add(label);
      cursorQuery = next && `&after=${next}`;
    }
    expect(labels.size).toBe(2500);
    for (const [path, status] of [
      ['/9-99999', 404],
      ['/x', 404],
      ['?limit=0', 400],
      ['?state=unknown', 400],
    ])
      expect((await server.sendRequest(`/v1/runs/${id}/subtasks${path}`)).status).toBe(status);
    expect((await server.sendRequest('/v1/runs/none/subtasks')).status).toBe(404);
  });

  test('a subtask reports its input, attempts, logs and result, truncated unless requested in full', async () => {
    const { server, getDetail, readResults } = await startSubtaskRun({
      paddingLength: 20_000,
      options: "onFailure: 'reject', retries: 1",
    });
    await readResults();
    const [{ name }] = await server.callApi('GET', '/v1/workers');
    const log = { text: expect.stringMatching(/^item 3 key \S+\n$/), isCut: false };
    expect(await getDetail(3)).toMatchObject({
      state: 'failed',
      input: { isCut: true },
      result: null,
      attempts: [1, 2].map((attempt) => ({
        attempt,
        worker: '0',
        workerName: name,
        error: expect.stringMatching(/^failed at 3 \(at .*job.ts:\d+:\d+\)$/),
        log,
      })),
    });
    expect(await getDetail(4, undefined, '?whole=true')).toMatchObject({
      input: { text: expect.stringContaining('x'.repeat(20_000)), isCut: false },
      result: { text: '4' },
      attempts: [{ error: null, log: { text: expect.stringContaining('item 4') } }],
    });
  });

  test('rejected subtasks of a finished run are rerun in a new run, which produces the complete output', async () => {
    const { server, listSubtasks, getDetail, postAction, touchFile, readResults } = await startSubtaskRun({
      downstreamOperators: 'm.subtasks(async (n) => 2 * n),',
    });
    expect(await readResults()).toEqual([{ total: 70 }]);
    touchFile('fixed');
    expect((await postAction(4, 'rerun')).status).toBe(409);
    const singleRerun = (await (await postAction(3, 'rerun')).json()) as { run: string };
    expect(await readResults(singleRerun.run)).toEqual([{ total: 76 }]);
    expect((await server.callApi('GET', `/v1/runs/${singleRerun.run}`)).summary.rejects).toBe(1);
    const { attempts } = await getDetail(3, singleRerun.run);
    expect(attempts).toMatchObject([
      { error: expect.stringContaining('failed at 3') },
      { error: null, log: attempts[0].log },
    ]);
    expect((await getDetail(4, singleRerun.run)).attempts).toHaveLength(1);

    const repeatedResponse = await postAction(3, 'rerun');
    expect([repeatedResponse.status, await repeatedResponse.text()]).toEqual([
      409,
      expect.stringContaining(`continued in the run ${singleRerun.run}`),
    ]);
    const bulkRerun = await server.callApi('POST', `/v1/runs/${singleRerun.run}/subtasks/rerun-failed`);
    expect(bulkRerun.count).toBe(1);
    expect(await readResults(bulkRerun.run)).toEqual([{ total: 90 }]);
    expect((await listSubtasks('', bulkRerun.run)).counts).toMatchObject({ succeeded: 20, failed: 0 });
    expect((await listSubtasks()).counts.failed).toBe(2);
  });

  test.each([
    ['returned a result', 'async ({ sum }) => sum', 35],
    ['was rejected', "async ({ sum }) => { if (sum === 15) throw new Error('injected failure'); return sum; }", 20],
  ])(
    'a rerun replaces the later subtask whose aggregate it changes, which %s',
    async (_, downstreamFunction, total) => {
      const { server, listSubtasks, postAction, touchFile, readResults } = await startSubtaskRun({
        downstreamOperators: `rx.groupBy((n) => n % 2),
        rx.mergeMap((group) => group.pipe(rx.reduce((sum, n) => sum + n, 0), rx.map((sum) => ({ key: group.key, sum })))),
        m.subtasks(${downstreamFunction}, { label: ({ sum }) => 'sum ' + sum, unique: ({ key }) => String(key), onFailure: 'reject' }),`,
      });
      const listSumLabels = async (runId: string) =>
        (await listSubtasks('search=sum', runId)).subtasks.map(({ label }) => label).sort();
      expect(await readResults()).toEqual([{ total }]);
      touchFile('fixed');
      const singleRerun = (await (await postAction(3, 'rerun')).json()) as { run: string };
      expect(await readResults(singleRerun.run)).toEqual([{ total: 38 }]);
      expect(await listSumLabels(singleRerun.run)).toEqual(['sum 18', 'sum 20']);
      const bulkRerun = await server.callApi('POST', `/v1/runs/${singleRerun.run}/subtasks/rerun-failed`);
      expect(bulkRerun.count).toBe(1);
      expect(await readResults(bulkRerun.run)).toEqual([{ total: 45 }]);
      expect(await listSumLabels(bulkRerun.run)).toEqual(['sum 20', 'sum 25']);
      // New subtasks were created only for the sums that changed.
      expect((await listSubtasks('search=sum 25', bulkRerun.run)).subtasks[0].id).toMatch(/-3$/);
      expect((await listSubtasks('', bulkRerun.run)).counts).toEqual({
        waiting: 0,
        running: 0,
        succeeded: 12,
        failed: 0,
      });
      expect((await server.callApi('GET', `/v1/runs/${bulkRerun.run}`)).summary.rejects).toBe(0);
    },
  );

  test('the journals of an unrecorded rerun are deleted after a restart', async () => {
    const { server, id, env, readResults } = await startSubtaskRun();
    await readResults();
    await server.stop();
    const { project } = server;
    const db = await openTestDatabase({
      'state.url': env?.MILLRACE_STATE_URL ?? null,
      'state.dir': join(project.directory, '.millrace'),
    });
    const [storedRun] = await db.read((sql) => sql.selectFrom('runs').selectAll().execute());
    await new RunStore(db).forkRun({ ...storedRun, recovery: null }, { id: 'orphan', recovery: null });
    await (await startServer({ project, env })).callApi('GET', `/v1/runs/${id}`);
    expect(await db.read((sql) => sql.selectFrom('runs').select('id').execute())).toEqual([{ id }]);
    expect(await db.read((sql) => sql.selectFrom('journal').select('run_id').distinct().execute())).toEqual([
      { run_id: id },
    ]);
  });

  test('a rerun in a live run retracts its reject, and a reject line lists the cause before the record', async () => {
    const { server, id, postAction, touchFile, readResults, waitForCounts } = await startSubtaskRun({ blockFrom: 9 });
    const readRejects = async () => (await server.sendRequest(`/v1/runs/${id}/rejects`)).text();
    await expect.poll(async () => parseNdjson(await readRejects())).toHaveLength(2);
    expect((await postAction(7, 'rerun')).status).toBe(200);
    await waitForCounts({ failed: 2 });
    touchFile('fixed');
    expect((await postAction(3, 'rerun')).status).toBe(200);
    touchFile('release');
    expect(await readResults()).toEqual([{ total: 38 }]);
    expect(await readRejects()).toMatch(/^.*"error":"failed at 7.*"record":\{"n":7.*\n$/);
    expect((await server.callApi('GET', `/v1/runs/${id}`)).summary.rejects).toBe(1);
  });

  test('the subtask that failed its run is rerun by resuming it', async () => {
    const { server, id, listSubtasks, postAction, touchFile, readResults } = await startSubtaskRun({
      count: 5,
      options: '',
    });
    await expect
      .poll(async () => (await server.callApi('GET', `/v1/runs/${id}`)).state, { timeout: 20_000 })
      .toBe('failed');
    expect((await listSubtasks('state=failed')).subtasks).toMatchObject([{ label: 'Ítem <3>' }]);
    touchFile('fixed');
    expect(await (await postAction(3, 'rerun')).json()).toEqual({ run: id, count: 1 });
    expect(await readResults()).toEqual([{ total: 10 }]);
    expect((await listSubtasks()).counts).toMatchObject({ succeeded: 5, failed: 0 });
  });

  test('a rerun in a live run waits for a permit, and runs once despite repeated requests', async () => {
    const { id, listSubtasks, getDetail, postAction, touchFile, readResults, waitForCounts } = await startSubtaskRun({
      count: 5,
      blockFrom: 4,
      options: "onFailure: 'reject', global: 1",
    });
    await waitForCounts({ succeeded: 3, failed: 1, running: 1 });
    expect((await getDetail(4)).attempts).toMatchObject([
      { error: null, log: { text: expect.stringContaining('item 4') } },
    ]);
    touchFile('fixed');
    const responses = await Promise.all([postAction(3, 'rerun'), postAction(3, 'rerun')]);
    expect(responses.map(({ status }) => status).sort()).toEqual([200, 409]);
    expect(await responses.find(({ ok }) => ok)?.json()).toEqual({ run: id, count: 1 });
    expect((await listSubtasks()).counts).toEqual({ waiting: 1, running: 1, succeeded: 3, failed: 0 });
    touchFile('release');
    expect(await readResults()).toEqual([{ total: 10 }]);
  });

  test('a subtask can be stopped in any state, and is not retried', async () => {
    const count = 40_000;
    const { getDetail, postAction, waitForCounts } = await startSubtaskRun({
      count,
      blockFrom: 0,
      options: "onFailure: 'reject', global: 1, retries: 3",
    });
    await waitForCounts({ running: 1, waiting: count - 1 });
    // The states: waiting at the limiter, queued in the scheduler, stored only on disk, and running.
    const stoppedItems = [1, 500, count - 1, 0];
    for (const n of stoppedItems) expect((await postAction(n, 'stop')).status).toBe(200);
    await waitForCounts({ failed: 4, running: 1 });
    for (const n of stoppedItems)
      expect((await getDetail(n)).attempts).toMatchObject([{ error: 'The subtask was stopped on request.' }]);
    expect((await postAction(0, 'stop')).status).toBe(409);
  });

  test('a stopped subtask that ignores its signal is killed, and the others finish', async () => {
    const { getDetail, postAction, waitForCounts, readResults } = await startSubtaskRun({ count: 3, hangAt: 1 });
    await waitForCounts({ running: 1, succeeded: 2 });
    expect((await postAction(1, 'stop')).status).toBe(200);
    expect(await readResults()).toEqual([{ total: 2 }]);
    expect((await getDetail(1)).attempts).toMatchObject([{ error: 'The subtask was stopped on request.' }]);
  });
}
