/** Non-keyed operators. */
import type { MonoTypeOperatorFunction, OperatorFunction, TruthyTypesOf } from 'rxjs';
import { createDurationType, createIntegerType, parseValue } from '../src/base/settings/setting-types.ts';
import type { Duration } from '../src/base/settings/units.ts';
import { createRxjsNode } from '../src/operators/rxjs/rxjs-operator.ts';
import { createBatchNode } from '../src/operators/steps/batch.ts';
import { createStepsNode, type Step } from '../src/operators/steps/steps.ts';
import { createRepartitionNode, createTakeNode } from '../src/operators/steps/take.ts';
import type { OperatorNode, PlanNode } from '../src/plan/node.ts';
import { checkArgument, checkFunction, checkOptions } from './checks.ts';
import { Flow, isFlow, NODE } from './flow.ts';
import { createOperatorFunction } from './operator-function.ts';
import { createTimedStepNode, preserveEventTime } from './timing.ts';

function createStepOperator<T, R>(kind: Step['kind'], apply: (record: T) => unknown): OperatorFunction<T, R> {
  checkFunction(apply, `The argument of ${kind}`);
  return preserveEventTime(
    createOperatorFunction((input) => createStepsNode(input, [{ kind, apply }])),
    (timedNode) => createTimedStepNode(timedNode, { kind, apply }),
  );
}

/** Creates an operator that does not inspect records, so it also accepts event-time envelopes. */
const createPassThroughOperator = <T>(createNode: (input: PlanNode) => OperatorNode): MonoTypeOperatorFunction<T> =>
  preserveEventTime(createOperatorFunction(createNode), (timedNode) => ({
    ...timedNode,
    node: createNode(timedNode.node),
  }));

export const map = <T, R>(project: (record: T) => R): OperatorFunction<T, R> => createStepOperator('map', project);

export function filter<T, S extends T>(predicate: (record: T) => record is S): OperatorFunction<T, S>;
export function filter<T>(predicate: BooleanConstructor): OperatorFunction<T, TruthyTypesOf<T>>;
export function filter<T>(predicate: (record: T) => unknown): MonoTypeOperatorFunction<T>;
export function filter<T>(predicate: (record: T) => unknown): MonoTypeOperatorFunction<T> {
  return createStepOperator('filter', predicate);
}

export const tap = <T>(effect: (record: T) => unknown): MonoTypeOperatorFunction<T> =>
  createStepOperator('tap', effect);

/** Synchronous, unlike RxJS's `flatMap`. `expand` may return a lazy or infinite iterable. */
export const flatMap = <T, R>(expand: (record: T) => Iterable<R>): OperatorFunction<T, R> =>
  createStepOperator('flatMap', expand);

/** Emits the first `count` records, then cancels the upstream work. */
export function take<T>(count: number): MonoTypeOperatorFunction<T> {
  checkArgument(Number.isInteger(count) || count === Infinity, 'The count of take', count, 'an integer');
  return createPassThroughOperator((input) => createTakeNode(input, Math.max(0, count)));
}

const MAX_TASKS = 1024;

/** Distributes records round-robin over `tasks` tasks (default: one per thread). */
export function repartition<T>(tasks?: number): MonoTypeOperatorFunction<T> {
  const taskCount =
    tasks === undefined ? undefined : parseValue(createIntegerType(1, MAX_TASKS), tasks, 'The argument of repartition');
  return createPassThroughOperator((input) => createRepartitionNode(input, taskCount));
}

/** Emits arrays of up to `size` records. `maxWait` limits how long a record is buffered. */
export function batch<T>(size: number, options: { maxWait?: Duration } = {}): OperatorFunction<T, T[]> {
  checkOptions(options, ['maxWait'], 'batch');
  const batchSize = parseValue(createIntegerType(1), size, 'The size of batch');
  const maxWaitMs =
    options.maxWait === undefined ? undefined : parseValue(createDurationType(), options.maxWait, "batch's maxWait");
  return createOperatorFunction((input) => createBatchNode(input, batchSize, maxWaitMs));
}

/** Runs an RxJS `operator` in every task, on that task's records. The result depends on the partitioning. */
export function perPartition<T, R>(operator: OperatorFunction<T, R>): OperatorFunction<T, R> {
  const apply = checkFunction(operator, 'The argument of perPartition') as OperatorFunction<unknown, R>;
  const rxjsSpec = { apply, getDescription: () => 'The operator in perPartition', getAlternative: () => undefined };
  return (source) => (isFlow(source) ? new Flow(createRxjsNode(source[NODE], rxjsSpec, true)) : operator(source));
}
