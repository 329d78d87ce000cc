import type { OperatorFunction } from 'rxjs';
import { MillraceError } from '../src/base/errors/errors.ts';
import { createIntegerType, parseValue } from '../src/base/settings/setting-types.ts';
import { createAggregateNode } from '../src/operators/aggregate/aggregate.ts';
import type { Aggregator } from '../src/operators/aggregate/aggregator.ts';
import {
  createCountAggregator,
  createCountDistinctAggregator,
  createCustomAggregator,
  createMaxAggregator,
  createMeanAggregator,
  createMinAggregator,
  createSumAggregator,
  createTopAggregator,
} from '../src/operators/aggregate/aggregators.ts';
import { createApproxDistinctAggregator, createQuantileAggregator } from '../src/operators/aggregate/sketches.ts';
import { createWindowAggregateNode } from '../src/operators/window/window-aggregate.ts';
import { WINDOW_BOUNDS, type Window, type WindowAggregation } from '../src/operators/window/windows.ts';
import type { Key } from '../src/page/key-words.ts';
import { checkArgument, checkFunction, checkOptions } from './checks.ts';
import { createOperatorFunction } from './operator-function.ts';
import { createTimedFlow, getTimedNode } from './timing.ts';

/** Wraps `createAggregator` to check that its last argument, the selector, is a function. */
function addSelectorCheck<F extends (...args: never[]) => object>(name: string, createAggregator: F): F {
  return ((...args) => {
    checkFunction(args[createAggregator.length - 1], `The selector of agg.${name}`);
    return { kind: name, ...createAggregator(...args) };
  }) as F;
}

export const agg = {
  count: createCountAggregator,
  sum: addSelectorCheck('sum', createSumAggregator),
  min: addSelectorCheck('min', createMinAggregator),
  max: addSelectorCheck('max', createMaxAggregator),
  mean: addSelectorCheck('mean', createMeanAggregator),
  countDistinct: addSelectorCheck('countDistinct', createCountDistinctAggregator),
  approxDistinct: addSelectorCheck('approxDistinct', createApproxDistinctAggregator),
  top: addSelectorCheck('top', ((size, select) =>
    createTopAggregator(
      parseValue(createIntegerType(1), size, 'The size of agg.top'),
      select,
    )) as typeof createTopAggregator),
  quantile: addSelectorCheck('quantile', ((q, select) => {
    checkArgument(typeof q === 'number' && q >= 0 && q <= 1, 'The q of agg.quantile', q, 'a number from 0 to 1');
    return createQuantileAggregator(q, select);
  }) as typeof createQuantileAggregator),
  custom: ((definition) => {
    checkOptions(definition, ['seed', 'add', 'merge', 'result'], 'agg.custom');
    for (const name of ['seed', 'add', 'merge'] as const) checkFunction(definition[name], `The ${name} of agg.custom`);
    return createCustomAggregator(definition);
  }) as typeof createCustomAggregator,
};

type Aggregators<T> = Record<string, Aggregator<T, unknown>>;
type Results<A> = { [Name in keyof A]: A[Name] extends Aggregator<never, infer R> ? R : never };
type Simplify<T> = { [Name in keyof T]: T[Name] } & {};
/** The key type in results: an `undefined` key is emitted as `null`. */
export type KeyOf<K> = K extends undefined ? null : K;

function checkAggregators<T>(operatorName: string, aggregators: Aggregators<T>): Record<string, Aggregator> {
  const isObject = typeof aggregators === 'object' && aggregators !== null && !Array.isArray(aggregators.accumulators);
  checkArgument(
    isObject,
    `The aggregators of ${operatorName}`,
    aggregators,
    'an object such as { total: agg.sum(select) }',
  );
  for (const [name, aggregator] of Object.entries(aggregators)) {
    checkArgument(
      Array.isArray(aggregator?.accumulators),
      `The aggregator ${name} of ${operatorName}`,
      aggregator,
      'the result of a call such as agg.count()',
    );
  }
  return aggregators;
}

/** Emits one record with a field for each aggregator, even if the input is empty. */
export function aggregate<T, A extends Aggregators<T>>(
  aggregators: A & Aggregators<NoInfer<T>>,
): OperatorFunction<T, Simplify<Results<A>>> {
  const aggregation = { name: 'aggregate', aggregators: checkAggregators('aggregate', aggregators) };
  return createOperatorFunction((input) => createAggregateNode(input, aggregation));
}

function createWindowedOperator<T, R>(aggregation: Omit<WindowAggregation, 'timing'>): OperatorFunction<T, R> {
  return (source) => {
    const timedNode = getTimedNode(source);
    if (!timedNode)
      throw new MillraceError('BAD_JOB', 'aggregateBy has a window, but its input has no event time.', {
        hint:
          'Put eventTime before aggregateBy, and after any operator that drops event time: batch, sortBy, perKey, perPartition, ' +
          'subtasks, an RxJS operator, a right or full join, or a merge with a flow that has no event time.',
      });
    const { node, ...timing } = timedNode;
    const getTime = ({ end }: { end: number }) => end - 1;
    return createTimedFlow({ node: createWindowAggregateNode(node, { ...aggregation, timing }), getTime });
  };
}

/** Emits one record per key, in unspecified order. */
export function aggregateBy<T, K extends Key, A extends Aggregators<T>>(
  key: (record: T) => K,
  aggregators: A & Aggregators<NoInfer<T>>,
  options?: { window?: undefined },
): OperatorFunction<T, Simplify<{ key: KeyOf<K> } & Results<A>>>;
/** Emits one record per key and window when the window closes. `start` is inclusive and `end` is exclusive. */
export function aggregateBy<T, K extends Key, A extends Aggregators<T>>(
  key: (record: T) => K,
  aggregators: A & Aggregators<NoInfer<T>>,
  options: { window: Window },
): OperatorFunction<T, Simplify<{ key: KeyOf<K>; start: number; end: number } & Results<A>>>;
export function aggregateBy<T>(
  key: (record: T) => Key,
  aggregators: Aggregators<T>,
  options: { window?: Window } = {},
): OperatorFunction<T, unknown> {
  checkOptions(options, ['window'], 'aggregateBy');
  const { window } = options;
  const aggregation = {
    name: 'aggregateBy',
    key: checkFunction(key, 'The key of aggregateBy'),
    aggregators: checkAggregators('aggregateBy', aggregators),
  };
  for (const field of ['key', ...(window ? WINDOW_BOUNDS : [])]) {
    const expected = `another name, since ${field} is a reserved field of each result`;
    checkArgument(!Object.hasOwn(aggregators, field), 'An aggregator name of aggregateBy', field, expected);
  }
  if (window === undefined) return createOperatorFunction((input) => createAggregateNode(input, aggregation));
  const isWindow = window?.kind === 'fixed' || window?.kind === 'session';
  checkArgument(isWindow, "aggregateBy's window", window, 'tumbling(size), sliding(size, step) or session(gap)');
  return createWindowedOperator({ ...aggregation, window });
}
