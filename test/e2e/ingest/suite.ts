/** Ingest stream tests that run on both SQLite and PostgreSQL. */
import { join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { StreamLog } from '../../../src/store/stream-log.ts';
import { KEY_RETENTION } from '../../../src/store/stream-store.ts';
import { createJobSource, createProject } from '../../support/cli.ts';
import { parseNdjson } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';
import { startServer } from '../../support/server.ts';
import { openTestDatabase } from '../../unit/store/suite.ts';
import {
  createIdempotencyHeader,
  createNumberLines,
  ECHO_JOB_FILES,
  postRecords,
  startIngestRun,
  TOKENS,
} from './fixture.ts';

const NO_CHECKPOINT_ARGS = ['--set', 'checkpoint.interval=1h'];
const FREQUENT_CHECKPOINT_ARGS = ['--set', 'checkpoint.interval=50ms'];

const createIngestRequest = (text: string, key?: string) => ({
  chunks: [{ count: 1, bytes: Buffer.from(`${text}\n`) }],
  identity: key === undefined ? undefined : { key, checksum: text.length },
});

export function defineIngestSuite(createDatabaseUrl: () => Promise<string | null>): void {
  async function createFixture(files: Record<string, string> = ECHO_JOB_FILES) {
    const [testProject, url] = [createProject(files), await createDatabaseUrl()];
    const env = {
      ...TOKENS,
      ...(url && { MILLRACE_STATE_URL: url, MILLRACE_STATE_STORAGE: join(testProject.directory, 'shared') }),
    };
    const openDatabase = () =>
      openTestDatabase({ 'state.url': url, 'state.dir': join(testProject.directory, '.millrace') });
    async function waitUntilTrimmed() {
      const db = await openDatabase();
      await expect
        .poll(() => db.read((sql) => sql.selectFrom('stream_chunks').select('position').execute()))
        .toEqual([]);
    }
    return {
      testProject,
      env,
      openDatabase,
      waitUntilTrimmed,
      startRun: (...args: string[]) => startIngestRun(testProject, args, env),
      startIngestServer: () => startServer({ project: testProject, env, args: ['--set', 'worker.lease=2s'] }),
    };
  }

  test('a resume after kill -9 retains every acknowledged record and idempotency key', async () => {
    const { startRun, waitUntilTrimmed } = await createFixture();
    const firstRun = await startRun(...FREQUENT_CHECKPOINT_ARGS);
    await postRecords(firstRun.url, createNumberLines(0, 100), createIdempotencyHeader('a'));
    await waitUntilTrimmed();
    await firstRun.killProcess();
    const secondRun = await startRun('--resume', ...NO_CHECKPOINT_ARGS);
    const responses = await Promise.all(
      createRange(20).map(() => postRecords(secondRun.url, createNumberLines(100, 100), createIdempotencyHeader('b'))),
    );
    await secondRun.killProcess();
    expect(responses.filter((response) => response.status === 200)).toHaveLength(20);
    expect(responses.filter((response) => 'isRepeat' in response && !response.isRepeat)).toHaveLength(1);

    const thirdRun = await startRun('--resume');
    expect(await postRecords(thirdRun.url, createNumberLines(0, 100), createIdempotencyHeader('a'))).toMatchObject({
      records: 100,
      isRepeat: true,
    });
    expect(await postRecords(thirdRun.url, '7', createIdempotencyHeader('b'))).toMatchObject({
      status: 409,
      error: {
        message: expect.stringContaining("The Idempotency-Key 'b' has already been used for different records"),
      },
    });
    await postRecords(thirdRun.url, '200');
    await expect.poll(thirdRun.getResults).toEqual(createRange(201).slice(100));
    expect(firstRun.getResults()).toEqual(createRange(100));
  });

  test('a new run reads the remaining records of a killed run, which then cannot resume', async () => {
    const { startRun, testProject, env, waitUntilTrimmed } = await createFixture({
      'job.ts': createJobSource("m.fromHttp('events')", "params: { tag: '' },"),
    });
    const oldRun = await startRun('-p', 'tag=old', ...FREQUENT_CHECKPOINT_ARGS);
    const concurrentRunResult = await testProject.runJob(['--port', '0'], { env });
    expect(concurrentRunResult.stderr).toContain('can have only one reader');
    await postRecords(oldRun.url, '1');
    await waitUntilTrimmed();
    await oldRun.killProcess();
    const killedRun = await startRun('-p', 'tag=old', '--resume', ...NO_CHECKPOINT_ARGS);
    await postRecords(killedRun.url, '2');
    await killedRun.killProcess();

    const newRun = await startRun(...FREQUENT_CHECKPOINT_ARGS);
    await expect.poll(newRun.getResults).toEqual([2]);
    await waitUntilTrimmed();
    expect((await newRun.killProcess()).stderr).toContain('with 1 record waiting');
    const resumeResult = await testProject.runJob(['--port', '0', '-p', 'tag=old', '--resume'], { env });
    expect(resumeResult).toMatchObject({
      code: 1,
      stdout: '',
      stderr: expect.stringContaining('from position 1: a later run has trimmed its log to position 2'),
    });
  });

  test('without checkpoints the log is trimmed behind reads', async () => {
    const { startRun, waitUntilTrimmed } = await createFixture();
    const { url, getResults } = await startRun('--set', 'checkpoint.interval=none');
    await postRecords(url, createNumberLines(0, 200_000));
    await expect.poll(() => getResults().length).toBe(200_000);
    await waitUntilTrimmed();
    expect(getResults()).toEqual(createRange(200_000));
  });

  test('a server accepts requests between runs, and emits each record once across kill -9', async () => {
    const { startIngestServer, waitUntilTrimmed } = await createFixture();
    let server = await startIngestServer();
    expect(await postRecords(server.url, '0')).toMatchObject({ status: 404 });
    await server.deployJob('job.ts', ...FREQUENT_CHECKPOINT_ARGS, '--set', 'job.concurrency=2');
    expect(await postRecords(server.url, createNumberLines(0, 10), createIdempotencyHeader('0'))).toMatchObject({
      status: 200,
    });
    const { id } = await server.callApi('POST', '/v1/jobs/test/runs');
    await waitUntilTrimmed();
    expect((await server.runCli(['start', 'test', '--wait'])).stderr).toContain('can have only one reader');

    const sendBatch = (n: number) =>
      postRecords(server.url, createNumberLines(10 * n, 10), createIdempotencyHeader(`${n}`));
    const requests = createRange(100).map(sendBatch);
    const settledPromise = Promise.allSettled(requests);
    await requests[30];
    await server.stop('SIGKILL');
    const resultsBeforeKill = await settledPromise;
    server = await startIngestServer();
    await expect.poll(async () => (await sendBatch(0)).status).toBe(200);
    for (const n of createRange(100))
      expect(await sendBatch(n)).toMatchObject(
        resultsBeforeKill[n].status === 'fulfilled' ? { isRepeat: true } : { status: 200 },
      );
    await waitUntilTrimmed();
    await server.callApi('POST', `/v1/runs/${id}/cancel`);
    const { stdout } = await server.runCli(['logs', id]);
    expect(stdout).toContain('The run resumes from its stored state.');
    const { body } = await server.sendRequest(`/v1/runs/${id}/results`);
    let text = '';
    // The result stream of a cancelled run is truncated.
    await expect(async () => {
      for await (const bytes of body as AsyncIterable<Uint8Array>) text += Buffer.from(bytes);
    }).rejects.toMatchObject({ message: 'terminated', cause: { code: 'UND_ERR_SOCKET' } });
    expect(parseNdjson<number>(text).sort((a, b) => a - b)).toEqual(createRange(1000));
  });

  test('a full log rejects an entire request, still detects duplicates, and has capacity after a trim', async () => {
    const log = new StreamLog(await (await createFixture()).openDatabase(), 'events', 10);
    await log.claimReader('job', 'run');
    await log.append(createIngestRequest('1234567', 'a'));
    await expect(log.append(createIngestRequest('123', 'b'))).rejects.toMatchObject({
      code: 'TOO_MANY',
      message: "The log of events is full: 8 stored bytes plus the request's 4 exceed the limit of 10B.",
    });
    expect(await log.append(createIngestRequest('1234567', 'a'))).toEqual({ isRepeat: true });
    log.trimRecords(1);
    expect(await log.append(createIngestRequest('123', 'b'))).toEqual({ isRepeat: false });
    expect(await log.read()).toMatchObject([{ position: 1, end_position: 2 }]);
  });

  test('an idempotency key expires after the retention period', async () => {
    const log = new StreamLog(await (await createFixture()).openDatabase(), 'events');
    onTestFinished(() => void vi.useRealTimers());
    await log.append(createIngestRequest('1', 'a'));
    vi.setSystemTime(Date.now() + KEY_RETENTION.ms - 600_000);
    expect(await log.append(createIngestRequest('1', 'a'))).toEqual({ isRepeat: true });
    vi.setSystemTime(Date.now() + 1_200_000);
    expect(await log.append(createIngestRequest('1', 'a'))).toEqual({ isRepeat: false });
  });

  test('a reader can neither write nor read after another reader claims its log', async () => {
    const db = await (await createFixture()).openDatabase();
    const [oldLog, newLog] = [new StreamLog(db, 'events'), new StreamLog(db, 'events')];
    await oldLog.claimReader('job', 'old');
    await newLog.claimReader('job', 'next');
    await expect(oldLog.append(createIngestRequest('1'))).rejects.toMatchObject({ code: 'UNAVAILABLE' });
    await expect(oldLog.read()).rejects.toMatchObject({ code: 'CONFLICT' });
  });
}
