/** Detects a call that blocks its executor past its timeout. Runs on the main thread, whose timers still fire. */
import { setLongTimeout } from '../base/async/timer.ts';
import type { UnresponsiveCall } from '../protocol/rpc.ts';

export interface WatchEvent extends Pick<UnresponsiveCall, 'nodeId' | 'callId'> {
  phase: 'began' | 'yielded' | 'ended';
  description: string;
  allowedMs: number;
}

export class Watchdog {
  private readonly watchedCalls = new Map<string, { event: WatchEvent; hasYielded: boolean; cancelTimer(): void }>();

  constructor(private readonly onUnresponsiveCall: (unresponsiveCall: UnresponsiveCall) => void) {}

  watchCall(event: WatchEvent): void {
    const key = `${event.nodeId}.${event.callId}`;
    const watchedCall = this.watchedCalls.get(key);
    if (event.phase === 'began')
      this.watchedCalls.set(key, {
        event,
        hasYielded: false,
        cancelTimer: setLongTimeout(event.allowedMs, () => this.reportUnresponsiveCall(event)),
      });
    else if (watchedCall && event.phase === 'yielded') watchedCall.hasYielded = true;
    else if (this.watchedCalls.delete(key)) watchedCall?.cancelTimer();
  }

  /** Reports a call that has not yielded, if any, because `overdueCall` may only be waiting for the blocked thread. */
  private reportUnresponsiveCall(overdueCall: WatchEvent): void {
    const blockingCall = this.watchedCalls.values().find(({ hasYielded }) => !hasYielded)?.event;
    const { nodeId, callId, description } = blockingCall ?? overdueCall;
    this.onUnresponsiveCall({
      nodeId,
      callId,
      description,
      isConfirmed: blockingCall !== undefined || this.watchedCalls.size === 1,
    });
  }
}
