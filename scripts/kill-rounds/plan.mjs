/** Plans a round's job and kills. Kills are timed from progress events, so they occur mid-run on slow machines too. */
import { createRandom } from '../seeded.mjs';

export const CHECKPOINT_INTERVAL_MS = 80;

export function planRound(seed, number) {
  const { nextInt, pickOne } = createRandom(seed, number);
  const pickClusterSize = () => ({ workers: pickOne([1, 1, 2, 2, 3]), threads: pickOne([1, 1, 2]) });
  return {
    pipeline: ['windows', 'scanBy', 'distinct'][number % 3],
    source: ['files', 'http'][number % 2],
    output: pickOne(['out', 'out', 'out.ndjson']),
    size: pickClusterSize(),
    kills: Array.from({ length: pickOne([2, 3, 3, 4]) }, () => ({
      target: pickOne(['command', 'worker']),
      // Recovery begins once a worker has loaded the job.
      after: pickOne(['commit', 'commit', 'load']),
      delayMs: nextInt(2 * CHECKPOINT_INTERVAL_MS),
      workerIndex: nextInt(6),
      size: pickClusterSize(),
    })),
  };
}

export function describeRound({ pipeline, source, output, kills }, deliveredKills) {
  const describeKill = (kill) =>
    `${kill.target} ${kill.delayMs} ms after a ${kill.after}${deliveredKills.includes(kill) ? '' : ' (not delivered)'}`;
  return `${pipeline} from ${source} to ${output}. Kills: ${kills.map(describeKill).join(', ')}.`;
}
