import { setLongTimeout } from './timer.ts';

/** Time source and timers. Simulations inject a virtual clock. */
export interface Clock {
  getTimeMs(): number;
  /** Returns a cancel function. A `delayMs` of 0 fires on the next event loop iteration. May fire slightly early. */
  setTimer(delayMs: number, callback: () => void): () => void;
}

/** Offset from `performance.now()` to the system's monotonic clock, which all threads and processes share. */
const originMs = -performance.now() + Number(process.hrtime.bigint()) / 1e6;

export const systemClock: Clock = {
  getTimeMs: () => originMs + performance.now(),
  setTimer(delayMs, callback) {
    if (delayMs >= 1) return setLongTimeout(Math.floor(delayMs), callback);
    const immediate = setImmediate(callback);
    return () => clearImmediate(immediate);
  },
};
