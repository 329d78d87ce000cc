import type { OperatorFunction } from 'rxjs';
import type { OperatorNode, PlanNode } from '../src/plan/node.ts';
import { runOnObservable } from '../src/runtime/observable-runner.ts';
import { Flow, isFlow, NODE } from './flow.ts';

/** Placeholder input node for a plain Observable, which has no plan. */
export const NO_PLAN: PlanNode = { kind: 'merge', name: 'plain', inputs: [] };

/** Returns an operator that adds a plan node to a Flow, or runs the node's operator directly on a plain Observable. */
export function createOperatorFunction<T, R>(createNode: (input: PlanNode) => OperatorNode): OperatorFunction<T, R> {
  return (source) =>
    isFlow(source) ? new Flow(createNode(source[NODE])) : runOnObservable(createNode(NO_PLAN), source);
}
