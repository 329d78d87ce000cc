import { expect, test } from 'vitest';
import { createJobSource, createProject } from '../../support/cli.ts';
import { listFileNames } from '../../support/files.ts';

const job = createJobSource(`m.readLines('in.txt').pipe(
    m.map(() => { throw new Error('ran'); }),
    m.aggregateBy((line) => line, { count: m.agg.count() }),
    rx.reduce((a) => a),
    m.writeNdjson('out'))`);

test('explain shows the stages and names the parallel alternative to an RxJS operator, without running', async () => {
  const { directory, runCli } = createProject({ 'job.ts': job });
  const { code, stdout } = await runCli(['explain', 'job.ts', '--set', 'worker.threads=2']);
  expect(code).toBe(0);
  expect(stdout).toMatch(/Stage 0: 2 tasks[\s\S]*readLines\(in\.txt\)[\s\S]*by hash/);
  expect(stdout).toMatch(/rx\.reduce at job\.ts:8 runs as a single task.*aggregate/);
  expect(listFileNames(directory)).toEqual(['job.ts']);
});

test('explain also writes JSON and Mermaid', async () => {
  const { runCli } = createProject({ 'job.ts': job });
  const explainJob = async (format: string) =>
    (await runCli(['explain', 'job.ts', '--set', 'worker.threads=2', '--format', format])).stdout;
  expect(JSON.parse(await explainJob('json')).edges).toContainEqual(
    expect.objectContaining({ from: 0, route: 'hash' }),
  );
  expect(await explainJob('mermaid')).toMatch(/^flowchart TD\n[\s\S]*s0 -->\|hash\| s1/);
});

test('explain accepts params, and shows the task count of repartition', async () => {
  const flow = 'm.range(0, 9).pipe(m.repartition(params.tasks), m.map(String))';
  const { runCli } = createProject({ 'job.ts': createJobSource(flow, 'params: { tasks: 2 },') });
  const { stdout } = await runCli(['explain', 'job.ts', '-p', 'tasks=7', '--format', 'json']);
  expect(JSON.parse(stdout).stages[1].tasks).toBe(7);
});
