/** Runs the test suite's seeded scheduler simulation with 1,000 workers. The simulation asserts every limit. */
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { build } from 'esbuild';
import { formatSeconds } from '../harness/measurements.mjs';
import { resolveProjectPath } from '../harness/paths.mjs';

async function loadSimulation(tempDirectory) {
  const outfile = join(tempDirectory, 'simulation.cjs');
  const contents = "export * from './simulation.ts'; export * from './scenario.ts';";
  await build({
    stdin: { contents, resolveDir: resolveProjectPath('test/unit/scheduler') },
    bundle: true,
    platform: 'node',
    outfile,
  });
  return (await import(pathToFileURL(outfile).href)).default;
}

export async function runSimulationSection({ scale, tempDirectory }) {
  const { DISTRIBUTIONS, createLargeScenario, runSimulation } = await loadSimulation(tempDirectory);
  const workerCount = Math.ceil(1000 * scale);
  const rows = Object.keys(DISTRIBUTIONS).map((name) => {
    console.error(`Simulating ${name}`);
    const scenario = createLargeScenario(workerCount, name);
    const startedMs = performance.now();
    try {
      return { name, ...runSimulation(scenario), seconds: (performance.now() - startedMs) / 1000 };
    } catch (error) {
      return { name, error: error.message };
    }
  });
  const columns = {
    Distribution: (row) => row.name,
    Subtasks: (row) => row.finished.toLocaleString('en-US'),
    'Lost workers': (row) => row.workerFailures,
    Events: (row) => row.steps.toLocaleString('en-US'),
    'Virtual time': (row) => formatSeconds(row.virtualMs / 1000),
    'Real time': (row) => formatSeconds(row.seconds),
  };
  return { title: `${workerCount} workers of two threads, one checked run of each`, columns, rows };
}
