import { readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { createLoggingProject, sortNumbers, toClusterArgs, toSettingArgs } from '../../support/call-jobs.ts';
import { listFileNames, parseNdjson, readText } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';
import { startServer } from '../../support/server.ts';

const STREAMING_ARGS = toSettingArgs('execution.mode=streaming', 'checkpoint.interval=20ms');
const RECORD_COUNT = 60_000;
const SPLIT_COUNT = 600;
/** A source that is throttled until it has run `faultStatement`, which it does once, after five checkpoints. */
const createThrottledSource = (faultStatement: string) => `m.source({
  splits: () => Array.from({ length: ${SPLIT_COUNT} }, (_, i) => i),
  async read(split) {
    logEntry(split);
    if (!fs.existsSync('fault-injected')) await sleep(split < 100 ? 1 : 100);
    if (split > 100 && hasCheckpoint() && isFirstCall('fault-injected')) ${faultStatement};
    return Array.from({ length: ${RECORD_COUNT / SPLIT_COUNT} }, (_, i) => split * ${RECORD_COUNT / SPLIT_COUNT} + i);
  },
})`;
const PRELUDE = `const hasCheckpoint = () => fs.readdirSync('.millrace/checkpoints', { recursive: true }).some((name) => /\\/([5-9]|\\d\\d+)-\\w+$/.test(name));`;
const THROW_STATEMENT = "throw new Error('injected failure')";
const createSumPipe = (keyCount: number, aggregators = 'sum: m.agg.sum((n) => n)') =>
  `.pipe(m.aggregateBy((n) => n % ${keyCount}, { ${aggregators} }))`;
const sumResults = (results: { sum: number }[]) => results.reduce((total, { sum }) => total + sum, 0);
const EXPECTED_TOTAL = (RECORD_COUNT * (RECORD_COUNT - 1)) / 2;

test('after a lost worker a stream resumes from its checkpoint, and delivers each result once', async () => {
  const job = createLoggingProject(`${createThrottledSource('killWorker()')}.pipe(m.repartition())`, PRELUDE);
  expect(sortNumbers(await job.collectResults([...toClusterArgs(2), ...STREAMING_ARGS]))).toEqual(
    createRange(RECORD_COUNT),
  );
  expect(job.readLogEntries().filter((split) => split === 0)).toHaveLength(1);
  expect(listFileNames(job.directory)).toContain('fault-injected');
  expect(listFileNames(join(job.directory, '.millrace/checkpoints'))).toEqual([]);
});

test('source order survives a recovery', async () => {
  const job = createLoggingProject(createThrottledSource('killWorker()'), PRELUDE);
  expect(await job.collectResults([...toClusterArgs(2), ...STREAMING_ARGS])).toEqual(createRange(RECORD_COUNT));
  expect(listFileNames(job.directory)).toContain('fault-injected');
});

test('results that differ when replayed fail the run', async () => {
  const flow = `m.from(Array.from({ length: 5000 }, (_, n) => n)).pipe(m.mergeMap(async (n) => {
    if (n === 4999) await waitForFile('result-received').then(() => isFirstCall('fault-injected') && killWorker());
    return Math.random();
  }))`;
  const job = createLoggingProject(flow);
  const run = job.startCli([
    'run',
    'job.ts',
    ...toClusterArgs(1),
    ...toSettingArgs('execution.mode=streaming', 'checkpoint.interval=1h'),
  ]);
  run.child.stdout.once('data', () => writeFileSync(join(job.directory, 'result-received'), ''));
  expect(await run.exitResult).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('were not reproduced by checkpoint'),
  });
});

