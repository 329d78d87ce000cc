/**
 * The task loop. Reads input only when the chain requests it and the outputs have capacity, which propagates
 * backpressure to the source. Yields to the event loop on every wait and time slice, so tasks can share a thread.
 */
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import type { Element } from '../plan/operator.ts';
import type { TaskStats } from '../plan/stats.ts';
import type { Chain, StepResult } from './chain.ts';
import type { ExchangeOutput } from './exchange-output.ts';
import type { Input } from './input.ts';

export interface TaskComponents {
  input: Input;
  /** Keyed by the index of the consuming operator. */
  sideInputs: Map<number, Input>;
  chain: Chain;
  outputs: ExchangeOutput[];
  /** Set if the run has an unbounded source, so that outputs are flushed more often. */
  isLowLatency?: boolean;
  /** Called when barrier `id` has passed every operator. */
  onBarrier(id: number): void;
  /** Whether the task should fail with `error` instead of propagating it downstream. */
  isFatalError(error: unknown): boolean;
}

type Activity = 'busyMs' | 'starvedMs' | 'blockedMs';

const SLICE_MS = 4;
/** The maximum time that a record is buffered in a partial page, for an idle task and for a busy task. */
const IDLE_LINGER_MS = 2;
const BUSY_LINGER_MS = 100;
/** Replaces `BUSY_LINGER_MS` for a low-latency task that is busy, or is woken before `IDLE_LINGER_MS` elapses. */
const LOW_LATENCY_LINGER_MS = 10;

/** Shared by the thread's tasks, which could otherwise starve the event loop by waking each other in microtasks. */
let sliceEndsAtMs = 0;

export class Task {
  private components!: TaskComponents;
  private resolveWakeup: (() => void) | undefined;
  private wasWoken = false;
  private isEnding = false;
  private isStopped = false;
  private isInputEmpty = false;
  private flushAtMs = 0;
  private lastAccountedMs = 0;
  private activity: Activity = 'busyMs';

  constructor(private readonly totals: TaskStats) {}

  get stats(): TaskStats {
    if (!this.isStopped && this.components) this.switchActivity(this.activity);
    return { ...this.totals };
  }

  readonly wake = (): void => {
    this.wasWoken = true;
    this.resolveWakeup?.();
  };

  readonly isStarved = (): boolean => this.isInputEmpty && this.activity === 'starvedMs';

  stop(): void {
    this.isStopped = true;
    this.wake();
  }

  /** Returns true once the task has sent all its output, or false if it was stopped first. */
  async run(components: TaskComponents): Promise<boolean> {
    this.components = components;
    this.lastAccountedMs = performance.now();
    try {
      while (!this.isStopped) {
        this.wasWoken = false;
        const state = this.runStep();
        if (state === 'finished') return true;
        if (state !== 'progressed' && !this.wasWoken) await this.waitForWakeup(state);
        const nowMs = performance.now();
        if (nowMs >= this.flushAtMs) this.flushOutputs(nowMs);
        if (nowMs < sliceEndsAtMs) continue;
        this.switchActivity('busyMs');
        await yieldToEventLoop();
        // Exclude the time that other tasks ran on this thread from this task's metrics.
        this.lastAccountedMs = performance.now();
        sliceEndsAtMs = this.lastAccountedMs + SLICE_MS;
      }
      return false;
    } finally {
      this.switchActivity('busyMs');
      this.isStopped = true;
      components.chain.close();
      this.closeInputs(Infinity);
    }
  }

  private runStep(): Activity | 'progressed' | 'finished' {
    const { chain, input, sideInputs, outputs } = this.components;
    if (outputs.length > 0 && outputs.every((output) => output.isAborted)) return 'finished';
    if (this.isEnding) return outputs.every((output) => output.isDrained) ? 'finished' : 'blockedMs';
    if (outputs.some((output) => output.isFull)) return 'blockedMs';

    let result: StepResult = chain.runStep();
    if (result === 'input' || typeof result === 'number') {
      const element = (result === 'input' ? input : sideInputs.get(result))?.poll();
      this.isInputEmpty = !element && result === 'input';
      if (!element) return 'starvedMs';
      if (element.kind === 'error' && result === 'input') input.close();
      result = result === 'input' ? chain.pushElement(element) : chain.pushSideElement(element, result);
    }
    if (chain.firstOpenIndex > 0) this.closeInputs(chain.firstOpenIndex);
    if (result === 'busy') return 'busyMs';
    if (result === 'blocked') return 'blockedMs';
    if (typeof result === 'object') this.emitElement(result);
    return 'progressed';
  }

  private emitElement(element: Element): void {
    const { outputs, onBarrier, isFatalError } = this.components;
    // Without outputs, no downstream operator can catch the error.
    if (element.kind === 'error' && (outputs.length === 0 || isFatalError(element.error))) throw element.error;
    if (element.kind === 'batch' && outputs.length > 0)
      this.totals.recordsOut += outputs[0].getTotalWeight(element.records);
    for (const output of outputs) output.write(element);
    if (element.kind === 'watermark' && Number.isFinite(element.time)) this.totals.watermark = element.time;
    if (element.kind === 'barrier') onBarrier(element.id);
    if (element.kind === 'error' || (element.kind === 'watermark' && element.time === Infinity)) {
      this.isEnding = true;
      this.closeInputs(Infinity);
    }
  }

  private closeInputs(endIndex: number): void {
    this.components.input.close();
    for (const [operatorIndex, input] of this.components.sideInputs) if (operatorIndex < endIndex) input.close();
  }

  private flushOutputs(nowMs: number): void {
    this.flushAtMs = nowMs + (this.components.isLowLatency ? LOW_LATENCY_LINGER_MS : BUSY_LINGER_MS);
    if (!this.isStopped) for (const output of this.components.outputs) if (!output.isFull) output.flush();
  }

  private async waitForWakeup(activity: Activity): Promise<void> {
    const requestFlush = () => {
      this.flushAtMs = 0;
      this.wake();
    };
    const shouldLinger = this.components.outputs.some((output) => output.hasBufferedRecords && !output.isFull);
    const timer = shouldLinger ? setTimeout(requestFlush, IDLE_LINGER_MS) : undefined;
    this.switchActivity(activity);
    await new Promise<void>((resolve) => {
      this.resolveWakeup = resolve;
    });
    this.resolveWakeup = undefined;
    this.switchActivity('busyMs');
    clearTimeout(timer);
  }

  private switchActivity(activity: Activity): void {
    const nowMs = performance.now();
    this.totals[this.activity] += nowMs - this.lastAccountedMs;
    this.lastAccountedMs = nowMs;
    this.activity = activity;
  }
}
