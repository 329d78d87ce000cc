/**
 * A run's workers, indexed by id, one per host. A dead worker is replaced under the same id if its host is available.
 * A worker whose host is leaving drains for one lease period, and is then stopped.
 */

import { createDeferred, type Deferred } from '../../base/async/deferred.ts';
import { computeWorkerBudget, type WorkerBudget } from '../../base/memory.ts';
import type { Settings } from '../../base/settings/settings.ts';
import type { Slot } from '../../plan/graph.ts';
import type { JobSource } from '../../protocol/rpc.ts';
import { createSlots } from '../../scheduler/placement.ts';
import type { Cluster, Host } from './cluster.ts';
import { WorkerHandle, type WorkerHandleOptions } from './worker-handle.ts';

export interface WorkerPoolOptions extends WorkerHandleOptions {
  /** Called when a host joins or leaves the cluster. */
  onHostsChanged(): void;
  onDraining(worker: number): void;
  onWaiting(isWaiting: boolean): void;
}

export class WorkerPool {
  readonly workers: WorkerHandle[] = [];
  isClosed = false;
  private budget: WorkerBudget | undefined;
  private leaseMs = 0;
  private endCallsPromise: Promise<unknown> | undefined;
  private currentDriverWorker: WorkerHandle | undefined;
  private hostAvailable: Deferred<void> | undefined;
  private readonly stopWatchingHosts: (() => void) | undefined;

  constructor(
    private readonly cluster: Cluster,
    private readonly options: WorkerPoolOptions,
  ) {
    this.stopWatchingHosts = cluster.watchHosts?.(() => this.onHostsChanged());
  }

  /** The workers that accept new tasks, with the driver's worker first. */
  get readyWorkers(): WorkerHandle[] {
    const { driverWorker } = this;
    const readyWorkers = this.workers.filter(({ isLost, isDraining }) => !isLost && !isDraining);
    return readyWorkers.sort((a, b) => Number(b === driverWorker) - Number(a === driverWorker));
  }

  get slots(): Slot[] {
    return createSlots(
      this.readyWorkers.map(({ id }) => id),
      this.budget?.threadCount ?? 1,
    );
  }

  /** The worker whose first thread is the driver. Another worker takes over if this one is lost. */
  get driverWorker(): WorkerHandle {
    if (!this.currentDriverWorker || this.currentDriverWorker.isLost)
      this.currentDriverWorker = this.workers.find(({ isLost }) => !isLost) ?? this.workers[0];
    return this.currentDriverWorker;
  }

  get driver() {
    return this.driverWorker.getExecutor(0);
  }

  /** Moves the driver to a ready worker: some tasks must run on the driver, and a draining worker accepts none. */
  reassignDriver(): void {
    this.currentDriverWorker = this.readyWorkers[0] ?? this.currentDriverWorker;
  }

  getExecutor({ worker, thread }: Slot) {
    return this.workers[worker].getExecutor(thread);
  }

  /** Returns whether the host of `worker` is available to start a replacement. */
  hasHost(worker: number): boolean {
    return this.eligibleHosts.includes(this.workers[worker].host);
  }

  async waitForHost(): Promise<void> {
    if (this.eligibleHosts.length > 0) return;
    if (!this.hostAvailable) this.options.onWaiting(true);
    this.hostAvailable ??= createDeferred();
    await this.hostAvailable.promise;
    return this.waitForHost();
  }

  /** Starts any missing workers. Applies the budget of the smallest host to all workers, and returns it. */
  configureWorkers(settings: Settings): WorkerBudget {
    const hosts = [...this.cluster.listHosts(), ...this.workers.map(({ host }) => host)];
    this.budget = computeWorkerBudget(
      settings,
      hosts.map(({ capacity }) => capacity),
      this.cluster.isInThread,
    );
    for (const { rpc } of this.workers) rpc.send('configureExecutors', this.budget);
    this.addNewHosts();
    return this.budget;
  }

