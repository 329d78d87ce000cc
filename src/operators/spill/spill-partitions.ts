import { ensureCapacity } from '../../base/memory.ts';
import { MB } from '../../base/settings/units.ts';
import type { KeyList } from '../../page/key-list.ts';
import type { Page } from '../../page/page.ts';
import { type SpillFile, SpillRun } from '../../page/spill.ts';
import type { OperatorContext } from '../../plan/operator.ts';
import { getSpillPartition, SPILL_PARTITION_COUNT } from '../key-extractor.ts';
import { PackedRowStore } from './row-store.ts';

/** Large enough for one page per partition, and small enough for the CPU cache. */
const MAX_BUFFERED_BYTES = 2 * MB;

/** Hash-partitioned records on disk. Each partition preserves record order and can be processed independently. */
export class SpillPartitions<T = unknown> {
  private readonly partitions: { run: SpillRun<T>; pendingRefs: number[] }[];
  private readonly file: SpillFile;
  /** Buffers records as bytes. Objects would be promoted to the old generation, and GC time would dominate. */
  private readonly rows = new PackedRowStore();
  private refs: Int32Array = new Int32Array(0);

  constructor(
    context: OperatorContext,
    private readonly level: number,
  ) {
    this.file = context.createSpillFile();
    this.partitions = Array.from({ length: SPILL_PARTITION_COUNT }, () => ({
      run: new SpillRun<T>(this.file),
      pendingRefs: [],
    }));
  }

  /** One run per partition, containing all records added so far. */
  get runs(): SpillRun<T>[] {
    this.flush();
    return this.partitions.map(({ run }) => run);
  }

  /** If `selectionMask` is provided, adds only the records whose mask element is nonzero. */
  add({ records, page }: { records: readonly T[]; page?: Page }, keys: KeyList, selectionMask?: Uint8Array): void {
    this.refs = ensureCapacity(this.refs, records.length);
    this.rows.add(records, page, this.refs, 0);
    for (let i = 0; i < records.length; i++) {
      if (selectionMask?.[i] !== 0)
        this.partitions[getSpillPartition(keys, i, this.level)].pendingRefs.push(this.refs[i]);
    }
    if (this.rows.retainedBytes > MAX_BUFFERED_BYTES) this.flush();
  }

  close(): void {
    this.file.close();
  }

  private flush(): void {
    for (const { run, pendingRefs } of this.partitions)
      if (pendingRefs.length > 0) run.append(this.rows.encode(new Int32Array(pendingRefs.splice(0))));
    this.rows.clear();
  }
}
