/** Computes each edge's output buffers and exchange clients, with their placement and size limits. */
import type { Settings } from '../base/settings/settings.ts';
import { KB } from '../base/settings/units.ts';
import { MAX_FRAME_BYTES } from '../page/frame.ts';
import { type EdgeInfo, EXTERNAL_SLOT, type Placement } from '../plan/graph.ts';
import type { DeploymentDescriptor } from './rpc.ts';

export interface ClientWiring {
  worker: number;
  /** The consuming tasks. A broadcast has one client for all of a worker's tasks. */
  tasks: number[];
  producers: number[];
  /** This client's consumer index in each producer's output buffer. */
  consumer: number;
}

export interface EdgeWiring {
  edge: EdgeInfo;
  clients: ClientWiring[];
  outputBufferBytes: number;
  clientBufferBytes: number;
  /** At most half of the smaller buffer, so that one frame can be transferred while the previous one is processed. */
  frameBytes: number;
}

/** The minimum size per buffer when `worker.memory` is divided among buffers. */
const MIN_BUFFER_BYTES = 64 * KB;

const isInDeployment = ({ worker }: { worker: number }) => worker !== EXTERNAL_SLOT.worker;

function createClientWirings({ from, to, route }: EdgeInfo, placement: Placement): ClientWiring[] {
  const producers = [...placement[from].keys()];
  const slots = placement[to];
  if (route === 'broadcast') {
    return [...new Set(slots.map(({ worker }) => worker))].map((worker, consumer) => {
      const tasks = [...slots.keys()].filter((task) => slots[task].worker === worker);
      return { worker, tasks, producers, consumer };
    });
  }
  return slots.map(({ worker }, task) =>
    route === 'forward'
      ? { worker, tasks: [task], producers: [task], consumer: 0 }
      : { worker, tasks: [task], producers, consumer: task },
  );
}

/** Returns the clients of `producer`, ordered by their consumer index in its output buffer. */
export const getProducerClients = ({ edge, clients }: EdgeWiring, producer: number): ClientWiring[] =>
  edge.route === 'forward' ? [clients[producer]] : clients;

export const crossesSocket = (producerWorker: number, consumerWorker: number, settings: Settings): boolean =>
  producerWorker !== consumerWorker || !settings['exchange.bypass-loopback'];

export function needsSockets({ graph, placement, spooledEdges, spec }: DeploymentDescriptor): boolean {
  const isPipelined = ({ id, to }: EdgeInfo) => !spooledEdges[id] && placement[to].some(isInDeployment);
  return graph.edges
    .filter(isPipelined)
    .some((edge) =>
      createClientWirings(edge, placement).some(({ worker, producers }) =>
        producers.some((producer) => crossesSocket(placement[edge.from][producer].worker, worker, spec.settings)),
      ),
    );
}

export function createEdgeWirings({
  graph,
  placement,
  spooledEdges,
  bufferMemoryRatio,
  spec: { settings, budget },
}: DeploymentDescriptor): EdgeWiring[] {
  const clients = graph.edges.map((edge) => createClientWirings(edge, placement));
  const bufferCountByWorker: number[] = [];
  for (const { worker } of [...clients.flat(), ...graph.edges.flatMap(({ from }) => placement[from])].filter(
    isInDeployment,
  )) {
    bufferCountByWorker[worker] = (bufferCountByWorker[worker] ?? 0) + 1;
  }
  const bytesPerBuffer = Math.max(
    MIN_BUFFER_BYTES,
    Math.floor((budget.bufferBytes * bufferMemoryRatio) / Math.max(1, ...Object.values(bufferCountByWorker))),
  );
  return graph.edges.map((edge) => {
    const outputLimitBytes =
      settings[edge.route === 'broadcast' ? 'sink.max-broadcast-buffer-size' : 'sink.max-buffer-size'];
    const clientLimitBytes = settings['exchange.max-buffer-size'];
    // A spooled edge's producer and consumer have different budgets, so its frame size depends only on the settings.
    const frameBudgetBytes = spooledEdges[edge.id] ? 2 * MAX_FRAME_BYTES : bytesPerBuffer;
    const frameBytes = Math.min(
      MAX_FRAME_BYTES,
      Math.floor(Math.min(frameBudgetBytes, outputLimitBytes, clientLimitBytes) / 2),
    );
    const clampBufferBytes = (limitBytes: number) => Math.min(limitBytes, Math.max(bytesPerBuffer, 2 * frameBytes));
    return {
      edge,
      clients: clients[edge.id],
      outputBufferBytes: clampBufferBytes(outputLimitBytes),
      clientBufferBytes: clampBufferBytes(clientLimitBytes),
      frameBytes,
    };
  });
}
