/** Data larger than memory: compares the default run with one run on ten times the input and a small memory budget. */
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { formatBytes, formatRatio, formatSeconds, formatTargetStatus } from '../harness/measurements.mjs';
import { createMillraceRunner, measureInterleaved, runMillrace } from '../harness/millrace.mjs';
import { measureWorkloads } from '../harness/workloads.mjs';

const BUDGET = 'worker.memory=512MB';
const MAX_RATIO = 15;
const MAX_PEAK_BYTES = 768 * 2 ** 20;

export async function runMemorySection(bench) {
  const baseData = await bench.ensureData(1);
  const data = await bench.ensureData(10);
  const summaryFile = join(bench.tempDirectory, 'summary.json');
  const args = ['--set', BUDGET, '--summary', summaryFile];
  const rows = await measureWorkloads(bench.workloads, async (workload) => {
    const [base] = await measureInterleaved(bench.runs, [createMillraceRunner(bench, { workload, data: baseData })]);
    const large = await runMillrace(bench, { workload, data, args, watchMemory: true });
    const { spilledBytes } = JSON.parse(readFileSync(summaryFile, 'utf8'));
    const ratio = large.seconds / base.medianSeconds;
    const isMemoryMet = large.peakBytes === null ? null : large.peakBytes <= MAX_PEAK_BYTES;
    return { base, large, spilledBytes, ratio, isTimeMet: ratio <= MAX_RATIO, isMemoryMet };
  });
  const columns = {
    Workload: (row) => row.name,
    [`Scale ${baseData.scale}`]: (row) => formatSeconds(row.base.medianSeconds),
    [`Scale ${data.scale}`]: (row) => formatSeconds(row.large.seconds),
    'Time ratio': (row) => formatRatio(row.ratio),
    [`At most ${MAX_RATIO}×`]: (row) => formatTargetStatus(row.isTimeMet),
    'Peak memory': (row) => formatBytes(row.large.peakBytes),
    [`At most ${formatBytes(MAX_PEAK_BYTES)}`]: (row) => formatTargetStatus(row.isMemoryMet),
    Spilled: (row) => formatBytes(row.spilledBytes),
  };
  return { title: `one run at scale ${data.scale} with ${BUDGET}`, columns, rows };
}
