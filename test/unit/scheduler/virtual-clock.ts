/** Virtual time and seeded randomness for a simulation: the same seed produces the same events in the same order. */
import type { Clock } from '../../../src/base/async/clock.ts';

interface Timer {
  dueMs: number;
  sequence: number;
  callback: (() => void) | undefined;
}

const isBefore = (a: Timer, b: Timer) => a.dueMs < b.dueMs || (a.dueMs === b.dueMs && a.sequence < b.sequence);

/** More events than this at one timestamp indicate a thread that is busy-waiting. */
const MAX_STEPS_PER_INSTANT = 100_000;

export class VirtualClock implements Clock {
  stepCount = 0;
  private readonly heap: Timer[] = [];
  private currentMs = 0;
  private nextSequence = 0;
  private advancedAtStep = 0;

  getTimeMs(): number {
    return this.currentMs;
  }

  setTimer(delayMs: number, callback: () => void): () => void {
    const { heap } = this;
    const timer: Timer = { dueMs: this.currentMs + Math.max(0, delayMs), sequence: this.nextSequence++, callback };
    let index = heap.length;
    for (; index > 0 && isBefore(timer, heap[(index - 1) >> 1]); index = (index - 1) >> 1)
      heap[index] = heap[(index - 1) >> 1];
    heap[index] = timer;
    return () => {
      timer.callback = undefined;
    };
  }

  runWhile(predicate: () => boolean): void {
    while (this.heap.length > 0 && predicate()) {
      const { dueMs, callback } = this.popEarliestTimer();
      if (!callback) continue;
      if (dueMs > this.currentMs) this.advancedAtStep = this.stepCount;
      if (++this.stepCount - this.advancedAtStep > MAX_STEPS_PER_INSTANT)
        throw new Error(`Busy loop: virtual time does not advance past ${dueMs} ms.`);
      this.currentMs = dueMs;
      callback();
    }
  }

  private popEarliestTimer(): Timer {
    const { heap } = this;
    const first = heap[0];
    const last = heap.pop() as Timer;
    let index = 0;
    for (let child = 1; child < heap.length; index = child, child = 2 * index + 1) {
      if (child + 1 < heap.length && isBefore(heap[child + 1], heap[child])) child++;
      if (isBefore(last, heap[child])) break;
      heap[index] = heap[child];
    }
    if (heap.length > 0) heap[index] = last;
    return first;
  }
}

/** The Mulberry32 generator. */
export class SeededRandom {
  constructor(private state: number) {}

  nextFloat(limit: number): number {
    this.state = (this.state + 0x6d2b79f5) | 0;
    let bits = Math.imul(this.state ^ (this.state >>> 15), this.state | 1);
    bits ^= bits + Math.imul(bits ^ (bits >>> 7), bits | 61);
    return (((bits ^ (bits >>> 14)) >>> 0) / 2 ** 32) * limit;
  }

  nextBoolean(probability: number): boolean {
    return this.nextFloat(1) < probability;
  }

  pickElement<T>(choices: readonly T[]): T {
    return choices[Math.floor(this.nextFloat(choices.length))];
  }
}
