/** A cluster in the calling thread: the regular `Worker` and `Executor`, connected by microtasks instead of IPC. */

import type { Envelope } from '../base/async/rpc-endpoint.ts';
import { getDefaultCapacity } from '../base/memory.ts';
import type { Cluster, Host } from '../coordinator/workers/cluster.ts';
import { Executor } from '../worker/executor.ts';
import { Worker, type WorkerOptions } from '../worker/worker.ts';

const deferToMicrotask = (onEnvelope: (envelope: Envelope) => void) => (envelope: Envelope) =>
  queueMicrotask(() => onEnvelope(envelope));

const startExecutor: WorkerOptions['startExecutor'] = (_budget, onEnvelope) => {
  const executor = new Executor(deferToMicrotask(onEnvelope));
  return { send: deferToMicrotask((envelope) => executor.host.receive(envelope)), stop() {} };
};

export function createInThreadCluster({
  size = 1,
  wrapTransport,
}: { size?: number } & Pick<WorkerOptions, 'wrapTransport'> = {}): Cluster {
  const startWorker: Host['start'] = ({ onMessage }) => {
    const worker = new Worker(deferToMicrotask(onMessage), { startExecutor, wrapTransport });
    return { send: deferToMicrotask((envelope) => worker.coordinator.receive(envelope)), kill: async () => {} };
  };
  const hosts = Array.from({ length: size }, () => ({ capacity: getDefaultCapacity(size), start: startWorker }));
  return { isInThread: true, listHosts: () => hosts };
}
