/** Measures the cost of a mid-run fault, with two coordinators on PostgreSQL, three workers and a spool directory. */
import { deepStrictEqual } from 'node:assert';
import { pbkdf2Sync } from 'node:crypto';
import { mkdtempSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { hasEnded, waitUntil } from '../../scripts/server-client.mjs';
import { startPostgres } from '../../scripts/services.mjs';
import { runWithCluster } from '../harness/cluster.mjs';
import { formatSeconds, formatTargetStatus } from '../harness/measurements.mjs';

const WORKER_COUNT = 3;
const CORE_COUNT = Math.min(WORKER_COUNT, availableParallelism());
const TARGETS = { overheadRatio: 0.3, takeOverSeconds: 15 };

const getElapsedSeconds = (startedMs) => (performance.now() - startedMs) / 1000;

const createLeaderFault =
  (signal) =>
  async ({ leader, standby }) => {
    const startedMs = performance.now();
    leader.sendSignal(signal);
    await waitUntil('the standby to lead', () => standby.api.getText('/readyz'));
    if (signal === 'SIGSTOP') leader.sendSignal('SIGCONT');
    return { api: standby.api, takeOverSeconds: getElapsedSeconds(startedMs) };
  };

const FAULTS = {
  'a worker is killed, and not replaced': ({ workers }) => void workers.at(-1).sendSignal('SIGKILL'),
  // On one host, the standby detects that the leader has exited. Only a frozen leader requires lease expiry.
  'the leader is killed': createLeaderFault('SIGKILL'),
  'the leader is frozen until its lease expires': createLeaderFault('SIGSTOP'),
};

/** Returns job params for which a run takes about `seconds` on this machine. */
function calibrateParams(seconds) {
  const [splits, perSplit, sampleIterations] = [120, 500, 1_000_000];
  const startedMs = performance.now();
  pbkdf2Sync('0', 'salt', sampleIterations, 2, 'sha256');
  const iterations = Math.ceil(
    (seconds * CORE_COUNT * sampleIterations) / getElapsedSeconds(startedMs) / splits / perSplit,
  );
  return { splits, perSplit, iterations };
}

async function startNodes({ startServer, startWorker, deployJob }, settings) {
  const leader = await startServer(settings);
  await waitUntil('a leader', () => leader.api.getText('/readyz'));
  const standby = await startServer(settings);
  const workers = await Promise.all(Array.from({ length: WORKER_COUNT }, () => startWorker({ 'worker.threads': 1 })));
  await waitUntil('the workers', async () => (await leader.api.getJson('/v1/workers')).length === WORKER_COUNT);
  await deployJob('bench/extra-jobs/derive-keys.ts');
  return { leader, standby, workers };
}

async function measureRun(bench, { params, fault, afterSeconds = 0 }) {
  const postgres = await startPostgres();
  const directory = mkdtempSync(join(bench.tempDirectory, 'shared-'));
  const settings = {
    'state.url': postgres.url,
    'state.storage': directory,
    'exchange.spool': join(directory, 'spool'),
    'coordinator.executes': false,
  };
  return runWithCluster(bench, async (cluster) => {
    const nodes = await startNodes(cluster, settings);
    const startedMs = performance.now();
    const { id } = await nodes.leader.api.postJson('/v1/jobs/derive-keys/runs', { params });
    await sleep(1000 * afterSeconds);
    const hasRunEnded = async (api) => hasEnded(await api.getJson(`/v1/runs/${id}`));
    if (fault && (await hasRunEnded(nodes.leader.api)))
      throw new Error(`Run ${id} ended before the fault was injected at ${formatSeconds(afterSeconds)}.`);
    const { api = nodes.leader.api, takeOverSeconds } = (await fault?.(nodes)) ?? {};
    const runEnded = waitUntil('the run to end', () => hasRunEnded(api), {
      timeoutMs: 120_000 + 300_000 * bench.scale,
    });
    await Promise.race([runEnded, nodes.standby.ended]);
    const seconds = getElapsedSeconds(startedMs);
    const recordCount = params.splits * params.perSplit;
    deepStrictEqual(await api.getResults(id), [{ count: recordCount, total: (recordCount * (recordCount - 1)) / 2 }]);
    return { seconds, takeOverSeconds };
  }).finally(postgres.stop);
}

export async function runFailoverSection(bench) {
  const params = calibrateParams(60 * bench.scale);
  const { seconds } = await measureRun(bench, { params });
  const rows = [{ name: 'none', seconds }];
  for (const [name, fault] of Object.entries(FAULTS)) {
    console.error(`Timing a run in which ${name}`);
    const run = await measureRun(bench, { params, fault, afterSeconds: seconds / 2 });
    const overheadRatio = run.seconds / seconds - 1;
    const isMet = run.takeOverSeconds
      ? run.takeOverSeconds <= TARGETS.takeOverSeconds
      : overheadRatio <= TARGETS.overheadRatio;
    rows.push({ name, ...run, overheadRatio, isMet });
  }
  const createFaultColumn = (formatCell) => (row) => (row.isMet === undefined ? '' : formatCell(row));
  const columns = {
    'Fault, halfway': (row) => row.name,
    Time: (row) => formatSeconds(row.seconds),
    Added: createFaultColumn((row) => `${Math.round(100 * row.overheadRatio)}%`),
    'Standby leads after': (row) => (row.takeOverSeconds ? formatSeconds(row.takeOverSeconds) : ''),
    Target: createFaultColumn((row) =>
      row.takeOverSeconds ? `${TARGETS.takeOverSeconds} s` : `${100 * TARGETS.overheadRatio}%`,
    ),
    Result: createFaultColumn((row) => formatTargetStatus(row.isMet)),
  };
  return {
    title: `a busy run on ${WORKER_COUNT} workers that share ${CORE_COUNT} cores, one run of each`,
    columns,
    rows,
  };
}
