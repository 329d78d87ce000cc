/**
 * A hash join. The right side is read first, into memory. If it does not fit, both sides spill to hash partitions that
 * are joined one at a time, so an incorrect size estimate affects only performance. An unbounded left side cannot be
 * deferred, so its records are looked up in a `JoinDiskTable` instead.
 */

import { getNestedFields, mergeFields } from '../../base/fields.ts';
import type { KeyList } from '../../page/key-list.ts';
import { ABSENT } from '../../page/key-table.ts';
import type { Page } from '../../page/page.ts';
import type { SpillRun } from '../../page/spill.ts';
import { getAccessedFields } from '../../plan/field-analysis.ts';
import type { JoinNode, PlanNode } from '../../plan/node.ts';
import type { Batch, OperatorContext, PullResult } from '../../plan/operator.ts';
import { GeneratorOperator } from '../generator-operator.ts';
import { createKeyExtractor, type KeyFunction, MAX_SPILL_LEVEL } from '../key-extractor.ts';
import { createHashExchange } from '../routing/hash-router.ts';
import { SpillPartitions } from '../spill/spill-partitions.ts';
import { JoinDiskTable } from './join-disk-table.ts';
import { JoinTable } from './join-table.ts';

export const JOIN_TYPES = ['inner', 'left', 'right', 'full', 'semi', 'anti'] as const;
export type JoinType = (typeof JOIN_TYPES)[number];

export const emitsPairs = (type: JoinType) => type !== 'semi' && type !== 'anti';
export const preservesRightSide = (type: JoinType) => type === 'right' || type === 'full';

/** Returns the results without a right record: unmatched rows of an outer join, or the rows of a semi or anti join. */
function getUnpairedLeftResults(
  type: JoinType,
  leftRecords: unknown[],
  isMatched: (index: number) => boolean,
): unknown[] {
  if (type === 'inner' || type === 'right') return [];
  const selected = leftRecords.filter((_, index) => isMatched(index) === (type === 'semi'));
  return emitsPairs(type) ? selected.map((left) => [left, undefined]) : selected;
}

interface JoinContext {
  type: JoinType;
  extractLeftKeys(records: readonly unknown[]): KeyList;
  extractRightKeys(records: readonly unknown[]): KeyList;
  context: OperatorContext;
}

/** A block nested-loop join, for a partition that hashing cannot split further, such as one with a skewed key. */
function* joinInBlocks(
  { type, extractLeftKeys, extractRightKeys, context }: JoinContext,
  leftRun: SpillRun,
  rightRun: SpillRun,
): Generator<unknown[]> {
  const matchBitmap = new Uint8Array(Math.ceil(leftRun.count / 8));
  const rightPages = rightRun.readPages();
  for (let next = rightPages.next(); !next.done;) {
    const table = new JoinTable(false);
    do {
      const records = next.value.decodeRows();
      table.add(records, extractRightKeys(records), next.value);
      next = rightPages.next();
    } while (!next.done && table.retainedBytes < context.memoryBytes);
    let row = 0;
    for (const page of leftRun.readPages()) {
      const records = page.decodeRows();
      const ids = table.matchKeys(extractLeftKeys(records), preservesRightSide(type));
      for (let i = 0; i < ids.length; i++, row++)
        if (ids[i] !== ABSENT) matchBitmap[Math.floor(row / 8)] |= 1 << (row % 8);
      yield* emitsPairs(type) ? table.generatePairs(records, ids) : [[]];
    }
    if (preservesRightSide(type)) yield* table.generateUnmatchedPairs();
  }
  let pageStartRow = 0;
  for (const page of leftRun.readPages()) {
    yield getUnpairedLeftResults(
      type,
      page.decodeRows(),
      (i) => (matchBitmap[Math.floor((pageStartRow + i) / 8)] & (1 << ((pageStartRow + i) % 8))) !== 0,
    );
    pageStartRow += page.count;
  }
}

class HashJoiner {
  private table: JoinTable;
  private spillPartitions: { left: SpillPartitions; right: SpillPartitions } | undefined;
  private diskTable: JoinDiskTable | undefined;

  constructor(
    private readonly joinContext: JoinContext,
    private readonly level: number,
  ) {
    this.table = new JoinTable(joinContext.context.isPlain);
  }

  addBuildRecords(records: unknown[], page?: Page): void {
    const { type, extractRightKeys, context } = this.joinContext;
    if (this.diskTable) {
      this.diskTable.add(records, extractRightKeys(records));
      return;
    }
    if (this.spillPartitions) {
      this.spillPartitions.right.add({ records, page }, extractRightKeys(records));
      return;
    }
    this.table.add(records, extractRightKeys(records), page);
    if (this.table.retainedBytes <= context.memoryBytes) return;
    if (!context.isBounded && !preservesRightSide(type)) this.diskTable = new JoinDiskTable(context);
    else
      this.spillPartitions = {
        left: new SpillPartitions(context, this.level),
        right: new SpillPartitions(context, this.level),
      };
    const overflowedTable = this.table;
    this.table = new JoinTable(false);
    // No key has been matched yet, so the unmatched rows are all rows of the table.
    for (const pairs of overflowedTable.generateUnmatchedPairs())
      this.addBuildRecords(pairs.map((pair) => (pair as unknown[])[1]));
  }

