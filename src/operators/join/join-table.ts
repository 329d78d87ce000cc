/** An in-memory hash table of a join's right side, or of one partition of it. */

import { BATCH_RECORDS } from '../../base/adaptive-batch-sizer.ts';
import { ensureCapacity } from '../../base/memory.ts';
import { MB } from '../../base/settings/units.ts';
import type { KeyList } from '../../page/key-list.ts';
import { ABSENT, KeyTable } from '../../page/key-table.ts';
import type { Page } from '../../page/page.ts';
import { createRowStore, type RowStore } from '../spill/row-store.ts';

/** A link consists of a row ref and the 1-based index of the next link with the same key. */
const LINK_WORDS = 2;

interface MatchCursor {
  index: number;
  link: number;
}

/** Replaces each element of `rightRecords` with its `[left, right]` pair. */
function pairInPlace(leftRecords: readonly unknown[], leftIndexes: Int32Array, rightRecords: unknown[]): unknown[] {
  for (let i = 0; i < rightRecords.length; i++) rightRecords[i] = [leftRecords[leftIndexes[i]], rightRecords[i]];
  return rightRecords;
}

export class JoinTable {
  private readonly rows: RowStore;
  private rowCount = 0;
  private readonly table = new KeyTable();
  /** The ref of each key's first row, indexed by key id. If keys are unique, a match reads only this array. */
  private firstRefs: Int32Array = new Int32Array(0);
  /** The 1-based index of the first link to each key's additional rows, or 0 if there are none. */
  private chainHeads: Int32Array = new Int32Array(0);
  private chainLinks: Int32Array = new Int32Array(0);
  private linkCount = 0;
  private matchedKeys: Uint8Array = new Uint8Array(0);
  private refs: Int32Array = new Int32Array(0);

  constructor(storesObjects: boolean) {
    this.rows = createRowStore(storesObjects);
  }

  get retainedBytes(): number {
    // The arrays double when they grow.
    return (
      this.rows.retainedBytes +
      1.5 * (this.table.retainedBytes + 2 * this.firstRefs.byteLength + this.chainLinks.byteLength)
    );
  }

  add(records: unknown[], keys: KeyList, page?: Page): void {
    let keyCount = this.table.size;
    const ids = this.table.internKeys(keys);
    this.refs = ensureCapacity(this.refs, records.length);
    this.rows.add(records, page, this.refs, 0);
    this.rowCount += records.length;
    this.firstRefs = ensureCapacity(this.firstRefs, this.table.size);
    this.chainHeads = ensureCapacity(this.chainHeads, this.table.size);
    this.chainLinks = ensureCapacity(this.chainLinks, LINK_WORDS * (this.rowCount - this.table.size));
    const { firstRefs, chainHeads, chainLinks, refs } = this;
    for (let i = 0; i < records.length; i++) {
      const id = ids[i];
      if (id === keyCount) {
        keyCount++;
        firstRefs[id] = refs[i];
      } else {
        chainLinks[LINK_WORDS * this.linkCount] = refs[i];
        chainLinks[LINK_WORDS * this.linkCount + 1] = chainHeads[id];
        chainHeads[id] = ++this.linkCount;
      }
    }
  }

  /** Returns the id of each key, or `ABSENT`. A null key never matches. */
  matchKeys(keys: KeyList, tracksMatches: boolean): Int32Array {
    const ids = this.table.findIds(keys).subarray(0, keys.count);
    for (let i = 0; i < ids.length; i++) if (keys.isNull(i)) ids[i] = ABSENT;
    if (tracksMatches) {
      this.matchedKeys = ensureCapacity(this.matchedKeys, this.table.size);
      for (const id of ids) if (id !== ABSENT) this.matchedKeys[id] = 1;
    }
    return ids;
  }

  /** Yields `[left, right]` for every match. The batch size is bounded regardless of the number of rows per key. */
  *generatePairs(leftRecords: readonly unknown[], ids: Int32Array): Generator<unknown[]> {
    const cursor = { index: 0, link: 0 };
    while (cursor.index < ids.length) yield this.buildPairBatch(leftRecords, ids, cursor);
  }

  /** Yields `[undefined, right]` for every row whose key is not marked in `matchedKeys`. */
  *generateUnmatchedPairs(): Generator<unknown[]> {
    for (let from = 0; from < this.table.size; from += BATCH_RECORDS) {
      const ids = new Int32Array(Math.min(BATCH_RECORDS, this.table.size - from));
      yield* this.generatePairs(
        [],
        ids.map((_, i) => (this.matchedKeys[from + i] ? ABSENT : from + i)),
      );
    }
  }

  private buildPairBatch(leftRecords: readonly unknown[], ids: Int32Array, cursor: MatchCursor): unknown[] {
    const maxPairs = Math.max(
      1,
      Math.min(BATCH_RECORDS, ids.length * 8, Math.floor((2 * MB * this.rowCount) / (this.rows.retainedBytes + 1))),
    );
    this.refs = ensureCapacity(this.refs, 2 * maxPairs);
    const matchCount = this.listMatches(ids, cursor, maxPairs);
    return pairInPlace(leftRecords, this.refs.subarray(maxPairs), this.rows.gatherRecords(this.refs, matchCount));
  }

  /** Writes up to `maxPairs` refs to `refs`, and their left record indexes from offset `maxPairs`. Returns the count. */
  private listMatches(ids: Int32Array, cursor: MatchCursor, maxPairs: number): number {
    const { firstRefs, chainHeads, chainLinks, refs } = this;
    const isUnique = this.linkCount === 0;
    let { index, link } = cursor;
    let matchCount = 0;
    while (index < ids.length && matchCount < maxPairs) {
      const id = ids[index];
      if (id !== ABSENT) {
        refs[maxPairs + matchCount] = index;
        refs[matchCount++] = link === 0 ? firstRefs[id] : chainLinks[LINK_WORDS * (link - 1)];
        if (!isUnique) link = link === 0 ? chainHeads[id] : chainLinks[LINK_WORDS * (link - 1) + 1];
      }
      if (link === 0) index++;
    }
    cursor.index = index;
    cursor.link = link;
    return matchCount;
  }
}
