import { getHeapSpaceStatistics, getHeapStatistics } from 'node:v8';
import { resourceLimits } from 'node:worker_threads';
import { MB } from './settings/units.ts';

/** V8 runs GC before usage is halfway from the live size to the limit, so above this ratio most of the heap is live. */
const FULL_HEAP_RATIO = 0.75;
/** If the heap grew by less than this fraction of the limit, the guarded code is not the cause. */
const MIN_GROWTH_RATIO = 0.25;
/**
 * The young generation is mostly garbage, so it counts only up to this ratio. Below a limit of 96MB, promoting one live
 * semi-space of 32MB can exhaust the heap before the guard fires. An executor's limit is at least 128MB.
 */
const MAX_YOUNG_RATIO = 0.125;
/** Upper bound of the young generation's fraction of the heap under V8's default sizing. */
const DEFAULT_YOUNG_RATIO = 0.125;
const MAX_DEFAULT_YOUNG_BYTES = 96 * MB;
const OLD_SPACE_FLAG = /--max[-_]old[-_]space[-_]size=(\d+)/g;
const PERCENTAGE_FLAG = /--max[-_]old[-_]space[-_]size[-_]percentage/;

/** Returns the heap size at which this thread runs out of memory: `heap_size_limit` minus the young generation. */
export function getOldGenerationLimitBytes(): number {
  const heapBytes = getHeapStatistics().heap_size_limit;
  // The flag overrides `resourceLimits` but is not reflected there. Its last occurrence takes precedence.
  const flags = [process.env.NODE_OPTIONS, ...process.execArgv].join(' ');
  const flagMb = Number([...flags.matchAll(OLD_SPACE_FLAG)].at(-1)?.[1]);
  const candidatesMb = PERCENTAGE_FLAG.test(flags) ? [] : [flagMb, resourceLimits.maxOldGenerationSizeMb];
  const limitMb = candidatesMb.find((mb) => mb && mb * MB < heapBytes);
  // The main thread has no `resourceLimits`, and a percentage overrides both candidates.
  return limitMb ? limitMb * MB : heapBytes - Math.min(MAX_DEFAULT_YOUNG_BYTES, heapBytes * DEFAULT_YOUNG_RATIO);
}

const getYoungUsedBytes = (): number =>
  getHeapSpaceStatistics().reduce(
    (sum, space) => sum + (space.space_name.startsWith('new_') ? space.space_used_size : 0),
    0,
  );

let cachedLimitBytes: number | undefined;

/** Returns a predicate that detects near heap exhaustion, so that non-spillable code can be reported before a crash. */
export function createHeapGuard(): () => boolean {
  cachedLimitBytes ??= getOldGenerationLimitBytes();
  const limitBytes = cachedLimitBytes;
  const startBytes = getHeapStatistics().used_heap_size;
  const thresholdBytes = Math.max(limitBytes * FULL_HEAP_RATIO, startBytes + limitBytes * MIN_GROWTH_RATIO);
  return () => {
    const usedBytes = getHeapStatistics().used_heap_size;
    if (usedBytes <= thresholdBytes) return false;
    return usedBytes - Math.max(0, getYoungUsedBytes() - limitBytes * MAX_YOUNG_RATIO) > thresholdBytes;
  };
}
