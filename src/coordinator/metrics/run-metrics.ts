/** Aggregates task and worker metrics into progress reports and the run summary. */
import { createExchangeStats, type ExchangeStats } from '../../exchange/protocol.ts';
import type { Graph, TaskId } from '../../plan/graph.ts';
import {
  type BufferUtilization,
  createTaskStats,
  type Gauges,
  type StageSummary,
  type TaskStats,
  type WorkerGauges,
} from '../../plan/stats.ts';
import type { TaskReport } from '../../protocol/rpc.ts';
import { describeBottleneck } from './bottleneck.ts';
import { ChartRecorder, type TaskSpan } from './charts.ts';

export interface EdgeSummary extends BufferUtilization {
  from: number;
  to: number;
  /** The edge's route, or `journal` for the link between the stages that write subtask inputs and read the results. */
  route: string;
  /** The number of records that the `from` stage has emitted. */
  records: number;
}

export interface WorkerUsage extends WorkerGauges {
  worker: string;
  hostId: string | undefined;
  permits: number;
}

export interface Progress {
  state: 'running' | 'succeeded' | 'failed' | 'cancelled';
  durationMs: number;
  stages: StageSummary[];
  edges: EdgeSummary[];
  /** Total resident memory of the workers at the last poll. 0 if the run ended before the first poll. */
  memoryBytes: number;
  /** One sentence on what limits the run's speed. */
  bottleneck: string;
  /** A streaming run's latest checkpoint. */
  checkpoint?: { id: number; at: string; durationMs: number; bytes: number };
  /** A streaming run's reject count, including rejects staged for the next checkpoint. */
  rejects?: number;
}

type CounterName = Exclude<keyof TaskStats, keyof Gauges>;

function aggregateGauges(tasks: TaskStats[]): Gauges {
  const watermarks = tasks.flatMap(({ watermark }) => watermark ?? []);
  const lag = tasks.find((task) => task.lag)?.lag;
  return { ...(watermarks.length > 0 && { watermark: Math.min(...watermarks) }), ...(lag && { lag }) };
}

export interface Summary extends Progress {
  exchange: ExchangeStats;
  spilledBytes: number;
  rejects: number;
  rejectsFile?: string;
}

export class RunMetrics {
  getSubtaskCounts: (nodeId: number) => StageSummary['subtasks'] = () => undefined;
  checkpoint: Progress['checkpoint'];
  /** Undefined unless the run is streaming. */
  rejectCount: number | undefined;
  workerUsage: WorkerUsage[] = [];
  readonly chartRecorder = new ChartRecorder();
  private memoryBytes = 0;
  private hasRejected = false;
  private readonly startedMs = performance.now();
  private readonly exchangeStats = createExchangeStats();
  private graph: Graph = { stages: [], edges: [] };
  private taskStats: TaskStats[][] = [];
  /** Indexed by stage, then by task. */
  private taskStates: { attemptCount: number; isFinished: boolean }[][] = [];

  /** Resets the task metrics for `graph`. `finishedTasks` are the tasks that a previous attempt completed. */
  setPlan(graph: Graph, finishedTasks: TaskId[]): void {
    const previousStates = this.taskStates;
    this.graph = graph;
    this.taskStats = graph.stages.map(({ tasks }) => Array.from({ length: tasks }, createTaskStats));
    this.taskStates = graph.stages.map(({ id, tasks }) =>
      Array.from({ length: tasks }, (_, task) => ({
        attemptCount: previousStates[id]?.[task]?.attemptCount ?? 0,
        isFinished: false,
      })),
    );
    for (const task of finishedTasks) this.recordTaskFinish(task);
  }

  get hasStarted(): boolean {
    return this.taskStates.some((tasks) => tasks.some(({ attemptCount }) => attemptCount > 0));
  }

  /** Returns the 1-based attempt number for `tasks`. */
  beginAttempt(tasks: TaskId[]): number {
    let attempt = 0;
    for (const { stage, task } of tasks) {
      const attemptCount = this.taskStates[stage][task].attemptCount + 1;
      this.taskStates[stage][task] = { attemptCount, isFinished: false };
      this.taskStats[stage][task] = createTaskStats();
      attempt = Math.max(attempt, attemptCount);
    }
    return attempt;
  }

  recordTaskStart(task: Pick<TaskSpan, 'stage' | 'task' | 'attempt' | 'worker' | 'thread'>): void {
    this.chartRecorder.startSpan({ ...task, startMs: this.durationMs });
  }

  recordTaskFinish(id: TaskId): void {
    this.taskStates[id.stage][id.task].isFinished = true;
    this.chartRecorder.endSpan(id, 'finished', this.durationMs);
  }

  /** Marks the unfinished tasks among `tasks` as stopped. */
  recordTasksStopped(tasks: TaskId[]): void {
    for (const task of tasks) this.chartRecorder.endSpan(task, 'stopped', this.durationMs);
  }

