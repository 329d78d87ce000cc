/** A worker's main thread: manages the executors, forwards their calls to the coordinator, and runs the exchange. */

import { existsSync } from 'node:fs';
import { type Envelope, RpcEndpoint, type SendEnvelope } from '../base/async/rpc-endpoint.ts';
import { packError } from '../base/errors/errors.ts';
import type { WorkerBudget } from '../base/memory.ts';
import type { ExchangeStats } from '../exchange/protocol.ts';
import type { SpoolFile } from '../exchange/spool-writer.ts';
import type { WorkerGauges } from '../plan/stats.ts';
import type { DeploymentDescriptor, ListenOptions, WorkerCalls, WorkerEvents } from '../protocol/rpc.ts';
import { ExchangeManager, type ExchangeManagerOptions } from './exchange-manager.ts';
import type { HostCalls, HostEvents } from './host-calls.ts';
import type { RpcHandlers } from './rpc-handlers.ts';
import { Watchdog } from './watchdog.ts';

export interface ExecutorThread {
  send: SendEnvelope;
  stop(): void;
}

export interface WorkerOptions extends Pick<ExchangeManagerOptions, 'wrapTransport'> {
  startExecutor(
    budget: WorkerBudget,
    onMessage: (envelope: Envelope) => void,
    onCrash: (error: unknown) => void,
  ): ExecutorThread;
  expectPings?(leaseMs: number | null): void;
}

type Calls = WorkerCalls<ExchangeStats, SpoolFile>;

interface WorkerHandlers extends RpcHandlers<Omit<Calls, 'finishSpool'>> {
  /** Returns undefined if the execution's exchange is already closed. */
  finishSpool: (...args: Parameters<Calls['finishSpool']>) => Promise<ReturnType<Calls['finishSpool']>> | undefined;
}

export class Worker implements WorkerHandlers {
  readonly coordinator: RpcEndpoint<WorkerEvents>;
  private executors: { thread: ExecutorThread; rpc: RpcEndpoint<HostEvents> }[] = [];
  private heapBytes = 0;
  private readonly exchangeManagers = new Map<string, ExchangeManager>();

  constructor(
    send: SendEnvelope,
    private readonly options: WorkerOptions,
  ) {
    this.coordinator = new RpcEndpoint(send, this);
  }

  configureExecutors(budget: WorkerBudget): void {
    if (budget.threadCount === this.executors.length && budget.heapBytes === this.heapBytes) return;
    for (const { thread, rpc } of this.executors) {
      rpc.abort(undefined);
      thread.stop();
    }
    this.heapBytes = budget.heapBytes;
    this.executors = Array.from({ length: budget.threadCount }, (_, index) => this.startExecutor(budget, index));
  }

  /** The RPC response serves as the heartbeat. */
  ping(): void {}

  getGauges(): WorkerGauges {
    return {
      usedBytes: process.memoryUsage.rss(),
      bufferUtilizations: [...this.exchangeManagers.values()].flatMap((exchangeManager) =>
        exchangeManager.getBufferFills(),
      ),
    };
  }

  expectPings(leaseMs: number | null): void {
    this.options.expectPings?.(leaseMs);
  }

  findMissingPath(paths: string[]): string | undefined {
    return paths.find((path) => !existsSync(path));
  }

  sendToExecutor(thread: number, envelope: Envelope): void {
    this.executors[thread].rpc.send('onCoordinatorMessage', envelope);
  }

  async openExchange(
    descriptor: DeploymentDescriptor,
    worker: number,
    listenOptions: ListenOptions | undefined,
  ): Promise<string | undefined> {
    const exchangeManager = new ExchangeManager({
      descriptor,
      worker,
      getExecutor: (thread) => this.executors[thread].rpc,
      onError: (error) => this.coordinator.send('onExchangeError', descriptor.id, packError(error)),
      wrapTransport: this.options.wrapTransport,
    });
    this.exchangeManagers.set(descriptor.id, exchangeManager);
    return listenOptions && exchangeManager.listen(listenOptions);
  }

  connectExchange(executionId: string, origins: (string | undefined)[]): void {
    this.exchangeManagers.get(executionId)?.connect(origins);
  }

  finishSpool(executionId: string) {
    return this.exchangeManagers.get(executionId)?.finishSpool();
  }

  async closeExchange(executionId: string): Promise<ExchangeStats | undefined> {
    const exchangeManager = this.exchangeManagers.get(executionId);
    this.exchangeManagers.delete(executionId);
    await exchangeManager?.close();
    return exchangeManager?.stats;
  }

  private startExecutor(budget: WorkerBudget, index: number) {
    const watchdog = new Watchdog((unresponsiveCall) => this.coordinator.send('onUnresponsiveCall', unresponsiveCall));
    const hostHandlers: HostCalls = {
      watchCall: (event) => watchdog.watchCall(event),
      forwardToCoordinator: (envelope) => this.coordinator.send('onExecutorMessage', index, envelope),
      enqueueFrame: (port, frame, target) =>
        this.exchangeManagers.get(port.executionId)?.enqueueFrame(port, frame, target),
      acknowledgeBytes: (port, bytes) => this.exchangeManagers.get(port.executionId)?.acknowledgeBytes(port, bytes),
      releaseInput: (port) => this.exchangeManagers.get(port.executionId)?.releaseInput(port),
    };
    const thread = this.options.startExecutor(
      budget,
      (envelope) => rpc.receive(envelope),
      (error) => this.coordinator.send('onExecutorExit', packError(error)),
    );
    const rpc = new RpcEndpoint<HostEvents>(thread.send, hostHandlers);
    return { thread, rpc };
  }
}
