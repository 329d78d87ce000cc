/** Journalled subtasks with default limits: throughput compared with BullMQ, and memory at ten times the count. */
import { formatBytes, formatCount, formatSeconds } from '../harness/measurements.mjs';
import { runSubtaskJob } from '../harness/subtask-job.mjs';
import { measureSubtaskSpeed } from '../harness/subtask-speed.mjs';

const JOB = 'bench/jobs/subtasks.ts';

async function measureMemory(bench, counts) {
  const rows = [];
  for (const count of counts)
    rows.push({ name: formatCount(count), ...(await runSubtaskJob(bench, { job: JOB, count, watchMemory: true })) });
  const columns = {
    Subtasks: (row) => row.name,
    Time: (row) => formatSeconds(row.seconds),
    'Peak of the CLI process': (row) => formatBytes(row.cliPeakBytes),
    'Peak of the worker': (row) => formatBytes(row.peakBytes),
  };
  return { title: 'peak memory under push, one run of each', columns, rows };
}

export async function runSubtasksSection(bench) {
  const count = Math.ceil(100_000 * bench.scale);
  const runMillrace = (distribution) =>
    runSubtaskJob(bench, { job: JOB, count, args: ['--set', `task.distribution=${distribution}`] });
  return {
    ...(await measureSubtaskSpeed(bench, count, runMillrace)),
    more: [await measureMemory(bench, [count, 10 * count])],
  };
}
