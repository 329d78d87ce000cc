import { systemClock } from '../base/async/clock.ts';
import type { CallLimiter, PermitLimits } from '../plan/limits.ts';
import { LocalLimiter } from './local-limiter.ts';
import { PermitAllocator } from './permit-allocator.ts';

const ONLY_SLOT = { worker: 0, thread: 0 };
const MESSAGES_PER_TICK = 1024;

/** Creates a limiter with a private allocator, for a plain Observable. Calls start synchronously, as in RxJS. */
export function createStandaloneLimiter(limits: PermitLimits): CallLimiter {
  const allocator = new PermitAllocator(limits);
  const limiter: LocalLimiter = new LocalLimiter(limits, { clock: systemClock, isStandalone: true }, (message) => {
    allocator.receive(ONLY_SLOT, message);
    if (message.sequence % MESSAGES_PER_TICK === 0) allocator.handleTick(systemClock.getTimeMs());
    for (const [, response] of allocator.flushMessages()) limiter.receive(response);
  });
  return limiter;
}
