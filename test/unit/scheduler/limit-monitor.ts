/** Counts calls as the called service would, independently of permits. Throws when a start exceeds a limit. */
import { ok } from 'node:assert';
import type { PermitLimits } from '../../../src/plan/limits.ts';

export interface MonitoredCall {
  id: number;
  worker: number;
  key: string | undefined;
}

/** Above 250 starts per second, starts may occur in batches that cover this duration. */
const BURST_MS = 4;
const ROUNDING_MS = 1e-6;

export class LimitMonitor {
  /** The limits that were reached exactly, which shows that the scenario exercised them. */
  readonly reachedLimits = new Set<keyof PermitLimits>();
  private readonly running = new Set<number>();
  private readonly counts = new Map<string, number>();
  /** The earliest time of the next start if all previous starts had been evenly spaced. */
  private readonly bucketEmptyAtMs = new Map<string, number>();

  constructor(private readonly limits: PermitLimits) {}

  recordStart(call: MonitoredCall, nowMs: number): void {
    ok(!this.running.has(call.id), `Subtask ${call.id} has two concurrent calls, expected one.`);
    this.running.add(call.id);
    for (const [limit, scope] of getLimitScopes(call)) {
      const count = this.adjustCount(scope, 1);
      ok(
        count <= this.limits[limit],
        `${limit} is exceeded: ${count} calls run in ${scope}, expected at most ${this.limits[limit]}.`,
      );
      if (count === this.limits[limit]) this.reachedLimits.add(limit);
    }
    const { intervalMs, keyIntervalMs } = this.limits;
    if (intervalMs > 0) this.assertRateLimit('intervalMs', 'all', Math.ceil(BURST_MS / intervalMs), nowMs);
    if (keyIntervalMs > 0) this.assertRateLimit('keyIntervalMs', `key ${call.key}`, 1, nowMs);
  }

  recordEnd(call: MonitoredCall): void {
    this.running.delete(call.id);
    for (const [, scope] of getLimitScopes(call)) this.adjustCount(scope, -1);
  }

  private adjustCount(scope: string, delta: number): number {
    const count = (this.counts.get(scope) ?? 0) + delta;
    this.counts.set(scope, count);
    return count;
  }

  /** A leaky bucket, so that every window of every length is checked. */
  private assertRateLimit(
    limit: 'intervalMs' | 'keyIntervalMs',
    scope: string,
    burstSize: number,
    nowMs: number,
  ): void {
    const gapMs = this.limits[limit];
    const bucketEmptyAtMs = this.bucketEmptyAtMs.get(scope) ?? -Infinity;
    const slackMs = nowMs - (bucketEmptyAtMs - (burstSize - 1) * gapMs);
    ok(slackMs > -ROUNDING_MS, `${limit} is exceeded: a start in ${scope} is ${-slackMs} ms early.`);
    if (slackMs < gapMs / 10) this.reachedLimits.add(limit);
    this.bucketEmptyAtMs.set(scope, Math.max(bucketEmptyAtMs, nowMs) + gapMs);
  }
}

function getLimitScopes({ worker, key }: MonitoredCall): [keyof PermitLimits, string][] {
  return [
    ['global', 'all'],
    ['perWorker', `worker ${worker}`],
    ['keyLimit', `key ${key}`],
  ];
}
