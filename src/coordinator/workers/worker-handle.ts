/** The coordinator's handle to one worker. Reports the worker as lost, once, if it exits or its lease expires. */

import { Heartbeat } from '../../base/async/heartbeat.ts';
import { RpcEndpoint } from '../../base/async/rpc-endpoint.ts';
import { setLongTimeout } from '../../base/async/timer.ts';
import { MillraceError, unpackError } from '../../base/errors/errors.ts';
import { formatDuration } from '../../base/settings/units.ts';
import type { ExchangeStats } from '../../exchange/protocol.ts';
import type { SpoolFile } from '../../exchange/spool-writer.ts';
import type { Slot } from '../../plan/graph.ts';
import type { WorkerGauges } from '../../plan/stats.ts';
import type {
  CoordinatorCalls,
  ExecutorCalls,
  UnresponsiveCall,
  WorkerCalls,
  WorkerEvents,
} from '../../protocol/rpc.ts';
import type { Host, WorkerLink } from './cluster.ts';

export type CoordinatorCallHandlers = {
  [M in keyof CoordinatorCalls]: (...args: Parameters<CoordinatorCalls[M]>) => unknown;
};

export interface WorkerHandleOptions {
  /** Creates the handlers for RPC calls from the executor in `slot`. */
  createCallHandlers(slot: Slot): CoordinatorCallHandlers;
  onExchangeError(executionId: string, error: unknown): void;
  onUnresponsiveCall(worker: number, unresponsiveCall: UnresponsiveCall): void;
  onWorkerLost(worker: number, error: unknown): void;
}

export class WorkerHandle {
  readonly rpc: RpcEndpoint<WorkerCalls<ExchangeStats, SpoolFile>>;
  /** The gauges that the worker last reported. */
  gauges: WorkerGauges | undefined;
  private isRefreshingGauges = false;
  private readonly link: WorkerLink;
  private readonly executors = new Map<number, RpcEndpoint<ExecutorCalls>>();
  private heartbeat: Heartbeat | undefined;
  private cancelDrainTimeout: (() => void) | undefined;
  private failure: { error: unknown } | undefined;

  constructor(
    readonly id: number,
    readonly host: Host,
    private readonly options: WorkerHandleOptions,
  ) {
    const events: WorkerEvents = {
      onExecutorMessage: (thread, envelope) => this.getExecutor(thread).receive(envelope),
      onExchangeError: (executionId, error) => options.onExchangeError(executionId, unpackError(error)),
      onExecutorExit: (error) => this.markLost(unpackError(error)),
      onUnresponsiveCall: (unresponsiveCall) => options.onUnresponsiveCall(id, unresponsiveCall),
    };
    this.link = host.start({
      onMessage: (envelope) => {
        this.heartbeat?.reset();
        this.rpc.receive(envelope);
      },
      onExit: (exitDescription) => this.markLost(this.createWorkerLostError(exitDescription)),
    });
    this.rpc = new RpcEndpoint(this.link.send, events);
  }

  get name(): string {
    return this.host.name ?? `worker ${this.id}`;
  }

  get isLost(): boolean {
    return this.failure !== undefined;
  }

  get isDraining(): boolean {
    return this.cancelDrainTimeout !== undefined;
  }

  startDraining(gracePeriodMs: number): void {
    this.cancelDrainTimeout = setLongTimeout(gracePeriodMs, () =>
      this.markLost(
        this.createWorkerLostError(`was stopped after draining for worker.lease (${formatDuration(gracePeriodMs)})`),
      ),
    );
  }

  getActiveExecutors(): RpcEndpoint<ExecutorCalls>[] {
    return [...this.executors.values()];
  }

  getExecutor(thread: number): RpcEndpoint<ExecutorCalls> {
    let endpoint = this.executors.get(thread);
    if (!endpoint) {
      endpoint = new RpcEndpoint(
        (envelope) => this.rpc.send('sendToExecutor', thread, envelope),
        this.options.createCallHandlers({ worker: this.id, thread }),
      );
      if (this.failure) endpoint.abort(this.failure.error);
      this.executors.set(thread, endpoint);
    }
    return endpoint;
  }

  async refreshGauges(): Promise<void> {
    if (this.isRefreshingGauges) return;
    this.isRefreshingGauges = true;
    this.gauges = await this.rpc.call('getGauges').catch(() => undefined);
    this.isRefreshingGauges = false;
  }

  startHeartbeat(leaseMs: number): void {
    this.heartbeat?.stop();
    this.heartbeat = new Heartbeat(
      leaseMs,
      () => this.rpc.call('ping').catch(() => {}),
      () => this.markLost(this.createWorkerLostError(`sent no heartbeat for ${formatDuration(leaseMs)}`)),
    );
  }

  kill(isReusable = false): Promise<void> {
    const canReuse = isReusable && !this.failure;
    this.disconnect(new MillraceError('CANCELLED', `Worker ${this.id} was stopped.`));
    return this.link.kill(canReuse);
  }

  private createWorkerLostError(exitDescription: string): MillraceError {
    return new MillraceError(
      'WORKER_LOST',
      `Worker ${this.id}${this.host.name ? `, on ${this.host.name},` : ''} ${exitDescription}.`,
      {
        hint: "See the worker's last output above. If the system ran out of memory and killed it, lower worker.memory.",
      },
    );
  }

  private markLost(error: unknown): void {
    if (this.failure) return;
    this.disconnect(error);
    this.options.onWorkerLost(this.id, error);
  }

  private disconnect(error: unknown): void {
    this.heartbeat?.stop();
    this.cancelDrainTimeout?.();
    this.failure ??= { error };
    for (const endpoint of [this.rpc, ...this.executors.values()]) endpoint.abort(error);
  }
}
