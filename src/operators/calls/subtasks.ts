/** `subtasks` splits a flow into two stages: one writes inputs to the journal, and the other reads the results. */
import { packError } from '../../base/errors/errors.ts';
import type { OperatorNode, PlanNode, Source, SourceNode } from '../../plan/node.ts';
import type { Operator, OperatorContext, PullResult } from '../../plan/operator.ts';
import type { SubtaskServices } from '../../plan/subtask.ts';
import { assertStorable, type SubtaskSpec, ThreadSubtaskRunner } from './subtask-runner.ts';

class JournalInputOperator implements Operator<unknown, never> {
  private state: 'ready' | 'blocked' | 'done' = 'ready';

  constructor(
    private readonly spec: SubtaskSpec,
    private readonly context: OperatorContext,
  ) {
    this.send('begin');
  }

  push(records: unknown[]): void {
    for (const record of records) assertStorable(record, this.context.settings['record.max-size']);
    this.send({ inputs: records.map(this.spec.createInput) });
    this.context.run.countOutputRecords(records.length);
  }

  advanceWatermark(time: number): void {
    if (time === Infinity) this.send('end');
  }

  handleError(error: unknown): void {
    this.send({ error: packError(error) });
  }

  pull(): PullResult<never> {
    return this.state;
  }

  private send(event: Parameters<SubtaskServices['submitInput']>[0]): void {
    this.state = 'blocked';
    void this.context.run.subtasks.submitInput(event).then((needsMoreInput) => {
      this.state = needsMoreInput ? 'ready' : 'done';
      this.context.wake();
    });
  }
}

const resultSource: Source<unknown, undefined> = {
  isReplayable: true,
  listSplits: () => ({ splits: 1, details: undefined }),
  open: (_details, _split, { run }) => ({
    async read() {
      const subtaskResults = await run.subtasks.readResults();
      if (subtaskResults === 'end') return subtaskResults;
      for (const { reject } of subtaskResults) if (reject) run.rejectRecord(reject);
      return subtaskResults.map(({ value }) => value).filter((value) => value !== undefined);
    },
  }),
};

export function createSubtasksNode(input: PlanNode, spec: SubtaskSpec): SourceNode {
  const subtaskProducer: OperatorNode = {
    kind: 'operator',
    name: 'journal',
    input,
    order: 'unspecified',
    resolvePolicy: spec.resolvePolicy,
    getCheckpointBlocker: () => ({ subject: 'subtasks', hint: 'Use mergeMap, which accepts the same limit options.' }),
    createOperator: (context) => new JournalInputOperator(spec, context),
    createRunner: (context) => new ThreadSubtaskRunner(spec, context),
  };
  return { kind: 'source', name: spec.name, source: resultSource, subtaskProducer };
}
