export interface ListNode<T> {
  previous: T | undefined;
  next: T | undefined;
}

/** An intrusive doubly linked list. Avoids the hashing and rehashing cost of a `Set` with frequent updates. */
export class LinkedList<T extends ListNode<T>> {
  private tail: T | undefined = undefined;

  get isEmpty(): boolean {
    return this.tail === undefined;
  }

  add(item: T): void {
    item.previous = this.tail;
    if (this.tail) this.tail.next = item;
    this.tail = item;
  }

  delete(item: T): void {
    const { previous, next } = item;
    if (previous) previous.next = next;
    if (next) next.previous = previous;
    else if (this.tail === item) this.tail = previous;
    item.previous = item.next = undefined;
  }

  toReversedArray(): T[] {
    const items: T[] = [];
    for (let item = this.tail; item; item = item.previous) items.push(item);
    return items;
  }
}
