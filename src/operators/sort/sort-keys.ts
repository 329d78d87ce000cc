import { evaluateCode } from '../../base/codegen.ts';
import type { Fields } from '../../base/fields.ts';
import { KeyList } from '../../page/key-list.ts';
import { getAccessedFields } from '../../plan/field-analysis.ts';
import type { KeyFunction } from '../key-extractor.ts';

export interface SortOrder {
  /** The operator name for error messages. */
  name: string;
  parts: { key: KeyFunction; isDescending: boolean }[];
}

export const getSortFields = ({ parts }: SortOrder): Fields => getAccessedFields(...parts.map(({ key }) => key));

/** Appends the sort keys of `records` to `list` and returns `list`. */
export type SortKeyWriter = (records: readonly unknown[], list?: KeyList) => KeyList;

/** If the writer's `list` argument is omitted, it uses a scratch list that the next such call overwrites. */
export function createSortKeyWriter({ name, parts }: SortOrder, isShared: boolean): SortKeyWriter {
  return evaluateCode(
    { scratchList: new KeyList(name), ...Object.fromEntries(parts.map(({ key }, i) => [`key${i}`, key])) },
    `return function writeSortKeys(records, list = (scratchList.clear(), scratchList)) {
      for (let i = 0; i < records.length; i++) {
        ${parts.map(({ isDescending }, partIndex) => `list.addPart(key${partIndex}(records[i]), ${isDescending});`).join(' ')}
        list.finishKey();
      }
      return list;
    }`,
    isShared,
  );
}
