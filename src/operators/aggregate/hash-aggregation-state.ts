/**
 * The aggregation state of an entire stream or of one window. The values of `countDistinct` are stored separately from
 * the groups, as (group, value) pair keys.
 */

import type { Fields } from '../../base/fields.ts';
import { ensureCapacity } from '../../base/memory.ts';
import { KeyList } from '../../page/key-list.ts';
import { getKeyGroup, getOwnerPartition, hashWords } from '../../page/key-words.ts';
import { getAccessedFields } from '../../plan/field-analysis.ts';
import type { OperatorContext } from '../../plan/operator.ts';
import { createKeyExtractor, type KeyFunction, TABLE_MEMORY_FRACTION } from '../key-extractor.ts';
import { type Aggregator, type AggregatorKernels, compileKernels } from './aggregator.ts';
import { GroupStore } from './group-store.ts';
import { GroupTable, type PartialAggregates, type Partitioner } from './group-table.ts';

export interface Aggregation {
  name: string;
  key?: KeyFunction;
  aggregators: Record<string, Aggregator>;
}

export interface PartialAggregateBatch extends PartialAggregates {
  /** Whether the keys are (group, distinct value) pairs. */
  isPairs: boolean;
}

/** The generated code shared by all `HashAggregationState` instances of a task. */
export interface CompiledAggregation {
  context: OperatorContext;
  isKeyed: boolean;
  kernels: AggregatorKernels;
  pairKernels: AggregatorKernels | undefined;
  extractKeys(records: readonly unknown[]): KeyList;
  pairKeys: KeyList;
}

/** Pair key layout: group key length, accumulator offset (these two are the prefix), group key, value. */
const PAIR_PREFIX_WORDS = 2;
const ROWS_PER_BATCH = 2048;
const pairPrefix = new Int32Array(PAIR_PREFIX_WORDS);

export const needsOrder = ({ aggregators }: Aggregation): boolean =>
  Object.values(aggregators).some((aggregator) => aggregator.needsOrder);

export function getAggregatedFields({ key, aggregators }: Aggregation): Fields {
  const aggregatorList = Object.values(aggregators);
  if (aggregatorList.some(({ readsRecord }) => readsRecord)) return 'all';
  return getAccessedFields(
    ...[key, ...aggregatorList.map(({ selectValue }) => selectValue)].filter((fn) => fn !== undefined),
  );
}

/** Returns a signature that changes whenever checkpointed state would become incompatible. */
export const getAggregationSignature = ({ aggregators }: Aggregation): string =>
  Object.entries(aggregators)
    .map(([name, { kind }]) => `${name}: ${kind}`)
    .join(', ');

/** `boundFields` names the result fields between `key` and the aggregators' fields. */
export function compileAggregation(
  aggregation: Aggregation,
  context: OperatorContext,
  boundFields: string[] = [],
): CompiledAggregation {
  const { name, key, aggregators } = aggregation;
  const kernels = compileKernels(aggregators, key ? ['key', ...boundFields] : [], context.isPlain);
  return {
    context,
    isKeyed: key !== undefined,
    kernels,
    pairKernels: kernels.aggregators.some(({ isDistinct }) => isDistinct) ? compileKernels({}, [], true) : undefined,
    extractKeys: createKeyExtractor(name, key ?? (() => null), context.isPlain),
    pairKeys: new KeyList('agg.countDistinct'),
  };
}

export function createOwnerPartitioner(partitionCount: number, isPairs = false): Partitioner {
  return ({ words, starts }, index) => {
    const from = isPairs ? starts[index] + PAIR_PREFIX_WORDS : starts[index];
    const to = isPairs ? from + words[starts[index]] : starts[index + 1];
    return getOwnerPartition(getKeyGroup(hashWords(words, from, to)), partitionCount);
  };
}

/** Yields the groups of the snapshot chunk `partials` whose keys this task owns. */
export function* selectOwnedGroups<P extends PartialAggregateBatch>(
  partials: P,
  { context, kernels, pairKernels }: CompiledAggregation,
): Generator<P> {
  const table = new GroupTable(partials.isPairs ? (pairKernels as AggregatorKernels) : kernels);
  const getOwner = createOwnerPartitioner(context.taskCount, partials.isPairs);
  table.merge(partials);
  for (const [, ownedPartials] of table.partitionGroups(1, (keys, id) =>
    getOwner(keys, id) === context.taskIndex ? 0 : -1,
  ))
    yield { ...partials, ...ownedPartials };
}

export class HashAggregationState {
  private readonly groups: GroupStore;
  private readonly pairs: GroupStore | undefined;
  private singleGroupIds: Int32Array | undefined;

  /** If `isCombining` is false, the state can be read only with `partitionByOwner`. */
  constructor(
    private readonly compiled: CompiledAggregation,
    isCombining = true,
  ) {
    const { kernels, pairKernels, context } = compiled;
    this.groups = new GroupStore(kernels, context, 0, isCombining);
    this.pairs = pairKernels && new GroupStore(pairKernels, context, 0, isCombining);
  }

