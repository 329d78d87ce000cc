/** A FIFO queue with amortized O(1) `shift`. `Array.prototype.shift` is O(n) on large arrays. */
export class Queue<T> {
  private items: (T | undefined)[] = [];
  private head = 0;

  get length(): number {
    return this.items.length - this.head;
  }

  push(item: T): void {
    this.items.push(item);
  }

  at(index: number): T | undefined {
    return this.items[this.head + index];
  }

  /** Removes and returns the first item that matches `predicate`, in O(n) time. */
  remove(predicate: (item: T) => boolean): T | undefined {
    const index = this.items.findIndex((item, i) => i >= this.head && predicate(item as T));
    return index < 0 ? undefined : this.items.splice(index, 1)[0];
  }

  shift(): T | undefined {
    if (this.length === 0) return undefined;
    const item = this.items[this.head];
    this.items[this.head++] = undefined;
    if (this.head >= 64 && this.head * 2 >= this.items.length) {
      this.items = this.items.slice(this.head);
      this.head = 0;
    }
    return item;
  }
}