  *probeRecords(records: unknown[], page?: Page): Generator<unknown[]> {
    const { type, extractLeftKeys } = this.joinContext;
    if (this.diskTable) {
      const isMatched = yield* this.diskTable.probeRecords(records, extractLeftKeys(records), emitsPairs(type));
      yield getUnpairedLeftResults(type, records, (index) => isMatched[index] === 1);
      return;
    }
    if (this.spillPartitions) {
      this.spillPartitions.left.add({ records, page }, extractLeftKeys(records));
      return;
    }
    const ids = this.table.matchKeys(extractLeftKeys(records), preservesRightSide(type));
    if (emitsPairs(type)) yield* this.table.generatePairs(records, ids);
    yield getUnpairedLeftResults(type, records, (index) => ids[index] !== ABSENT);
  }

  *finish(): Generator<unknown[]> {
    if (!this.spillPartitions) {
      if (preservesRightSide(this.joinContext.type)) yield* this.table.generateUnmatchedPairs();
      return;
    }
    const { left, right } = this.spillPartitions;
    const rightRowCount = right.runs.reduce((sum, run) => sum + run.count, 0);
    for (const [index, rightRun] of right.runs.entries()) {
      const leftRun = left.runs[index];
      if (rightRun.count > rightRowCount / 2 || this.level === MAX_SPILL_LEVEL) {
        yield* joinInBlocks(this.joinContext, leftRun, rightRun);
        continue;
      }
      const partitionJoiner = new HashJoiner(this.joinContext, this.level + 1);
      for (const page of rightRun.readPages()) partitionJoiner.addBuildRecords(page.decodeRows(), page);
      for (const page of leftRun.readPages()) yield* partitionJoiner.probeRecords(page.decodeRows(), page);
      yield* partitionJoiner.finish();
    }
    left.close();
    right.close();
  }
}

class JoinOperator extends GeneratorOperator<unknown, unknown> {
  private isBuilding = true;

  constructor(private readonly joiner: HashJoiner) {
    super();
  }

  pushSideInput(batch: Batch | undefined): void {
    if (batch) this.joiner.addBuildRecords(batch.records, batch.page);
    else this.isBuilding = false;
  }

  push(records: unknown[], page?: Page): void {
    this.emit(this.joiner.probeRecords(records, page));
  }

  override pull(): PullResult<unknown> {
    return this.isBuilding ? 'side' : super.pull();
  }

  advanceWatermark(time: number): void {
    if (time === Infinity) this.emit(this.joiner.finish());
  }
}

export interface JoinOptions {
  on: readonly [left: KeyFunction, right: KeyFunction];
  type: JoinType;
  strategy: JoinNode['strategy'];
}

export function createJoinNode(
  input: PlanNode,
  side: PlanNode,
  { on: [leftKey, rightKey], type, strategy }: JoinOptions,
): JoinNode {
  const name = 'join';
  const alternative = `Use type: '${type === 'full' ? 'left' : 'inner'}'.`;
  return {
    kind: 'join',
    name: `${type} ${name}`,
    input,
    side,
    // In a broadcast join, a task cannot determine whether a right record has a match in another task.
    strategy: preservesRightSide(type) ? 'partitioned' : strategy,
    isStateful: true,
    ...(preservesRightSide(type) && {
      unboundedInputHint: `Unmatched right records are known only after the left input ends. ${alternative}`,
      getCheckpointBlocker: () => ({ subject: `A ${type} join`, hint: alternative }),
    }),
    partition: { input: createHashExchange({ name, key: leftKey }), side: createHashExchange({ name, key: rightKey }) },
    getRequiredInputFields(requiredFields) {
      const [leftFields, rightFields] = emitsPairs(type)
        ? [getNestedFields(requiredFields, '0'), getNestedFields(requiredFields, '1')]
        : [requiredFields];
      return [
        mergeFields(leftFields, getAccessedFields(leftKey)),
        mergeFields(rightFields, getAccessedFields(rightKey)),
      ];
    },
    createOperator(context) {
      const [extractLeftKeys, extractRightKeys] = [leftKey, rightKey].map((key) =>
        createKeyExtractor(name, key, context.isPlain),
      );
      return new JoinOperator(new HashJoiner({ type, extractLeftKeys, extractRightKeys, context }, 0));
    },
  };
}
