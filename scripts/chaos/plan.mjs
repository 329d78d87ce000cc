/** Plans a round's job and faults as a pure function of the seed and the round number. */
import { createRandom } from '../seeded.mjs';

export const LEASE_MS = 2000;
export const WORKERS = ['worker-1', 'worker-2', 'worker-3'];
const LEADER_OUTAGE_MS = 8000;
/** The approximate duration of a job. */
const FAULT_WINDOW_MS = 4200;

export function planRound(seed, number) {
  const { nextInt, pickOne } = createRandom(seed, number);
  const faults = Array.from({ length: pickOne([1, 1, 1, 2, 2, 3]) }, () => {
    const action = pickOne(['kill', 'kill', 'pause', 'pause', 'disconnect', 'partition']);
    const target = pickOne([...WORKERS, ...WORKERS, 'leader', 'leader', 'leader', 'leader', 'standby']);
    // Durations below, near and well above the worker lease. A leader also gets durations above the leader lease.
    const durationsMs = [0.3 * LEASE_MS, 0.9 * LEASE_MS, 2 * LEASE_MS];
    if (target === 'leader') durationsMs.push(LEADER_OUTAGE_MS, LEADER_OUTAGE_MS);
    return { action, target, atMs: nextInt(FAULT_WINDOW_MS), durationMs: pickOne(durationsMs) + nextInt(LEASE_MS / 4) };
  });
  return {
    number,
    job: ['shuffle', 'sort', 'limited'][number % 3],
    hasSpool: pickOne([true, false]),
    files: pickOne(['S3', 'a directory']),
    distribution: pickOne(['push', 'pull']),
    faults: faults.sort((a, b) => a.atMs - b.atMs),
  };
}

export const describeFault = ({ action, target, atMs, durationMs }) =>
  `${action} ${target} at ${atMs} for ${durationMs} ms`;
