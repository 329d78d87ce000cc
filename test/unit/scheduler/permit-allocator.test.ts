import { expect, test } from 'vitest';
import { PermitAllocator } from '../../../src/scheduler/permit-allocator.ts';

// The simulation has a finite workload, so it cannot distinguish a starved thread from one that is served last.
test('a single permit rotates through all threads under constant demand', () => {
  const allocator = new PermitAllocator({
    perWorker: 1,
    global: 1,
    intervalMs: 0,
    keyLimit: Infinity,
    keyIntervalMs: 0,
  });
  const threads = [0, 1, 2].flatMap((worker) =>
    [0, 1].map((thread) => ({ worker, thread, nextSequence: 0, heldPermits: 0, grantCount: 0 })),
  );
  const sendDemand = (sender: (typeof threads)[number], returnedCount: number) =>
    allocator.receive(sender, {
      sequence: sender.nextSequence++,
      demand: 1,
      returnedCount,
      requests: [],
      starts: [],
      ends: [],
    });
  for (const thread of threads) sendDemand(thread, 0);
  for (let tick = 0; tick < threads.length; tick++) {
    for (let responses = allocator.flushMessages(); responses.length > 0; responses = allocator.flushMessages()) {
      for (const [slot, { grantedCount, target }] of responses) {
        const thread = threads[2 * slot.worker + slot.thread];
        thread.grantCount += grantedCount;
        const surplus = Math.max(0, thread.heldPermits + grantedCount - target);
        thread.heldPermits += grantedCount - surplus;
        if (surplus > 0) sendDemand(thread, surplus);
      }
    }
    allocator.handleTick(100 * tick);
  }
  expect(threads.map(({ grantCount }) => grantCount)).toEqual(threads.map(() => 1));
});

test('a new run attempt waits a full rate interval after the previous attempt', () => {
  const limits = { perWorker: Infinity, global: 1, intervalMs: 60_000, keyLimit: Infinity, keyIntervalMs: 5000 };
  const allocator = new PermitAllocator(limits, 1000);
  allocator.receive(
    { worker: 0, thread: 0 },
    {
      sequence: 0,
      demand: 1,
      returnedCount: 0,
      requests: [
        [0, null],
        [1, 'key'],
      ],
      starts: [],
      ends: [],
    },
  );
  const [[, { grants }]] = allocator.flushMessages();
  expect(grants[0][1]).toBeGreaterThanOrEqual(61_000);
  expect(grants[1][1]).toBeGreaterThanOrEqual(6000);
});
