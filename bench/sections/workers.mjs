/** Measures the overhead of the HTTP exchange: two workers compared with one, on the same cores. */
import { formatBytes, formatRatio, formatSeconds, formatTargetStatus } from '../harness/measurements.mjs';
import { createMillraceRunner, measureInterleaved } from '../harness/millrace.mjs';
import { measureWorkloads } from '../harness/workloads.mjs';

const MAX_RATIO = 1.3;

export async function runWorkersSection(bench) {
  const data = await bench.ensureData(1);
  const rows = await measureWorkloads(bench.workloads, async (workload) => {
    const [oneWorkerTiming, twoWorkerTiming] = await measureInterleaved(bench.runs, [
      createMillraceRunner(bench, { workload, data }),
      createMillraceRunner(bench, { workload, data, args: ['--workers', '2'] }),
    ]);
    const ratio = twoWorkerTiming.medianSeconds / oneWorkerTiming.medianSeconds;
    return { one: oneWorkerTiming, two: twoWorkerTiming, ratio, isMet: ratio <= MAX_RATIO };
  });
  const columns = {
    Workload: (row) => row.name,
    'One worker': (row) => formatSeconds(row.one.medianSeconds),
    'Two workers': (row) => formatSeconds(row.two.medianSeconds),
    'Time ratio': (row) => formatRatio(row.ratio),
    Target: () => `at most ${MAX_RATIO}×`,
    Result: (row) => formatTargetStatus(row.isMet),
    'Peak memory, larger of two': (row) => formatBytes(row.two.peakBytes),
  };
  return { title: `two workers against one, scale ${data.scale}`, columns, rows };
}