  get size(): number {
    return this.groups.table.size + (this.pairs?.table.size ?? 0);
  }

  get retainedBytes(): number {
    return this.groups.table.retainedBytes + (this.pairs?.table.retainedBytes ?? 0);
  }

  add(records: readonly unknown[]): void {
    const { groups, pairs } = this;
    const { isKeyed, extractKeys, kernels, pairKeys } = this.compiled;
    const keys = extractKeys(isKeyed ? records : [null]);
    const ids = groups.table.internKeys(keys);
    if (!isKeyed)
      this.singleGroupIds = ensureCapacity(this.singleGroupIds ?? new Int32Array(0), records.length).fill(
        ids[0],
        0,
        records.length,
      );
    groups.table.add(records, this.singleGroupIds ?? ids);
    if (!pairs) return;
    for (const [index, { selectValue, isDistinct }] of kernels.aggregators.entries()) {
      if (!isDistinct) continue;
      pairKeys.clear();
      for (let i = 0; i < records.length; i++) {
        const value = selectValue?.(records[i] as never);
        if (value !== null && value !== undefined) this.addPair(keys, isKeyed ? i : 0, kernels.offsets[index], value);
      }
      pairs.table.internKeys(pairKeys);
    }
  }

  merge(partials: PartialAggregateBatch): void {
    (partials.isPairs ? this.pairs : this.groups)?.table.merge(partials);
  }

  spillIfOverBudget(): void {
    const { isPlain, memoryBytes } = this.compiled.context;
    if (isPlain || this.retainedBytes <= memoryBytes * TABLE_MEMORY_FRACTION) return;
    this.groups.spill();
    this.pairs?.spill();
  }

  /** Yields all spilled and in-memory partial aggregates. */
  *readPartials(): Generator<PartialAggregateBatch> {
    for (const partials of this.groups.readPartials()) yield { ...partials, isPairs: false };
    for (const partials of this.pairs?.readPartials() ?? []) yield { ...partials, isPairs: true };
  }

  /** Yields the partial aggregates in batches, partitioned by the task that owns each key. */
  *partitionByOwner(partitionCount: number): Generator<[partition: number, PartialAggregateBatch]> {
    const { groups, pairs } = this;
    for (const store of pairs ? [groups, pairs] : [groups]) {
      const isPairs = store === pairs;
      for (const [partition, partials] of store.table.partitionGroups(
        partitionCount,
        createOwnerPartitioner(partitionCount, isPairs),
      ))
        yield [partition, { ...partials, isPairs }];
    }
  }

  /** Yields the results in batches. The state must not be used afterwards. */
  *finish(start = 0, end = 0): Generator<unknown[]> {
    const { groups, pairs } = this;
    // A global aggregate emits one result even for empty input.
    if (!this.compiled.isKeyed) groups.table.internKeys(this.compiled.extractKeys([null]));
    for (const table of pairs?.finish() ?? []) {
      for (let from = 0; table && from < table.size; from += ROWS_PER_BATCH) this.countPairs(table.keys, from);
      yield [];
    }
    for (const table of groups.finish()) {
      if (!table) yield [];
      else
        for (let from = 0; from < table.size; from += ROWS_PER_BATCH) yield this.buildResults(table, from, start, end);
    }
  }

  private addPair({ words, starts }: KeyList, groupIndex: number, accumulatorOffset: number, value: unknown): void {
    const { pairKeys } = this.compiled;
    pairPrefix[0] = starts[groupIndex + 1] - starts[groupIndex];
    pairPrefix[1] = accumulatorOffset;
    pairKeys.addWords(pairPrefix, 0, PAIR_PREFIX_WORDS);
    pairKeys.addWords(words, starts[groupIndex], starts[groupIndex + 1]);
    pairKeys.add(value);
  }

  private countPairs({ words, starts, count }: KeyList, from: number): void {
    const { groups } = this;
    const { kernels, context } = this.compiled;
    const keys = new KeyList();
    for (let pairIndex = from; pairIndex < Math.min(count, from + ROWS_PER_BATCH); pairIndex++) {
      keys.addWords(
        words,
        starts[pairIndex] + PAIR_PREFIX_WORDS,
        starts[pairIndex] + PAIR_PREFIX_WORDS + words[starts[pairIndex]],
      );
      keys.finishKey();
    }
    const ids = groups.table.internKeys(keys);
    for (let i = 0; i < keys.count; i++)
      groups.table.accumulators[ids[i] * kernels.width + words[starts[from + i] + 1]]++;
    if (groups.table.retainedBytes > context.memoryBytes / 2) groups.spill();
  }

  private buildResults(
    { keys, accumulators, objectStates, size }: GroupTable,
    from: number,
    start: number,
    end: number,
  ): unknown[] {
    const { kernels } = this.compiled;
    const rows: unknown[] = keys.getKeys(from, Math.min(ROWS_PER_BATCH, size - from));
    for (let i = 0; i < rows.length; i++)
      rows[i] = kernels.buildResult(rows[i], from + i, accumulators, objectStates, start, end);
    return rows;
  }
}
