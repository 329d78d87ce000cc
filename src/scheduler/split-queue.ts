import type { Checkpoint, SplitClaim } from '../plan/checkpoint.ts';

/** Assigns each split of a source once, in ascending order, so the earliest unfinished split always has a task. */
export class SplitQueue {
  private nextSplit: number;
  private readonly done: Set<number>;
  private readonly partial: Map<number, SplitClaim>;

  constructor(
    private readonly splitCount: number,
    restored: Checkpoint['sources'][number] = { done: [], partial: [] },
    /** A single-task region claims every `stride`th split from `first`, so that each attempt reads the same splits. */
    private readonly assignment = { first: 0, stride: 1 },
  ) {
    this.nextSplit = assignment.first;
    this.done = new Set(restored.done);
    this.partial = new Map(restored.partial.map((claim) => [claim.split, claim]));
  }

  claimSplit(): SplitClaim | undefined {
    while (this.done.has(this.nextSplit)) this.nextSplit += this.assignment.stride;
    if (this.nextSplit >= this.splitCount) return undefined;
    const split = this.nextSplit;
    this.nextSplit += this.assignment.stride;
    return this.partial.get(split) ?? { split };
  }

  /** Returns the restored progress that a checkpoint must include: finished splits and unclaimed partial ones. */
  getRestoredProgress(claimed: ReadonlySet<number>): Checkpoint['sources'][number] {
    return { done: [...this.done], partial: [...this.partial.values()].filter(({ split }) => !claimed.has(split)) };
  }
}
