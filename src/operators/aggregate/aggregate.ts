/** `aggregate` and `aggregateBy`: partial aggregation before the exchange, final aggregation in each key's task. */

import { MB } from '../../base/settings/units.ts';
import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import type { Batch, OperatorContext } from '../../plan/operator.ts';
import { GeneratorOperator } from '../generator-operator.ts';
import { TABLE_MEMORY_FRACTION } from '../key-extractor.ts';
import { MIN_REDUCTION_RATIO, RETRY_ROW_FACTOR } from './group-table.ts';
import {
  type Aggregation,
  type CompiledAggregation,
  compileAggregation,
  getAggregatedFields,
  getAggregationSignature,
  HashAggregationState,
  needsOrder,
  type PartialAggregateBatch,
  selectOwnedGroups,
} from './hash-aggregation-state.ts';

/** A larger table causes a CPU cache miss per record and barely reduces the exchanged data further. */
const MAX_COMBINER_BYTES = 128 * MB;
/** The number of keys after which the combiner compares its reduction ratio with `MIN_SAMPLE_REDUCTION`. */
const SAMPLE_KEY_COUNT = 100_000;
const MIN_SAMPLE_REDUCTION = 1.04;
const BYPASS_BATCH_ROWS = 16_384;

export const getCombinerLimitBytes = ({ memoryBytes }: OperatorContext): number =>
  Math.min(MAX_COMBINER_BYTES, memoryBytes * TABLE_MEMORY_FRACTION);

class Combiner extends GeneratorOperator<unknown, PartialAggregateBatch> {
  private readonly compiled: CompiledAggregation;
  private state: HashAggregationState | undefined;
  private readonly isOrderSensitive: boolean;
  private recordCount = 0;
  private remainingBypassRecords = 0;

  constructor(
    aggregation: Aggregation,
    private readonly context: OperatorContext,
  ) {
    super();
    this.compiled = compileAggregation(aggregation, context);
    this.isOrderSensitive = needsOrder(aggregation);
  }

  push(records: unknown[]): void {
    const isBypassed = this.remainingBypassRecords > 0;
    this.state ??= new HashAggregationState(this.compiled, !isBypassed);
    this.state.add(records);
    this.recordCount += records.length;
    const { size, retainedBytes } = this.state;
    const isFull = retainedBytes > getCombinerLimitBytes(this.context);
    if (isBypassed) {
      this.remainingBypassRecords -= records.length;
      if (isFull || size >= BYPASS_BATCH_ROWS || this.remainingBypassRecords <= 0) this.flush();
      return;
    }
    const reductionRatio = this.recordCount / size;
    const isIneffective = isFull
      ? reductionRatio < MIN_REDUCTION_RATIO
      : size >= SAMPLE_KEY_COUNT && reductionRatio < MIN_SAMPLE_REDUCTION;
    if (isIneffective) this.remainingBypassRecords = RETRY_ROW_FACTOR * this.recordCount;
    if (isFull || isIneffective) this.flush();
  }

  /** Order-sensitive state must not span two segments, because another task processes the records between them. */
  startSegment(): void {
    if (this.isOrderSensitive) this.flush();
  }

  advanceWatermark(time: number): void {
    if (time === Infinity) this.flush();
  }

  flush(): void {
    if (this.state) this.emit(this.routePartials(this.state));
    this.state = undefined;
    this.recordCount = 0;
  }

  private *routePartials(state: HashAggregationState): Generator<Batch<PartialAggregateBatch>> {
    for (const [target, partials] of state.partitionByOwner(this.context.targetCount))
      yield { kind: 'batch', records: [partials], target };
  }
}

class AggregateOperator extends GeneratorOperator<unknown, unknown> {
  private readonly compiled: CompiledAggregation;
  /** `undefined` after the results have been emitted. */
  private state: HashAggregationState | undefined;

  constructor(
    aggregation: Aggregation,
    private readonly context: OperatorContext,
  ) {
    super();
    this.compiled = compileAggregation(aggregation, context);
    this.state = new HashAggregationState(this.compiled);
  }

  push(records: unknown[]): void {
    this.state ??= new HashAggregationState(this.compiled);
    if (this.context.isExchanged) for (const partials of records) this.state.merge(partials as PartialAggregateBatch);
    else this.state.add(records);
    this.state.spillIfOverBudget();
  }

  advanceWatermark(time: number): void {
    if (time < Infinity || !this.state) return;
    this.emit(this.state.finish());
    this.state = undefined;
  }

  snapshot(): Iterable<PartialAggregateBatch | 'ended'> {
    return this.state?.readPartials() ?? (this.compiled.isKeyed ? [] : ['ended']);
  }

  restore(chunk: PartialAggregateBatch | 'ended'): void {
    if (chunk === 'ended') this.state = undefined;
    else for (const ownedPartials of selectOwnedGroups(chunk, this.compiled)) this.state?.merge(ownedPartials);
    this.state?.spillIfOverBudget();
  }
}

export function createAggregateNode(input: PlanNode, aggregation: Aggregation): OperatorNode {
  return {
    kind: 'operator',
    name: aggregation.name,
    input,
    order: 'unspecified',
    getRequiredInputFields: () => getAggregatedFields(aggregation),
    isStateful: true,
    state: { kind: aggregation.name, signature: getAggregationSignature(aggregation) },
    unboundedInputHint: aggregation.key
      ? "Add a window, as in { window: tumbling('1m') } after eventTime, or use scanBy for running totals."
      : "Use aggregateBy with a window, as in { window: tumbling('1m') } after eventTime, or scanBy for running totals.",
    createOperator: (context) => new AggregateOperator(aggregation, context),
    exchange: {
      route: aggregation.key ? 'hash' : 'gather',
      needsOrder: needsOrder(aggregation),
      preShuffleOperator: {
        name: 'combine',
        isStateful: true,
        createOperator: (context) => new Combiner(aggregation, context),
      },
      getWeight: (partials: PartialAggregateBatch) => partials.starts.length - 1,
    },
  };
}
