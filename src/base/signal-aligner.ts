/** The watermark time that marks an input as idle. The input's next watermark makes it active again. */
export const IDLE_TIME = -Infinity;

/**
 * Aligns the signals of several inputs. Emits the minimum watermark of the non-idle inputs, and emits a barrier only
 * after every input has reached it.
 */
export class SignalAligner {
  private readonly inputWatermarks: number[];
  private readonly idleInputs = new Set<number>();
  private readonly blockedInputs = new Set<number>();
  private outputWatermark = -Infinity;
  private maxWatermark = -Infinity;
  private isIdle = false;
  private barrierId = 0;

  constructor(
    inputCount: number,
    private readonly emit: (signal: { kind: 'watermark'; time: number } | { kind: 'barrier'; id: number }) => void,
  ) {
    this.inputWatermarks = new Array(inputCount).fill(-Infinity);
  }

  /** An input that is blocked at a barrier must not be read: its next records belong to the next checkpoint. */
  isReadable(inputIndex: number): boolean {
    return !this.blockedInputs.has(inputIndex) && this.inputWatermarks[inputIndex] < Infinity;
  }

  advanceWatermark(inputIndex: number, time: number): void {
    if (time === IDLE_TIME) this.idleInputs.add(inputIndex);
    else {
      this.idleInputs.delete(inputIndex);
      this.inputWatermarks[inputIndex] = time;
      if (time < Infinity) this.maxWatermark = Math.max(this.maxWatermark, time);
    }
    // An ended input counts as having reached every later barrier.
    this.emitBarrierIfAligned();
    const minWatermark = Math.min(...this.inputWatermarks.filter((_, inputIndex) => !this.idleInputs.has(inputIndex)));
    const wasIdle = this.isIdle;
    this.isIdle = minWatermark === Infinity && this.idleInputs.size > 0;
    // If all inputs are idle, use `maxWatermark`, so the result is independent of the order in which they became idle.
    const watermark = Math.max(this.outputWatermark, this.isIdle ? this.maxWatermark : minWatermark);
    const hasAdvanced = watermark > this.outputWatermark;
    this.outputWatermark = watermark;
    if (hasAdvanced || (wasIdle && !this.isIdle)) this.emit({ kind: 'watermark', time: watermark });
    if (this.isIdle && (hasAdvanced || !wasIdle)) this.emit({ kind: 'watermark', time: IDLE_TIME });
  }

  receiveBarrier(inputIndex: number, id: number): void {
    this.barrierId = id;
    this.blockedInputs.add(inputIndex);
    this.emitBarrierIfAligned();
  }

  private emitBarrierIfAligned(): void {
    if (this.blockedInputs.size === 0 || this.inputWatermarks.some((_, inputIndex) => this.isReadable(inputIndex)))
      return;
    this.blockedInputs.clear();
    this.emit({ kind: 'barrier', id: this.barrierId });
  }
}
