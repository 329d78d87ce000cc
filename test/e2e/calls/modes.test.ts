import { expect, test } from 'vitest';
import { createLoggingProject, sortNumbers, toClusterArgs } from '../../support/call-jobs.ts';

test('standalone: once runs on one thread of one worker', async () => {
  const job = createLoggingProject("m.once((ctx) => (logEntry(ctx.attempt), 'done'))");
  expect(await job.collectResults(toClusterArgs(2, 2))).toEqual(['done']);
  expect(job.readLogEntries()).toEqual([1]);
});

test('broadcast: eachWorker runs once on every worker, between a first and a last step', async () => {
  const job = createLoggingProject(`m.once(() => 10).pipe(
    m.eachWorker((base, ctx) => base + ctx.worker), rx.toArray(), m.map((values) => values.sort()))`);
  expect(await job.collectResults(toClusterArgs(3, 2))).toEqual([[10, 11, 12]]);
});

test('MapReduce: subtasks spawn deeper levels, and an aggregate reduces them', async () => {
  const job = createLoggingProject(`m.once(() => [[0, 500], [500, 1000]]).pipe(
    m.subtasks(([from, to], ctx) => {
      if (to - from === 1) return from;
      const middle = (from + to) >> 1;
      ctx.spawn([from, middle]);
      ctx.spawn([middle, to]);
    }, { label: (bounds) => bounds.join('-') }),
    m.aggregate({ count: m.agg.count(), sum: m.agg.sum((n) => n) }))`);
  expect(await job.collectResults(toClusterArgs(2, 2))).toEqual([{ count: 1000, sum: 499_500 }]);
});

test('shard run: each shard runs on a separate worker', async () => {
  const job = createLoggingProject(
    "m.shards('0=eu,1=us').pipe(m.subtasks((shard, ctx) => (logEntry(ctx.worker), shard)))",
  );
  expect(new Set(await job.collectResults(toClusterArgs(2)))).toEqual(
    new Set([
      { id: 0, param: 'eu', total: 2 },
      { id: 1, param: 'us', total: 2 },
    ]),
  );
  expect(sortNumbers(job.readLogEntries())).toEqual([0, 1]);
});

test('a resource is opened once in each thread, and closed there', async () => {
  const job = createLoggingProject(
    'm.range(0, 40).pipe(m.subtasks(async () => void (await sleep(5, getPool()))))',
    `import { threadId } from 'node:worker_threads';
    const threadKey = process.pid + '.' + threadId;
    const getPool = m.resource(() => logEntry('open ' + threadKey), async () => logEntry(await sleep(20, 'close ' + threadKey)));`,
  );
  await job.collectResults(toClusterArgs(2, 2));
  const getThreadIds = (event: string) =>
    job.readLogEntries<string>().flatMap((entry) => entry.split(`${event} `).slice(1));
  expect([getThreadIds('open').length, new Set(getThreadIds('open')).size]).toEqual([4, 4]);
  expect(getThreadIds('close').sort()).toEqual(getThreadIds('open').sort());
});
