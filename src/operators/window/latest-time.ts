/**
 * Tracks the latest plausible event time. The time never decreases, so a possible outlier is accepted only after further
 * records confirm it. The wall clock is used only to exclude future times, never as an event time.
 */

/** A step that exceeds `latenessMs` by at most this duration is accepted without confirmation. */
const SMALL_STEP_MS = 2 * 60_000;
/** An excess of up to this multiple of the previous step is also accepted, so a sparse stream advances per record. */
const MAX_STEP_GROWTH = 3;
/** The number of consecutive records with a longer step that confirm a gap in event time. */
const JUMP_CONFIRMATIONS = 3;
const INITIAL_CONFIRMATIONS = 2;
/** Greater than any time zone offset. */
const CLOCK_MARGIN_MS = 86_400_000;

export interface LatestTimeState {
  time: number;
  stepMs: number;
  suspects: number[];
}

export class LatestTime {
  time = -Infinity;
  /** The last time in the current batch that exceeded `maxValidTime`, or NaN. */
  ignoredFutureTime = Number.NaN;
  /** The size of the last increase of `time`, excluding gaps. */
  private stepMs = 0;
  /** The times of the most recent consecutive records whose step was too long to accept without confirmation. */
  private unconfirmedTimes: number[] = [];
  private maxValidTime = -Infinity;

  constructor(private readonly latenessMs: number) {}

  /** Must be called before each batch. Reading the clock for each record would be too slow. */
  setClock(nowMs: number): void {
    this.maxValidTime = nowMs + CLOCK_MARGIN_MS;
    this.ignoredFutureTime = Number.NaN;
  }

  observeTime(time: number): void {
    if (time > this.time) {
      if (time > this.maxValidTime) {
        this.ignoredFutureTime = time;
        return;
      }
      const stepMs = time - this.time;
      const excessMs = stepMs - this.latenessMs;
      if (excessMs > SMALL_STEP_MS && excessMs > MAX_STEP_GROWTH * this.stepMs) {
        this.addUnconfirmedTime(time);
        return;
      }
      this.stepMs = stepMs;
      this.time = time;
    }
    if (this.unconfirmedTimes.length > 0) this.unconfirmedTimes = [];
  }

  snapshot(): LatestTimeState {
    return { time: this.time, stepMs: this.stepMs, suspects: [...this.unconfirmedTimes] };
  }

  restore({ time, stepMs, suspects }: LatestTimeState): void {
    this.time = time;
    this.stepMs = stepMs;
    this.unconfirmedTimes = [...suspects];
  }

  private addUnconfirmedTime(time: number): void {
    const isFirst = this.time === -Infinity;
    if (this.unconfirmedTimes.push(time) < (isFirst ? INITIAL_CONFIRMATIONS : JUMP_CONFIRMATIONS)) return;
    const [lowest, ...others] = this.unconfirmedTimes.splice(0).sort((a, b) => a - b);
    // A single long step is a gap or an outlier. Two long steps are required to classify the stream as sparse.
    this.stepMs = isFirst ? 0 : Math.min(lowest - this.time, others[0] - lowest);
    this.time = lowest;
    for (const other of others) this.observeTime(other);
  }
}
