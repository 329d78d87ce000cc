import { expect, test } from 'vitest';
import { createLargeScenario, createSmallScenario, DISTRIBUTIONS } from './scenario.ts';
import { runSimulation } from './simulation.ts';

const SEED_COUNT = Number(process.env.SIMULATION_SEEDS ?? 200);

function simulateSeed(seed: number) {
  try {
    return runSimulation(createSmallScenario(seed));
  } catch (cause) {
    throw new Error(`Seed ${seed}: ${(cause as Error).message}`, { cause });
  }
}

test(`${SEED_COUNT} seeds respect every limit, finish each subtask once and leak nothing`, {
  timeout: SEED_COUNT * 600,
}, () => {
  const runs = Array.from({ length: SEED_COUNT }, (_, seed) => simulateSeed(seed));
  // Check coverage: a simulation that reaches no limit and injects no fault would pass vacuously.
  for (const limit of ['perWorker', 'global', 'keyLimit', 'intervalMs', 'keyIntervalMs'] as const)
    expect(runs.filter(({ reachedLimits }) => reachedLimits.includes(limit)).length, limit).toBeGreaterThan(
      SEED_COUNT / 10,
    );
  for (const fault of ['workerFailures', 'duplicated', 'dropped', 'subtaskFailures'] as const)
    expect(runs.filter((run) => run[fault] > 0).length, fault).toBeGreaterThan(SEED_COUNT / 10);
});

test('a seed produces the same run every time', () => {
  expect(simulateSeed(7)).toEqual(simulateSeed(7));
});

test.each(Object.keys(DISTRIBUTIONS) as (keyof typeof DISTRIBUTIONS)[])(
  '50 workers reach the global limit under %s',
  (name) => {
    expect(runSimulation(createLargeScenario(50, name)).reachedLimits).toContain('global');
  },
);
