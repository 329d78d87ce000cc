/**
 * Tumbling and sliding windows. Time is divided into panes at every window boundary. Each record is added to one pane,
 * and a window's panes are merged when it closes. Merging reorders records, so with order-sensitive aggregators each
 * window is a single pane, and panes overlap.
 */
import type { OperatorContext } from '../../plan/operator.ts';
import {
  type CompiledAggregation,
  compileAggregation,
  HashAggregationState,
  needsOrder,
  type PartialAggregateBatch,
  selectOwnedGroups,
} from '../aggregate/hash-aggregation-state.ts';
import { TABLE_MEMORY_FRACTION } from '../key-extractor.ts';
import { createTimeExtractor } from './event-time.ts';
import { WindowStateStore } from './window-state-store.ts';
import {
  type FixedWindow,
  type OpenWindows,
  rejectLateRecord,
  WINDOW_BOUNDS,
  type WindowAggregation,
} from './windows.ts';

interface PanePartialBatch extends PartialAggregateBatch {
  start: number;
  /** Only in snapshots: the `closedTime` of the task that wrote the snapshot. */
  closedTime?: number;
}

const cloneObjectStates = <P extends PartialAggregateBatch>(partials: P): P =>
  partials.boxes.some((states) => states.length > 0)
    ? { ...partials, boxes: structuredClone(partials.boxes) }
    : partials;

export class PaneWindows implements OpenWindows<PanePartialBatch> {
  closedTime = -Infinity;
  readonly isSlowToClose = false;
  private readonly compiled: CompiledAggregation;
  private readonly panes: WindowStateStore;
  private readonly extractTimes: (records: readonly unknown[]) => Float64Array;
  private readonly sharesPanes: boolean;
  /** State restored from tasks with an earlier `closedTime`, keyed by that time. Its due windows are not yet emitted. */
  private readonly laggingWindows = new Map<number, PaneWindows>();

  constructor(
    private readonly aggregation: WindowAggregation<FixedWindow>,
    private readonly context: OperatorContext,
  ) {
    const { window, timing } = aggregation;
    this.compiled = compileAggregation(aggregation, context, WINDOW_BOUNDS);
    this.panes = new WindowStateStore(this.compiled);
    this.extractTimes = createTimeExtractor(timing.getTime);
    this.sharesPanes = window.stepMs < window.sizeMs && !needsOrder(aggregation);
  }

  get retainedBytes(): number {
    return this.panes.retainedBytes;
  }

  isDue(time: number): boolean {
    return (
      this.laggingWindows.size > 0 ||
      time === Infinity ||
      this.getFirstOpenStart(time) > this.getFirstOpenStart(this.closedTime)
    );
  }

  add(records: readonly unknown[]): number {
    const { sizeMs, stepMs } = this.aggregation.window;
    const { unwrapRecord } = this.aggregation.timing;
    const times = this.extractTimes(records);
    const firstOpenStart = this.getFirstOpenStart(this.closedTime);
    const recordsByPane = new Map<number, unknown[]>();
    let paneRecords: unknown[] = [];
    let paneStart = 0;
    let paneEnd = 0;
    for (let i = 0; i < records.length; i++) {
      const record = unwrapRecord ? unwrapRecord(records[i] as never) : records[i];
      const time = times[i];
      if (!(time >= firstOpenStart)) {
        rejectLateRecord(this.context, record, time);
        continue;
      }
      if (time < paneStart || time >= paneEnd) {
        paneStart = this.getPaneStart(time);
        paneEnd = this.getPaneEnd(paneStart);
        // Overlapping panes require records in input order, so add the buffered records whenever the pane changes.
        if (!this.sharesPanes && stepMs < sizeMs) this.addToPanes(recordsByPane, firstOpenStart);
        paneRecords = recordsByPane.get(paneStart) ?? [];
        recordsByPane.set(paneStart, paneRecords);
      }
      paneRecords.push(record);
    }
    this.addToPanes(recordsByPane, firstOpenStart);
    return records.length;
  }

  merge(partials: PanePartialBatch): void {
    this.panes.updateWindow(partials.start, (pane) => pane.merge(partials));
  }

  spillIfOverBudget(): void {
    if (this.retainedBytes > this.context.memoryBytes * TABLE_MEMORY_FRACTION) this.panes.spill();
  }

