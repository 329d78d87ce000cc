/** The server's connection to one agent. Closing it is final, and reports all of the agent's processes as exited. */

import { createDeferred, type Deferred } from '../base/async/deferred.ts';
import { Heartbeat } from '../base/async/heartbeat.ts';
import { RpcEndpoint, type SendEnvelope } from '../base/async/rpc-endpoint.ts';
import type { Capacity } from '../base/memory.ts';
import { formatDuration } from '../base/settings/units.ts';
import { LEASE_MARGIN_MS, type WorkerLink, type WorkerListener } from '../coordinator/workers/cluster.ts';
import type { AgentCalls, AgentEvents } from './agent.ts';

/** The metadata that an agent sends when it connects. */
export interface Handshake {
  name: string;
  version: string;
  capacity: Capacity;
  leaseMs: number;
  /** The address at which other workers reach the agent, if different from its connection's source address. */
  address?: string;
}

export interface AgentConnectionOptions {
  handshake: Handshake;
  isLocal: boolean;
  send: SendEnvelope;
  disconnect(): void;
  loadBundle: (digest: string) => Promise<Uint8Array | undefined>;
  onChange(): void;
}

export interface ProcessOptions {
  bundle: string;
  onLog(text: string): void;
  /** Whether to reuse an idle process of the same `bundle`, and to return the process to the warm pool afterwards. */
  keepsWarm?: boolean;
}

interface WorkerProcess {
  id: number;
  bundle: string;
  /** The run that uses the process. Undefined while the process is idle. */
  owner?: { listener: WorkerListener; onLog(text: string): void };
  /** The process kills itself after this long without a ping. */
  leaseMs: number;
  exited: Deferred<void>;
  idleTimer?: NodeJS.Timeout;
}

const MAX_WARM_PROCESSES = 8;
const WARM_TIMEOUT_MS = 5 * 60_000;

export class AgentConnection {
  readonly joinedAt = new Date();
  readonly rpc: RpcEndpoint<AgentCalls>;
  state: 'ready' | 'draining' | 'disconnected' = 'ready';
  load = 0;
  private readonly processes = new Map<number, WorkerProcess>();
  private nextId = 0;
  private readonly heartbeat: Heartbeat;

  constructor(readonly options: AgentConnectionOptions) {
    const events: Omit<AgentEvents, 'loadBundle'> & { loadBundle: AgentConnectionOptions['loadBundle'] } = {
      loadBundle: options.loadBundle,
      forwardMessage: (id, envelope) => this.processes.get(id)?.owner?.listener.onMessage(envelope),
      log: (id, text) => this.processes.get(id)?.owner?.onLog(text),
      onProcessExit: (id, reason) => this.onExit(id, reason, 0),
      requestDrain: () => this.startDraining(),
    };
    this.rpc = new RpcEndpoint(options.send, events);
    const { leaseMs } = options.handshake;
    this.heartbeat = new Heartbeat(
      leaseMs,
      () => this.sendPing(),
      () => this.close(`sent no heartbeat for ${formatDuration(leaseMs)}`),
    );
  }

  get runCount(): number {
    return [...this.processes.values()].filter(({ owner }) => owner).length;
  }

  hasWarmProcess(bundle: string): boolean {
    return this.listWarmProcesses().some((process) => process.bundle === bundle);
  }

  startProcess(listener: WorkerListener, { bundle, onLog, keepsWarm = false }: ProcessOptions): WorkerLink {
    const process =
      (keepsWarm && this.listWarmProcesses().findLast((candidate) => candidate.bundle === bundle)) ||
      this.forkProcess(bundle);
    const owner = { listener, onLog };
    clearTimeout(process.idleTimer);
    process.idleTimer = undefined;
    process.owner = owner;
    return {
      send: (envelope) => {
        if (envelope.method === 'expectPings') process.leaseMs = envelope.args[0] as number;
        if (process.owner === owner) this.rpc.send('forwardMessage', process.id, envelope);
      },
      kill: async (isReusable) => {
        if (process.owner !== owner) return;
        if (keepsWarm && isReusable && this.state === 'ready' && this.processes.has(process.id))
          return this.releaseToWarmPool(process);
        this.rpc.send('killProcess', process.id);
        await process.exited.promise;
      },
    };
  }

  startDraining(): void {
    if (this.state !== 'ready') return;
    this.state = 'draining';
    for (const process of this.listWarmProcesses()) this.killWarmProcess(process);
    this.rpc.send('startDraining');
    this.options.onChange();
  }

  /** `reason` completes the sentence "The worker …". Remote processes may keep running until their leases expire. */
  close(reason: string): void {
    if (this.state === 'disconnected') return;
    this.state = 'disconnected';
    this.heartbeat.stop();
    this.rpc.abort(new Error(reason));
    this.options.disconnect();
    for (const { id, leaseMs } of this.processes.values())
      this.onExit(id, reason, this.options.isLocal ? 0 : leaseMs + LEASE_MARGIN_MS);
    this.options.onChange();
  }

  private sendPing(): void {
    const onStatus = ({ load }: { load: number }) => {
      this.heartbeat.reset();
      this.load = load;
    };
    this.rpc.call('getStatus').then(onStatus, () => {});
  }

  private listWarmProcesses(): WorkerProcess[] {
    return [...this.processes.values()].filter(({ idleTimer }) => idleTimer);
  }

  private forkProcess(bundle: string): WorkerProcess {
    const process = { id: this.nextId++, bundle, leaseMs: 0, exited: createDeferred() };
    this.processes.set(process.id, process);
    this.rpc.send('startProcess', process.id, bundle);
    return process;
  }

  private releaseToWarmPool(process: WorkerProcess): void {
    this.rpc.send('forwardMessage', process.id, { method: 'expectPings', args: [null] });
    process.owner = undefined;
    process.idleTimer = setTimeout(() => this.killWarmProcess(process), WARM_TIMEOUT_MS).unref();
    // Reinsert the process, so that `processes` is ordered from least to most recently used.
    this.processes.delete(process.id);
    this.processes.set(process.id, process);
    for (const oldest of this.listWarmProcesses().slice(0, -MAX_WARM_PROCESSES)) this.killWarmProcess(oldest);
  }

  private killWarmProcess(process: WorkerProcess): void {
    clearTimeout(process.idleTimer);
    process.idleTimer = undefined;
    this.rpc.send('killProcess', process.id);
  }

  private onExit(id: number, reason: string, exitDelayMs: number): void {
    const process = this.processes.get(id);
    if (!process) return;
    this.processes.delete(id);
    clearTimeout(process.idleTimer);
    setTimeout(process.exited.resolve, Math.min(2 ** 31 - 1, exitDelayMs));
    process.owner?.listener.onExit(reason);
  }
}
