import { run } from 'millrace';
import { type OperatorFunction, range } from 'rxjs';
import { expect } from 'vitest';
import { type Flow, NODE } from '../../dsl/flow.ts';
import { createRandomId, TempDirectory } from '../../src/files/temp-directory.ts';
import type { OperatorNode, Sink } from '../../src/plan/node.ts';
import type { OperatorContext } from '../../src/plan/operator.ts';
import { RollingSink } from '../../src/runtime/rolling-sink.ts';
import { createJobSource, type createProject } from './cli.ts';
import { createTempDirectory, parseNdjson } from './files.ts';

/** Runs a flow in streaming mode with frequent checkpoints. */
export const runAsStream = (flow: unknown, settings = {}) =>
  run(flow as Flow<unknown>, {
    settings: {
      'execution.mode': 'streaming',
      'checkpoint.interval': '10ms',
      'state.dir': createTempDirectory(),
      ...settings,
    },
  }).summary;

/** Executes a sink's commit protocol step by step. Each step uses a new sink instance, to simulate a new process. */
export class ManualCommitter {
  private readonly id = createRandomId();
  private commitNumber = 0;
  private previousCommittable: unknown;

  constructor(private readonly createSinkOperator: () => OperatorFunction<never, never>) {}

  private get node(): OperatorNode {
    return (range(0).pipe(this.createSinkOperator() as never) as Flow<never>)[NODE] as OperatorNode;
  }

  private get sink(): Sink {
    return this.node.sink as Sink;
  }

  /** Returns the function that performs the commit. */
  async prepare(records: unknown[]): Promise<() => Promise<void>> {
    const { id: runId, commitNumber, previousCommittable } = this;
    const writeHandle = await this.sink.open(new TempDirectory(), { runId, commitNumber });
    const committable = await this.sink.prepare(writeHandle, [await this.stageRecords(writeHandle, records)], {
      runId,
      commitNumber,
      previousCommittable,
    });
    this.previousCommittable = structuredClone(committable);
    this.commitNumber++;
    return async () => this.sink.commit(structuredClone(writeHandle), structuredClone(committable));
  }

  async commitRecords(records: unknown[]): Promise<void> {
    await (await this.prepare(records))();
  }

  private stageRecords(writeHandle: unknown, records: unknown[]): Promise<unknown> {
    return new Promise((reportCommitMessage, reject) => {
      const wake = () => void (async () => writer.pull())().catch(reject);
      const context = {
        taskIndex: 0,
        wake,
        run: { writeHandle, epoch: 0, countOutputRecords() {}, reportCommitMessage },
      };
      const writer = new RollingSink(() => this.node.createOperator(context as unknown as OperatorContext));
      writer.push(records);
      writer.flush();
      wake();
    });
  }
}

/**
 * A job that writes 6,000 records `{ n }` to each of `sinks`, preceded by a custom sink that commits first. The custom
 * sink kills the CLI process and its worker at the second commit, and again when recovery retries that commit.
 */
export const createCrashingJobSource = (sinks: string[], prelude = ''): string =>
  createJobSource(
    `{
      const records = m.range(0, 6000).pipe(m.batch(100), m.concatMap(async function* (numbers) {
        await sleep(20);
        yield* numbers.map((n) => ({ n }));
      }));
      return m.merge(...[m.sink(crashingSink), ${sinks.join(', ')}].map((sink) => records.pipe(sink)));
    }`,
    `settings: { 'execution.mode': 'streaming', 'checkpoint.interval': '50ms' },`,
    `import * as fs from 'node:fs';
    import { setTimeout as sleep } from 'node:timers/promises';
    ${prelude}
    const crashingSink = {
      open: () => [],
      write: (buffered, records) => void buffered.push(...records),
      prepare: (buffered) => buffered,
      commit(buffered, { idempotencyKey }) {
        fs.appendFileSync('keys', idempotencyKey + '\\n');
        if ([2, 3].includes(fs.readFileSync('keys', 'utf8').split('\\n').length - 1))
          for (const pid of [process.ppid, process.pid]) process.kill(pid, 'SIGKILL');
        fs.mkdirSync('custom', { recursive: true });
        fs.writeFileSync('custom/' + idempotencyKey, buffered.map((record) => JSON.stringify(record) + '\\n').join(''));
      },
    };`,
  );

export async function runAndResumeAfterKills({ runJob }: ReturnType<typeof createProject>): Promise<void> {
  expect(await runJob()).toMatchObject({ code: null });
  expect(await runJob(['--resume'])).toMatchObject({ code: null });
  expect(await runJob(['--resume', '--workers=2'])).toMatchObject({ code: 0 });
}

export const parseSortedNumbers = (ndjson: string): number[] =>
  parseNdjson<{ n: number }>(ndjson)
    .map(({ n }) => n)
    .sort((a, b) => a - b);
