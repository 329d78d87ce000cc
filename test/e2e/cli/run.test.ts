import { once } from 'node:events';
import { expect, test } from 'vitest';
import { createJobSource, createProject, isRunning, LOG_PID, parsePids } from '../../support/cli.ts';
import { listFileNames, parseNdjson, readText } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';

test('results are written to standard output in order, logs to standard error, and metrics to the summary', async () => {
  const job = createJobSource(
    'm.range(0, params.count).pipe(m.map((n) => ({ n })))',
    'params: { count: Number },',
    LOG_PID,
  );
  const { directory, runJob } = createProject({ 'job.ts': job });
  const { code, stdout, stderr } = await runJob(['-p', 'count=20000', '--workers', '2', '--summary', 'summary.json']);
  expect(code).toBe(0);
  expect(parseNdjson(stdout)).toEqual(createRange(20_000).map((n) => ({ n })));
  expect(parsePids(stderr)).toHaveLength(2);
  expect(stderr).not.toContain('\x1b');
  const summary = JSON.parse(readText(directory, 'summary.json'));
  expect(summary).toMatchObject({ state: 'succeeded', durationMs: expect.any(Number), spilledBytes: 0, rejects: 0 });
  expect(summary.stages[0]).toMatchObject({ id: 0, recordsIn: 20_000, recordsOut: 20_000 });
  expect(Object.keys(summary.exchange)).toEqual(
    expect.arrayContaining(
      'rawBytes wireBytes bypassedBytes responses maxResponseBytes peakSinkBytes peakClientBytes integrityRetries'.split(
        ' ',
      ),
    ),
  );
  expect(summary.exchange.wireBytes).toBeGreaterThan(0);
});

test("a job's imports and import.meta.url work as written", async () => {
  const prelude = "import { modulePath } from './lib/path.ts'; import { toUpperCase } from 'upper-case';";
  const { runJob } = createProject({
    'job.ts': createJobSource('m.from([toUpperCase(modulePath)])', '', prelude),
    'lib/path.ts': "export const modulePath: string = import.meta.url.split('/').slice(-2).join('/');",
    'node_modules/upper-case/index.js': 'exports.toUpperCase = (text) => text.toUpperCase();',
  });
  expect(await runJob()).toMatchObject({ code: 0, stdout: '"LIB/PATH.TS"\n' });
});

test('closing standard output stops an unbounded run', async () => {
  const { child, exitResult } = createProject({
    'job.ts': createJobSource('m.range(0, Infinity)', '', LOG_PID),
  }).startCli(['run', 'job.ts']);
  await once(child.stdout, 'data');
  child.stdout.destroy();
  const { stderr } = await exitResult;
  expect(stderr).not.toMatch(/EPIPE|Error/);
  expect(parsePids(stderr)).toHaveLength(1);
  expect(parsePids(stderr).filter(isRunning)).toEqual([]);
});

test('Ctrl-C exits with 130, and leaves no output, file or process', async () => {
  const flow =
    "m.range(0, Infinity).pipe(m.tap((n) => n === 9999 && console.log('running')), m.filter((n) => n % 999 === 0), m.writeLines('out'))";
  const { directory, tempDirectory, startCli } = createProject({ 'job.ts': createJobSource(flow, '', LOG_PID) });
  const { child, exitResult, waitForLog } = startCli(['run', 'job.ts', '--workers', '2']);
  await waitForLog('running');
  child.kill('SIGINT');
  const { code, stderr } = await exitResult;
  expect(code).toBe(130);
  expect(parsePids(stderr)).toHaveLength(2);
  expect([listFileNames(directory), listFileNames(tempDirectory), parsePids(stderr).filter(isRunning)]).toEqual([
    ['job.ts'],
    [],
    [],
  ]);
});
