/** Runs and verifies one round. Throws on incorrect output, a hang or an unexpected failure. */
import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { hasEnded, waitUntil } from '../server-client.mjs';
import { BUCKET } from '../services.mjs';
import { FAULTS } from './faults.mjs';
import { JOBS } from './jobs.mjs';

const RUN_TIMEOUT_MS = 90_000;

/** Injects `fault`, and returns it with the injection time. Faults on the same node run sequentially. */
async function injectFault(cluster, fault, onInject) {
  await sleep(fault.atMs);
  const node = cluster.findNode(fault.target);
  node.lastFault = Promise.resolve(node.lastFault).then(async () => {
    const clearFault = FAULTS[fault.action](cluster, node);
    const injectedAtMs = Date.now();
    cluster.log('chaos', `${fault.action} ${node.name}`);
    onInject?.(fault, node);
    await sleep(fault.durationMs);
    clearFault();
    cluster.log('chaos', `end of ${fault.action} ${node.name}`);
    return { fault, injectedAtMs };
  });
  return node.lastFault;
}

async function runWithFaults(cluster, plan, job, id) {
  const waitForRun = (description, predicate) =>
    waitUntil(
      description,
      async () => {
        const run = await cluster.queryLeader(`/v1/runs/${id}`);
        return predicate(run) && run;
      },
      { timeoutMs: RUN_TIMEOUT_MS, intervalMs: 200 },
    );
  await waitForRun('the run to start', (run) => run.state === 'running' || hasEnded(run));
  const injections = Promise.all(plan.faults.map((fault) => injectFault(cluster, fault, job.onInject)));
  const run = await waitForRun('the run to end', hasEnded).finally(() => injections);
  const injectedFaults = (await injections).filter(
    ({ injectedAtMs }) => injectedAtMs < new Date(run.finishedAt).getTime(),
  );
  await cluster.waitUntilReady();
  const finalRun = await waitForRun('the ended run', () => true);
  if (finalRun.state !== run.state)
    throw new Error(`The run's final state changed from ${run.state} to ${finalRun.state}.`);
  return { run, injectedFaults: injectedFaults.map(({ fault }) => fault) };
}

async function verifyRun(cluster, job, run, injectedFaults) {
  if (cluster.crashes.length > 0) throw new Error(cluster.crashes.join(', '));
  job.checkInvariants?.();
  if (run.state === 'succeeded') {
    await job.checkResults(await cluster.leader.api.getResults(run.id));
    return { status: 'passed' };
  }
  const { code, message } = run.failure ?? {};
  const detail = `${code}: ${message}`;
  if (injectedFaults.length < 2)
    throw new Error(`The run is ${run.state} after ${injectedFaults.length} fault, expected succeeded. ${detail}`);
  if (run.state !== 'failed' || code === 'JOB_ERROR' || !message)
    throw new Error(`The run is ${run.state} with ${detail}, expected failed with an engine error code and a message.`);
  await job.checkFailure?.();
  return { status: 'expected failure', detail };
}

export async function runRound(cluster, plan) {
  cluster.logLines = [];
  cluster.crashes = [];
  await cluster.waitUntilReady();
  const startedMs = Date.now();
  const directory = join(cluster.directory, `round-${plan.number}`);
  mkdirSync(directory);
  const basePath = plan.files === 'S3' ? `s3://${BUCKET}/round-${plan.number}` : directory;
  const job = await JOBS[plan.job](basePath);
  const settings = {
    'task.distribution': plan.distribution,
    'exchange.spool': plan.hasSpool ? `${basePath}/spool` : 'none',
  };
  const { id } = await cluster.leader.api.postJson(`/v1/jobs/${plan.job}/runs`, { params: job.params, settings });
  try {
    const { run, injectedFaults } = await runWithFaults(cluster, plan, job, id);
    return {
      ...(await verifyRun(cluster, job, run, injectedFaults)),
      injectedFaults,
      seconds: (Date.now() - startedMs) / 1000,
    };
  } catch (error) {
    const { api } = cluster.leader;
    // The round has already failed. These requests only cancel the run, to free the cluster, and collect diagnostics.
    await api.postJson(`/v1/runs/${id}/cancel`).catch(() => {});
    for (const path of [`/v1/runs/${id}/logs`, `/v1/runs/${id}`])
      cluster.log(path, await api.getText(path).catch(String));
    throw error;
  } finally {
    job.close?.();
  }
}
