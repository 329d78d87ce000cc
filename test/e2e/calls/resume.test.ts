import { writeFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { Database } from '../../../src/store/database.ts';
import { Journal } from '../../../src/store/journal.ts';
import { createCallJobSource, createLoggingProject, sortNumbers, toClusterArgs } from '../../support/call-jobs.ts';
import { isRunning } from '../../support/cli.ts';
import { createRange } from '../../support/records.ts';

const RESUME_ARGS = [...toClusterArgs(1), '--resume'];
const openDatabase = (directory: string) => Database.open(join(directory, '.millrace', 'state.db'));

async function readJournal(directory: string) {
  const db = await openDatabase(directory);
  const { run_id, node } = await db.engine.sql
    .selectFrom('journal')
    .select(['run_id', 'node'])
    .executeTakeFirstOrThrow();
  const journal = new Journal(db, run_id, node);
  await journal.open();
  const finishedResults: unknown[] = [];
  for await (const page of journal.readPages('results')) finishedResults.push(...page.map(({ value }) => value));
  await db.close();
  return { finishedResults, isSealed: journal.lengths.sealed > 0 };
}

interface SubtaskStart {
  n: number;
  key: string;
  epoch: number;
  pid: number;
}

/** Until the file `unblocked` exists, every tenth subtask hangs. */
const BLOCKING_SUBTASKS = `m.subtasks(async (n, ctx) => {
  logEntry({ n, key: ctx.idempotencyKey, epoch: ctx.epoch, pid: process.pid });
  if (n % 10 === 9) await waitForFile('unblocked');
  return n;
}, { perWorker: 50 })`;

const HALF_BLOCKED_SOURCE = `m.source({ splits: () => [0, 1], async *read(split) {
  for (let i = 0; i < 100; i++) { if (i === 50) await waitForFile('unblocked'); yield 2 * i + split; }
} })`;

test.each([
  { input: 'all', source: 'm.range(0, 200)', startedCount: 200, isSealed: true },
  { input: 'half', source: HALF_BLOCKED_SOURCE, startedCount: 100, isSealed: false },
])('after kill -9 with $input of the input journaled, a resume repeats no finished subtask', async (testCase) => {
  const job = createLoggingProject(`${testCase.source}.pipe(${BLOCKING_SUBTASKS})`);
  const { child, exitResult } = job.startCli(['run', 'job.ts', ...toClusterArgs(2)]);
  let deliveredCount = 0;
  child.stdout.on('data', (text: string) => (deliveredCount += text.split('\n').length - 1));
  await expect
    .poll(() => job.readLogEntries().length === testCase.startedCount && deliveredCount === testCase.startedCount * 0.9)
    .toBe(true);
  const concurrentResume = await job.runJob(RESUME_ARGS);
  expect(concurrentResume).toMatchObject({ code: 2, stderr: expect.stringContaining('is still running') });
  child.kill('SIGKILL');
  await exitResult;
  const startsBeforeKill = job.readLogEntries<SubtaskStart>();
  await expect.poll(() => startsBeforeKill.every(({ pid }) => !isRunning(pid))).toBe(true);
  const { finishedResults, isSealed } = await readJournal(job.directory);
  expect(isSealed).toBe(testCase.isSealed);
  expect(finishedResults).toHaveLength(deliveredCount);

  writeFileSync(join(job.directory, 'unblocked'), '');
  expect(sortNumbers(await job.collectResults(RESUME_ARGS))).toEqual(createRange(200));
  const startsAfterResume = job.readLogEntries<SubtaskStart>().slice(startsBeforeKill.length);
  expect(sortNumbers(startsAfterResume.map(({ n }) => n))).toEqual(
    createRange(200).filter((n) => !finishedResults.includes(n)),
  );
  const toKeyMap = (starts: SubtaskStart[]) => new Map(starts.map(({ n, key }) => [n, key]));
  const interruptedKeys = toKeyMap(startsBeforeKill.filter(({ n }) => n % 10 === 9));
  expect(interruptedKeys.size).toBe(testCase.startedCount / 10);
  expect(toKeyMap(startsAfterResume.filter(({ n }) => startsBeforeKill.some((start) => start.n === n)))).toEqual(
    interruptedKeys,
  );
  for (const resumedStart of startsAfterResume)
    expect(resumedStart.epoch).toBeGreaterThan(Math.max(...startsBeforeKill.map(({ epoch }) => epoch)));
  expect(new Set(job.readLogEntries<SubtaskStart>().map(({ key }) => key)).size).toBe(200);
  expect(await job.runJob(RESUME_ARGS)).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('nothing to resume'),
  });
});

