/** Per-host agent. Forks one worker process per run and forwards RPC messages between it and the server. */
import { rmSync, symlinkSync } from 'node:fs';
import { loadavg } from 'node:os';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { type Envelope, RpcEndpoint, type SendEnvelope } from '../base/async/rpc-endpoint.ts';
import { getErrorMessage } from '../base/errors/errors.ts';
import { type Capacity, getDefaultCapacity } from '../base/memory.ts';
import type { Settings } from '../base/settings/settings.ts';
import type { WorkerLink } from '../coordinator/workers/cluster.ts';
import { createRandomId, TempDirectory } from '../files/temp-directory.ts';
import { DEPLOYED_URL_VARIABLE } from '../plan/job.ts';
import { unpackJob } from './deployment.ts';
import { forkWorker, getSanitizedEnv } from './processes.ts';

export interface AgentCalls {
  startProcess(processId: number, bundle: string): void;
  forwardMessage(processId: number, envelope: Envelope): void;
  killProcess(processId: number): void;
  /** Notifies the agent that the server will assign it no more runs. */
  startDraining(): void;
  /** The response also serves as the heartbeat. */
  getStatus(): { load: number };
}

export interface AgentEvents {
  loadBundle(digest: string): Uint8Array | undefined;
  forwardMessage(processId: number, envelope: Envelope): void;
  log(processId: number, text: string): void;
  /** Reports that the process and its process group have exited. */
  onProcessExit(processId: number, reason: string): void;
  /** Asks the server to assign no more runs to the agent. */
  requestDrain(): void;
}

/** A process that has not loaded a job. On assignment, `jobDirectory` becomes a symlink to the unpacked bundle. */
interface UnassignedProcess {
  id: number;
  jobDirectory: string;
  link: WorkerLink;
}

const UNASSIGNED = -1;
/** The maximum number of unused bundles that are cached unpacked. */
const MAX_CACHED_BUNDLES = 64;
/** If set on a worker, `worker.threads` and `worker.memory` are also the maximum that a job can request. */
export function computeCapacity(settings: Settings, agentCount: number): Capacity {
  const defaults = getDefaultCapacity(agentCount);
  const [maxThreads, maxMemoryBytes] = [
    settings['worker.threads'] ?? undefined,
    settings['worker.memory'] ?? undefined,
  ];
  return {
    threads: maxThreads ?? defaults.threads,
    memoryBytes: maxMemoryBytes ?? defaults.memoryBytes,
    maxThreads,
    maxMemoryBytes,
  };
}

export class Agent implements AgentCalls {
  readonly server: RpcEndpoint<AgentEvents>;
  private readonly tempDirectory = new TempDirectory();
  /** Maps each bundle digest to its directory, least recently used first. */
  private readonly bundles = new Map<string, Promise<string>>();
  /** Messages are queued in `pendingMessages` until the process has been forked. */
  private readonly processes = new Map<number, { bundle: string; pendingMessages: Envelope[]; link?: WorkerLink }>();

  /** Forked while the agent is idle, so that the next run does not wait for process and thread start-up. */
  private standbyProcess: UnassignedProcess | undefined;
  private lastConfigureMessage: Envelope | undefined;
  private isClosed = false;

  constructor(
    send: SendEnvelope,
    readonly startDraining: () => void = () => {},
  ) {
    this.server = new RpcEndpoint(send, this);
  }

  get isIdle(): boolean {
    return this.processes.size === 0;
  }

  startProcess(id: number, bundle: string): void {
    this.processes.set(id, { bundle, pendingMessages: [] });
    this.forkProcess(id, bundle).catch((error) => {
      this.bundles.delete(bundle);
      this.onExit(id, `could not be started: ${getErrorMessage(error)}`);
    });
  }

  forwardMessage(id: number, envelope: Envelope): void {
    const entry = this.processes.get(id);
    if (envelope.method === 'configureExecutors') this.lastConfigureMessage = envelope;
    if (entry?.link) entry.link.send(envelope);
    else entry?.pendingMessages.push(envelope);
  }

  killProcess(id: number): void {
    const link = this.processes.get(id)?.link;
    if (link) void link.kill();
    else this.onExit(id, 'was stopped');
  }

  getStatus() {
    return { load: loadavg()[0] };
  }

  async close(): Promise<void> {
    this.isClosed = true;
    const links = [...this.processes.values(), this.standbyProcess].map((entry) => entry?.link);
    for (const id of this.processes.keys()) this.killProcess(id);
    await Promise.all(links.map((link) => link?.kill()));
    this.tempDirectory.remove();
  }

  private async forkProcess(id: number, bundle: string): Promise<void> {
    const directory = await this.getBundleDirectory(bundle);
    const entry = this.processes.get(id);
    if (!entry) return;
    const child = this.standbyProcess ?? this.forkUnassignedProcess();
    this.standbyProcess = undefined;
    child.id = id;
    entry.link = child.link;
    symlinkSync(directory, child.jobDirectory, 'junction');
    for (const envelope of entry.pendingMessages.splice(0)) entry.link.send(envelope);
  }

  private forkUnassignedProcess(): UnassignedProcess {
    const jobDirectory = this.tempDirectory.resolvePath(`job-${createRandomId()}`);
    const env = { ...getSanitizedEnv(), [DEPLOYED_URL_VARIABLE]: pathToFileURL(join(jobDirectory, 'job.mjs')).href };
    const onExit = (reason: string) => {
      rmSync(jobDirectory, { force: true });
      if (this.standbyProcess === child) this.standbyProcess = undefined;
      this.onExit(child.id, reason);
    };
    const forwardToServer = (envelope: Envelope) => this.server.send('forwardMessage', child.id, envelope);
    const link = forkWorker(
      { onMessage: forwardToServer, onExit },
      (text) => this.server.send('log', child.id, text),
      env,
    );
    const child: UnassignedProcess = { id: UNASSIGNED, jobDirectory, link };
    return child;
  }

  private onExit(id: number, reason: string): void {
    if (!this.processes.delete(id)) return;
    this.server.send('onProcessExit', id, reason);
    if (this.isClosed || this.standbyProcess || !this.isIdle || !this.lastConfigureMessage) return;
    this.standbyProcess = this.forkUnassignedProcess();
    this.standbyProcess.link.send(this.lastConfigureMessage);
  }

  private getBundleDirectory(digest: string): Promise<string> {
    const directory = this.bundles.get(digest) ?? this.fetchBundle(digest);
    this.bundles.delete(digest);
    this.bundles.set(digest, directory);
    const usedDigests = new Set(this.processes.values().map(({ bundle }) => bundle));
    for (const unusedDigest of [...this.bundles.keys()]
      .filter((cachedDigest) => !usedDigests.has(cachedDigest))
      .slice(0, -MAX_CACHED_BUNDLES)) {
      this.bundles.delete(unusedDigest);
      rmSync(this.tempDirectory.resolvePath(unusedDigest), { recursive: true, force: true });
    }
    return directory;
  }

  private async fetchBundle(digest: string): Promise<string> {
    const zip = await this.server.call('loadBundle', digest);
    if (!zip) throw new Error(`the server has no bundle with digest ${digest}`);
    const directory = this.tempDirectory.resolvePath(digest);
    unpackJob(zip, directory);
    return directory;
  }
}
