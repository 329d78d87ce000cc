/** Accepts reordered and duplicated messages, and returns each exactly once in `sequence` order. */
export class ReorderBuffer<M extends { sequence: number }> {
  private readonly pending = new Map<number, M>();
  private nextSequence = 0;

  push(message: M): M[] {
    if (message.sequence >= this.nextSequence) this.pending.set(message.sequence, message);
    const deliverable: M[] = [];
    for (; this.pending.has(this.nextSequence); this.pending.delete(this.nextSequence++))
      deliverable.push(this.pending.get(this.nextSequence) as M);
    return deliverable;
  }
}
