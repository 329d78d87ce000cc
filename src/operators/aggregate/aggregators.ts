/** The exact aggregators. */
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { createKeyComparator } from '../../page/key-list.ts';
import type { Key } from '../../page/key-words.ts';
import type { Aggregator, ObjectStateReducer } from './aggregator.ts';

export type Selector<T, V> = (record: T) => V | null | undefined;

export function createNotANumberError(name: string, value: unknown, expected = 'a number'): MillraceError {
  return new MillraceError(
    'BAD_VALUE',
    `The selector of agg.${name} returned ${inspectValue(value)}, expected ${expected}.`,
    {
      hint: "CSV cells are strings unless readCsv's columns option declares their type. Otherwise, convert the value with Number().",
    },
  );
}

export const createCountAggregator = (): Aggregator<unknown, number> => ({
  kind: 'count',
  accumulators: [{ fold: 'sum', operand: 'one' }],
  getResult: (accumulators, offset) => accumulators[offset],
});

interface BigIntTotal {
  total: bigint;
  count: number;
}

/** Creates a sum or mean aggregator. Numbers use accumulators (total and count); bigints use the object state. */
function createTotalAggregator<T, R>(
  name: string,
  selectValue: Selector<T, unknown>,
  computeResult: (total: number | bigint, count: number) => R,
): Aggregator<T, R> {
  const objectReducer: ObjectStateReducer<BigIntTotal> = {
    add(state, value: unknown) {
      if (typeof value !== 'bigint') throw createNotANumberError(name, value, 'a number or a bigint');
      return { total: (state?.total ?? 0n) + value, count: (state?.count ?? 0) + 1 };
    },
    merge: (state, next) => ({ total: state.total + next.total, count: state.count + next.count }),
  };
  const totalAccumulator = { fold: 'sum', operand: 'value' } as const;
  return {
    selectValue,
    // A sum does not need the count accumulator.
    accumulators: name === 'sum' ? [totalAccumulator] : [totalAccumulator, { fold: 'sum', operand: 'one' }],
    objectReducer,
    getResult(accumulators, offset, bigIntTotal: BigIntTotal | undefined) {
      if (bigIntTotal === undefined)
        return computeResult(accumulators[offset], name === 'sum' ? 0 : accumulators[offset + 1]);
      if (accumulators[offset] === 0)
        return computeResult(bigIntTotal.total, bigIntTotal.count + (name === 'sum' ? 0 : accumulators[offset + 1]));
      const totals = `number total ${accumulators[offset]}, bigint total ${inspectValue(bigIntTotal.total)}`;
      throw new MillraceError(
        'BAD_VALUE',
        `The selector of agg.${name} returned both numbers and bigints (${totals}), expected one type.`,
        { hint: 'Convert all selected values to one type, with Number() or BigInt().' },
      );
    },
  };
}

export function createSumAggregator<T>(selectValue: Selector<T, number>): Aggregator<T, number>;
/** The sum of zero values is the number 0. */
export function createSumAggregator<T>(selectValue: Selector<T, bigint>): Aggregator<T, bigint | 0>;
export function createSumAggregator<T>(selectValue: Selector<T, number | bigint>): Aggregator<T, number | bigint> {
  return createTotalAggregator('sum', selectValue, (total) => total);
}

export const createMeanAggregator = <T>(selectValue: Selector<T, number | bigint>): Aggregator<T, number | null> =>
  createTotalAggregator('mean', selectValue, (total, valueCount) =>
    valueCount === 0 ? null : Number(total) / valueCount,
  );

/** V8 copies substrings shorter than this length instead of creating a sliced string. */
const MIN_SLICED_LENGTH = 13;

/** Returns `value` with its strings copied, because a V8 sliced string retains its entire parent string. */
function copySlicedStrings<V>(value: V, depth = 0): V {
  // Slicing a concatenated string first flattens it into newly allocated memory.
  if (typeof value === 'string') return (value.length < MIN_SLICED_LENGTH ? value : ` ${value}`.slice(1)) as V;
  const isPlainObject =
    typeof value === 'object' && value !== null && Object.getPrototypeOf(value) === Object.prototype;
  if (depth > 3 || !(isPlainObject || Array.isArray(value))) return value;
  const copy = (isPlainObject ? { ...value } : (value as unknown[]).slice()) as V;
  for (const name in copy) copy[name] = copySlicedStrings(copy[name], depth + 1);
  return copy;
}

