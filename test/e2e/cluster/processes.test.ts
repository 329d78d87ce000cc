import { expect, test } from 'vitest';
import { createJobSource, createProject, isRunning, LOG_PID, parsePids } from '../../support/cli.ts';
import { listFileNames, parseNdjson } from '../../support/files.ts';
import { toMultiset } from '../../support/records.ts';

const KILL_SELF = "process.kill(process.pid, 'SIGKILL')";
const FIVE_LINES = "for (let i = 1; i <= 5; i++) console.log('line', i);";

test.each(['rx.catchError(() => rx.EMPTY)', 'rx.retry(2)', 'rx.endWith(0)'])(
  'a producer that crashes upstream of %s fails the run instead of truncating its output',
  async (operator) => {
    const flow = `m.range(0, 1e5).pipe(m.tap((n) => n === 20_000 && ${KILL_SELF}), m.repartition(), ${operator}, m.writeLines('out'))`;
    const { directory, runJob } = createProject({ 'job.ts': createJobSource(flow, '', LOG_PID) });
    const { code, stderr } = await runJob(['--workers', '2']);
    expect(stderr).toMatch(/Worker \d was killed by SIGKILL/);
    expect([code, listFileNames(directory), parsePids(stderr).filter(isRunning)]).toEqual([1, ['job.ts'], []]);
  },
);

test('a busy loop of three leases runs once, and its worker is not replaced', async () => {
  const busyLoop =
    "() => { console.log('busy loop started'); for (const end = Date.now() + 3000; Date.now() < end; ); }";
  const { code, stdout, stderr } = await createProject({
    'job.ts': createJobSource(`m.range(7, 1).pipe(m.tap(${busyLoop}))`),
  }).runJob(['--set', 'worker.lease=1s']);
  expect([code, stdout, stderr.match(/busy loop started/g)]).toEqual([0, '7\n', ['busy loop started']]);
});

test('no worker outlives a killed command, and the next run deletes its files', async () => {
  const flow = "m.range(0, 1).pipe(m.tap(() => { console.log('busy loop started'); for (;;); }), m.writeLines('out'))";
  const { directory, tempDirectory, startCli, runJob } = createProject({
    'busy-loop.ts': createJobSource(flow, '', LOG_PID),
    'job.ts': createJobSource('m.range(0, 1)'),
  });
  const { child, exitResult, waitForLog } = startCli(['run', 'busy-loop.ts']);
  const pids = parsePids(await waitForLog('busy loop started'));
  expect(pids.filter(isRunning)).toHaveLength(1);
  child.kill('SIGKILL');
  await exitResult;
  await expect.poll(() => pids.some(isRunning)).toBe(false);
  expect(listFileNames(tempDirectory)).not.toEqual([]);
  expect((await runJob()).code).toBe(0);
  expect([listFileNames(directory), listFileNames(tempDirectory)]).toEqual([['busy-loop.ts', 'job.ts'], []]);
});

test('lines logged before a busy loop all appear, and Ctrl-C still works', async () => {
  const job = createJobSource(`m.range(0, 1).pipe(m.tap(() => { ${FIVE_LINES} for (;;); }))`);
  const { child, exitResult, waitForLog } = createProject({ 'job.ts': job }).startCli(['run', 'job.ts']);
  expect((await waitForLog('line 5')).match(/line \d/g)).toHaveLength(5);
  child.kill('SIGINT');
  expect((await exitResult).code).toBe(130);
});

test.each([KILL_SELF, 'process.exit(0)'])(
  'lines logged before %s all appear, for each of three crashes',
  async (crash) => {
    const { code, stderr } = await createProject({
      'job.ts': createJobSource(`m.range(0, 1).pipe(m.tap(() => { ${FIVE_LINES} ${crash}; }))`),
    }).runJob();
    expect([code, stderr.match(/^line \d/gm)?.length]).toEqual([1, 3 * 5]);
  },
);

test.each([
  ['--set', 'worker.threads=1'],
  ['--workers', '3'],
])('edge-case keys form the same groups with %s %s', async (...args) => {
  const keys = String.raw`const keys = [0, -0, NaN, 0 / 0, '1', 1, 1n, '😀', '\ud83d', '\ude00', '\ufffd', ['a,b'], ['a', 'b'], null, undefined];`;
  const flow = `m.range(0, 100 * keys.length).pipe(
    m.aggregateBy((n) => keys[n % keys.length], { count: m.agg.count(), first: m.agg.min((n) => n) }),
    m.map(({ key, first, count }) => [first, count, isDeepStrictEqual(key, keys[first])]))`;
  const job = createJobSource(flow, '', `import { isDeepStrictEqual } from 'node:util'; ${keys}`);
  const { stdout } = await createProject({ 'job.ts': job }).runJob(args);
  const pairs = [0, 2, 13].map((first) => [first, 200, true]);
  const singles = [4, 5, 6, 7, 8, 9, 10, 11, 12].map((first) => [first, 100, true]);
  expect(toMultiset(parseNdjson(stdout))).toEqual(toMultiset([...pairs, ...singles]));
});

test('an error that is nested too deeply to serialise still ends the run', async () => {
  const throwDeepError =
    "let o = {}; for (let i = 0; i < 5000; i++) o = { o }; throw Object.assign(new Error('deeply nested error'), { o });";
  const { code, stderr } = await createProject({
    'job.ts': createJobSource(`m.range(0, 3).pipe(m.tap(() => { ${throwDeepError} }))`),
  }).runJob();
  expect([code, stderr]).toEqual([
    1,
    expect.stringContaining('Error: Cannot deserialize a message from an executor thread'),
  ]);
});
