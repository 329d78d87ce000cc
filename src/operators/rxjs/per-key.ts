/**
 * `perKey`. Bounded input is sorted by key, so that the per-key pipelines run sequentially in bounded memory.
 * Unbounded input cannot be sorted, so each key has a long-lived pipeline, as with RxJS's `groupBy`.
 */

import { defer, groupBy, mergeMap, type Observable } from 'rxjs';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { estimateBytes } from '../../base/memory.ts';
import { MB } from '../../base/settings/units.ts';
import { KeyList } from '../../page/key-list.ts';
import { KeyTable } from '../../page/key-table.ts';
import type { Page } from '../../page/page.ts';
import type { ShapedColumns } from '../../page/shape-code.ts';
import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import type { Operator, OperatorContext, PullResult } from '../../plan/operator.ts';
import { createKeyExtractor, type KeyFunction } from '../key-extractor.ts';
import { createHashExchange } from '../routing/hash-router.ts';
import type { SortOrder } from '../sort/sort-keys.ts';
import { Sorter } from '../sort/sorter.ts';
import { SpillableBuffer } from '../spill/spillable-buffer.ts';
import { type Group, type KeyPipeline, KeyPipelines } from './key-pipelines.ts';
import { RxjsOperator } from './rxjs-operator.ts';

export interface PerKeyOptions {
  key: KeyFunction;
  pipeline: KeyPipeline;
  orderBy: SortOrder['parts'];
}

const OPERATOR_NAME = 'perKey';
/** A larger group is stored as pages in a `SpillableBuffer`. */
const MAX_ARRAY_GROUP_BYTES = MB;
/** The fraction of operator memory for a large group. The sorter uses the remainder. */
const BUFFER_MEMORY_FRACTION = 0.125;

/** Splits key-sorted batches into groups. Yields an empty array while the current group is incomplete. */
function* groupSortedBatches(
  batches: Iterable<unknown[]>,
  key: KeyFunction,
  context: OperatorContext,
): Generator<Group[]> {
  const extractKeys = createKeyExtractor(OPERATOR_NAME, key, context.isPlain);
  const currentKey = new KeyList();
  let currentGroup: Group | undefined;
  for (const records of batches) {
    if (records.length === 0) {
      yield [];
      continue;
    }
    const keys = extractKeys(records);
    const groups = splitByKey(records, keys);
    if (currentGroup && keys.compare(0, currentKey, 0) === 0)
      groups[0] = appendToGroup(currentGroup, groups[0].records as unknown[], context);
    else if (currentGroup) groups.unshift(currentGroup);
    currentGroup = groups.pop();
    currentKey.clear();
    currentKey.copyKey(keys, keys.count - 1);
    yield groups;
  }
  if (currentGroup) yield [currentGroup];
}

function splitByKey(records: unknown[], keys: KeyList): Group[] {
  const groups: Group[] = [];
  for (let from = 0, to = 1; from < records.length; from = to++) {
    while (to < records.length && keys.compare(from, keys, to) === 0) to++;
    groups.push({ key: keys.getKey(from), records: records.slice(from, to) });
  }
  return groups;
}

function appendToGroup({ key, records }: Group, newRecords: unknown[], context: OperatorContext): Group {
  if (!Array.isArray(records)) {
    records.add(newRecords);
    return { key, records };
  }
  for (const record of newRecords) records.push(record);
  if (context.isPlain || estimateBytes(records) <= Math.min(MAX_ARRAY_GROUP_BYTES, context.memoryBytes))
    return { key, records };
  return appendToGroup(
    { key, records: new SpillableBuffer(context, context.memoryBytes * BUFFER_MEMORY_FRACTION) },
    records,
    context,
  );
}

class SortedPerKey implements Operator {
  private readonly sorter: Sorter;
  private readonly pipelines: KeyPipelines;
  private groupBatches: Iterator<Group[]> | undefined;
  private groups: Group[] = [];
  private groupIndex = 0;

