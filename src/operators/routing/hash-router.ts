/** Routes each record to the task that owns its key. */
import { KeyTable } from '../../page/key-table.ts';
import { getKeyGroup, getOwnerPartition } from '../../page/key-words.ts';
import type { ExchangeSpec } from '../../plan/node.ts';
import type { Batch, OperatorContext } from '../../plan/operator.ts';
import { GeneratorOperator } from '../generator-operator.ts';
import { createKeyExtractor, type KeyExtractor, type KeyFunction } from '../key-extractor.ts';

/** Groups `records` into one batch per target, preserving their order. A target of -1 drops the record. */
export function partitionRecords(
  records: readonly unknown[],
  targetCount: number,
  getTarget: (index: number) => number,
): Batch[] {
  const batches = Array.from({ length: targetCount }, (_, target): Batch => ({ kind: 'batch', records: [], target }));
  for (let i = 0; i < records.length; i++) {
    const target = getTarget(i);
    if (target >= 0) batches[target].records.push(records[i]);
  }
  return batches.filter((batch) => batch.records.length > 0);
}

/** Large enough for the most frequent keys, and small enough for the CPU cache. */
const MAX_SEEN_KEYS_BYTES = 2 ** 21;

class HashRouter extends GeneratorOperator<unknown, unknown> {
  private readonly extractKeys: KeyExtractor;
  private readonly seenKeys: KeyTable | undefined;

  constructor(
    { name, key, dropsDuplicates }: HashExchangeOptions,
    private readonly context: OperatorContext,
  ) {
    super();
    this.extractKeys = createKeyExtractor(name, key, false);
    this.seenKeys = dropsDuplicates ? new KeyTable() : undefined;
  }

  push(records: unknown[]): void {
    const { seenKeys } = this;
    const { targetCount } = this.context;
    const keys = this.extractKeys(records);
    const isNew = seenKeys?.markNewKeys(keys, seenKeys.retainedBytes < MAX_SEEN_KEYS_BYTES);
    this.emit(
      partitionRecords(records, targetCount, (i) =>
        isNew?.[i] === 0 ? -1 : getOwnerPartition(getKeyGroup(keys.hashKey(i)), targetCount),
      ),
    );
  }
}

export interface HashExchangeOptions {
  name: string;
  key: KeyFunction;
  needsOrder?: boolean;
  /** Whether the producer may drop all records of a key except the first. */
  dropsDuplicates?: boolean;
}

export const createHashExchange = (options: HashExchangeOptions): ExchangeSpec => ({
  route: 'hash',
  needsOrder: options.needsOrder,
  preShuffleOperator: { name: '', createOperator: (context) => new HashRouter(options, context) },
});
