/** Aggregation state keyed by window start. State that does not fit in memory is written to shared spill files. */
import { MB } from '../../base/settings/units.ts';
import { type SpillFile, SpillRun } from '../../page/spill.ts';
import {
  type CompiledAggregation,
  HashAggregationState,
  type PartialAggregateBatch,
} from '../aggregate/hash-aggregation-state.ts';

/** A file is deleted only after all of its windows have closed, so an unbounded stream must rotate files. */
const MAX_FILE_BYTES = 256 * MB;
/** The heap size of an empty window's state. */
const WINDOW_OVERHEAD_BYTES = 3000;

interface Generation {
  file: SpillFile;
  bytes: number;
  runCount: number;
}

interface WindowEntry {
  state: HashAggregationState | undefined;
  bytes: number;
  spilledRuns: { run: SpillRun<PartialAggregateBatch>; generation: Generation }[];
}

export class WindowStateStore {
  retainedBytes = 0;
  private readonly entries = new Map<number, WindowEntry>();
  private readonly inMemoryEntries = new Set<WindowEntry>();
  private windowStarts: number[] = [];
  private isSorted = true;
  private generation: Generation | undefined;

  constructor(private readonly compiled: CompiledAggregation) {}

  /** The window start times in ascending order. */
  get starts(): readonly number[] {
    if (!this.isSorted) this.windowStarts.sort((a, b) => a - b);
    this.isSorted = true;
    return this.windowStarts;
  }

  updateWindow(start: number, updateState: (state: HashAggregationState) => void): void {
    let entry = this.entries.get(start);
    if (!entry) {
      entry = { state: undefined, bytes: 0, spilledRuns: [] };
      this.entries.set(start, entry);
      this.isSorted &&= this.windowStarts.length === 0 || start > this.windowStarts[this.windowStarts.length - 1];
      this.windowStarts.push(start);
    }
    entry.state ??= new HashAggregationState(this.compiled);
    this.inMemoryEntries.add(entry);
    updateState(entry.state);
    this.setEntryBytes(entry, WINDOW_OVERHEAD_BYTES + entry.state.retainedBytes);
  }

  spill(): void {
    for (const entry of this.inMemoryEntries) {
      if (!this.generation || this.generation.runCount === 0 || this.generation.bytes > MAX_FILE_BYTES)
        this.generation = { file: this.compiled.context.createSpillFile(), bytes: 0, runCount: 0 };
      const { generation } = this;
      if (entry.spilledRuns.at(-1)?.generation !== generation) {
        entry.spilledRuns.push({ run: new SpillRun(generation.file), generation });
        generation.runCount++;
      }
      for (const partials of entry.state?.readPartials() ?? []) entry.spilledRuns.at(-1)?.run.write([partials]);
      generation.bytes += entry.bytes;
      this.releaseMemory(entry);
    }
  }

  /** Returns the window's state, or `undefined` if any part of it has been spilled. */
  getUnspilledState(start: number): HashAggregationState | undefined {
    const entry = this.entries.get(start);
    return entry?.spilledRuns.length === 0 ? entry.state : undefined;
  }

  /** Yields the window's partial aggregates, oldest first. */
  *readPartials(start: number): Generator<PartialAggregateBatch> {
    const { spilledRuns, state } = this.entries.get(start) as WindowEntry;
    for (const { run } of spilledRuns) for (const page of run.readPages()) yield* page.decodeRows();
    if (state) yield* state.readPartials();
  }

  dropOldestWindows(windowCount: number): void {
    for (const start of (this.starts as number[]).splice(0, windowCount)) {
      const entry = this.entries.get(start) as WindowEntry;
      this.entries.delete(start);
      this.releaseMemory(entry);
      for (const { generation } of entry.spilledRuns) if (--generation.runCount === 0) generation.file.close();
    }
  }

  private releaseMemory(entry: WindowEntry): void {
    entry.state = undefined;
    this.inMemoryEntries.delete(entry);
    this.setEntryBytes(entry, 0);
  }

  private setEntryBytes(entry: WindowEntry, bytes: number): void {
    // Round to integers so that floating-point errors do not accumulate in `retainedBytes`.
    this.retainedBytes += Math.ceil(bytes) - entry.bytes;
    entry.bytes = Math.ceil(bytes);
  }
}
