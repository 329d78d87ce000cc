/** Per-thread resources that are opened once and shared by calls. They close when the thread's last run ends. */

interface ResourceRegistry {
  runs: number;
  closers: (() => Promise<void>)[];
}

/** The registry is stored on `globalThis`, so that all copies of the package share it. */
const REGISTRY_KEY = Symbol.for('millrace.resources');
const registry: ResourceRegistry = Reflect.get(globalThis, REGISTRY_KEY) ?? { runs: 0, closers: [] };
Reflect.set(globalThis, REGISTRY_KEY, registry);

/** Returns a getter that calls `open` once per thread. If `open` fails, the next call retries it. */
export function resource<T>(open: () => T, close?: (value: Awaited<T>) => unknown): () => T {
  let cachedEntry: { value: T } | undefined;
  return () => {
    if (cachedEntry) return cachedEntry.value;
    const entry = { value: open() };
    const clearCache = () => {
      if (cachedEntry === entry) cachedEntry = undefined;
    };
    const openResult = Promise.resolve(entry.value).then((value) => ({ value }), clearCache);
    cachedEntry = entry;
    registry.closers.push(async () => {
      clearCache();
      const result = await openResult;
      if (result) await close?.(result.value);
    });
    return entry.value;
  };
}

/** Returns a release function. The last release closes all resources in reverse order, even if a `close` throws. */
export function acquireResourceScope(): () => Promise<void> {
  registry.runs++;
  return async () => {
    if (--registry.runs > 0) return;
    const errors: unknown[] = [];
    for (const close of registry.closers.splice(0).reverse()) await close().catch((error) => errors.push(error));
    if (errors.length > 0) throw errors[0];
  };
}
