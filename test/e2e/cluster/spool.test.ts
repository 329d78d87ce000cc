import { readFileSync, writeFileSync } from 'node:fs';
import { join as joinPath } from 'node:path';
import * as fc from 'fast-check';
import {
  agg,
  aggregateBy,
  distinct,
  from,
  join,
  map,
  merge,
  perKey,
  repartition,
  sortBy,
  subtasks,
  take,
} from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { createLoggingProject, sortNumbers, toClusterArgs, toSettingArgs } from '../../support/call-jobs.ts';
import { createTempDirectory, listFileNames, parseNdjson, readPartFiles } from '../../support/files.ts';
import { createRange, toMultiset } from '../../support/records.ts';

const getKey = (n: number) => n % 7;
const ORDERED = {
  sort: (flow) => flow.pipe(sortBy(getKey)),
  take: (flow) => flow.pipe(map(getKey), take(9)),
  rxjs: (flow) => flow.pipe(rx.pairwise()),
};
const UNORDERED = {
  aggregate: (flow) => flow.pipe(aggregateBy(getKey, { sum: agg.sum((n: number) => n) })),
  distinct: (flow) => flow.pipe(distinct(getKey)),
  perKey: (flow) => flow.pipe(perKey(getKey, (records) => records.pipe(rx.toArray()))),
  broadcast: (flow) => flow.pipe(join(flow, { on: [getKey, (n) => n], strategy: 'broadcast' })),
  partitioned: (flow) => flow.pipe(join(flow, { on: [getKey, (n) => n], strategy: 'partitioned', type: 'full' })),
  fork: (flow) => merge(flow, flow.pipe(repartition(3))),
  subtasks: (flow) =>
    flow.pipe(
      repartition(),
      subtasks(async (n: number) => n * 2),
      distinct(),
    ),
  large: (flow) =>
    flow.pipe(
      map((n: number) => String(n).repeat(3000)),
      repartition(),
    ),
};

test.each(Object.entries({ ...ORDERED, ...UNORDERED }))(
  '%s produces the same results through a spool, and leaves no spool files',
  (name, buildFlow) =>
    fc.assert(
      fc.property(
        fc.array(fc.nat(50), { size: 'medium' }),
        fc.constantFrom('NONE', 'LZ4', 'ZSTD'),
        fc.constantFrom('4KB', '32MB'),
        async (records, codec, size) => {
          const spool = createTempDirectory();
          const settings = {
            'exchange.spool': spool,
            'exchange.compression-codec': codec,
            'sink.max-buffer-size': size,
            'exchange.max-buffer-size': size,
          };
          const normalize = name in ORDERED ? (results) => results : toMultiset;
          const expected = await collect(buildFlow(from(records)), { partitions: 1 });
          expect(normalize(await collect(buildFlow(from(records)), { settings, splitSize: 3, workers: 2 }))).toEqual(
            normalize(expected),
          );
          expect(listFileNames(spool)).toEqual([]);
        },
      ),
      { seed: 7, numRuns: 4 },
    ),
);

const SPOOL = toSettingArgs('exchange.spool=spool');
const SPLIT_COUNT = 32;
const createShuffleFlow = (firstStageCode: string, secondStageCode: string) => `m.source({
    splits: () => Array.from({ length: ${SPLIT_COUNT} }, (_, i) => i),
    read(split) { logEntry(split); ${firstStageCode}; return Array.from({ length: 100 }, (_, i) => split * 100 + i); },
  }).pipe(m.aggregateBy((n) => n % 500, { count: m.agg.count() }), m.tap(({ key }) => { ${secondStageCode} }), m.writeNdjson('out'))`;
const sumOutputCounts = (directory: string) =>
  parseNdjson<{ count: number }>(readPartFiles(joinPath(directory, 'out')).join('')).reduce(
    (sum, { count }) => sum + count,
    0,
  );

test('a worker lost in the first stage restarts only the task that it was running', async () => {
  const job = createLoggingProject(createShuffleFlow("if (split === 24 && isFirstCall('crashed')) killWorker()", ''));
  await job.collectResults([...toClusterArgs(2), ...SPOOL]);
  expect(sumOutputCounts(job.directory)).toBe(SPLIT_COUNT * 100);
  expect(sortNumbers(job.readLogEntries())).toEqual(sortNumbers([...createRange(SPLIT_COUNT), 8, 24]));
});

