/** Limits the concurrent fetches of one worker. Waiting clients are served in FIFO order. */
export class FetchSlots {
  private readonly waiters = new Set<() => void>();

  constructor(private freeCount: number) {}

  /** Acquires a slot, or returns false and calls `onAvailable` when a slot is released. */
  tryAcquire(onAvailable: () => void): boolean {
    if (this.freeCount === 0) {
      this.waiters.add(onAvailable);
      return false;
    }
    this.freeCount--;
    return true;
  }

  release(): void {
    this.freeCount++;
    for (const onAvailable of this.waiters) {
      if (this.freeCount === 0) return;
      this.waiters.delete(onAvailable);
      onAvailable();
    }
  }
}