describe('--resume', () => {
  async function runUntilFailure(flow: string, args = toClusterArgs(2)) {
    const job = createLoggingProject(flow, PRELUDE);
    expect((await job.runJob([...args, ...STREAMING_ARGS])).stderr).toContain('injected failure');
    const editSource = (from: string, to: string) =>
      writeFileSync(join(job.directory, 'job.ts'), readText(job.directory, 'job.ts').replace(from, to));
    return { ...job, editSource };
  }
  const RESUME_ARGS = [...STREAMING_ARGS, '--resume'];

  test.each([
    [2, 3, 7],
    [3, 1, 20_000],
    [1, 2, 20_000],
  ])(
    'from %i workers to %i computes the same sums for %i keys',
    async (initialWorkerCount, resumedWorkerCount, keyCount) => {
      const job = await runUntilFailure(
        createThrottledSource(THROW_STATEMENT) + createSumPipe(keyCount),
        toClusterArgs(initialWorkerCount),
      );
      const results = await job.collectResults<{ sum: number }>([...toClusterArgs(resumedWorkerCount), ...RESUME_ARGS]);
      expect([results.length, sumResults(results)]).toEqual([keyCount, EXPECTED_TOTAL]);
      expect(job.readLogEntries().filter((n) => n === 0)).toHaveLength(1);
    },
  );

  test('finds its checkpoint through a different path', async () => {
    const job = await runUntilFailure(createThrottledSource(THROW_STATEMENT) + createSumPipe(50_000), toClusterArgs(1));
    symlinkSync('.millrace', join(job.directory, 'linked'));
    expect(sumResults(await job.collectResults([...RESUME_ARGS, ...toSettingArgs('state.storage=linked')]))).toBe(
      EXPECTED_TOTAL,
    );
  });

  test('loads state into changed code that is compatible', async () => {
    const job = await runUntilFailure(createThrottledSource(THROW_STATEMENT) + createSumPipe(7));
    job.editSource('.pipe(m.aggregateBy', '.pipe(m.repartition(), m.filter(() => true), m.take(1e9), m.aggregateBy');
    expect(sumResults(await job.collectResults(RESUME_ARGS))).toBe(EXPECTED_TOTAL);
  });

  test.each([
    ['sum: m.agg.sum', 'sum: m.agg.max', /state of aggregateBy #1, which was .*sum.* and is now/],
    [createSumPipe(7), '', /state of aggregateBy #1, which the job no longer has/],
    ['(params) => m.source({', '() => ((_) => m.range(0, 9))({', /state of source #1, which the job no longer has/],
  ])('rejects a change of %s, naming the node', async (from, to, message) => {
    const job = await runUntilFailure(createThrottledSource(THROW_STATEMENT) + createSumPipe(7));
    job.editSource(from, to);
    expect(await job.runJob(RESUME_ARGS)).toMatchObject({
      code: 1,
      stdout: '',
      stderr: expect.stringMatching(message),
    });
  });

  test.each([
    ['the manifest', /^\d+-\w+$/],
    ["a task's state", /^\d+(-\d+){4}$/],
  ])('detects corruption of %s', async (_part, pattern) => {
    const job = await runUntilFailure(createThrottledSource(THROW_STATEMENT) + createSumPipe(50_000), toClusterArgs(1));
    const directory = join(
      job.directory,
      '.millrace/checkpoints',
      listFileNames(join(job.directory, '.millrace/checkpoints'))[0],
    );
    for (const path of listFileNames(directory)
      .filter((name) => pattern.test(name))
      .map((name) => join(directory, name))) {
      const bytes = readFileSync(path);
      bytes[bytes.length >> 1] ^= 1;
      writeFileSync(path, bytes);
    }
    expect(await job.runJob(RESUME_ARGS)).toMatchObject({
      code: 1,
      stdout: '',
      stderr: expect.stringContaining('missing or corrupt'),
    });
  });
});

test('rejects are counted once across a recovery', async () => {
  const rejectingOperator =
    "m.mergeMap(async (n) => { if (n % 100 === 0) throw new Error('invalid record'); }, { onFailure: 'reject' })";
  const job = createLoggingProject(
    `${createThrottledSource('killWorker()')}.pipe(${rejectingOperator}, m.aggregate({ count: m.agg.count() }))`,
    PRELUDE,
  );
  const { stderr } = await job.runJob([...toClusterArgs(2), ...STREAMING_ARGS]);
  expect(listFileNames(job.directory)).toContain('fault-injected');
  const [file] = listFileNames(join(job.directory, '.millrace/rejects'));
  const records = parseNdjson<{ record: number }>(readText(job.directory, '.millrace/rejects', file)).map(
    ({ record }) => record,
  );
  expect(sortNumbers(records), stderr).toEqual(createRange(RECORD_COUNT / 100).map((n) => n * 100));
});

test("the rejects of a join's table are counted once across a recovery", async () => {
  const table = "m.readNdjson('table.ndjson', { onError: 'reject' })";
  const flow = `${createThrottledSource('killWorker()')}.pipe(m.join(${table}, { on: [Number, (row) => row.n] }), m.aggregate({ count: m.agg.count() }))`;
  const job = createLoggingProject(flow, PRELUDE, { 'table.ndjson': '{"n":1}\n{bad\n{"n":2}\n' });
  expect(await job.collectResults([...toClusterArgs(2), ...STREAMING_ARGS])).toEqual([{ count: 2 }]);
  expect(listFileNames(job.directory)).toContain('fault-injected');
  const [file] = listFileNames(join(job.directory, '.millrace/rejects'));
  expect(parseNdjson(readText(job.directory, '.millrace/rejects', file))).toMatchObject([{ table: true, line: 2 }]);
});

test('a pending commit is retried up to task.retries times', async () => {
  const sink = `m.sink({
    open() {},
    write() {},
    commit() { logEntry('commit'); if (['a', 'b', 'c'].some(isFirstCall)) throw new Error('sink unavailable'); },
  })`;
  const job = createLoggingProject(`m.range(0, 9).pipe(${sink})`);
  const run = await job.runJob([...STREAMING_ARGS, ...toSettingArgs('task.retries=3', 'task.retry-interval=1ms')]);
  expect(run.code, run.stderr).toBe(0);
  expect(job.readLogEntries().length).toBeGreaterThanOrEqual(4);
});

test("a server's next coordinator stores each result once, and its metrics show the checkpoints", async () => {
  const job = createLoggingProject(
    `${createThrottledSource("{ logEntry('blocked'); for (;;); }")}.pipe(m.repartition())`,
    PRELUDE,
  );
  const server = await startServer({ project: job, env: { MILLRACE_WORKER_THREADS: '2' } });
  await server.deployJob('job.ts', ...STREAMING_ARGS);
  const { id } = await server.callApi('POST', '/v1/jobs/test/runs', {});
  await expect.poll(() => job.readLogEntries()).toContain('blocked');
  const fetchMetrics = async () => (await server.sendRequest('/metrics')).text();
  await expect.poll(fetchMetrics).toContain('millrace_stream_checkpoint_time_seconds{job_name="test"}');
  // Prometheus reserves these two labels for the scrape target.
  expect(await fetchMetrics()).not.toMatch(/[{,](job|instance)=/);
  await server.stop('SIGKILL');
  const results = await (await (await startServer({ project: job })).sendRequest(`/v1/runs/${id}/results`)).text();
  expect(sortNumbers(parseNdjson(results))).toEqual(createRange(RECORD_COUNT));
});

test.each([
  [
    "m.readLines('log', { follow: true }).pipe(m.sortBy((line) => line))",
    [],
    /sortBy would never emit, because readLines\(log\) is unbounded/,
  ],
  ["m.readLines('log', { follow: true }).pipe(m.aggregate({ n: m.agg.count() }))", [], /aggregate would never emit/],
  [
    "m.from(['a']).pipe(m.join(m.readLines('log', { follow: true }), { on: [String, String] }))",
    [],
    /right side of inner join/,
  ],
  [
    "m.readLines('log', { follow: true }).pipe(m.writeLines('out'))",
    toSettingArgs('checkpoint.interval=none'),
    /would never commit/,
  ],
  [
    'm.range(0, 9).pipe(rx.pairwise())',
    STREAMING_ARGS,
    /pairwise.* cannot be restored from a checkpoint[\s\S]*checkpoint.interval=none/,
  ],
  [
    'm.range(0, 9).pipe(m.perKey((n) => n, (records) => records))',
    STREAMING_ARGS,
    /perKey cannot be restored[\s\S]*scanBy/,
  ],
  [
    "m.from(['a']).pipe(m.join(m.readLines('-'), { on: [String, String] }))",
    STREAMING_ARGS,
    /right side of a join is rebuilt.* is not replayable/,
  ],
  ['m.range(0, 9).pipe(m.subtasks((n) => n))', STREAMING_ARGS, /subtasks cannot be restored[\s\S]*mergeMap/],
])('%s is rejected before it starts', async (flow, args, message) => {
  const job = createLoggingProject(flow, '', { log: 'a\n' });
  expect(await job.runJob(args)).toMatchObject({ code: 2, stdout: '', stderr: expect.stringMatching(message) });
});

test('without checkpoints a stream may use any RxJS operator', async () => {
  const job = createLoggingProject('m.range(0, 3).pipe(rx.pairwise())');
  expect(await job.collectResults(toSettingArgs('execution.mode=streaming', 'checkpoint.interval=none'))).toEqual([
    [0, 1],
    [1, 2],
  ]);
});
