/** Compares Millrace with Spark and DuckDB. Speedup is the peer's median time over Millrace's, so higher is better. */
import { formatBytes, formatRatio, formatSeconds, formatTargetStatus } from '../harness/measurements.mjs';
import { createMillraceRunner, measureInterleaved } from '../harness/millrace.mjs';
import { timePeer } from '../harness/peers.mjs';
import { measureWorkloads } from '../harness/workloads.mjs';

const createPeerColumns = (peer) =>
  peer && {
    [peer.label]: (row) => formatSeconds(row[peer.name].medianSeconds),
    [`Speed against ${peer.label}`]: (row) => formatRatio(row[peer.name].speed),
  };

const MAX_DUCKDB_TIME_RATIO = 1.25;

function createGeometricMeanTable(rows) {
  const ratio = rows.reduce((product, row) => product / row.duckdb.speed, 1) ** (1 / rows.length);
  const columns = {
    Workloads: (row) => row.name,
    "Time ÷ DuckDB's": (row) => formatRatio(row.ratio),
    Target: () => `${MAX_DUCKDB_TIME_RATIO}×`,
    Result: (row) => formatTargetStatus(row.ratio <= MAX_DUCKDB_TIME_RATIO),
  };
  return { title: 'the geometric mean', columns, rows: [{ name: `${rows.length}`, ratio }] };
}

export const createPeerSection =
  ({ scale, seed, hasTargets }) =>
  async (bench) => {
    const data = await bench.ensureData(scale, seed);
    const { spark, duckdb } = bench.peers;
    const checksTargets = hasTargets && spark !== undefined;
    const peerTimings = new Map();
    for (const peer of [spark, duckdb].filter(Boolean)) peerTimings.set(peer.name, await timePeer(bench, peer, data));

    const rows = await measureWorkloads(bench.workloads, async (workload) => {
      const { name, target } = workload;
      const [millraceTiming] = await measureInterleaved(bench.runs, [createMillraceRunner(bench, { workload, data })]);
      const row = { millrace: millraceTiming };
      for (const [peer, timings] of peerTimings) {
        row[peer] = { ...timings[name], speed: timings[name].medianSeconds / millraceTiming.medianSeconds };
      }
      return checksTargets ? { ...row, target, isMet: row.spark.speed >= target } : row;
    });
    const columns = {
      Workload: (row) => row.name,
      Millrace: (row) => formatSeconds(row.millrace.medianSeconds),
      ...createPeerColumns(spark),
      ...(checksTargets && { Target: (row) => `${row.target}×`, Result: (row) => formatTargetStatus(row.isMet) }),
      ...createPeerColumns(duckdb),
      'Peak memory': (row) => formatBytes(row.millrace.peakBytes),
    };
    const extraTables = hasTargets && rows.every((row) => row.duckdb) ? [createGeometricMeanTable(rows)] : [];
    return { title: `scale ${data.scale}, seed ${data.seed}`, columns, rows, more: extraTables };
  };