  *drainPartials(time: number, partitionCount: number): Generator<[number, PanePartialBatch]> {
    const { starts } = this.panes;
    const { sizeMs } = this.aggregation.window;
    let drainedCount = 0;
    for (const start of starts) {
      if ((this.sharesPanes ? this.getPaneEnd(start) : start + sizeMs) > time) break;
      for (const [partition, partials] of this.panes.getUnspilledState(start)?.partitionByOwner(partitionCount) ?? [])
        yield [partition, { ...partials, start }];
      drainedCount++;
    }
    this.panes.dropOldestWindows(drainedCount);
  }

  *closeWindows(time: number): Generator<unknown[]> {
    for (const lagging of this.laggingWindows.values()) yield* lagging.closeAndDiscard(this.closedTime);
    this.laggingWindows.clear();
    const { sizeMs, stepMs } = this.aggregation.window;
    const { starts } = this.panes;
    let start = this.getFirstOpenStart(this.closedTime);
    let expiredPaneCount = 0;
    for (; ; start += stepMs) {
      while (starts[expiredPaneCount] < start) expiredPaneCount++;
      if (expiredPaneCount === starts.length) break;
      start = Math.max(
        start,
        this.sharesPanes ? this.getFirstOpenStart(starts[expiredPaneCount]) : starts[expiredPaneCount],
      );
      if (start + sizeMs > time) break;
      const window =
        (!this.sharesPanes && this.panes.getUnspilledState(start)) || (yield* this.mergePanes(start, expiredPaneCount));
      yield* window.finish(start, start + sizeMs);
    }
    this.panes.dropOldestWindows(expiredPaneCount);
    this.closedTime = time;
  }

  *snapshot(): Generator<PanePartialBatch> {
    const { panes, closedTime } = this;
    for (const start of panes.starts)
      for (const partials of panes.readPartials(start)) yield { ...partials, start, closedTime };
  }

  restore(partials: PanePartialBatch): void {
    const { closedTime = this.closedTime } = partials;
    const isLagging = this.getFirstOpenStart(closedTime) < this.getFirstOpenStart(this.closedTime);
    for (const ownedPartials of selectOwnedGroups(partials, this.compiled)) {
      if (isLagging) {
        const lagging = this.laggingWindows.getOrInsertComputed(
          closedTime,
          () => new PaneWindows(this.aggregation, this.context),
        );
        lagging.closedTime = closedTime;
        lagging.merge(cloneObjectStates(ownedPartials));
        lagging.spillIfOverBudget();
      }
      this.merge(ownedPartials);
    }
  }

  private *closeAndDiscard(time: number): Generator<unknown[]> {
    yield* this.closeWindows(time);
    this.panes.dropOldestWindows(Infinity);
  }

  private addToPanes(recordsByPane: Map<number, unknown[]>, firstOpenStart: number): void {
    const { stepMs } = this.aggregation.window;
    for (const [paneStart, paneRecords] of recordsByPane) {
      const firstStart = this.sharesPanes ? paneStart : Math.max(firstOpenStart, this.getFirstOpenStart(paneStart));
      for (let start = firstStart; start <= paneStart; start += stepMs)
        this.panes.updateWindow(start, (state) => state.add(paneRecords));
    }
    recordsByPane.clear();
  }

  /** Merges a window's panes, starting at `firstPaneIndex`. Yields empty batches so that other tasks can run. */
  private *mergePanes(start: number, firstPaneIndex: number): Generator<unknown[], HashAggregationState> {
    const { starts } = this.panes;
    const end = start + (this.sharesPanes ? this.aggregation.window.sizeMs : 1);
    const window = new HashAggregationState(this.compiled);
    for (let index = firstPaneIndex; starts[index] < end; index++) {
      for (const partials of this.panes.readPartials(starts[index])) {
        // Merging mutates object states, and later windows also read this pane.
        window.merge(this.sharesPanes ? cloneObjectStates(partials) : partials);
        window.spillIfOverBudget();
        yield [];
      }
    }
    return window;
  }

  /** Returns the start of the first window that ends after `time`. */
  private getFirstOpenStart(time: number): number {
    const { sizeMs, stepMs } = this.aggregation.window;
    return (Math.floor((time - sizeMs) / stepMs) + 1) * stepMs;
  }

  private getPaneStart(time: number): number {
    const { sizeMs, stepMs } = this.aggregation.window;
    return Math.max(Math.floor(time / stepMs) * stepMs, this.getFirstOpenStart(time) + sizeMs - stepMs);
  }

  private getPaneEnd(start: number): number {
    const { sizeMs, stepMs } = this.aggregation.window;
    return Math.min((Math.floor(start / stepMs) + 1) * stepMs, this.getFirstOpenStart(start) + sizeMs);
  }
}
