/**
 * Lease-based leader election. A leader that cannot renew steps down before its lease expires, so two leaders overlap
 * only if one process is suspended. Epoch fencing then rejects the writes of the stale leader.
 */
import { setMaxListeners } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { waitWithTimeout } from '../../base/async/timer.ts';
import { getErrorMessage, MillraceError } from '../../base/errors/errors.ts';
import { formatDuration } from '../../base/settings/units.ts';
import type { Database, Fence } from '../../store/database.ts';
import { Lease } from '../../store/lease.ts';

const LEASE_DURATION_MS = 7000;
const STEP_DOWN_TIMEOUT_MS = 6000;
const RENEW_INTERVAL_MS = 1000;
const CLAIM_INTERVAL_MS = 250;
const RELEASE_TIMEOUT_MS = 1000;

export const createUnavailableError = (reason: string): MillraceError =>
  new MillraceError('UNAVAILABLE', reason, { hint: 'Retry in a few seconds, or send the request to another server.' });

export interface LeaderSession {
  /** Loads the stored state, then starts scheduling and executing runs. */
  start(): Promise<void>;
  /** Stops the session. It may still persist completed work if `fence.signal` is not aborted. */
  stop(): Promise<void>;
}

const sleepUnlessAborted = (delayMs: number, signal: AbortSignal) =>
  sleep(delayMs, undefined, { signal }).catch(() => {});

export class Leadership<Session extends LeaderSession> {
  /** Defined while this server is the leader and accepts requests. */
  session: Session | undefined;
  private readonly lease: Lease;
  private readonly closeController = new AbortController();
  private electionLoop: Promise<void> | undefined;
  private resignLeadership = () => {};
  private lastErrorMessage = '';

  constructor(
    db: Database,
    private readonly options: { createSession(fence: Fence): Session; onChange(): void; log: Logger },
  ) {
    this.lease = new Lease(db, LEASE_DURATION_MS);
  }

  /** Resolves when this server becomes the leader or its first attempt to acquire the lease fails. */
  start(): Promise<void> {
    return new Promise((onSettled) => {
      this.electionLoop = this.runElectionLoop(onSettled);
    });
  }

  async close(): Promise<void> {
    this.closeController.abort();
    const wasLeading = this.session !== undefined;
    this.resignLeadership();
    // A standby may be blocked on an unresponsive database, so its wait has a timeout.
    if (this.electionLoop)
      await (wasLeading ? this.electionLoop : waitWithTimeout(this.electionLoop, STEP_DOWN_TIMEOUT_MS));
  }

  private async runElectionLoop(onSettled: () => void): Promise<void> {
    const { signal } = this.closeController;
    while (!signal.aborted) {
      try {
        const requestedAtMs = performance.now();
        const epoch = await this.lease.acquire();
        if (epoch !== undefined) await this.runSession(epoch, requestedAtMs, onSettled);
        this.lastErrorMessage = '';
      } catch (error) {
        if (getErrorMessage(error) !== this.lastErrorMessage) this.options.log.error(getErrorMessage(error));
        this.lastErrorMessage = getErrorMessage(error);
      }
      onSettled();
      await sleepUnlessAborted(CLAIM_INTERVAL_MS, signal);
    }
  }

  private async runSession(epoch: number, requestedAtMs: number, onLeading: () => void): Promise<void> {
    const { createSession, onChange, log } = this.options;
    const fenceController = new AbortController();
    setMaxListeners(0, fenceController.signal);
    const resigned = new Promise<void>((resolve) => {
      this.resignLeadership = () => {
        const wasLeading = this.session !== undefined;
        this.session = undefined;
        if (wasLeading) onChange();
        resolve();
      };
    });
    const onFailure = (reason: string) => {
      if (fenceController.signal.aborted) return;
      log.warn({ epoch, reason }, 'stepping down');
      fenceController.abort(createUnavailableError(`This server is no longer the leader. ${reason}`));
      this.resignLeadership();
    };
    const fence = { epoch, signal: fenceController.signal, onFailure };
    void this.runRenewalLoop(fence, requestedAtMs);
    let session: Session | undefined;
    try {
      session = createSession(fence);
      if (this.closeController.signal.aborted) return;
      await session.start();
      if (fenceController.signal.aborted || this.closeController.signal.aborted) return;
      this.session = session;
      log.info({ epoch }, 'leading');
      onChange();
      onLeading();
      await resigned;
    } finally {
      await session?.stop().catch((error) => log.error(getErrorMessage(error)));
      fenceController.abort(createUnavailableError('This server is stopping.'));
      await waitWithTimeout(this.lease.release(epoch), RELEASE_TIMEOUT_MS);
    }
  }

  private async runRenewalLoop({ epoch, signal, onFailure }: Fence, claimedAtMs: number): Promise<void> {
    // Measured from `requestedAtMs`, which precedes the database timestamp at which the lease starts.
    const startStepDownTimer = (requestedAtMs: number) =>
      setTimeout(
        onFailure,
        requestedAtMs + STEP_DOWN_TIMEOUT_MS - performance.now(),
        `The lease renewal timed out after ${formatDuration(STEP_DOWN_TIMEOUT_MS)}.`,
      ).unref();
    let stepDownTimer = startStepDownTimer(claimedAtMs);
    for (
      await sleepUnlessAborted(RENEW_INTERVAL_MS, signal);
      !signal.aborted;
      await sleepUnlessAborted(RENEW_INTERVAL_MS, signal)
    ) {
      const requestedAtMs = performance.now();
      const isRenewed = await this.lease.renew(epoch).catch(() => undefined);
      if (isRenewed === false) onFailure(`Another server has taken over: epoch ${epoch} is stale.`);
      if (!isRenewed) continue;
      clearTimeout(stepDownTimer);
      stepDownTimer = startStepDownTimer(requestedAtMs);
    }
    clearTimeout(stepDownTimer);
  }
}
