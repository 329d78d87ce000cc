/** Shared by keyed operators: encoding a batch's keys as words, and assigning keys to spill partitions. */
import { evaluateCode } from '../base/codegen.ts';
import { KeyList } from '../page/key-list.ts';
import { hashWords } from '../page/key-words.ts';

export type KeyFunction = (record: never) => unknown;

/** Returns the keys of a batch in a `KeyList` that the next call reuses. */
export type KeyExtractor = (records: readonly unknown[]) => KeyList;

export function createKeyExtractor(operatorName: string, key: KeyFunction, isShared: boolean): KeyExtractor {
  return evaluateCode(
    { key, list: new KeyList(operatorName) },
    `return function extractKeys(records) {
      list.clear();
      for (let i = 0; i < records.length; i++) list.add(key(records[i]));
      return list;
    }`,
    isShared,
  );
}

/** The fraction of operator memory for a hash table. The rest covers resizing, when old and new arrays coexist. */
export const TABLE_MEMORY_FRACTION = 0.5;

export const SPILL_PARTITION_COUNT = 32;
/** Supports 32⁵ times the memory budget. Further repartitioning would not split a partition that is still too large. */
export const MAX_SPILL_LEVEL = 5;

/** Uses a different hash seed per `level`, to separate keys that collided in the exchange or at earlier levels. */
export function getSpillPartition({ words, starts }: KeyList, index: number, level: number): number {
  return hashWords(words, starts[index], starts[index + 1], level + 1) >>> 27;
}
