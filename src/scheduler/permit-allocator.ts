/**
 * The global allocator of an operator's permits. Threads hold permits in blocks and reuse them without a request. Usage
 * is the sum held by live threads. A permit is reassigned only after it is returned, so no limit is ever exceeded.
 */
import type { Slot } from '../plan/graph.ts';
import type { AllocatorMessage, LimiterMessage, PermitLimits } from '../plan/limits.ts';
import { getStartsPerPermit, RateLimitedSemaphore } from './rate-limited-semaphore.ts';
import { ReorderBuffer } from './reorder-buffer.ts';

interface PermitRequest {
  threadAccount: ThreadAccount;
  id: number;
  semaphore: RateLimitedSemaphore<PermitRequest>;
}

interface ThreadAccount {
  slot: Slot;
  workerAccount: WorkerAccount;
  inbox: ReorderBuffer<LimiterMessage>;
  requests: Map<number, PermitRequest>;
  demand: number;
  heldPermits: number;
  targetPermits: number;
  nextSequence: number;
}

/** One worker's thread accounts, in allocation order, and their totals. */
interface WorkerAccount {
  threadAccounts: Map<number, ThreadAccount>;
  demand: number;
  heldPermits: number;
  /** The share that the worker's threads fully hold. Rebalancing skips the worker while its share is unchanged. */
  satisfiedShare: number | undefined;
}

/** Returns the max-min fair shares of `total` for `demands`. The remainder is assigned to the earliest demands. */
function computeFairShares(demands: number[], total: number): number[] {
  for (let level = 0; ;) {
    let remaining = total;
    let unsatisfiedCount = 0;
    for (const demand of demands) {
      remaining -= Math.min(demand, level);
      if (demand > level) unsatisfiedCount++;
    }
    if (unsatisfiedCount === 0) return demands;
    if (remaining < unsatisfiedCount)
      return demands.map((demand) => (demand > level && remaining-- > 0 ? level + 1 : Math.min(demand, level)));
    level += Math.floor(remaining / unsatisfiedCount);
  }
}

export class PermitAllocator {
  /** In allocation order. */
  private readonly workers = new Map<number, WorkerAccount>();
  private readonly semaphores = new Map<string | null, RateLimitedSemaphore<PermitRequest>>();
  private readonly dirtySemaphores = new Set<RateLimitedSemaphore<PermitRequest>>();
  private readonly outbox = new Map<ThreadAccount, AllocatorMessage>();
  private needsRebalance = false;

  /** `previousStartMs` is the latest time at which a previous run attempt can have started a call. */
  constructor(
    private readonly limits: PermitLimits,
    private readonly previousStartMs = -Infinity,
  ) {}

  receive(slot: Slot, message: LimiterMessage): void {
    const threadAccount = this.getThreadAccount(slot);
    for (const { demand, returnedCount, requests, starts, ends } of threadAccount.inbox.push(message)) {
      if (demand !== threadAccount.demand || returnedCount > 0) this.updateDemand(threadAccount, demand, returnedCount);
      for (const [requestId, key] of requests) this.enqueueRequest(threadAccount, requestId, key);
      for (const [requestId, startedAtMs, startCount] of starts)
        this.updateRequest(threadAccount.requests.get(requestId), (request) =>
          request.semaphore.recordStart(request, startedAtMs, startCount),
        );
      for (const requestId of ends)
        this.updateRequest(threadAccount.requests.get(requestId), (request) => this.releaseRequest(request));
    }
  }

  getHeldPermits(worker: number): number {
    return this.workers.get(worker)?.heldPermits ?? 0;
  }

  /** Call only after `worker` is confirmed dead and no further message from it can arrive. */
  removeWorker(worker: number, nowMs: number): void {
    for (const threadAccount of this.workers.get(worker)?.threadAccounts.values() ?? []) {
      for (const request of threadAccount.requests.values()) {
        // The worker may have used the permit at any time up to `nowMs`.
        request.semaphore.recordStart(
          request,
          nowMs,
          request.semaphore === this.semaphores.get(null) ? getStartsPerPermit(this.limits) : 1,
        );
        this.updateRequest(request, () => this.releaseRequest(request));
      }
    }
    this.needsRebalance = this.workers.delete(worker) || this.needsRebalance;
  }

  /** Call periodically. Moves threads that received no permits to the front of the order, to prevent starvation. */
  handleTick(nowMs: number): void {
    const isStarved = ({ demand, targetPermits }: ThreadAccount) => demand > 0 && targetPermits === 0;
    if (this.workers.values().some(({ threadAccounts }) => threadAccounts.values().some(isStarved))) {
      for (const [worker, workerAccount] of [...this.workers]) {
        const { threadAccounts } = workerAccount;
        const served = [...threadAccounts].filter(([, threadAccount]) => threadAccount.targetPermits > 0);
        for (const [thread, threadAccount] of served)
          if (threadAccounts.delete(thread)) threadAccounts.set(thread, threadAccount);
        if (served.length > 0 && this.workers.delete(worker)) this.workers.set(worker, workerAccount);
        workerAccount.satisfiedShare = undefined;
      }
      this.needsRebalance = true;
    }
    for (const [key, semaphore] of this.semaphores) if (semaphore.isIdle(nowMs)) this.semaphores.delete(key);
  }

