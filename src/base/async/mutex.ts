/** Runs async operations one at a time, in FIFO order. */
export class Mutex {
  /** The number of queued operations, plus the running one. */
  pendingCount = 0;
  private tail: Promise<unknown> = Promise.resolve();

  runExclusive<T>(operation: () => Promise<T>): Promise<T> {
    this.pendingCount++;
    const result = this.tail.then(operation).finally(() => this.pendingCount--);
    this.tail = result.catch(() => {});
    return result;
  }
}
