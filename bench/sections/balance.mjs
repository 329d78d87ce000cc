/** Measures each subtask distribution mode with one slow worker out of three. */
import { formatRatio, formatSeconds, formatTargetStatus } from '../harness/measurements.mjs';
import { measureInterleaved } from '../harness/millrace.mjs';
import { runSubtaskJob } from '../harness/subtask-job.mjs';

const MIN_RATIO = 2;
const DISTRIBUTION_SETTINGS = {
  'round-robin': 'task.policy=round-robin',
  'worker-load': 'task.policy=worker-load',
  pull: 'task.distribution=pull',
};

export async function runBalanceSection(bench) {
  const subtaskCount = Math.ceil(1500 * bench.scale);
  const job = 'bench/extra-jobs/slow-worker.ts';
  console.error('Timing three workers, one of them slow');
  const timings = await measureInterleaved(
    bench.runs,
    Object.values(DISTRIBUTION_SETTINGS).map(
      (setting) => () => runSubtaskJob(bench, { job, count: subtaskCount, args: ['--workers', '3', '--set', setting] }),
    ),
  );
  const rows = Object.keys(DISTRIBUTION_SETTINGS).map((name, i) => {
    const ratio = timings[0].medianSeconds / timings[i].medianSeconds;
    return { name, ...timings[i], ratio, isMet: i === 0 ? null : ratio >= MIN_RATIO };
  });
  const columns = {
    Distribution: (row) => row.name,
    Time: (row) => formatSeconds(row.medianSeconds),
    'Against round-robin': (row) => formatRatio(row.ratio),
    [`At least ${MIN_RATIO}×`]: (row) => formatTargetStatus(row.isMet),
  };
  return { title: `${subtaskCount} subtasks on three workers, one ten times slower`, columns, rows };
}
