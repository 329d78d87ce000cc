/** The plan node of an operator that has per-key state and receives each key's records in source order. */
import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import { createHashExchange, type HashExchangeOptions } from '../routing/hash-router.ts';

interface KeyedSpec
  extends Omit<HashExchangeOptions, 'needsOrder'>,
    Pick<OperatorNode, 'createOperator' | 'getRequiredInputFields'> {
  signature?: string;
}

export function createKeyedNode(
  input: PlanNode,
  { createOperator, getRequiredInputFields, signature = '', ...routing }: KeyedSpec,
): OperatorNode {
  const { name } = routing;
  return {
    kind: 'operator',
    name,
    input,
    order: 'unspecified',
    isStateful: true,
    state: { kind: name, signature },
    createOperator,
    getRequiredInputFields,
    exchange: createHashExchange({ ...routing, needsOrder: true }),
  };
}
