/** A run's metrics time series and task timeline, bounded by `MAX_SAMPLES` and `MAX_SPANS`. */
import type { TaskId } from '../../plan/graph.ts';

export interface ChartSample {
  /** Milliseconds since the run started, like `startMs` and `endMs` in `TaskSpan`. */
  atMs: number;
  /** Cumulative record counts, by stage. A stage's counts reset when it restarts. */
  recordsIn: number[];
  recordsOut: number[];
  memoryBytes: number;
}

export interface TaskSpan extends TaskId {
  attempt: number;
  worker: string;
  thread: number;
  startMs: number;
  endMs: number | null;
  state: 'running' | 'finished' | 'stopped';
}

export interface Charts {
  samples: ChartSample[];
  tasks: TaskSpan[];
}

const MAX_SAMPLES = 300;
const MAX_SPANS = 2000;

export class ChartRecorder {
  private samples: ChartSample[] = [];
  private latestSample: ChartSample | undefined;
  private receivedSampleCount = 0;
  private samplingStride = 1;
  private readonly spans: TaskSpan[] = [];
  private readonly runningSpans = new Map<string, TaskSpan>();

  get charts(): Charts {
    const { samples, latestSample, spans } = this;
    return {
      samples: latestSample && latestSample !== samples.at(-1) ? [...samples, latestSample] : samples,
      tasks: spans,
    };
  }

  addSample(sample: ChartSample): void {
    this.latestSample = sample;
    if (this.receivedSampleCount++ % this.samplingStride === 0) this.samples.push(sample);
    if (this.samples.length < MAX_SAMPLES) return;
    this.samples = this.samples.filter((_, index) => index % 2 === 0);
    this.samplingStride *= 2;
  }

  startSpan(start: Omit<TaskSpan, 'endMs' | 'state'>): void {
    const span: TaskSpan = { ...start, endMs: null, state: 'running' };
    this.runningSpans.set(`${span.stage} ${span.task}`, span);
    if (this.spans.push(span) > MAX_SPANS) this.spans.shift();
  }

  endSpan({ stage, task }: TaskId, state: TaskSpan['state'], endMs: number): void {
    const key = `${stage} ${task}`;
    Object.assign(this.runningSpans.get(key) ?? {}, { state, endMs });
    this.runningSpans.delete(key);
  }
}
