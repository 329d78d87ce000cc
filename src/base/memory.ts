/** How `worker.memory` is divided between heaps, exchange buffers and operator state. */
import { availableParallelism, totalmem } from 'node:os';
import { getHeapStatistics } from 'node:v8';
import type { Settings } from './settings/settings.ts';
import { MB } from './settings/units.ts';

const MIN_THREAD_BYTES = 128 * MB;
const BUFFER_MEMORY_RATIO = 0.2;
const STATE_MEMORY_RATIO = 0.4;

export interface WorkerBudget {
  threadCount: number;
  memoryBytes: number;
  /** The maximum heap size per thread. */
  heapBytes: number;
  /** The total for the worker's output buffers and exchange clients. */
  bufferBytes: number;
  /** The total for the worker's operator state. Operators spill above this limit. */
  stateBytes: number;
}

/** A worker's default thread count and memory, which a run's settings may override, and their upper limits. */
export interface Capacity {
  threads: number;
  memoryBytes: number;
  maxThreads?: number;
  maxMemoryBytes?: number;
}

/** Returns the capacity per worker when `workerCount` workers share this host. */
export function getDefaultCapacity(workerCount: number): Capacity {
  const machineBytes = Math.min(totalmem(), process.constrainedMemory() || Infinity);
  return {
    threads: Math.max(1, Math.floor(availableParallelism() / workerCount)),
    memoryBytes: machineBytes / 2 / workerCount,
  };
}

export function computeWorkerBudget(settings: Settings, hosts: Capacity[], isInThread: boolean): WorkerBudget {
  const getMinCapacity = (name: keyof Capacity) => Math.min(...hosts.map((host) => host[name] ?? Infinity));
  const memoryBytes = Math.min(
    settings['worker.memory'] ?? getMinCapacity('memoryBytes'),
    getMinCapacity('maxMemoryBytes'),
  );
  const requestedThreadCount = Math.min(
    settings['worker.threads'] ?? getMinCapacity('threads'),
    getMinCapacity('maxThreads'),
  );
  const threadCount = isInThread
    ? 1
    : Math.max(1, Math.min(requestedThreadCount, Math.floor(memoryBytes / MIN_THREAD_BYTES)));
  // An in-thread run cannot resize the heap, so the process's heap limit applies.
  const usableBytes = isInThread ? Math.min(memoryBytes, getHeapStatistics().heap_size_limit) : memoryBytes;
  return {
    threadCount,
    memoryBytes,
    heapBytes: Math.floor(Math.max(MIN_THREAD_BYTES, memoryBytes / threadCount)),
    bufferBytes: Math.floor(memoryBytes * BUFFER_MEMORY_RATIO),
    stateBytes: Math.floor(usableBytes * STATE_MEMORY_RATIO),
  };
}

const SAMPLED_ITEMS = 6;
const MAX_DEPTH = 4;

/** Estimates the heap size of `value`. Large collections are sampled, so the cost is independent of their length. */
export function estimateBytes(value: unknown, depth = 0): number {
  if (typeof value === 'string') return 24 + value.length;
  if (typeof value !== 'object' || value === null) return 12;
  if (ArrayBuffer.isView(value) || value instanceof ArrayBuffer) return 96 + value.byteLength;
  if (depth > MAX_DEPTH) return 64;
  if (value instanceof Map || value instanceof Set) {
    const [first] = value;
    return 200 + value.size * (32 + estimateBytes(first, depth + 1));
  }
  const items = Array.isArray(value) ? value : Object.values(value);
  const sampleCount = Math.min(items.length, items === value ? SAMPLED_ITEMS : 8 * SAMPLED_ITEMS);
  let sampledBytes = 0;
  for (let i = 0; i < sampleCount; i++)
    sampledBytes += estimateBytes(items[Math.floor((i * items.length) / sampleCount)], depth + 1);
  return 32 + (sampleCount && Math.ceil((sampledBytes * items.length) / sampleCount));
}

type NumberArray = Int32Array | Float64Array | Uint8Array;

/** Returns `array` if it has at least `length` elements, otherwise a copy of at least twice the size. */
export function ensureCapacity<A extends NumberArray>(array: A, length: number): A {
  if (length <= array.length) return array;
  const grown = new (array.constructor as new (length: number) => A)(Math.max(length, array.length * 2));
  grown.set(array);
  return grown;
}

const prefetchResult = new Float64Array(1);

/** Stores the `sum` of CPU cache prefetch loads, so that the compiler does not eliminate them as dead code. */
export function consumePrefetchResult(sum: number): void {
  prefetchResult[0] = sum;
}
