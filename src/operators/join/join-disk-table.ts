/** An on-disk table for a join's right side, used when it exceeds memory and the left side is an unbounded stream. */

import { BATCH_RECORDS } from '../../base/adaptive-batch-sizer.ts';
import { estimateBytes } from '../../base/memory.ts';
import { MB } from '../../base/settings/units.ts';
import type { KeyList } from '../../page/key-list.ts';
import type { OperatorContext } from '../../plan/operator.ts';
import { KeyedRuns, type StateEntry, sortIndexesByHash } from '../state/keyed-state-runs.ts';

/** The fraction of operator memory for buffered rows. As objects, they use several times their size on the heap. */
const BUFFER_MEMORY_FRACTION = 1 / 8;
const MAX_OUTPUT_BYTES = 2 * MB;

export class JoinDiskTable {
  private readonly runs: KeyedRuns;
  private pendingEntries: StateEntry[] = [];
  private pendingBytes = 0;

  constructor(private readonly context: OperatorContext) {
    this.runs = new KeyedRuns(context);
  }

  add(records: unknown[], keys: KeyList): void {
    for (const [i, value] of records.entries()) {
      if (keys.isNull(i)) continue;
      const entry = { hash: keys.hashKey(i) >>> 0, key: keys.getKeyText(i), writtenAtMs: 0, value };
      this.pendingEntries.push(entry);
      this.pendingBytes += estimateBytes(entry);
    }
    if (this.pendingBytes > this.context.memoryBytes * BUFFER_MEMORY_FRACTION) this.flush();
  }

  /** Returns a match flag for each left record. If `emitsPairs` is true, also yields the pairs in bounded batches. */
  *probeRecords(leftRecords: unknown[], keys: KeyList, emitsPairs: boolean): Generator<unknown[], Uint8Array> {
    this.flush();
    const isMatched = new Uint8Array(leftRecords.length);
    const pairs: unknown[] = [];
    let outputBytes = 0;
    for (const [i, left] of leftRecords.entries()) {
      if (!this.runs.mayContain(keys, i)) continue;
      for (const { value } of this.runs.findEntries(keys, i)) {
        isMatched[i] = 1;
        if (!emitsPairs) break;
        outputBytes += estimateBytes(value);
        if (pairs.push([left, value]) < BATCH_RECORDS && outputBytes < MAX_OUTPUT_BYTES) continue;
        yield pairs.splice(0);
        outputBytes = 0;
      }
    }
    yield pairs;
    return isMatched;
  }

  private flush(): void {
    const { pendingEntries } = this;
    if (pendingEntries.length === 0) return;
    const sorted = Array.from(sortIndexesByHash(pendingEntries.map(({ hash }) => hash)), (i) => pendingEntries[i]);
    this.pendingEntries = [];
    this.pendingBytes = 0;
    this.runs.add(sorted, sorted.length);
  }
}
