import { readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { createJobSource, createProject } from '../../support/cli.ts';
import { readText, splitLines } from '../../support/files.ts';
import { createArray } from '../../support/keyed-records.ts';

const KEY_COUNT = 60_000;

/** Emits each key twice in each of three passes. The third pass fails until the file `failure-disabled` exists. */
const createSumJobSource = (seed: string) =>
  createJobSource(
    `m.range(0, ${6 * KEY_COUNT}).pipe(
      m.tap((n) => { if (n === ${5 * KEY_COUNT} && !existsSync('failure-disabled')) throw new Error('injected failure'); }),
      m.scanBy((n) => (n >> 1) % ${KEY_COUNT}, (state, n) => ({ ...state, sum: state.sum + (n % 2 ? 0 : n) }), ${seed}),
      m.distinct(({ key, state }) => key + ' ' + state.sum, { ttl: '1h' }),
      m.filter(({ key }) => key % 100 === 0),
      m.map(({ key, state }) => key + ' ' + state.sum),
      m.writeLines('out/'))`,
    '',
    "import { existsSync } from 'node:fs';",
  );

const getSettingFlags = (threadCount: number) =>
  [
    'execution.mode=streaming',
    'checkpoint.interval=10ms',
    'worker.memory=384MB',
    `worker.threads=${threadCount}`,
  ].flatMap((setting) => ['--set', setting]);

test('keyed state resumes with a different thread count, unless the seed has different fields', async () => {
  const { directory, runJob } = createProject({ 'job.ts': createSumJobSource('{ sum: 0 }') });
  expect((await runJob(getSettingFlags(2))).stderr).toContain('injected failure');
  writeFileSync(join(directory, 'failure-disabled'), '');

  writeFileSync(join(directory, 'job.ts'), createSumJobSource('{ sum: 0, count: 0 }'));
  const rejectedRun = await runJob(['--resume', ...getSettingFlags(3)]);
  expect(rejectedRun.stderr).toContain('scanBy #1');
  expect(rejectedRun.code).toBe(1);

  writeFileSync(join(directory, 'job.ts'), createSumJobSource('{ sum: 0 }'));
  const { code, stderr } = await runJob(['--resume', ...getSettingFlags(3)]);
  expect(code, stderr).toBe(0);
  const lines = readdirSync(join(directory, 'out'))
    .filter((name) => !/^[._]/.test(name))
    .flatMap((name) => splitLines(readText(join(directory, 'out', name))));
  const expected = createArray(KEY_COUNT / 100, (i) => 100 * i).flatMap((key) =>
    [2 * key, 4 * key + 2 * KEY_COUNT, 6 * key + 6 * KEY_COUNT].map((sum) => `${key} ${sum}`),
  );
  expect(lines.sort()).toEqual(expected.sort());
}, 120_000);
