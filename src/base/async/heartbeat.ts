const PINGS_PER_LEASE = 5;

/** Detects an expired lease. Counts missed pings, not elapsed time, so a local stall causes no false timeout. */
export class Heartbeat {
  private missedPingCount = 0;
  private readonly timer: NodeJS.Timeout;

  constructor(leaseMs: number, sendPing: () => void, onTimeout: () => void) {
    this.timer = setInterval(
      () => (++this.missedPingCount > PINGS_PER_LEASE ? onTimeout() : sendPing()),
      Math.min(2 ** 30, leaseMs / PINGS_PER_LEASE),
    );
  }

  reset(): void {
    this.missedPingCount = 0;
  }

  stop(): void {
    clearInterval(this.timer);
  }
}
