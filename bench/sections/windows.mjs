/** Compares the streaming workload with Flink, both with a one-second checkpoint interval. */
import { formatBytes, formatRatio, formatSeconds, formatTargetStatus } from '../harness/measurements.mjs';
import { createMillraceRunner, measureInterleaved } from '../harness/millrace.mjs';
import { timePeer } from '../harness/peers.mjs';
import { measureWorkloads } from '../harness/workloads.mjs';

const WORKLOAD = { name: 'windows', target: 4, output: 'ndjson-bag' };

export async function runWindowsSection(bench) {
  const data = await bench.ensureData(1);
  const { flink } = bench.peers;
  const rows = await measureWorkloads([WORKLOAD], async (workload) => {
    const [millraceTiming] = await measureInterleaved(bench.runs, [createMillraceRunner(bench, { workload, data })]);
    if (!flink) return { millrace: millraceTiming };
    const flinkTiming = (await timePeer({ ...bench, workloads: [workload] }, flink, data))[workload.name];
    const speed = flinkTiming.medianSeconds / millraceTiming.medianSeconds;
    return {
      millrace: millraceTiming,
      flink: { ...flinkTiming, speed },
      target: workload.target,
      isMet: speed >= workload.target,
    };
  });
  const columns = {
    Workload: (row) => row.name,
    Millrace: (row) => formatSeconds(row.millrace.medianSeconds),
    ...(flink && {
      Flink: (row) => formatSeconds(row.flink.medianSeconds),
      'Speed against Flink': (row) => formatRatio(row.flink.speed),
      Target: (row) => `${row.target}×`,
      Result: (row) => formatTargetStatus(row.isMet),
    }),
    'Peak memory': (row) => formatBytes(row.millrace.peakBytes),
  };
  return { title: `scale ${data.scale}, seed ${data.seed}`, columns, rows };
}
