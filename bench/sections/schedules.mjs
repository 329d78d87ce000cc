/**
 * Samples the memory of one server with many scheduled jobs and a long history. Each scheduled run starts a process, so
 * each job is triggered for only two periods. The remaining runs are /pipe runs, which reuse a process.
 */
import { ok } from 'node:assert';
import { rmSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { pathToFileURL } from 'node:url';
import { build } from 'esbuild';
import { strFromU8, strToU8, unzipSync, zipSync } from 'fflate';
import { waitUntil } from '../../scripts/server-client.mjs';
import { runWithCluster } from '../harness/cluster.mjs';
import { ECHO_JOB, sendEchoRequest } from '../harness/echo.mjs';
import { formatBytes, formatCount, formatRatio, formatTargetStatus } from '../harness/measurements.mjs';
import { resolveProjectPath } from '../harness/paths.mjs';
import { readRssBytes } from '../harness/peak-memory.mjs';

const TRIGGERS_PER_JOB = 2;
/** Results in ten triggers per second, which two cores can sustain. */
const PERIOD_MS_PER_JOB = 100;
const TARGET_GROWTH = 1.2;
const PAGE_SIZE = 1000;

/** Builds one bundle and renames it for each job, since running `millrace deploy` per job would take minutes. */
async function createBundleFactory() {
  const outfile = resolveProjectPath('dist/pack-job.js');
  const entryPoints = [resolveProjectPath('src/cluster/deployment.ts')];
  await build({ entryPoints, outfile, bundle: true, platform: 'node', format: 'esm', packages: 'external' });
  const { packJob, computeBundleDigest } = await import(pathToFileURL(outfile)).finally(() => rmSync(outfile));
  const files = unzipSync(await packJob(resolveProjectPath('bench/extra-jobs/tick.ts')));
  return (name) => {
    const module = strToU8(strFromU8(files['job.mjs']).replace('tick-template', name));
    const manifest = { ...JSON.parse(strFromU8(files['manifest.json'])), sha256: computeBundleDigest(module) };
    return Buffer.from(zipSync({ 'job.mjs': module, 'manifest.json': strToU8(JSON.stringify(manifest)) }));
  };
}

/** Pauses the job halfway between two triggers, and returns the expected trigger times. */
async function waitForTriggers(api, { name, deployedAt, nextRunAt }, periodMs) {
  const firstMs = Date.parse(nextRunAt);
  ok(
    firstMs - Date.parse(deployedAt) <= periodMs + 1000,
    `${name} first runs at ${nextRunAt}, expected within ${periodMs + 1000} ms of ${deployedAt}.`,
  );
  await sleep(firstMs + (TRIGGERS_PER_JOB - 0.5) * periodMs - Date.now(), undefined, { ref: false });
  await api.getText(`/v1/jobs/${name}`, { method: 'PATCH', body: '{"isPaused":true}' });
  return Array.from(
    { length: TRIGGERS_PER_JOB },
    (_, i) => `${name} ${new Date(firstMs + i * periodMs).toISOString()}`,
  );
}

async function fetchHistory(api) {
  const runs = [];
  for (;;) {
    const page = await api.getJson(`/v1/runs?limit=${PAGE_SIZE}${runs.length > 0 ? `&before=${runs.at(-1).id}` : ''}`);
    runs.push(...page);
    if (page.length < PAGE_SIZE) return runs;
  }
}

async function runLoad({ startServer, deployJob }, { jobs, runs }) {
  const periodMs = 1000 * Math.ceil(Math.max(4000, jobs * PERIOD_MS_PER_JOB) / 1000);
  const { api, child } = await startServer();
  const createBundle = await createBundleFactory();
  await deployJob(ECHO_JOB, { 'history.keep': runs });

  const settings = { 'job.schedule': `every ${periodMs / 1000}s`, 'job.overlap': 'queue' };
  const pendingTriggers = [];
  const deployJobs = async (firstIndex, step) => {
    for (let i = firstIndex; i < jobs; i += step) {
      const job = await api.postJson('/v1/jobs', { bundle: createBundle(`tick-${i}`).toString('base64'), settings });
      const triggerTimes = waitForTriggers(api, job, periodMs);
      // Prevents an unhandled rejection. `triggerTimes` is awaited after all jobs are deployed.
      triggerTimes.catch(() => {});
      pendingTriggers.push(triggerTimes);
    }
  };
  console.error(`Deploying ${formatCount(jobs)} jobs`);
  await Promise.all([deployJobs(0, 2), deployJobs(1, 2)]);

  const samples = [];
  const sampler = setInterval(() => samples.push({ atMs: Date.now(), rssBytes: readRssBytes(child.pid) }), 100);
  try {
    console.error(`Finishing ${formatCount(runs)} runs`);
    for (let n = TRIGGERS_PER_JOB * jobs; n < runs; n++) await sendEchoRequest(api, n);
    const expected = (await Promise.all(pendingTriggers)).flat();
    const isIdle = async () => (await api.getJson('/v1/jobs')).every(({ running, queued }) => running + queued === 0);
    await waitUntil('the last runs', isIdle, { timeoutMs: 600_000, intervalMs: 1000 });
    return { expected, samples: [...samples], history: await fetchHistory(api) };
  } finally {
    clearInterval(sampler);
  }
}

function checkHistory({ expected, history }, runCount) {
  const scheduledRuns = history
    .filter(({ trigger }) => trigger === 'schedule')
    .map((run) => `${run.job} ${run.scheduledAt}`);
  const distinct = new Set(scheduledRuns);
  const missingTriggers = expected.filter((trigger) => !distinct.has(trigger));
  ok(missingTriggers.length === 0, `${missingTriggers.length} triggers were lost, such as ${missingTriggers[0]}.`);
  ok(
    scheduledRuns.length === expected.length,
    `Found ${scheduledRuns.length} scheduled runs, expected ${expected.length} (one per trigger).`,
  );
  const unsuccessfulRun = history.find(({ state }) => state !== 'succeeded');
  ok(
    !unsuccessfulRun,
    `A run of ${unsuccessfulRun?.job} is ${unsuccessfulRun?.state}: ${unsuccessfulRun?.failure?.message ?? unsuccessfulRun?.note}`,
  );
  ok(history.length === runCount, `The history has ${history.length} runs, expected ${runCount}.`);
}

/** Returns the median of the memory samples for each fifth of the runs, in order of completion. */
function createMemoryRows({ samples, history }) {
  const endTimesMs = history.map(({ finishedAt }) => Date.parse(finishedAt)).sort((a, b) => a - b);
  return [1, 2, 3, 4, 5].map((quintile) => {
    const [from, to] = [quintile - 1, quintile].map((part) => Math.floor((part * endTimesMs.length) / 5));
    const quintileSamples = samples.filter(({ atMs }) => atMs >= endTimesMs[from] && atMs <= endTimesMs[to - 1] + 100);
    const sizes = quintileSamples.map(({ rssBytes }) => rssBytes).sort((a, b) => a - b);
    return { name: formatCount(to), medianBytes: sizes[sizes.length >> 1] ?? null, peakBytes: sizes.at(-1) ?? null };
  });
}

export async function runSchedulesSection(bench) {
  const jobs = Math.ceil(1000 * bench.scale);
  const runs = 10 * jobs;
  const outcome = await runWithCluster(bench, (cluster) => runLoad(cluster, { jobs, runs }));
  checkHistory(outcome, runs);
  const rows = createMemoryRows(outcome);
  // The baseline is the second fifth, because the heap size has not stabilized during the first.
  const [base, last] = [rows[1], rows.at(-1)];
  last.growth = base.medianBytes && last.medianBytes / base.medianBytes;
  const columns = {
    'Finished runs': (row) => row.name,
    "The server's median memory": (row) => formatBytes(row.medianBytes),
    Peak: (row) => formatBytes(row.peakBytes),
    [`Against ${base.name}`]: (row) => (row.growth ? formatRatio(row.growth) : ''),
    Target: (row) => (row.growth ? `${TARGET_GROWTH}×` : ''),
    Result: (row) => (row.growth ? formatTargetStatus(row.growth <= TARGET_GROWTH) : ''),
  };
  const triggerCount = outcome.expected.length;
  const title =
    `${formatCount(jobs)} scheduled jobs. Each of ${formatCount(triggerCount)} triggers ran once, ` +
    `and the other ${formatCount(runs - triggerCount)} runs came through /pipe`;
  return { title, columns, rows };
}
