import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import type { Operator, PullResult } from '../../plan/operator.ts';

class TakeOperator<T> implements Operator<T, T> {
  private output: T[] | undefined;

  constructor(private remainingCount: number) {}

  push(records: T[]): void {
    this.output = records.length <= this.remainingCount ? records : records.slice(0, this.remainingCount);
    this.remainingCount -= this.output.length;
  }

  snapshot(): number[] {
    return [this.remainingCount];
  }

  restore(remainingCount: number): void {
    this.remainingCount = remainingCount;
  }

  pull(): PullResult<T> {
    const { output } = this;
    this.output = undefined;
    return output ?? (this.remainingCount === 0 ? 'done' : 'ready');
  }
}

export const getTakeLimit = (node: OperatorNode): number | undefined =>
  (node.traits as { limit?: number } | undefined)?.limit;

export function createTakeNode(input: PlanNode, limit: number): OperatorNode {
  const take = { name: `take(${limit})`, createOperator: () => new TakeOperator(limit) };
  // Each task processes segments in ascending order, so it can apply `limit` locally before the exchange.
  return {
    kind: 'operator',
    ...take,
    input,
    order: 'preserved',
    traits: { limit },
    getRequiredInputFields: (requiredFields) => requiredFields,
    mayEnd: true,
    state: { kind: 'take', signature: take.name },
    exchange: { route: 'gather', needsOrder: true, preShuffleOperator: take },
  };
}

export function createRepartitionNode(input: PlanNode, taskCount: number | undefined): OperatorNode {
  return {
    kind: 'operator',
    name: 'repartition',
    input,
    order: 'unspecified',
    getRequiredInputFields: (requiredFields) => requiredFields,
    exchange: { route: 'round-robin', taskCount },
    createOperator: () => new TakeOperator(Infinity),
  };
}
