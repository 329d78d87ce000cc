/** Flows with an exchange of a specified route, built from plan nodes. */
import { Flow } from 'millrace';
import { NODE } from '../../../dsl/flow.ts';
import { GeneratorOperator } from '../../../src/operators/generator-operator.ts';
import type { ExchangeSpec } from '../../../src/plan/node.ts';
import type { PullResult } from '../../../src/plan/operator.ts';

class BatchMapOperator<I, O> extends GeneratorOperator<I, O> {
  constructor(private readonly mapBatch: (records: I[]) => PullResult<O>[]) {
    super();
  }

  push(records: I[]): void {
    this.emit(this.mapBatch(records));
  }
}

export type Arrival = { task: number; id: number };

/** Each record's id, with the task that received it. */
export function routeThroughExchange(input: Flow<{ id: number }>, exchange: ExchangeSpec): Flow<Arrival> {
  return new Flow({
    kind: 'operator',
    name: 'arrivals',
    input: input[NODE],
    order: 'unspecified',
    exchange,
    createOperator: ({ taskIndex }) =>
      new BatchMapOperator<{ id: number }, Arrival>((records) => [records.map(({ id }) => ({ task: taskIndex, id }))]),
  });
}

export const createPartitioner = (getTarget: (id: number) => number): ExchangeSpec['preShuffleOperator'] => ({
  name: 'partition',
  createOperator: ({ targetCount }) =>
    new BatchMapOperator<{ id: number }, { id: number }>((records) =>
      Array.from({ length: targetCount }, (_, target) => ({
        kind: 'batch' as const,
        target,
        records: records.filter(({ id }) => getTarget(id) === target),
      })),
    ),
});

export const getReceivedIds = (arrivals: Arrival[], task: number) =>
  arrivals.filter((arrival) => arrival.task === task).map(({ id }) => id);
