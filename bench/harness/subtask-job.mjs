/** Runs, in a new process, a job whose subtasks double each integer below `count`, and verifies its output. */
import { deepStrictEqual } from 'node:assert';
import { resolveProjectPath } from './paths.mjs';
import { watchProcess, watchWorkers } from './peak-memory.mjs';
import { runProcess } from './process.mjs';

export const assertDoubled = (result, count) => deepStrictEqual(result, { done: count, total: count * (count - 1) });

export async function runSubtaskJob({ tempDirectory }, { job, count, args = [], watchMemory = false }) {
  const peaks = { cliPeakBytes: null, peakBytes: null };
  const watchPeakMemory = (child) => {
    watchProcess(child, (cliPeakBytes) => Object.assign(peaks, { cliPeakBytes }));
    watchWorkers(child, (peakBytes) => Object.assign(peaks, { peakBytes }));
  };
  const { seconds, stdout } = await runProcess(
    process.execPath,
    [resolveProjectPath('dist/cli.cjs'), 'run', resolveProjectPath(job), '-p', `count=${count}`, ...args],
    { cwd: tempDirectory, onSpawn: watchMemory ? watchPeakMemory : undefined },
  );
  assertDoubled(JSON.parse(stdout), count);
  return { seconds, ...peaks };
}