  /** Returns the messages to send to the limiters for the events since the last flush. */
  flushMessages(): [Slot, AllocatorMessage][] {
    if (this.needsRebalance) this.rebalancePermits();
    this.needsRebalance = false;
    for (const semaphore of this.dirtySemaphores) {
      for (const { threadAccount, id: requestId } of semaphore.admitWaiting())
        this.getPendingMessage(threadAccount).grants.push([requestId, semaphore.notBeforeMs]);
    }
    this.dirtySemaphores.clear();
    const messages = [...this.outbox].map(([{ slot }, message]): [Slot, AllocatorMessage] => [slot, message]);
    this.outbox.clear();
    return messages;
  }

  private updateDemand(threadAccount: ThreadAccount, demand: number, returned: number): void {
    const { workerAccount } = threadAccount;
    workerAccount.demand += demand - threadAccount.demand;
    workerAccount.heldPermits -= returned;
    workerAccount.satisfiedShare = undefined;
    threadAccount.demand = demand;
    threadAccount.heldPermits -= returned;
    this.needsRebalance = true;
  }

  private rebalancePermits(): void {
    const { perWorker, global } = this.limits;
    const workerAccounts = [...this.workers.values()];
    const shares = computeFairShares(
      workerAccounts.map(({ demand }) => Math.min(perWorker, demand)),
      global,
    );
    let freePermits = global - workerAccounts.reduce((sum, { heldPermits }) => sum + heldPermits, 0);
    for (let i = 0; i < workerAccounts.length; i++)
      if (workerAccounts[i].satisfiedShare !== shares[i])
        freePermits -= this.rebalanceWorker(workerAccounts[i], shares[i], freePermits);
  }

  /** Returns how many of `freePermits` were granted to the worker. */
  private rebalanceWorker(workerAccount: WorkerAccount, share: number, freePermits: number): number {
    const threadAccounts = [...workerAccount.threadAccounts.values()];
    const targets = computeFairShares(
      threadAccounts.map(({ demand }) => demand),
      share,
    );
    const available = Math.min(freePermits, this.limits.perWorker - workerAccount.heldPermits);
    let grantedTotal = 0;
    for (const [i, threadAccount] of threadAccounts.entries()) {
      const granted = Math.max(0, Math.min(targets[i] - threadAccount.heldPermits, available - grantedTotal));
      if (granted === 0 && targets[i] === threadAccount.targetPermits) continue;
      threadAccount.targetPermits = targets[i];
      threadAccount.heldPermits += granted;
      grantedTotal += granted;
      const message = this.getPendingMessage(threadAccount);
      message.grantedCount = granted;
      message.target = threadAccount.targetPermits;
    }
    workerAccount.heldPermits += grantedTotal;
    workerAccount.satisfiedShare = threadAccounts.every(
      ({ heldPermits, targetPermits }) => heldPermits >= targetPermits,
    )
      ? share
      : undefined;
    return grantedTotal;
  }

  private enqueueRequest(threadAccount: ThreadAccount, requestId: number, key: string | null): void {
    const { intervalMs, keyLimit, keyIntervalMs } = this.limits;
    const semaphore =
      this.semaphores.get(key) ??
      (key === null
        ? new RateLimitedSemaphore(Infinity, intervalMs, this.previousStartMs)
        : new RateLimitedSemaphore(keyLimit, keyIntervalMs, this.previousStartMs));
    const request: PermitRequest = { threadAccount, id: requestId, semaphore };
    this.semaphores.set(key, semaphore);
    threadAccount.requests.set(requestId, request);
    this.updateRequest(request, () => semaphore.enqueue(request));
  }

  private releaseRequest(request: PermitRequest): void {
    request.semaphore.release(request);
    request.threadAccount.requests.delete(request.id);
  }

  private updateRequest(request: PermitRequest | undefined, update: (request: PermitRequest) => void): void {
    if (!request) return;
    update(request);
    this.dirtySemaphores.add(request.semaphore);
  }

  private getPendingMessage(threadAccount: ThreadAccount): AllocatorMessage {
    return this.outbox.getOrInsertComputed(threadAccount, () => ({
      sequence: threadAccount.nextSequence++,
      grantedCount: 0,
      target: threadAccount.targetPermits,
      grants: [],
    }));
  }

  private getThreadAccount(slot: Slot): ThreadAccount {
    const workerAccount = this.workers.getOrInsertComputed(slot.worker, () => ({
      threadAccounts: new Map<number, ThreadAccount>(),
      demand: 0,
      heldPermits: 0,
      satisfiedShare: undefined,
    }));
    return workerAccount.threadAccounts.getOrInsertComputed(slot.thread, () => ({
      slot,
      workerAccount,
      inbox: new ReorderBuffer(),
      requests: new Map(),
      demand: 0,
      heldPermits: 0,
      targetPermits: 0,
      nextSequence: 0,
    }));
  }
}
