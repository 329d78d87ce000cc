/** Measures subtask throughput with push and pull distribution, compared with BullMQ. */
import { formatCount, formatRatio, formatSeconds, formatTargetStatus } from './measurements.mjs';
import { measureInterleaved } from './millrace.mjs';
import { resolveProjectPath } from './paths.mjs';
import { runProcess } from './process.mjs';
import { startRedis } from './redis.mjs';
import { assertDoubled } from './subtask-job.mjs';

const TARGETS = { push: 10, pull: 2 };

async function runBullMq({ host, port }, count) {
  const { stdout } = await runProcess(process.execPath, [
    resolveProjectPath('bench/peers/bullmq.mjs'),
    host,
    port,
    count,
  ]);
  const { seconds, result } = JSON.parse(stdout);
  assertDoubled(result, count);
  return { seconds };
}

/** `runMillrace(distribution)` must perform one verified run and return `{ seconds }`. */
export async function measureSubtaskSpeed(bench, count, runMillrace) {
  const redis = await startRedis(bench.tempDirectory);
  const millraceRunners = Object.keys(TARGETS).map((name) => () => runMillrace(name));
  console.error(`Timing ${formatCount(count)} subtasks`);
  const timings = await measureInterleaved(
    bench.runs,
    redis ? [...millraceRunners, () => runBullMq(redis, count)] : millraceRunners,
  ).finally(() => redis?.stop());
  const peerTiming = timings[millraceRunners.length];
  const rows = Object.entries(TARGETS).map(([name, target], i) => {
    const ratio = peerTiming ? peerTiming.medianSeconds / timings[i].medianSeconds : null;
    return { name, ...timings[i], ratio, target, isMet: peerTiming ? ratio >= target : null };
  });
  if (peerTiming) rows.push({ name: `BullMQ on Redis ${redis.version}, concurrency 10`, ...peerTiming, ratio: 1 });
  const columns = {
    Engine: (row) => row.name,
    Time: (row) => formatSeconds(row.medianSeconds),
    'Subtasks a second': (row) => formatCount(count / row.medianSeconds),
    'Against BullMQ': (row) => (row.ratio === null ? 'n/a' : formatRatio(row.ratio)),
    Target: (row) => (row.target ? `${row.target}×` : ''),
    Result: (row) => (row.target ? formatTargetStatus(row.isMet) : ''),
  };
  return { title: `${formatCount(count)} journalled subtasks`, columns, rows };
}