function createExtremumAggregator<T, V>(fold: 'min' | 'max', selectValue: Selector<T, V>): Aggregator<T, V | null> {
  const compareValues = createKeyComparator(`agg.${fold}`);
  const sign = fold === 'min' ? -1 : 1;
  const selectExtremum = (state: unknown, value: unknown) => {
    const order = compareValues(value, state ?? value);
    return state === undefined || order * sign > 0 ? copySlicedStrings(value) : state;
  };
  return {
    selectValue,
    accumulators: [{ fold, operand: 'value' }],
    objectReducer: { add: selectExtremum, merge: selectExtremum },
    getResult: (accumulators, offset, objectState: unknown) =>
      (Number.isFinite(accumulators[offset])
        ? objectState === undefined
          ? accumulators[offset]
          : selectExtremum(objectState, accumulators[offset])
        : (objectState ?? null)) as V | null,
  };
}

export const createMinAggregator = <T, V extends Key>(selectValue: Selector<T, V>): Aggregator<T, V | null> =>
  createExtremumAggregator('min', selectValue);
export const createMaxAggregator = <T, V extends Key>(selectValue: Selector<T, V>): Aggregator<T, V | null> =>
  createExtremumAggregator('max', selectValue);

export const createCountDistinctAggregator = <T>(selectValue: Selector<T, Key>): Aggregator<T, number> => ({
  ...createCountAggregator(),
  kind: 'countDistinct',
  selectValue,
  isDistinct: true,
});

type RankedEntry<T> = [value: unknown, record: T];

/** Selects the `size` records with the largest values, in descending order. Ties keep the input order. */
export function createTopAggregator<T>(size: number, selectValue: Selector<T, Key>): Aggregator<T, T[]> {
  const compareValues = createKeyComparator('agg.top');
  const selectTopEntries = (ranked: RankedEntry<T>[]) => ranked.sort(([a], [b]) => compareValues(b, a)).slice(0, size);
  // `ranked` is truncated only when it reaches `2 * size` entries. After that, `ranked[size - 1]` is the cutoff.
  const addEntry = ({ ranked, isCut }: { ranked: RankedEntry<T>[]; isCut: boolean }, entry: RankedEntry<T>) => {
    ranked.push(entry);
    return ranked.length < 2 * size ? { ranked, isCut } : { ranked: selectTopEntries(ranked), isCut: true };
  };
  const objectReducer: ObjectStateReducer<ReturnType<typeof addEntry>> = {
    add(state = { ranked: [], isCut: false }, value, record) {
      const order = compareValues(value, state.isCut ? state.ranked[size - 1][0] : value);
      return state.isCut && order <= 0 ? state : addEntry(state, copySlicedStrings([value, record]));
    },
    merge: (state, next) => next.ranked.reduce(addEntry, state),
  };
  return {
    kind: `top ${size}`,
    selectValue,
    accumulators: [],
    objectReducer,
    readsRecord: true,
    needsOrder: true,
    getResult: (_accumulators, _offset, state: ReturnType<typeof addEntry> | undefined) =>
      selectTopEntries(state?.ranked ?? []).map(([, record]) => record),
  };
}

export interface CustomAggregator<T, S, R> {
  seed(): S;
  add(state: S, record: T): S;
  /** `next` covers the records that follow those of `state`, so `merge` need not be commutative. */
  merge(state: S, next: S): S;
  result?(state: S): R;
}

export function createCustomAggregator<T, S, R = S>({
  seed,
  add,
  merge,
  result,
}: CustomAggregator<T, S, R>): Aggregator<T, R> {
  const getStateOrSeed = (state: S | undefined) => (state === undefined ? seed() : state);
  // A callback that mutates `state` and returns `undefined` keeps `state` as the next state.
  const resolveNextState = (returned: S | undefined, state: S) => (returned === undefined ? state : returned);
  const objectReducer: ObjectStateReducer<S> = {
    add(previous, record: T) {
      const state = getStateOrSeed(previous);
      return resolveNextState(add(state, record), state);
    },
    merge: (state, next) => resolveNextState(merge(state, next), state),
  };
  return {
    kind: 'custom',
    accumulators: [],
    objectReducer,
    readsRecord: true,
    needsOrder: true,
    getResult: (_accumulators, _offset, state: S | undefined) =>
      result ? result(getStateOrSeed(state)) : (getStateOrSeed(state) as unknown as R),
  };
}
