import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { ChartRecorder } from '../../../src/coordinator/metrics/charts.ts';
import * as schemas from '../../../src/server/http/schemas.ts';
import { createLoggingProject, toSettingArgs } from '../../support/call-jobs.ts';
import { startServer } from '../../support/server.ts';

test('a blocked run reports full buffers, its bottleneck and its permits, and retains its charts', async () => {
  const blockingOperator =
    "m.mergeMap(async () => { await waitForFile('release'); throw new Error('injected failure'); }, 3)";
  const job = createLoggingProject(
    `m.range(0, 1e9).pipe(m.map((n) => ({ n, text: 'x'.repeat(200) + n })), m.repartition(), ${blockingOperator})`,
  );
  const server = await startServer({ project: job, env: { MILLRACE_WORKER_THREADS: '2' } });
  await server.deployJob('job.ts', ...toSettingArgs('task.retries=0'));
  const { id } = await server.callApi('POST', '/v1/jobs/test/runs', {});
  const getRun = () => server.callApi('GET', `/v1/runs/${id}`);
  await expect.poll(async () => (await getRun()).progress?.edges[0]?.sinkFill).toBeGreaterThan(0.5);
  await expect.poll(async () => (await getRun()).progress.bottleneck).toMatch(/so far is stage 1.*mergeMap/);
  const { progress } = schemas.RunDetail.parse(await getRun());
  expect(progress?.edges[0].clientFill).toBeGreaterThan(0.5);
  expect(progress?.memoryBytes).toBeGreaterThan(10e6);
  const [worker] = await server.callApi('GET', '/v1/workers');
  expect(worker.usedBytes).toBeGreaterThan(10e6);
  expect(worker.permits).toBeGreaterThan(0);

  writeFileSync(join(job.directory, 'release'), '');
  await expect.poll(async () => (await getRun()).state).toBe('failed');
  const { samples, tasks } = schemas.Charts.parse(await server.callApi('GET', `/v1/runs/${id}/charts`));
  expect(samples.at(-1)?.recordsOut[0]).toBeGreaterThan(0);
  expect(tasks.filter(({ stage }) => stage === 1)).toMatchObject(
    [0, 1].map((task) => ({ task, worker: 'local', state: 'stopped', endMs: expect.any(Number) })),
  );
  expect(await server.callApi('GET', '/v1/workers')).toMatchObject([{ usedBytes: 0, permits: 0 }]);
});

test('a long run keeps a bounded number of evenly spaced samples, and the latest', () => {
  const recorder = new ChartRecorder();
  for (let atMs = 0; atMs <= 100_001; atMs++)
    recorder.addSample({ atMs, recordsIn: [], recordsOut: [], memoryBytes: 0 });
  const times = recorder.charts.samples.map(({ atMs }) => atMs);
  expect(times.pop()).toBe(100_001);
  expect(times.length).toBeGreaterThanOrEqual(150);
  expect(times.length).toBeLessThan(300);
  expect(times).toEqual(times.map((_, index) => index * times[1]));
});
