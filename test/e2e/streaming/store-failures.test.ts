/** A stream whose checkpoint cannot be saved, or whose results cannot be delivered. */
import { setTimeout as sleep } from 'node:timers/promises';
import { sink, source } from 'millrace';
import { expect, onTestFinished, test, vi } from 'vitest';
import { NODE } from '../../../dsl/flow.ts';
import { createInThreadCluster } from '../../../src/cluster/in-thread.ts';
import { createCoordinator } from '../../../src/cluster/launch.ts';
import { createResultsNode } from '../../../src/connectors/results.ts';
import { RunStore } from '../../../src/store/run-store.ts';
import { runInThread, sortNumbers } from '../../support/call-jobs.ts';
import { createTempDirectory } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';

const RECORD_COUNT = 100;
const STREAMING_SETTINGS = { 'execution.mode': 'streaming', 'checkpoint.interval': '5ms' };
const createThrottledSource = () => source({ splits: () => createRange(RECORD_COUNT), read: (n) => sleep(5, [n]) });

/** Records what a sink commits. After two commits, the next `failureCount` calls to `saveRecovery` fail. */
function createDiskFullFixture(failureCount: number) {
  const committed: number[] = [];
  let commitCount = 0;
  let shouldFail = false;
  const { saveRecovery } = RunStore.prototype;
  const disk = { remainingFailures: failureCount, committedAtFailure: -1 };
  const saveSpy = vi.spyOn(RunStore.prototype, 'saveRecovery').mockImplementation(function (this: RunStore, ...args) {
    if (!shouldFail || disk.remainingFailures === 0) return saveRecovery.apply(this, args);
    if (disk.remainingFailures-- === failureCount) disk.committedAtFailure = committed.length;
    return Promise.reject(new Error('disk full'));
  });
  onTestFinished(() => saveSpy.mockRestore());
  const recordingSink = sink({
    open: (): number[] => [],
    write: (buffered, records: number[]) => void buffered.push(...records),
    prepare(buffered) {
      shouldFail ||= commitCount >= 2;
      return buffered;
    },
    commit(prepared) {
      commitCount++;
      committed.push(...prepared.flat());
    },
  });
  return { flow: createThrottledSource().pipe(recordingSink), committed, disk };
}

test('a checkpoint that cannot be saved fails the run, and its sink does not commit', async () => {
  const { flow, committed, disk } = createDiskFullFixture(Infinity);
  const { error } = await runInThread(flow, STREAMING_SETTINGS);
  expect(error?.message).toContain('disk full');
  expect(committed).toHaveLength(disk.committedAtFailure);
  expect(committed.length).toBeLessThan(RECORD_COUNT);
});

test('a retry after a checkpoint that could not be saved commits each record once', async () => {
  const { flow, committed, disk } = createDiskFullFixture(1);
  const { error } = await runInThread(flow, { ...STREAMING_SETTINGS, 'task.retries': 1 });
  expect([error, disk.remainingFailures]).toEqual([undefined, 0]);
  expect(sortNumbers(committed)).toEqual(createRange(RECORD_COUNT));
});

test('results that cannot be delivered fail the run without a retry', async () => {
  const settings = {
    ...STREAMING_SETTINGS,
    'state.dir': createTempDirectory(),
    'task.retries': 2,
    'job.retries': 2,
    'job.retry-interval': 0,
  };
  const loadJob = () => ({
    name: 'flow',
    settings: {},
    buildNodes: () => [createResultsNode(createThrottledSource()[NODE], 'values')],
  });
  let deliveryCount = 0;
  const { failure } = await createCoordinator(
    { cluster: createInThreadCluster(), params: {}, layers: { set: settings }, loadJob, format: 'values' },
    async () => {
      if (++deliveryCount === 5) throw new Error('no space left');
    },
  ).run();
  expect(failure?.error).toMatchObject({
    code: 'CANNOT_RECOVER',
    message: 'The run could not deliver its results: no space left',
    hint: expect.stringContaining('resume'),
  });
});