test('a worker lost in the last stage restarts no task of the first stage', async () => {
  const job = createLoggingProject(createShuffleFlow('', "if (key === 250 && isFirstCall('crashed')) killWorker()"));
  await job.collectResults([...toClusterArgs(2), ...SPOOL]);
  expect(sumOutputCounts(job.directory)).toBe(SPLIT_COUNT * 100);
  expect(sortNumbers(job.readLogEntries())).toEqual(createRange(SPLIT_COUNT));
});

test('--resume continues from the spool with another number of workers, and then removes it', async () => {
  const job = createLoggingProject(
    createShuffleFlow('', "if (key === 250 && isFirstCall('failed')) throw new Error('injected failure')"),
  );
  expect((await job.runJob([...toClusterArgs(2), ...SPOOL])).code).toBe(1);
  await job.collectResults([...toClusterArgs(1), ...SPOOL, '--resume']);
  expect(sumOutputCounts(job.directory)).toBe(SPLIT_COUNT * 100);
  expect(sortNumbers(job.readLogEntries())).toEqual(createRange(SPLIT_COUNT));
  expect(listFileNames(joinPath(job.directory, 'spool'))).toEqual([]);
});

test('a resume succeeds while progress is computed from a stage with tasks of an earlier attempt', async () => {
  const job = createLoggingProject(
    createShuffleFlow(
      "if (split === 9 && isFirstCall('crashed')) process.kill(process.ppid, 'SIGKILL'); Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 50)",
      '',
    ),
  );
  // The job kills its coordinator, so there is no exit code.
  expect((await job.runJob([...toClusterArgs(1), ...SPOOL])).code).toBeNull();
  await job.collectResults([...toClusterArgs(1), ...SPOOL, '--resume']);
  expect(sumOutputCounts(job.directory)).toBe(SPLIT_COUNT * 100);
  expect(job.readLogEntries().filter((split) => split === 0)).toHaveLength(1);
});

test('a resume does not reuse the spool after the input has changed', async () => {
  const flow =
    "m.readLines('in.txt').pipe(m.distinct(), m.tap(() => { if (isFirstCall('failed')) throw new Error('injected failure'); }))";
  const job = createLoggingProject(flow, '', { 'in.txt': 'old\n' });
  expect((await job.runJob(SPOOL)).code).toBe(1);
  writeFileSync(joinPath(job.directory, 'in.txt'), 'newer\n');
  expect(await job.collectResults([...SPOOL, '--resume'])).toEqual(['newer']);
});

test('a corrupt spool file is never read as valid', async () => {
  const job = createLoggingProject(
    createShuffleFlow('', "if (isFirstCall('failed')) throw new Error('injected failure')"),
  );
  expect((await job.runJob([...toClusterArgs(1), ...SPOOL])).stderr).toContain('injected failure');
  const directory = joinPath(job.directory, 'spool', listFileNames(joinPath(job.directory, 'spool'))[0]);
  const path = joinPath(
    directory,
    listFileNames(directory).find((name) => name.endsWith('.0.3')),
  );
  const bytes = readFileSync(path);
  bytes[40] ^= 1;
  writeFileSync(path, bytes);
  const { code, stderr } = await job.runJob([...toClusterArgs(1), ...SPOOL, '--resume']);
  expect([code, stderr]).toEqual([1, expect.stringContaining(path)]);
});

test('a task that throws is retried individually, and its rejects are counted once', async () => {
  const flow = `m.readNdjson('in', { onError: 'reject' }).pipe(
    m.tap((n) => { if (n === 2 && isFirstCall('failed')) throw new Error('injected failure'); }), m.aggregate({ count: m.agg.count() }))`;
  const job = createLoggingProject(flow, '', { in: '1\nbad\n2\n3\n' });
  const { stdout, stderr } = await job.runJob([...SPOOL, ...toSettingArgs('task.retries=1')]);
  expect([stdout, stderr]).toEqual(['{"count":3}\n', expect.stringContaining('1 rejected')]);
});

test('the spool stores pages with the configured codec', async () => {
  const measureWireBytes = async (codec: string) => {
    let bytes = 0;
    const settings = { 'exchange.spool': createTempDirectory(), 'exchange.compression-codec': codec };
    const flow = from(createRange(5000)).pipe(
      map((n) => `${'text '.repeat(20)}${n}`),
      distinct(),
    );
    await collect(flow, { settings, onSummary: ({ exchange }) => (bytes = exchange.wireBytes) });
    return bytes;
  };
  expect(await measureWireBytes('ZSTD')).toBeLessThan((await measureWireBytes('NONE')) / 4);
});
