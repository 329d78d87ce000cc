import { describe, expect, test } from 'vitest';
import { createLoggingProject, sortNumbers, toClusterArgs, toSettingArgs } from '../../support/call-jobs.ts';
import { type ServiceOptions, startService } from '../../support/counting-service.ts';
import { parseNdjson } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';

const SPLIT_COUNT = 6;

describe.each([
  ['subtasks', 'push'],
  ['subtasks', 'pull'],
  ['mergeMap', 'push'],
])('%s under %s, on three workers of two threads, with retries and a killed worker', (operator, distribution) => {
  async function runAgainstService(limits: string, recordCount: number, options: ServiceOptions) {
    const service = await startService({ killAtRequest: Math.floor(recordCount / 2), ...options });
    const splitSize = recordCount / SPLIT_COUNT;
    const job = createLoggingProject(
      `m.source({
        splits: async () => (await startClock(), Array.from({ length: ${SPLIT_COUNT} }, (_, i) => i)),
        read: (split) => Array.from({ length: ${splitSize} }, (_, i) => split * ${splitSize} + i),
      }).pipe(m.${operator}(callService, { retries: 1, ${limits} }), m.sortBy((n) => n))`,
      service.clientSource,
    );
    const { code, stdout, stderr } = await job.runJob([
      ...toClusterArgs(3, 2),
      ...toSettingArgs(`task.distribution=${distribution}`),
    ]);
    expect(code, stderr).toBe(0);
    expect(stderr).toContain('is reassigned to a new worker');
    expect(parseNdjson(stdout)).toEqual(createRange(recordCount));
    expect(service.arrivals.some(({ attempt }) => attempt === 2)).toBe(true);
    return service;
  }

  test('the per-worker and global limits are reached and never exceeded', async () => {
    const limits = { worker: 3, global: 7 };
    const { peaks } = await runAgainstService('perWorker: 3, global: 7', 90, { blockUntilPeaks: limits });
    expect(peaks).toMatchObject(limits);
  });

  test('the per-key limit is reached and never exceeded', async () => {
    const limits = { key: 2, global: 6 };
    const { peaks } = await runAgainstService('perKey: { key: (n) => n % 3, limit: 2 }', 48, {
      blockUntilPeaks: limits,
    });
    expect(peaks).toMatchObject(limits);
  });

  test('no call arrives before the rate allows it', async () => {
    const { arrivals } = await runAgainstService("rate: '20/s'", 30, {});
    for (const [i, { atMs }] of arrivals.entries()) expect(atMs).toBeGreaterThanOrEqual(i * 50);
  });
});

test('no call arrives before the rate of its key allows it', async () => {
  const { arrivals, clientSource } = await startService();
  const job = createLoggingProject(
    `m.once(async () => (await startClock(), Array.from({ length: 18 }, (_, i) => i)))
      .pipe(m.subtasks(callService, { retries: 1, perKey: { key: (n) => n % 3, rate: '5/s' } }))`,
    clientSource,
  );
  expect(sortNumbers(await job.collectResults(toClusterArgs(3, 2)))).toEqual(createRange(18));
  for (const key of ['0', '1', '2']) {
    const keyRequests = arrivals.filter((request) => request.key === key);
    expect(keyRequests.length).toBeGreaterThanOrEqual(6);
    for (const [i, { atMs }] of keyRequests.entries()) expect(atMs).toBeGreaterThanOrEqual(i * 200);
  }
});

test('eight workers that pull five subtasks each respect a global limit of three', async () => {
  const { peaks, clientSource } = await startService({ blockUntilPeaks: { global: 3 } });
  const settings = toSettingArgs(
    'task.distribution=pull',
    'task.pull-size=5',
    'task.global-concurrency=3',
    'task.retries=1',
  );
  const results = await createLoggingProject(
    'm.range(0, 60).pipe(m.subtasks(callService))',
    clientSource,
  ).collectResults([...toClusterArgs(8), ...settings]);
  expect(sortNumbers(results)).toEqual(createRange(60));
  expect(peaks.global).toBe(3);
});
