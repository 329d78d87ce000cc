/**
 * Emits the first record of each key. For bounded input without a TTL, the key table stops growing at the memory limit,
 * and records with unseen keys are spilled and later deduplicated one partition at a time. This is faster than the disk
 * lookup per key that a stream requires.
 */

import { mergeFields } from '../../base/fields.ts';
import { KeyTable } from '../../page/key-table.ts';
import type { Page } from '../../page/page.ts';
import { getAccessedFields } from '../../plan/field-analysis.ts';
import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import type { OperatorContext } from '../../plan/operator.ts';
import { GeneratorOperator } from '../generator-operator.ts';
import {
  createKeyExtractor,
  type KeyExtractor,
  type KeyFunction,
  MAX_SPILL_LEVEL,
  TABLE_MEMORY_FRACTION,
} from '../key-extractor.ts';
import { SpillPartitions } from '../spill/spill-partitions.ts';
import { createKeyedNode } from './keyed-node.ts';
import { KeyedOperator } from './keyed-state.ts';

class Deduplicator {
  private seenKeys = new KeyTable();
  private overflow: SpillPartitions | undefined;

  constructor(
    private readonly extractKeys: KeyExtractor,
    private readonly context: OperatorContext,
    private readonly level: number,
  ) {}

  removeDuplicates(records: unknown[], page?: Page): unknown[] {
    const keys = this.extractKeys(records);
    const isFull =
      this.seenKeys.size > 0 && this.seenKeys.retainedBytes > this.context.memoryBytes * TABLE_MEMORY_FRACTION;
    if (isFull && this.level <= MAX_SPILL_LEVEL) this.overflow ??= new SpillPartitions(this.context, this.level);
    const isNew = this.seenKeys.markNewKeys(keys, !this.overflow);
    this.overflow?.add({ records, page }, keys, isNew);
    return this.overflow ? [] : records.filter((_, i) => isNew[i] === 1);
  }

  *finish(): Generator<unknown[]> {
    this.seenKeys = new KeyTable();
    for (const run of this.overflow?.runs ?? []) {
      const partitionDeduplicator = new Deduplicator(this.extractKeys, this.context, this.level + 1);
      for (const page of run.readPages()) yield partitionDeduplicator.removeDuplicates(page.decodeRows(), page);
      yield* partitionDeduplicator.finish();
    }
    this.overflow?.close();
  }
}

class BatchDistinct extends GeneratorOperator<unknown, unknown> {
  constructor(private readonly deduplicator: Deduplicator) {
    super();
  }

  push(records: unknown[], page?: Page): void {
    this.emit([this.deduplicator.removeDuplicates(records, page)]);
  }

  advanceWatermark(time: number): void {
    if (time === Infinity) this.emit(this.deduplicator.finish());
  }
}

class StreamDistinct extends KeyedOperator {
  constructor(
    private readonly extractKeys: KeyExtractor,
    context: OperatorContext,
    ttlMs: number | undefined,
  ) {
    super(context, ttlMs);
  }

  push(records: unknown[]): void {
    const { state } = this;
    const uniqueRecords: unknown[] = [];
    state.beginBatch(this.extractKeys(records));
    for (let i = 0; i < records.length; i++) {
      if (state.has(i)) continue;
      state.set(i, undefined);
      uniqueRecords.push(records[i]);
    }
    this.emit([uniqueRecords]);
  }
}

export function createDistinctNode(input: PlanNode, key: KeyFunction, ttlMs?: number): OperatorNode {
  const name = 'distinct';
  return createKeyedNode(input, {
    name,
    key,
    getRequiredInputFields: (requiredFields) => mergeFields(requiredFields, getAccessedFields(key)),
    dropsDuplicates: ttlMs === undefined,
    createOperator(context) {
      const extractKeys = createKeyExtractor(name, key, context.isPlain);
      const canDeferOutput = ttlMs === undefined && (context.isBounded || context.isPlain);
      return canDeferOutput
        ? new BatchDistinct(new Deduplicator(extractKeys, context, 0))
        : new StreamDistinct(extractKeys, context, ttlMs);
    },
  });
}