  applyTaskReports(reports: TaskReport[]): void {
    for (const { stage, task, stats } of reports) this.taskStats[stage][task] = stats;
  }

  /** Adds `count` to a streaming run's `rejectCount`. Returns true for the first rejects that this coordinator sees. */
  addRejects(count: number): boolean {
    if (this.rejectCount === undefined || count === 0) return false;
    const isFirst = !this.hasRejected;
    this.rejectCount += count;
    this.hasRejected = true;
    return isFirst;
  }

  addExchangeStats(stats: ExchangeStats): void {
    for (const name of Object.keys(stats) as (keyof ExchangeStats)[]) {
      this.exchangeStats[name] = /^(max|peak)/.test(name)
        ? Math.max(this.exchangeStats[name], stats[name])
        : this.exchangeStats[name] + stats[name];
    }
  }

  /** Returns the current progress, and records it as a chart sample. */
  sampleProgress(state: Progress['state']): Progress {
    this.memoryBytes = this.workerUsage.reduce((sum, { usedBytes }) => sum + usedBytes, 0) || this.memoryBytes;
    const progress = this.getProgress(state);
    const { durationMs, stages, memoryBytes } = progress;
    if (stages.length === 0) return progress;
    this.chartRecorder.addSample({
      atMs: durationMs,
      recordsIn: stages.map(({ recordsIn }) => recordsIn),
      recordsOut: stages.map(({ recordsOut }) => recordsOut),
      memoryBytes,
    });
    return progress;
  }

  getProgress(state: Progress['state']): Progress {
    const stages = this.graph.stages.map(({ id, steps, tasks, splits, reads }): StageSummary => {
      const sumStageCounter = (name: CounterName) => Math.round(this.sumCounter(name, this.taskStats[id]));
      const isMeasurable = splits !== undefined && splits > 1 && splits < Infinity;
      const subtasks = reads === undefined ? undefined : this.getSubtaskCounts(reads);
      const completedFraction = isMeasurable
        ? sumStageCounter('completedSplitCount') / splits
        : subtasks && subtasks.finished / (subtasks.total || 1);
      return {
        id,
        steps,
        tasks,
        attempts: this.taskStates[id].reduce((sum, { attemptCount }) => sum + attemptCount, 0),
        recordsIn: sumStageCounter('recordsIn'),
        recordsOut: sumStageCounter('recordsOut'),
        busyMs: sumStageCounter('busyMs'),
        starvedMs: sumStageCounter('starvedMs'),
        blockedMs: sumStageCounter('blockedMs'),
        done: this.taskStates[id].every(({ isFinished }) => isFinished) ? 1 : completedFraction,
        subtasks,
        ...aggregateGauges(this.taskStats[id]),
      };
    });
    const { durationMs, memoryBytes } = this;
    return {
      state,
      durationMs,
      stages,
      edges: this.summarizeEdges(
        stages,
        state === 'running' ? this.workerUsage.flatMap(({ bufferUtilizations }) => bufferUtilizations) : [],
      ),
      memoryBytes,
      bottleneck: describeBottleneck({ state, durationMs, stages }, this.graph, this.exchangeStats),
      ...(this.checkpoint && { checkpoint: this.checkpoint }),
      ...(this.rejectCount !== undefined && { rejects: this.rejectCount }),
    };
  }

  getSummary(state: Progress['state']): Summary {
    const progress = this.getProgress(state);
    const spilledBytes = this.sumCounter('spilledBytes', this.taskStats.flat());
    return {
      ...progress,
      exchange: this.exchangeStats,
      spilledBytes,
      rejects: 0,
    };
  }

  private get durationMs(): number {
    return Math.round(performance.now() - this.startedMs);
  }

  private summarizeEdges(stages: StageSummary[], fills: WorkerGauges['bufferUtilizations']): EdgeSummary[] {
    const { graph } = this;
    const journalEdges = graph.stages.flatMap(({ id: from, feeds }) =>
      graph.stages
        .filter(({ reads }) => feeds !== undefined && reads === feeds)
        .map(({ id: to }) => ({ id: undefined, from, to, route: 'journal' })),
    );
    return [...graph.edges, ...journalEdges].map(({ id, from, to, route }) => {
      const getMaxFill = (side: keyof BufferUtilization) =>
        Math.min(1, Math.max(0, ...fills.map((fill) => (fill.edge === id ? fill[side] : 0))));
      const records = stages[from].recordsOut;
      return { from, to, route, records, sinkFill: getMaxFill('sinkFill'), clientFill: getMaxFill('clientFill') };
    });
  }

  private sumCounter(name: CounterName, tasks: TaskStats[]): number {
    return tasks.reduce((sum, stats) => sum + stats[name], 0);
  }
}
