/** Notifies listeners of changes to a run. */
import { createDeferred } from '../../base/async/deferred.ts';

export class Watchers {
  private readonly listenersByRunId = new Map<string, Set<() => void>>();

  constructor(private readonly sessionSignal: AbortSignal) {}

  countWatchers(id: string): number {
    return this.listenersByRunId.get(id)?.size ?? 0;
  }

  notifyWatchers(id: string): void {
    for (const listener of this.listenersByRunId.get(id) ?? []) listener();
  }

  /** Yields immediately, then after each `notifyWatchers(id)`, coalescing calls. Throws if either signal aborts. */
  async *watchChanges(id: string, signal: AbortSignal): AsyncGenerator<void> {
    const signals = [this.sessionSignal, signal];
    const listeners = this.listenersByRunId.getOrInsert(id, new Set());
    let nextChange = createDeferred();
    const onChange = () => nextChange.resolve();
    listeners.add(onChange);
    for (const abortSignal of signals) abortSignal.addEventListener('abort', onChange);
    try {
      for (; ; nextChange = createDeferred()) {
        for (const abortSignal of signals) abortSignal.throwIfAborted();
        yield;
        await nextChange.promise;
      }
    } finally {
      for (const abortSignal of signals) abortSignal.removeEventListener('abort', onChange);
      listeners.delete(onChange);
      if (listeners.size === 0) this.listenersByRunId.delete(id);
    }
  }
}
