/** Operators that group, sort or join records by key. */
import {
  type MonoTypeOperatorFunction,
  type Observable,
  type ObservableInput,
  type OperatorFunction,
  from as toObservable,
} from 'rxjs';
import { createDurationType, createEnumType, parseValue } from '../src/base/settings/setting-types.ts';
import type { Duration } from '../src/base/settings/units.ts';
import {
  createJoinNode,
  emitsPairs,
  JOIN_TYPES,
  type JoinType,
  preservesRightSide,
} from '../src/operators/join/join.ts';
import { createPerKeyNode } from '../src/operators/rxjs/per-key.ts';
import { createSortNode } from '../src/operators/sort/sort.ts';
import type { SortOrder } from '../src/operators/sort/sort-keys.ts';
import { createDistinctNode } from '../src/operators/state/distinct.ts';
import { createScanByNode } from '../src/operators/state/scan-by.ts';
import type { Key } from '../src/page/key-words.ts';
import { runOnObservable } from '../src/runtime/observable-runner.ts';
import type { KeyOf } from './aggregation.ts';
import { checkArgument, checkFunction, checkOptions } from './checks.ts';
import { Flow, isFlow, NODE } from './flow.ts';
import { createOperatorFunction, NO_PLAN } from './operator-function.ts';
import { from } from './sources.ts';
import { adaptRecordCallback, createTimedPairsNode, preserveEventTime, toTimedNode, wrapRecord } from './timing.ts';

export interface StateOptions {
  /** A key's state expires this long after its last write, in wall-clock time. */
  ttl?: Duration;
}

function parseTtl(options: StateOptions, operatorName: string): number | undefined {
  checkOptions(options, ['ttl'], operatorName);
  if (options.ttl === undefined) return undefined;
  const ttlMs = parseValue(createDurationType(), options.ttl, `${operatorName}'s ttl`);
  checkArgument(ttlMs > 0, `${operatorName}'s ttl`, options.ttl, 'a duration greater than 0');
  return ttlMs;
}

/** Emits the first record per key, and again after `ttl` expires. `key` defaults to the identity function. */
export function distinct<T>(key?: (record: T) => Key, options: StateOptions = {}): MonoTypeOperatorFunction<T> {
  const ttlMs = parseTtl(options, 'distinct');
  const getKey = checkFunction(key ?? ((record: T) => record), 'The key of distinct');
  return preserveEventTime(
    createOperatorFunction((input) => createDistinctNode(input, getKey, ttlMs)),
    (timedNode) => ({
      ...timedNode,
      node: createDistinctNode(timedNode.node, adaptRecordCallback<unknown>(timedNode, getKey), ttlMs),
    }),
  );
}

/** Folds each key's records in source order, from a copy of `seed`, and emits the key's state after each one. */
export function scanBy<T, K extends Key, S>(
  key: (record: T) => K,
  reduce: (state: S, record: T) => S,
  seed: S,
  options: StateOptions = {},
): OperatorFunction<T, { key: KeyOf<K>; state: S }> {
  const ttlMs = parseTtl(options, 'scanBy');
  checkFunction(key, 'The key of scanBy');
  checkFunction(reduce, 'The reducer of scanBy');
  return preserveEventTime(
    createOperatorFunction((input) => createScanByNode(input, { key, reduce, seed, ttlMs })),
    ({ node, ...timing }) => {
      const unwrapRecord = adaptRecordCallback(timing, (record: T) => record);
      const reduceTimedRecord = (state: S, record: never) => reduce(state, unwrapRecord(record));
      return toTimedNode(
        createScanByNode(node, {
          key: adaptRecordCallback(timing, key),
          reduce: reduceTimedRecord,
          seed,
          ttlMs,
          timing: { ...timing, wrapRecord },
        }),
      );
    },
  );
}

export type SortKey<T> = ((record: T) => Key) | { descending(record: T): Key };

/** Sorts by `key` in descending order. `null` still sorts last. */
export const desc = <T>(key: (record: T) => Key): SortKey<T> => ({ descending: checkFunction(key, 'The key of desc') });

