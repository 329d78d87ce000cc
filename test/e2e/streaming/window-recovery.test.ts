import { writeFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { createLoggingProject, toClusterArgs, toSettingArgs } from '../../support/call-jobs.ts';
import { parseNdjson, readPartFiles } from '../../support/files.ts';
import { createRange, toMultiset } from '../../support/records.ts';
import { computeExpectedWindows, summarizeGroup, type WindowShape } from '../../support/window-model.ts';

const STREAMING_ARGS = toSettingArgs('execution.mode=streaming', 'checkpoint.interval=20ms');
const EVENT_COUNT = 20_000;
const LATENESS_MS = 50;
const createEvent = (id: number) => ({
  id,
  key: (id * id) % 11,
  time: id + 400 * Math.floor(id / 900) - ((id * 7) % 50),
});
const PRELUDE = `const hasCheckpoint = () => fs.readdirSync('.millrace/checkpoints', { recursive: true }).some((name) => /\\/([2-9]|\\d\\d+)-\\w+$/.test(name));`;

test.each<[WindowShape, number, number]>([
  [{ size: 700, step: 700 }, 2, 3],
  [{ size: 700, step: 300 }, 3, 1],
  [{ gap: 200 }, 1, 2],
])('windows of %j crash on %i workers and resume on %i', async (shape, initialWorkerCount, resumedWorkerCount) => {
  const window = 'gap' in shape ? `m.session(${shape.gap})` : `m.sliding(${shape.size}, ${shape.step})`;
  const job = createLoggingProject(
    `createSplitSource(20, ${EVENT_COUNT / 20}).pipe(
      m.concatMap(async (n) => { if (n % 200 === 0) await sleep(15); return n; }),
      m.tap((n) => { if (n > ${EVENT_COUNT / 2} && n % 100 === 0 && hasCheckpoint() && isFirstCall('fault-injected')) throw new Error('injected failure'); }),
      m.map(${createEvent}),
      m.eventTime(({ time }) => time, { lateness: ${LATENESS_MS} }),
      m.repartition(),
      m.aggregateBy(({ key }) => key, { count: m.agg.count(), kinds: m.agg.countDistinct(({ id }) => id % 3) }, { window: ${window} }),
      m.writeNdjson('out'))`,
    PRELUDE,
  );
  expect((await job.runJob([...toClusterArgs(initialWorkerCount), ...STREAMING_ARGS])).stderr).toContain(
    'injected failure',
  );
  await job.collectResults([...toClusterArgs(resumedWorkerCount), ...STREAMING_ARGS, '--resume']);
  const expected = computeExpectedWindows(createRange(EVENT_COUNT).map(createEvent), shape, LATENESS_MS).groups.map(
    summarizeGroup,
  );
  expect(toMultiset(parseNdjson(readPartFiles(`${job.directory}/out`).join('')))).toEqual(
    toMultiset(expected.map(({ key, start, end, count, kinds }) => ({ key, start, end, count, kinds }))),
  );
});

test('a changed window is rejected with its original size text, and an equivalent size resumes', async () => {
  const job = createLoggingProject(
    `createSplitSource(20, 200).pipe(
      m.concatMap(async (n) => { if (n % 40 === 0) await sleep(15); return n; }),
      m.tap((n) => { if (n > 2000 && hasCheckpoint() && isFirstCall('fault-injected')) throw new Error('injected failure'); }),
      m.eventTime((n) => n, { lateness: 0 }),
      m.aggregateBy(() => 0, { count: m.agg.count() }, { window: m.tumbling(fs.readFileSync('size', 'utf8')) }),
      m.writeNdjson('out'))`,
    PRELUDE,
  );
  const runWithWindowSize = (size: string, ...extraArgs: string[]) => {
    writeFileSync(`${job.directory}/size`, size);
    return job.runJob([...toClusterArgs(1), ...STREAMING_ARGS, ...extraArgs]);
  };
  expect((await runWithWindowSize('1m')).stderr).toContain('injected failure');
  expect((await runWithWindowSize('61s', '--resume')).stderr).toContain(
    "in tumbling('1m') and is now count: count in tumbling('61s')",
  );
  expect((await runWithWindowSize('60s', '--resume')).code).toBe(0);
  expect(parseNdjson(readPartFiles(`${job.directory}/out`).join(''))).toEqual([
    { key: 0, start: 0, end: 60_000, count: 4000 },
  ]);
});