test('there is nothing to resume in a new directory', async () => {
  const job = createLoggingProject(`m.range(0, 5).pipe(${BLOCKING_SUBTASKS})`);
  expect(await job.runJob(RESUME_ARGS)).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('nothing to resume'),
  });
  expect(job.readLogEntries()).toEqual([]);
});

const FAILING_SUBTASKS = `m.subtasks((n) => { logEntry(n); if (n == 3 && isFirstCall('failed')) throw new Error('injected failure'); return n; }, { global: 1 })`;
const SUBTASK_FAILED = { code: 1, stderr: expect.stringContaining('injected failure') };

test.each([
  { change: 'file', originalFlow: "m.readLines('in.txt')", changedFlow: "m.readLines('in.txt')" },
  { change: 'range', originalFlow: 'm.range(0, 5)', changedFlow: 'm.range(0, 6)' },
  { change: 'array', originalFlow: 'm.from([1, 2, 3, 4])', changedFlow: 'm.from([1, 2, 3, 5])' },
  { change: 'plan', originalFlow: 'm.range(0, 5)', changedFlow: 'm.range(0, 5).pipe(m.filter((n) => n > 1))' },
])('a resume is rejected when the $change has changed', async ({ originalFlow, changedFlow }) => {
  const job = createLoggingProject(`${originalFlow}.pipe(${FAILING_SUBTASKS})`, '', { 'in.txt': '1\n2\n3\n' });
  expect(await job.runJob(toClusterArgs(1))).toMatchObject(SUBTASK_FAILED);
  const recordedValues = job.readLogEntries();
  writeFileSync(join(job.directory, 'in.txt'), '1\n2\n3\n4\n');
  writeFileSync(join(job.directory, 'job.ts'), createCallJobSource(`${changedFlow}.pipe(${FAILING_SUBTASKS})`));
  const { code, stdout, stderr } = await job.runJob(RESUME_ARGS);
  expect(stderr).toContain('no longer matches');
  expect({ code, stdout, logEntries: job.readLogEntries() }).toEqual({
    code: 1,
    stdout: '',
    logEntries: recordedValues,
  });
});

test('a resume is rejected when partially journaled input is replayed with different records', async () => {
  const job = createLoggingProject(`m.source({ splits: () => [0], async *read() {
    if (!isFirstCall('read')) return yield* [7, 8, 9];
    yield* [1, 2, 3];
    await waitForever();
  } }).pipe(${FAILING_SUBTASKS})`);
  expect(await job.runJob(toClusterArgs(1))).toMatchObject(SUBTASK_FAILED);
  expect(await job.runJob(RESUME_ARGS)).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('no longer matches'),
  });
  expect(job.readLogEntries().filter((n) => n > 3)).toEqual([]);
});

test('a run can be resumed by a process that has the pid of its dead owner, as in a restarted container', async () => {
  const job = createLoggingProject(`m.range(0, 5).pipe(${FAILING_SUBTASKS})`);
  expect(await job.runJob(toClusterArgs(1))).toMatchObject(SUBTASK_FAILED);
  const { child, exitResult } = job.startCli(['run', 'job.ts', ...RESUME_ARGS], {
    shellSetup: 'while [ ! -e unblocked ]; do sleep 0.05; done',
  });
  const db = await openDatabase(job.directory);
  await db.engine.sql.updateTable('runs').set({ owner_host: hostname(), owner_pid: child.pid }).execute();
  await db.close();
  writeFileSync(join(job.directory, 'unblocked'), '');
  const { code, stderr } = await exitResult;
  expect(code, stderr).toBe(0);
});
