/** Two coordinators and three workers, each on a separate host, with TLS between them and a dedicated database. */
import { execFile } from 'node:child_process';
import { mkdirSync, mkdtempSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { promisify } from 'node:util';
import pg from 'pg';
import { Agent } from 'undici';
import { createCertificate } from '../certificate.mjs';
import { CLI, createApiClient, createTokens, toSetFlags, waitUntil } from '../server-client.mjs';
import { BUCKET, createServiceDirectory } from '../services.mjs';
import { JOBS } from './jobs.mjs';
import { Host } from './network.mjs';
import { LEASE_MS, WORKERS } from './plan.mjs';

const PROBE_TIMEOUT_MS = 1000;
/** Matches a standby's log line for each poll request. These lines are filtered out as noise. */
const POLL_LOG_PATTERN = /"method":"GET".*"status":503/;

async function createDatabase(postgresUrl, name) {
  const client = new pg.Client(postgresUrl);
  await client.connect();
  await client.query(`create database ${name}`).finally(() => client.end());
  return new URL(`/${name}`, postgresUrl).href;
}

export class Cluster {
  /** The log lines of all processes and faults in this round. */
  logLines = [];
  /** Processes that exited without being killed by a fault. */
  crashes = [];

  static async start({ clusterIndex, postgresUrl }) {
    const cluster = new Cluster(clusterIndex, await createDatabase(postgresUrl, `cluster${clusterIndex}`));
    try {
      await cluster.waitUntilReady();
      for (const name of Object.keys(JOBS)) {
        const file = join(import.meta.dirname, `jobs/${name}.ts`);
        await promisify(execFile)(process.execPath, [CLI, 'deploy', file], { env: cluster.environment });
      }
    } catch (error) {
      throw new Error(`The cluster did not start: ${error.message}\n${cluster.logLines.join('\n')}`);
    }
    return cluster;
  }

  constructor(clusterIndex, databaseUrl) {
    this.directory = createServiceDirectory('cluster');
    const createNode = (name, number) => ({ name, host: new Host(clusterIndex + 1, number) });
    this.coordinators = [1, 2].map((number) => createNode(`coordinator-${number}`, number));
    this.workers = WORKERS.map((name, i) => createNode(name, 11 + i));
    this.nodes = [...this.coordinators, ...this.workers];
    const { cert, key } = createCertificate(
      this.directory,
      this.coordinators.map(({ host }) => host.address),
    );
    const getNodeUrl = ({ host }) => `https://${host.address}:7420`;
    this.environment = {
      ...process.env,
      ...createTokens(),
      NODE_EXTRA_CA_CERTS: cert,
      MILLRACE_SERVER: this.coordinators.map(getNodeUrl).join(','),
      MILLRACE_WORKER_LEASE: `${LEASE_MS}ms`,
    };
    const storage = clusterIndex % 2 === 0 ? `s3://${BUCKET}/state-${clusterIndex}` : join(this.directory, 'storage');
    mkdirSync(join(this.directory, 'storage'));
    const settings = { 'state.url': databaseUrl, 'state.storage': storage, 'coordinator.executes': false };
    const dispatcher = new Agent({ connect: { ca: readFileSync(cert), timeout: PROBE_TIMEOUT_MS } });
    for (const node of this.coordinators) {
      node.api = createApiClient(getNodeUrl(node), this.environment.MILLRACE_TOKEN, dispatcher);
      node.args = ['server', `--tls-cert=${cert}`, `--tls-key=${key}`, ...toSetFlags(settings)];
    }
    for (const node of this.workers) node.args = ['worker', `--name=${node.name}`, '--set=worker.threads=1'];
  }

  log(source, text) {
    this.logLines.push(`${new Date().toISOString().slice(11, 23)} ${source}: ${text}`);
  }

  /** Starts `node` in an empty directory, like a new pod. */
  startNode(node) {
    const directory = mkdtempSync(join(this.directory, `${node.name}-`));
    const child = node.host.spawn([process.execPath, CLI, ...node.args, `--host=${node.host.address}`], {
      cwd: directory,
      // If the caller exits, the kernel sends SIGHUP to an orphaned process group that contains a stopped process.
      detached: true,
      env: { ...this.environment, TMPDIR: directory },
      stdio: ['ignore', 'pipe', 'pipe'],
    });
    node.child = child;
    for (const input of [child.stdout, child.stderr])
      createInterface({ input }).on('line', (line) => POLL_LOG_PATTERN.test(line) || this.log(node.name, line));
    child.on('exit', (code, signal) => {
      if (node.child !== child) return;
      node.child = undefined;
      this.crashes.push(`${node.name} ended with ${signal ?? `code ${code}`}`);
    });
  }

  killNode(node) {
    node.child = undefined;
    node.host.sendSignal('SIGKILL');
  }

  /** Requests `path` from both coordinators, and records the coordinator that responds as the leader. */
  async queryLeader(path) {
    const [leader, response] = await Promise.any(
      this.coordinators.map(async (coordinator) => [
        coordinator,
        await coordinator.api.getJson(path, { headersTimeout: PROBE_TIMEOUT_MS }),
      ]),
    );
    this.leader = leader;
    return response;
  }

  /** Starts the nodes that are not running, and waits until all nodes are ready. */
  async waitUntilReady() {
    for (const node of this.nodes) if (!node.child) this.startNode(node);
    await waitUntil('both coordinators and three idle workers', async () => {
      await Promise.all(
        this.coordinators.map(({ api }) => api.getText('/healthz', { headersTimeout: PROBE_TIMEOUT_MS })),
      );
      const workers = await this.queryLeader('/v1/workers');
      const idleNames = workers.filter(({ state, runs }) => state === 'ready' && runs === 0).map(({ name }) => name);
      if (idleNames.sort().join() !== WORKERS.join())
        throw new Error(`The workers are ${JSON.stringify(workers)}, expected ${WORKERS.join(', ')} to be idle.`);
      return true;
    });
  }

  findNode(target) {
    if (target === 'leader') return this.leader;
    if (target === 'standby') return this.coordinators.find((coordinator) => coordinator !== this.leader);
    return this.workers.find(({ name }) => name === target);
  }
}