function parseSortKeys<T>(keys: readonly SortKey<T>[], subject: string): SortOrder['parts'] {
  return keys.map((key) => {
    checkArgument(
      typeof key === 'function' || typeof key?.descending === 'function',
      subject,
      key,
      'a function, or desc(function)',
    );
    checkArgument(
      typeof key !== 'function' || key.length < 2,
      subject,
      key,
      'a function from one record to its key, not a comparator',
    );
    return typeof key === 'function' ? { key, isDescending: false } : { key: key.descending, isDescending: true };
  });
}

/** A stable sort by the first key, then the second, and so on. */
export function sortBy<T>(...keys: [SortKey<T>, ...SortKey<T>[]]): MonoTypeOperatorFunction<T> {
  const parts = parseSortKeys(keys.length > 0 ? keys : [keys[0]], 'A key of sortBy');
  return createOperatorFunction((input) => createSortNode(input, { name: 'sortBy', parts }));
}

/** Runs `pipeline` on each key's records, in source order unless `orderBy` is set. */
export function perKey<T, K extends Key, R>(
  key: (record: T) => K,
  pipeline: (records$: Observable<T>, key: KeyOf<K>) => ObservableInput<R>,
  options: { orderBy?: SortKey<T> | readonly SortKey<T>[] } = {},
): OperatorFunction<T, R> {
  checkOptions(options, ['orderBy'], 'perKey');
  checkFunction(key, 'The key of perKey');
  checkFunction(pipeline, 'The pipeline of perKey');
  const orderBy = parseSortKeys([options.orderBy ?? []].flat() as SortKey<T>[], "perKey's orderBy");
  return createOperatorFunction((input) => createPerKeyNode(input, { key, pipeline, orderBy }));
}

interface JoinResults<L, R> {
  inner: [L, R];
  left: [L, R | undefined];
  right: [L | undefined, R];
  full: [L | undefined, R | undefined];
  semi: L;
  anti: L;
}

export interface JoinOptions<L, R, K, Type> {
  on: readonly [left: (left: L) => K | null | undefined, right: (right: R) => K | null | undefined];
  type?: Type;
  /** `broadcast` copies the right side to every task. `partitioned` hash-partitions both sides by key. */
  strategy?: 'auto' | 'broadcast' | 'partitioned';
}

/** Joins records with equal keys. `right` is the build side and is read first, so it should be the smaller input. */
export function join<L, R, K extends Key, Type extends JoinType = 'inner'>(
  right: Flow<R> | Observable<R>,
  options: JoinOptions<L, R, K, Type>,
): OperatorFunction<L, JoinResults<L, R>[Type]> {
  checkOptions(options, ['on', 'type', 'strategy'], 'join');
  const { on } = options;
  checkArgument(
    Array.isArray(on) && on.length === 2 && on.every((key) => typeof key === 'function'),
    "join's on",
    on,
    'two functions: [leftKey, rightKey]',
  );
  const type = parseValue(createEnumType(...JOIN_TYPES), options.type ?? 'inner', "join's type");
  const strategy = parseValue(
    createEnumType('auto', 'broadcast', 'partitioned'),
    options.strategy ?? 'auto',
    "join's strategy",
  );
  const side = from(right);
  const untimedOperator: OperatorFunction<L, JoinResults<L, R>[Type]> = (left) =>
    isFlow(left)
      ? new Flow(createJoinNode(left[NODE], side[NODE], { on, type, strategy }))
      : runOnObservable(createJoinNode(NO_PLAN, NO_PLAN, { on, type, strategy }), left, { side: toObservable(right) });
  // An unmatched right record has no event time.
  if (preservesRightSide(type)) return untimedOperator;
  return preserveEventTime(untimedOperator, (timedNode) => {
    const node = createJoinNode(timedNode.node, side[NODE], {
      on: [adaptRecordCallback(timedNode, on[0]), on[1]],
      type,
      strategy,
    });
    return emitsPairs(type) ? createTimedPairsNode({ ...timedNode, node }) : { ...timedNode, node };
  });
}
