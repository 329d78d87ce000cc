/** Black-box leak check: an idle allocator must grant every concurrency, key and rate permit to new threads. */
import { strictEqual } from 'node:assert';
import type { LimiterMessage } from '../../../src/plan/limits.ts';
import type { PermitAllocator } from '../../../src/scheduler/permit-allocator.ts';
import type { Scenario } from './scenario.ts';

const EMPTY_MESSAGE: LimiterMessage = { sequence: 0, demand: 0, returnedCount: 0, requests: [], starts: [], ends: [] };
/** A finite substitute for an infinite limit. */
const UNLIMITED_REQUEST_COUNT = 3;

export function assertNothingLeaked(allocator: PermitAllocator, { policy, workerCount, keys }: Scenario): void {
  const flushResponses = () => allocator.flushMessages().map(([, message]) => message);
  for (let i = 0; i < policy.global; i++)
    allocator.receive({ worker: workerCount + i, thread: 0 }, { ...EMPTY_MESSAGE, demand: 1 });
  const granted = flushResponses().reduce((sum, message) => sum + message.grantedCount, 0);
  strictEqual(granted, policy.global, `Only ${granted} of ${policy.global} permits are free.`);

  const slot = { worker: workerCount, thread: 1 };
  let sequence = 0;
  const requests = [...keys, null]
    .flatMap((key) =>
      new Array(key === null ? UNLIMITED_REQUEST_COUNT : Math.min(UNLIMITED_REQUEST_COUNT, policy.keyLimit)).fill(key),
    )
    .map((key, requestId): LimiterMessage['requests'][number] => [requestId, key]);
  allocator.receive(slot, { ...EMPTY_MESSAGE, sequence: sequence++, requests });
  let admittedCount = 0;
  for (let responses = flushResponses(); responses.length > 0; responses = flushResponses()) {
    const starts = responses
      .flatMap(({ grants }) => grants)
      .map(([requestId]): [number, number, number] => [requestId, 0, 1]);
    admittedCount += starts.length;
    allocator.receive(slot, { ...EMPTY_MESSAGE, sequence: sequence++, starts });
  }
  strictEqual(
    admittedCount,
    requests.length,
    `Only ${admittedCount} of ${requests.length} key and rate permits are free.`,
  );
}
