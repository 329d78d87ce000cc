/** The registry of a server's agents, both local and remote. */

import type { IncomingMessage } from 'node:http';
import type { Duplex } from 'node:stream';
import type { Envelope } from '../base/async/rpc-endpoint.ts';
import { getErrorMessage } from '../base/errors/errors.ts';
import { readPackageVersion } from '../base/package-files.ts';
import { isLoopback } from '../base/server-address.ts';
import type { Settings } from '../base/settings/settings.ts';
import type { Cluster, Host } from '../coordinator/workers/cluster.ts';
import { createRandomId } from '../files/temp-directory.ts';
import { DEPLOYED_URL } from '../plan/job.ts';
import type { JobSource } from '../protocol/rpc.ts';
import { Agent, computeCapacity } from './agent.ts';
import {
  AgentConnection,
  type AgentConnectionOptions,
  type Handshake,
  type ProcessOptions,
} from './agent-connection.ts';
import { createSender, HANDSHAKE_HEADER, LINK_OPTIONS, listenForEnvelopes, loadWebSocketModule } from './link.ts';

export interface WorkerInfo {
  id: string;
  name: string;
  address: string;
  isLocal: boolean;
  state: 'ready' | 'draining';
  threads: number;
  memoryBytes: number;
  /** The number of runs that have a process on the worker. */
  runs: number;
  joinedAt: string;
  /** The host's one-minute load average. */
  load: number;
}

export interface AgentRegistryOptions {
  loadBundle: AgentConnectionOptions['loadBundle'];
  onChange?(): void;
  log(line: string): void;
}

export const createDeployedJobSource = (file: string): JobSource => ({
  url: DEPLOYED_URL,
  file,
  mayJournal: false,
});

const normalizeAddress = (address = '') => address.replace(/^::ffff:/, '');
const excludeLoopback = (address?: string) => (address && !isLoopback(address) ? address : undefined);

function parseHandshake(request: IncomingMessage): Handshake | undefined {
  try {
    const handshake: Handshake = JSON.parse(decodeURIComponent(String(request.headers[HANDSHAKE_HEADER])));
    return typeof handshake.name === 'string' && typeof handshake.version === 'string' ? handshake : undefined;
  } catch {
    return undefined;
  }
}

function rejectUpgrade(socket: Duplex, message: string, hint: string): void {
  const body = JSON.stringify({ error: { code: 'BAD_USAGE', message, hint } });
  const headers = [
    'HTTP/1.1 409 Conflict',
    'content-type: application/json',
    `content-length: ${Buffer.byteLength(body)}`,
  ];
  socket.on('error', () => {}).end(`${headers.join('\r\n')}\r\nconnection: close\r\n\r\n${body}`);
}

export class AgentRegistry {
  private readonly connections = new Map<string, AgentConnection>();
  private readonly localAgents: Agent[] = [];
  private readonly watchers = new Set<() => void>();
  /** This host's address as seen by remote agents. Undefined until one has connected. */
  private localAddress: string | undefined;
  private isClosed = false;

  constructor(private readonly options: AgentRegistryOptions) {}

  addLocalAgents(agentCount: number, settings: Settings): void {
    const deferToMicrotask = (onEnvelope: (envelope: Envelope) => void) => (envelope: Envelope) =>
      queueMicrotask(() => onEnvelope(envelope));
    for (let index = 1; index <= agentCount; index++) {
      const agent: Agent = new Agent(deferToMicrotask((envelope) => connection.rpc.receive(envelope)));
      const name = agentCount === 1 ? 'local' : `local-${index}`;
      const handshake = {
        name,
        version: readPackageVersion(),
        capacity: computeCapacity(settings, agentCount),
        leaseMs: settings['worker.lease'],
      };
      const connection = this.addConnection({
        handshake,
        isLocal: true,
        send: deferToMicrotask((envelope) => agent.server.receive(envelope)),
        disconnect() {},
      });
      this.localAgents.push(agent);
    }
  }

