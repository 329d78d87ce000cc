import { join } from 'node:path';
import * as m from 'millrace';
import { expect, test } from 'vitest';
import {
  createLoggingProject,
  runInThread,
  sortNumbers,
  toClusterArgs,
  toSettingArgs,
} from '../../../support/call-jobs.ts';
import { parseNdjson, readText } from '../../../support/files.ts';

const returnZero = async () => 0;

test.each<[m.Limits<unknown>, string]>([
  [{ global: 0 }, 'global'],
  [{ perWorker: 0 }, 'perWorker'],
  [{ perWorker: 1.5 }, 'perWorker'],
  [{ perKey: { key: String, limit: 0 } }, 'perKey.limit'],
  [{ perKey: { key: String } }, 'perKey'],
  [{ perKey: { key: String, rate: '5' } }, 'perKey.rate'],
  [{ rate: 'fast' }, 'rate'],
  [{ rate: '0/s' }, 'rate'],
  [{ retries: -1 }, 'retries'],
  [{ timeout: 0 }, 'timeout'],
])('the limits %j are rejected when the flow is built', (limits, name) => {
  expect(() => m.mergeMap(returnZero, limits)).toThrow(name);
  expect(() => m.subtasks(returnZero, limits)).toThrow(name);
});

test.each([0, '', 'eu', '0=a,00=b'])('the shards %j are rejected', (shardList) => {
  expect(() => m.shards(shardList)).toThrow(/shard/);
});

test.each([
  ['m.range(0, 3).pipe(m.tap(logEntry), m.mergeMap(waitForever, 0))', [], 'global limit'],
  ["m.shards('0=a,0=b').pipe(m.subtasks(logEntry))", [], 'shard id 0 is repeated'],
  ['m.range(0, 3).pipe(m.subtasks(logEntry))', ['task.rate=10/fortnight'], 'task.rate'],
  ['m.range(0, 3).pipe(m.subtasks(logEntry))', ['task.per-worker-concurrency=0'], 'task.per-worker-concurrency'],
])('%s with %j is rejected before execution', async (flow, settings, message) => {
  const job = createLoggingProject(flow);
  expect(await job.runJob(toSettingArgs(...settings))).toMatchObject({
    code: 2,
    stderr: expect.stringContaining(message),
  });
  expect(job.readLogEntries()).toEqual([]);
});

const createFailingJob = (operator: string, options: string) =>
  createLoggingProject(`m.from([{ id: 1 }, { id: 2 }, { id: 3 }]).pipe(m.${operator}(async ({ id }) => {
    if (id === 2) throw new Error('no such row');
    return id;
  }, { retries: 2, ${options} }))`);

test.each([
  ['subtasks', '', 'The subtask for { id: 2 }'],
  ['subtasks', "label: (row) => 'row ' + row.id", 'The subtask "row 2"'],
  ['mergeMap', '', 'mergeMap on { id: 2 }'],
])('a final failure in %s (%s) names its record, attempts and error', async (operator, options, subject) => {
  const { code, stderr } = await createFailingJob(operator, options).runJob(toClusterArgs(1));
  for (const expectedText of [`${subject} failed after 3 attempts`, 'no such row', 'job.ts:'])
    expect(stderr).toContain(expectedText);
  expect(code).toBe(1);
});

test.each(['subtasks', 'mergeMap'])(
  '%s can write a final failure to the rejects file and continue',
  async (operator) => {
    const job = createFailingJob(operator, "onFailure: 'reject'");
    expect(sortNumbers(await job.collectResults([...toClusterArgs(1), '--summary', 'summary.json']))).toEqual([1, 3]);
    const { rejects, rejectsFile } = JSON.parse(readText(join(job.directory, 'summary.json')));
    expect(rejects).toBe(1);
    expect(parseNdjson(readText(rejectsFile))).toMatchObject([
      { record: { id: 2 }, attempts: 3, error: 'no such row' },
    ]);
  },
);

test('a result that the journal cannot store fails the run, naming its subtask and field', async () => {
  const { error } = await runInThread(
    m.range(7, 1).pipe(m.subtasks(() => ({ run: returnZero }), { onFailure: 'reject' })),
  );
  expect(error?.message).toMatch(/subtask for 7 .*run/);
});
