/** Times a `millrace run` process end to end. No time is reported for incorrect output. */
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { summarizeTimings } from './measurements.mjs';
import { resolveProjectPath } from './paths.mjs';
import { watchWorkers } from './peak-memory.mjs';
import { runProcess } from './process.mjs';

/** Runs `workload` once and verifies its output. `watchMemory` is off by default because polling uses CPU time. */
export async function runMillrace({ tempDirectory, checkOutput }, { workload, data, args = [], watchMemory = false }) {
  const outputDirectory = join(tempDirectory, 'out');
  const job = resolveProjectPath(`bench/jobs/${workload.name}.ts`);
  let peakBytes = null;
  const watchPeakMemory = (child) =>
    watchWorkers(child, (bytes) => {
      peakBytes = bytes;
    });
  try {
    const { seconds } = await runProcess(
      process.execPath,
      [
        resolveProjectPath('dist/cli.cjs'),
        'run',
        job,
        '-p',
        `data=${data.dir}`,
        '-p',
        `out=${outputDirectory}`,
        ...args,
      ],
      { cwd: tempDirectory, onSpawn: watchMemory ? watchPeakMemory : undefined },
    );
    await checkOutput(workload, data, outputDirectory);
    return { seconds, peakBytes };
  } finally {
    rmSync(outputDirectory, { recursive: true, force: true });
  }
}

/** Creates a candidate for `measureInterleaved`. */
export const createMillraceRunner = (bench, runOptions) => (isWarmUp) =>
  runMillrace(bench, { ...runOptions, watchMemory: isWarmUp });

/**
 * Returns each candidate's timing, after an untimed run that fills the page cache and measures peak memory. Runs are
 * interleaved, so that drift in the machine's speed affects all candidates equally.
 */
export async function measureInterleaved(runCount, candidates) {
  const results = candidates.map(() => []);
  for (let round = 0; round <= runCount; round++) {
    for (const [i, runCandidate] of candidates.entries()) results[i].push(await runCandidate(round === 0));
  }
  return results.map(([warmUp, ...timed]) => ({
    ...summarizeTimings(timed.map(({ seconds }) => seconds)),
    peakBytes: warmUp.peakBytes,
  }));
}
