// Runs the chaos rounds inside the namespaces that ../chaos.mjs created.
import { execFileSync } from 'node:child_process';
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { startPostgres, startS3 } from '../services.mjs';
import { Cluster } from './cluster.mjs';
import { createNetwork, SERVICES_ADDRESS } from './network.mjs';
import { describeFault, planRound } from './plan.mjs';
import { runRound } from './round.mjs';

if (process.ppid !== 1)
  throw new Error(`The parent PID is ${process.ppid}, expected 1. Use npm run chaos, which creates the namespaces.`);
const { rounds, seed, first, parallel, logs } = JSON.parse(process.argv[2]);
process.stdin.on('end', () => process.exit(130)).resume();

// This tmpfs is visible only in this mount namespace, and is removed with the namespace.
execFileSync('mount', ['-t', 'tmpfs', '-o', 'mode=1777', 'chaos', '/run']);
process.env.TMPDIR = '/run';
createNetwork();
const [postgres, s3] = await Promise.all([startPostgres, startS3].map((start) => start({ host: SERVICES_ADDRESS })));
Object.assign(process.env, s3.environment);

const startedMs = Date.now();
const reports = [];

function reportRound(plan, outcome, cluster) {
  const { status, detail = '', injectedFaults = [], seconds = 0 } = outcome;
  reports.push({ plan, status, injectedFaults });
  const faults = plan.faults.map(
    (fault) =>
      describeFault(fault) + (outcome.injectedFaults?.includes(fault) === false ? ' (after the run ended)' : ''),
  );
  const setup = `${plan.job}, files on ${plan.files}, ${plan.hasSpool ? 'spool' : 'no spool'}`;
  console.log(`round ${plan.number}: ${status} in ${seconds.toFixed(1)} s. ${setup}. ${faults.join(', ')}. ${detail}`);
  if (status !== 'FAILED') return;
  const file = join(logs, `seed-${seed}-round-${plan.number}.log`);
  mkdirSync(logs, { recursive: true });
  writeFileSync(file, cluster.logLines.join('\n'));
  console.log(`  Its log is ${file}. Repeat it with --seed ${seed} --first ${plan.number} --rounds 1`);
}

async function runClusterRounds(clusterIndex) {
  const roundNumbers = Array.from({ length: rounds }, (_, i) => first + i).filter(
    (number) => number % parallel === clusterIndex,
  );
  if (roundNumbers.length === 0) return;
  const cluster = await Cluster.start({ clusterIndex, postgresUrl: postgres.url });
  for (const number of roundNumbers) {
    const plan = planRound(seed, number);
    const outcome = await runRound(cluster, plan).catch((error) => ({ status: 'FAILED', detail: error.message }));
    reportRound(plan, outcome, cluster);
  }
}

await Promise.all(Array.from({ length: parallel }, (_, clusterIndex) => runClusterRounds(clusterIndex)));

const countRounds = (status) => reports.filter((report) => report.status === status).length;
const injectedFaults = reports.flatMap((report) => report.injectedFaults);
const plannedFaults = reports.flatMap(({ plan }) => plan.faults);
const actions = [...new Set(injectedFaults.map(({ action }) => action))].sort();
console.log(
  `\n${rounds} rounds in ${Math.round((Date.now() - startedMs) / 1000)} s: ${countRounds('passed')} passed, ` +
    `${countRounds('expected failure')} expected failures, ${countRounds('FAILED')} failed. ` +
    `${injectedFaults.length} of ${plannedFaults.length} faults were injected during a run: ` +
    `${actions.map((actionName) => `${injectedFaults.filter(({ action }) => action === actionName).length} ${actionName}`).join(', ')}.`,
);
process.exit(countRounds('FAILED') > 0 || injectedFaults.length === 0 ? 1 : 0);
