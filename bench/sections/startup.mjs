/** Measures a run's fixed overhead: a minimal input, compared with an empty Node.js process. */
import { formatRatio, formatSeconds, formatTargetStatus } from '../harness/measurements.mjs';
import { createMillraceRunner, measureInterleaved } from '../harness/millrace.mjs';
import { runProcess } from '../harness/process.mjs';
import { measureWorkloads } from '../harness/workloads.mjs';

const MAX_RATIO = 5;

export async function runStartupSection(bench) {
  const data = await bench.ensureData(0.001);
  const rows = await measureWorkloads(bench.workloads, async (workload) => {
    const [nodeTiming, millraceTiming] = await measureInterleaved(bench.runs, [
      () => runProcess(process.execPath, ['-e', '0']),
      createMillraceRunner(bench, { workload, data }),
    ]);
    const ratio = millraceTiming.medianSeconds / nodeTiming.medianSeconds;
    return { millrace: millraceTiming, node: nodeTiming, ratio, isMet: ratio <= MAX_RATIO };
  });
  const columns = {
    Workload: (row) => row.name,
    Millrace: (row) => formatSeconds(row.millrace.medianSeconds),
    '`node -e 0`': (row) => formatSeconds(row.node.medianSeconds),
    'Time ratio': (row) => formatRatio(row.ratio),
    Target: () => `at most ${MAX_RATIO}×`,
    Result: (row) => formatTargetStatus(row.isMet),
  };
  return { title: `scale ${data.scale} against an empty Node.js process`, columns, rows };
}