  /** Starts a worker on each new eligible host, and returns the new worker ids. */
  addNewHosts(): number[] {
    const knownHosts = new Set(this.workers.map(({ host }) => host));
    const hosts = this.isClosed ? [] : this.eligibleHosts.filter((host) => !knownHosts.has(host));
    return hosts.map((host) => this.workers.push(this.startWorker(this.workers.length, host)) - 1);
  }

  /** Imports `job` on the other executors while the driver plans it. Errors are ignored: the driver reports them. */
  preloadJob(job: JobSource): void {
    for (const slot of this.slots.slice(1))
      this.getExecutor(slot)
        .call('loadJob', job)
        .catch(() => {});
  }

  startHeartbeats(leaseMs: number): void {
    this.leaseMs = leaseMs;
    for (const worker of this.workers) this.startHeartbeat(worker);
  }

  replaceWorker(id: number): void {
    this.workers[id] = this.startWorker(id, this.workers[id].host);
  }

  /** If all workers are lost and a host is available, starts a worker only to commit or abort the sinks. */
  replaceLostDriver(): void {
    const [host] = this.eligibleHosts;
    if (!this.isClosed && host && this.driverWorker.isLost)
      this.workers.push(this.startWorker(this.workers.length, host, { ...this.options, onWorkerLost() {} }));
  }

  /** Stops the async calls on every live executor. */
  endCalls(): Promise<unknown> {
    this.endCallsPromise ??= Promise.all(this.getLiveExecutors().map((executor) => executor.call('endCalls')));
    return this.endCallsPromise;
  }

  /** Closes the sources and resources of every live executor, except the driver if `excludesDriver`. */
  endRun({ excludesDriver = false } = {}): Promise<unknown> {
    const executors = this.getLiveExecutors().filter((executor) => !excludesDriver || executor !== this.driver);
    return Promise.all(executors.map((executor) => executor.call('endRun')));
  }

  async killWorkers(isReusable = false): Promise<void> {
    this.isClosed = true;
    this.stopWatchingHosts?.();
    await Promise.all(this.workers.map((worker) => worker.kill(isReusable)));
  }

  /** The hosts whose limits fit the run's budget. A host that joins later cannot lower that budget. */
  private get eligibleHosts(): Host[] {
    const { threadCount = 0, memoryBytes = 0 } = this.budget ?? {};
    return this.cluster
      .listHosts()
      .filter(
        ({ capacity }) =>
          (capacity.maxThreads ?? Infinity) >= threadCount && (capacity.maxMemoryBytes ?? Infinity) >= memoryBytes,
      );
  }

  private onHostsChanged(): void {
    for (const worker of this.readyWorkers.filter(({ id }) => !this.hasHost(id))) {
      worker.startDraining(this.leaseMs);
      this.options.onDraining(worker.id);
    }
    if (this.hostAvailable && this.eligibleHosts.length > 0) {
      this.hostAvailable.resolve();
      this.hostAvailable = undefined;
      this.options.onWaiting(false);
    }
    this.options.onHostsChanged();
  }

  private getLiveExecutors() {
    return this.workers.flatMap((worker) => (worker.isLost ? [] : worker.getActiveExecutors()));
  }

  private startWorker(id: number, host: Host, options: WorkerHandleOptions = this.options): WorkerHandle {
    const worker = new WorkerHandle(id, host, options);
    worker.rpc.send('configureExecutors', this.budget as WorkerBudget);
    if (this.leaseMs > 0) this.startHeartbeat(worker);
    return worker;
  }

  private startHeartbeat(worker: WorkerHandle): void {
    if (this.cluster.isInThread || worker.isLost) return;
    worker.startHeartbeat(this.leaseMs);
    // If another coordinator can take over, a worker must exit on lease expiry. Locally, Ctrl-Z would trigger that.
    if (this.cluster.watchHosts) worker.rpc.send('expectPings', this.leaseMs);
  }
}
