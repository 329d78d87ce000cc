/** Run metrics. Each task and each worker reports cumulative totals. */

export interface Lag {
  records?: number;
  bytes?: number;
}

/** Current values for a streaming run. */
export interface Gauges {
  /** In epoch milliseconds. */
  watermark?: number;
  lag?: Lag;
}

export interface TaskStats extends Gauges {
  recordsIn: number;
  recordsOut: number;
  completedSplitCount: number;
  spilledBytes: number;
  /** Time spent running operators or awaiting their async work. */
  busyMs: number;
  /** Time spent waiting for input. */
  starvedMs: number;
  /** Time spent blocked by backpressure. */
  blockedMs: number;
}

export const createTaskStats = (): TaskStats => ({
  recordsIn: 0,
  recordsOut: 0,
  completedSplitCount: 0,
  spilledBytes: 0,
  busyMs: 0,
  starvedMs: 0,
  blockedMs: 0,
});

export interface StageSummary extends Omit<TaskStats, 'spilledBytes' | 'completedSplitCount'> {
  id: number;
  steps: string[];
  tasks: number;
  attempts: number;
  /** The completed fraction, from 0 to 1, if known. */
  done?: number;
  /** Set for a stage that emits subtask results. */
  subtasks?: { total: number; finished: number };
}

/** The maximum utilization, from 0 to 1, of an edge's output buffers (`sinkFill`) and client buffers. */
export interface BufferUtilization {
  sinkFill: number;
  clientFill: number;
}

/** A worker's current memory usage and buffer utilization. */
export interface WorkerGauges {
  usedBytes: number;
  bufferUtilizations: ({ edge: number } & BufferUtilization)[];
}
