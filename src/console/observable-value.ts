/** Page-wide state. Setting the value re-renders the components that subscribe to it. */
import { useLayoutEffect, useState } from 'preact/hooks';

export class ObservableValue<T> {
  private readonly listeners = new Set<(value: T) => void>();

  constructor(public value: T) {}

  set(value: T): void {
    this.value = value;
    for (const listener of this.listeners) listener(value);
  }

  /** Returns a function that unsubscribes `listener`. */
  subscribe(listener: (value: T) => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }
}

export function useObservableValue<T>(observable: ObservableValue<T>): T {
  const [, forceRender] = useState(observable.value);
  useLayoutEffect(() => observable.subscribe(forceRender), [observable]);
  return observable.value;
}
