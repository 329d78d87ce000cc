import { expect, test } from 'vitest';
import { s3 } from '../../src/files/s3.ts';
import { createLoggingProject, toClusterArgs, toSettingArgs } from '../support/call-jobs.ts';
import { createS3Directory } from './support.ts';

test.each([
  ['exchange.spool', []],
  ['state.storage', ['execution.mode=streaming', 'checkpoint.interval=20ms']],
])('%s on S3 stores the recovery state until the run succeeds', async (setting, otherSettings) => {
  const directory = createS3Directory();
  const job = createLoggingProject(`m.source({
    splits: () => Array.from({ length: 60 }, (_, i) => i),
    read: (split) => (logEntry(split), sleep(50, [split])),
  }).pipe(
    m.aggregateBy((n) => n % 2, { count: m.agg.count() }),
    m.aggregate({ count: m.agg.sum(({ count }) => count) }),
    m.tap(() => { if (isFirstCall('failed')) throw new Error('injected failure'); }))`);
  const args = [...toClusterArgs(1, 2), ...toSettingArgs(`${setting}=${directory}`, ...otherSettings)];
  expect((await job.runJob(args)).stderr).toContain('injected failure');
  expect(await s3.list(directory)).not.toEqual([]);
  expect(await job.collectResults([...args, '--resume'])).toEqual([{ count: 60 }]);
  expect(job.readLogEntries().filter((split) => split === 0)).toHaveLength(1);
  expect(await s3.list(directory)).toEqual([]);
});
