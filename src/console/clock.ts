/** A shared clock, so that all relative times on the page update in the same frame. */
import { ObservableValue, useObservableValue } from './observable-value.ts';

const TICK_MS = 1000;

const lastTickMs = new ObservableValue(0);
let timer: ReturnType<typeof setTimeout> | undefined;

/** Ticks now and again after `delayMs`. A view calls this when it renders, so that ticks need no extra frames. */
export function advanceClock(delayMs = TICK_MS): void {
  clearTimeout(timer);
  if (document.hidden) return;
  timer = setTimeout(advanceClock, delayMs);
  lastTickMs.set(Date.now());
}

export function startClock(): void {
  document.addEventListener('visibilitychange', () => advanceClock());
  advanceClock();
}

export function useNow(): number {
  useObservableValue(lastTickMs);
  return Date.now();
}
