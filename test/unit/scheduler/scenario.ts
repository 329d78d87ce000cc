/** The parameters of one simulation, generated from its seed. */
import { resolveSettings, type Settings, type SettingValues } from '../../../src/base/settings/settings.ts';
import type { CallPolicy } from '../../../src/plan/limits.ts';
import { SeededRandom } from './virtual-clock.ts';

/** A subtask's record, which configures the mock runner's behaviour. */
export interface SubtaskSpec {
  key: string | undefined;
  durationMs: number;
  /** The number of initial attempts that fail. */
  failureCount: number;
  /** Whether the subtask kills its worker or ignores its timeout. */
  fault: 'crash' | 'unresponsive' | undefined;
  children: SubtaskSpec[];
}

export interface Scenario {
  seed: number;
  workerCount: number;
  threadCount: number;
  policy: CallPolicy;
  settings: Settings;
  keys: string[];
  subtaskSpecs: SubtaskSpec[];
  /** Workers that are killed or partitioned, at random times before fault injection stops. */
  workerFailureCount: number;
  faultsEndAtMs: number;
}

export const DISTRIBUTIONS = {
  'round-robin': { 'task.policy': 'round-robin' },
  'worker-load': { 'task.policy': 'worker-load' },
  pull: { 'task.distribution': 'pull' },
} satisfies Record<string, SettingValues>;

function generateSubtaskSpecs(
  random: SeededRandom,
  keys: string[],
  options: { count: number; maxDurationMs: number; faultRate: number },
): SubtaskSpec[] {
  const generateSpec = (depth: number): SubtaskSpec => ({
    key: random.pickElement(keys),
    durationMs: random.nextFloat(options.maxDurationMs),
    failureCount: random.nextBoolean(0.15) ? random.pickElement([1, 1, 2, 3]) : 0,
    fault: random.nextBoolean(options.faultRate) ? random.pickElement(['crash', 'unresponsive'] as const) : undefined,
    children:
      depth < 3 && random.nextBoolean(0.15)
        ? Array.from({ length: random.pickElement([1, 2, 4]) }, () => generateSpec(depth + 1))
        : [],
  });
  return Array.from({ length: options.count }, () => generateSpec(0));
}

const createKeys = (count: number) => Array.from({ length: count }, (_, i) => `k${i}`);
const BASE_POLICY = { name: 'subtasks', timeoutMs: 200, rejectsFailures: true };

export function createSmallScenario(seed: number): Scenario {
  const random = new SeededRandom(seed);
  const keys = createKeys(random.pickElement([0, 0, 1, 3, 20]));
  const keyIntervalMs = keys.length > 0 ? random.pickElement([0, 0, 2, 15]) : 0;
  const pullSize = random.pickElement([1, 5]);
  return {
    seed,
    workerCount: random.pickElement([1, 2, 3, 8]),
    threadCount: random.pickElement([1, 2, 4]),
    keys,
    policy: {
      ...BASE_POLICY,
      perWorker: random.pickElement([1, 2, 5, Infinity]),
      global: random.pickElement([1, 3, 7, 20, 100]),
      intervalMs: random.pickElement([0, 0, 0, 0.5, 3, 10]),
      keyLimit: keys.length > 0 ? random.pickElement(keyIntervalMs > 0 ? [2, Infinity] : [1, 3]) : Infinity,
      keyIntervalMs,
      retries: random.pickElement([0, 1, 3]),
      retryDelayMs: random.pickElement([0, 5, 150]),
    },
    settings: resolveSettings({
      set: {
        ...Object.values(DISTRIBUTIONS)[seed % 3],
        'task.pull-size': pullSize,
        'task.queue-capacity': 2 * pullSize,
        'task.failover': random.nextBoolean(0.85),
      },
    }),
    subtaskSpecs: generateSubtaskSpecs(random, keys, {
      count: 200,
      maxDurationMs: random.pickElement([1, 20, 100]),
      faultRate: random.pickElement([0, 0, 0.01]),
    }),
    workerFailureCount: random.pickElement([0, 2, 5, 10]),
    faultsEndAtMs: random.pickElement([200, 600, 2000]),
  };
}

/** The default limits plus a per-key limit, with one worker in fifty lost. */
export function createLargeScenario(workerCount: number, distribution: keyof typeof DISTRIBUTIONS): Scenario {
  const keys = createKeys(2 * workerCount);
  return {
    seed: 1,
    workerCount,
    threadCount: 2,
    keys,
    policy: {
      ...BASE_POLICY,
      perWorker: 5,
      global: workerCount,
      intervalMs: 0,
      keyLimit: 2,
      keyIntervalMs: 0,
      retries: 2,
      retryDelayMs: 5,
    },
    settings: resolveSettings({ set: DISTRIBUTIONS[distribution] }),
    subtaskSpecs: generateSubtaskSpecs(new SeededRandom(1), keys, {
      count: 10 * workerCount,
      maxDurationMs: 100,
      faultRate: 0,
    }),
    workerFailureCount: Math.ceil(workerCount / 50),
    faultsEndAtMs: 500,
  };
}
