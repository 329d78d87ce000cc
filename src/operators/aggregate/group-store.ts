/** A `GroupTable` that spills to hash partitions on request and merges each spilled partition separately. */
import type { OperatorContext } from '../../plan/operator.ts';
import { getSpillPartition, MAX_SPILL_LEVEL, SPILL_PARTITION_COUNT, TABLE_MEMORY_FRACTION } from '../key-extractor.ts';
import { SpillPartitions } from '../spill/spill-partitions.ts';
import type { AggregatorKernels } from './aggregator.ts';
import { GroupTable, MIN_REDUCTION_RATIO, type PartialAggregates, RETRY_ROW_FACTOR } from './group-table.ts';

export class GroupStore {
  table: GroupTable;
  /** The number of tables that skip combining. Hash lookups are wasted if keys rarely repeat between two spills. */
  private remainingBypassTables = 0;
  private spillPartitions: SpillPartitions<PartialAggregates> | undefined;

  constructor(
    private readonly kernels: AggregatorKernels,
    private readonly context: OperatorContext,
    private readonly level = 0,
    isCombining = true,
  ) {
    this.table = new GroupTable(kernels, isCombining);
  }

  spill(): void {
    // A single group's state must fit in memory for the final merge, so spilling it has no benefit.
    if (this.table.size <= 1 || this.level > MAX_SPILL_LEVEL) return;
    this.writeTable();
  }

  /** Yields all spilled and in-memory partial aggregates, oldest first for each key. */
  *readPartials(): Generator<PartialAggregates> {
    for (const run of this.spillPartitions?.runs ?? []) for (const page of run.readPages()) yield* page.decodeRows();
    for (const [, partials] of this.table.partitionGroups(1, () => 0)) yield partials;
  }

  /** Yields the final groups, one table at a time. Yields `undefined` between pages so that other tasks can run. */
  *finish(): Generator<GroupTable | undefined> {
    if (!this.spillPartitions) {
      yield this.table;
      return;
    }
    this.writeTable();
    for (const run of this.spillPartitions.runs) {
      const partitionStore = new GroupStore(this.kernels, this.context, this.level + 1);
      for (const page of run.readPages()) {
        for (const partials of page.decodeRows()) partitionStore.table.merge(partials);
        if (
          partitionStore.table.size > SPILL_PARTITION_COUNT &&
          partitionStore.table.retainedBytes > this.context.memoryBytes * TABLE_MEMORY_FRACTION
        )
          partitionStore.spill();
        yield;
      }
      yield* partitionStore.finish();
    }
    this.spillPartitions.close();
  }

  private writeTable(): void {
    this.spillPartitions ??= new SpillPartitions(this.context, this.level);
    const partitionedBatches = this.table.partitionGroups(SPILL_PARTITION_COUNT, (keys, id) =>
      getSpillPartition(keys, id, this.level),
    );
    const { runs } = this.spillPartitions;
    for (const [partition, partials] of partitionedBatches) runs[partition].write([partials]);
    const { inputRowCount, size, isCombining } = this.table;
    if (isCombining && inputRowCount < size * MIN_REDUCTION_RATIO) this.remainingBypassTables = RETRY_ROW_FACTOR;
    this.table = new GroupTable(this.kernels, this.remainingBypassTables-- <= 0);
  }
}