  constructor(
    private readonly options: PerKeyOptions,
    private readonly context: OperatorContext,
  ) {
    this.sorter = new Sorter(
      { name: OPERATOR_NAME, parts: [{ key: options.key, isDescending: false }, ...options.orderBy] },
      context,
    );
    this.pipelines = new KeyPipelines(options.pipeline, context.wake);
  }

  push(records: unknown[]): void {
    this.sorter.add(records);
  }

  pushColumns(columns: ShapedColumns, page?: Page): void {
    this.sorter.addColumns(columns, page);
  }

  advanceWatermark(time: number): void {
    if (time === Infinity) this.groupBatches = groupSortedBatches(this.sorter.finish(), this.options.key, this.context);
  }

  pull(): PullResult<unknown> {
    const { pipelines, groupBatches } = this;
    if (!groupBatches) return 'ready';
    if (pipelines.output.length > 0) return pipelines.output.splice(0);
    if (pipelines.failure) throw pipelines.failure.error;
    if (pipelines.emitNextBatches()) return [];
    if (!pipelines.hasCapacity) return 'busy';
    if (this.groupIndex === this.groups.length) {
      const next = groupBatches.next();
      if (next.done) return pipelines.isIdle ? 'done' : 'busy';
      this.groups = next.value;
      this.groupIndex = 0;
    }
    while (this.groupIndex < this.groups.length && pipelines.hasCapacity)
      pipelines.startPipeline(this.groups[this.groupIndex++]);
    return [];
  }

  close(): void {
    this.pipelines.close();
  }
}

function createStreamingPerKey({ key, pipeline }: PerKeyOptions, context: OperatorContext): Operator {
  const extractKeys = createKeyExtractor(OPERATOR_NAME, key, context.isPlain);
  const table = new KeyTable();
  const runPipeline = (group: Observable<unknown> & { key: number }) => {
    let hasEmitted = false;
    const throwLateSubscriptionError = () => {
      throw new MillraceError(
        'FOREIGN_OPERATOR',
        `perKey's pipeline for the key ${inspectValue(table.keys.getKey(group.key))} subscribed after its first record, but the input is not replayable.`,
        {
          hint: 'Subscribe once and synchronously, or set the orderBy option of perKey, which buffers the input until it ends.',
        },
      );
    };
    const results = pipeline(
      defer(() => (hasEmitted ? throwLateSubscriptionError() : group)) as Observable<never>,
      table.keys.getKey(group.key) as never,
    );
    const firstRecordSubscription = group.subscribe({
      next() {
        hasEmitted = true;
        firstRecordSubscription.unsubscribe();
      },
      error() {},
    });
    return results;
  };
  return new RxjsOperator(
    {
      apply: (records) =>
        records.pipe(
          groupBy((record) => table.internKeys(extractKeys([record]))[0]),
          mergeMap(runPipeline),
        ),
      getDescription: () => 'perKey, with a long-lived pipeline for each key,',
      getAlternative: () => "perKey's orderBy option",
    },
    context,
  );
}

export function createPerKeyNode(input: PlanNode, options: PerKeyOptions): OperatorNode {
  return {
    kind: 'operator',
    name: OPERATOR_NAME,
    input,
    order: 'unspecified',
    isStateful: true,
    getCheckpointBlocker: () => ({
      subject: OPERATOR_NAME,
      hint: 'Use an operator whose state is checkpointed: scanBy, or aggregateBy with a window.',
    }),
    unboundedInputHint:
      options.orderBy.length > 0 ? 'Remove the orderBy option, or use aggregateBy with a window.' : undefined,
    createOperator: (context) =>
      context.isBounded || options.orderBy.length > 0
        ? new SortedPerKey(options, context)
        : createStreamingPerKey(options, context),
    exchange: createHashExchange({ name: OPERATOR_NAME, key: options.key, needsOrder: true }),
  };
}
