/** `sortBy`. Each task sorts one key range, which it receives in source order, so the sort is stable. */

import { mergeFields } from '../../base/fields.ts';
import type { Page } from '../../page/page.ts';
import type { ShapedColumns } from '../../page/shape-code.ts';
import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import type { OperatorContext } from '../../plan/operator.ts';
import { GeneratorOperator } from '../generator-operator.ts';
import { RangeRouter } from '../routing/range-router.ts';
import { getTakeLimit } from '../steps/take.ts';
import { getSortFields, type SortOrder } from './sort-keys.ts';
import { Sorter } from './sorter.ts';

class SortOperator extends GeneratorOperator<unknown, unknown> {
  private readonly sorter: Sorter;

  constructor(order: SortOrder, context: OperatorContext, limit?: number) {
    super();
    this.sorter = new Sorter(order, context, limit);
  }

  push(records: unknown[]): void {
    this.sorter.add(records);
  }

  pushColumns(columns: ShapedColumns, page?: Page): void {
    this.sorter.addColumns(columns, page);
  }

  advanceWatermark(time: number): void {
    if (time === Infinity) this.emit(this.sorter.finishAsBatches());
  }
}

/** Sorts one key range and emits it as the output segment with index `taskIndex`. */
class RangeSortOperator extends SortOperator {
  readonly ownsOrder = true;

  constructor(order: SortOrder, context: OperatorContext) {
    super(order, context);
    if (context.taskCount > 1) this.emit([{ kind: 'segment', index: context.taskIndex }]);
  }
}

/** Emits the top N records of each segment separately, so that the consumer can break ties by source order. */
class SegmentTopNOperator extends SortOperator {
  startSegment(): void {
    this.advanceWatermark(Infinity);
  }
}

/** Above this limit, a parallel sort followed by `take` is cheaper than a top-N in a single task. */
const MAX_TOP_N = 1_000_000;

function createTopNNode(input: PlanNode, order: SortOrder, limit: number): OperatorNode {
  const preShuffleOperator = {
    name: `top(${limit})`,
    isStateful: true,
    createOperator: (context: OperatorContext) => new SegmentTopNOperator(order, context, limit),
  };
  return {
    kind: 'operator',
    ...preShuffleOperator,
    input,
    order: 'sorted',
    createOperator: (context) => new SortOperator(order, context, limit),
    exchange: { route: 'gather', needsOrder: true, preShuffleOperator },
  };
}

export function createSortNode(input: PlanNode, order: SortOrder): OperatorNode {
  return {
    kind: 'operator',
    name: order.name,
    input,
    order: 'sorted',
    getRequiredInputFields: (requiredFields) => mergeFields(requiredFields, getSortFields(order)),
    isStateful: true,
    getCheckpointBlocker: () => ({ subject: 'sortBy', hint: 'Use agg.top in aggregateBy with a window.' }),
    unboundedInputHint: 'Use agg.top in aggregateBy with a window, or bound the input with take before sortBy.',
    createOperator: (context) => new RangeSortOperator(order, context),
    exchange: {
      route: 'range',
      needsOrder: true,
      preShuffleOperator: {
        name: 'sample',
        isStateful: true,
        createOperator: (context) => new RangeRouter(order, context),
      },
    },
    fuseOperator(next) {
      const limit = getTakeLimit(next);
      return limit !== undefined && limit > 0 && limit <= MAX_TOP_N ? createTopNNode(input, order, limit) : undefined;
    },
  };
}