  /** Accepts a WebSocket upgrade. The caller must have authenticated `request`. */
  acceptUpgrade(request: IncomingMessage, socket: Duplex, head: Buffer): void {
    const handshake = parseHandshake(request);
    if (handshake?.version !== readPackageVersion()) {
      const clientDescription = handshake
        ? `The worker ${handshake.name} runs Millrace ${handshake.version}`
        : 'The client is not a Millrace worker';
      const message = `${clientDescription}, and this server runs ${readPackageVersion()}.`;
      this.options.log(message);
      rejectUpgrade(socket, message, `Install Millrace ${readPackageVersion()} on the worker.`);
      return;
    }
    new (loadWebSocketModule().WebSocketServer)({ ...LINK_OPTIONS, noServer: true }).handleUpgrade(
      request,
      socket,
      head,
      (webSocket) => {
        webSocket.on('error', () => {});
        if (this.isClosed) return webSocket.terminate();
        this.localAddress = excludeLoopback(normalizeAddress(request.socket.localAddress)) ?? this.localAddress;
        const connection = this.addConnection({
          handshake,
          isLocal: false,
          send: createSender(webSocket),
          disconnect: () => webSocket.terminate(),
        });
        const onError = (error: unknown) =>
          this.options.log(`The connection to ${handshake.name} failed: ${getErrorMessage(error)}`);
        listenForEnvelopes(webSocket, (envelope) => connection.rpc.receive(envelope), onError);
        webSocket.on('close', () => connection.close('lost its connection'));
      },
    );
  }

  listWorkers(): WorkerInfo[] {
    return [...this.connections].map(([id, connection]) => {
      const { handshake, isLocal } = connection.options;
      return {
        id,
        name: handshake.name,
        address: this.getAddress(connection) ?? '127.0.0.1',
        isLocal,
        state: connection.state as WorkerInfo['state'],
        threads: handshake.capacity.threads,
        memoryBytes: Math.floor(handshake.capacity.memoryBytes),
        runs: connection.runCount,
        joinedAt: connection.joinedAt.toISOString(),
        load: connection.load,
      };
    });
  }

  drainAgent(id: string): boolean {
    this.connections.get(id)?.startDraining();
    return this.connections.has(id);
  }

  /** A run with `keepsWarm` is latency-sensitive, so it is placed on a single host. */
  createCluster(processOptions: ProcessOptions): Cluster {
    const hosts = new WeakMap<AgentConnection, Host>();
    const getHost = (connection: AgentConnection) =>
      hosts.get(connection) ??
      (hosts.set(connection, this.createHost(connection, processOptions)).get(connection) as Host);
    const getPlacementCost = (connection: AgentConnection) =>
      connection.runCount + (connection.hasWarmProcess(processOptions.bundle) ? 0 : Number.MAX_SAFE_INTEGER / 2);
    let selected: AgentConnection[] = [];
    return {
      isInThread: false,
      listHosts: () => {
        const ready = [...this.connections.values()].filter(({ state }) => state === 'ready');
        if (processOptions.keepsWarm && selected[0]?.state !== 'ready')
          selected = ready.sort((a, b) => getPlacementCost(a) - getPlacementCost(b)).slice(0, 1);
        return (processOptions.keepsWarm ? selected : ready).map(getHost);
      },
      watchHosts: (onChange) => {
        this.watchers.add(onChange);
        return () => this.watchers.delete(onChange);
      },
    };
  }

  /** On disconnection, remote agents kill their processes and reconnect. */
  async close(): Promise<void> {
    this.isClosed = true;
    const closePromises = this.localAgents.map((agent) => agent.close());
    for (const connection of this.connections.values()) connection.close('was stopped with its server');
    await Promise.all(closePromises);
  }

  private addConnection(connectionOptions: Omit<AgentConnectionOptions, 'loadBundle' | 'onChange'>): AgentConnection {
    const id = createRandomId();
    const onChange = () => {
      if (connection.state === 'disconnected') this.connections.delete(id);
      this.options.log(`The worker ${connectionOptions.handshake.name} is ${connection.state}.`);
      for (const watcher of this.watchers) watcher();
      this.options.onChange?.();
    };
    const connection: AgentConnection = new AgentConnection({
      ...connectionOptions,
      loadBundle: this.options.loadBundle,
      onChange,
    });
    this.connections.set(id, connection);
    onChange();
    return connection;
  }

  private getAddress({ options }: AgentConnection): string | undefined {
    return excludeLoopback(options.handshake.address) ?? this.localAddress;
  }

  private createHost(connection: AgentConnection, processOptions: ProcessOptions): Host {
    const { handshake, isLocal } = connection.options;
    const getAddress = () => this.getAddress(connection);
    return {
      id: [...this.connections].find(([, candidate]) => candidate === connection)?.[0],
      name: handshake.name,
      capacity: handshake.capacity,
      isRemote: !isLocal,
      get address() {
        return getAddress();
      },
      start: (listener) => connection.startProcess(listener, processOptions),
    };
  }
}
