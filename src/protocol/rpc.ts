/** The RPC protocol between the coordinator, a worker's main thread and its executors. */

import type { Envelope } from '../base/async/rpc-endpoint.ts';
import type { PackedError } from '../base/errors/errors.ts';
import type { WorkerBudget } from '../base/memory.ts';
import type { Settings, SettingValues } from '../base/settings/settings.ts';
import type { StoredFile } from '../files/file-system.ts';
import type { SerializedList } from '../page/serialized-list.ts';
import type { NamedNode, OperatorState, SplitClaim, TaskCommitMessage, TaskSnapshot } from '../plan/checkpoint.ts';
import type { Graph, Placement, Slot, TaskId } from '../plan/graph.ts';
import type { IngestBatch } from '../plan/ingest.ts';
import type { ParamInfo, Program, ResultChunk, ResultFormat, RunInfo } from '../plan/job.ts';
import type { AllocatorMessage, CallPolicy, LimiterMessage, RejectedLine } from '../plan/limits.ts';
import type { CommitContext, CommitSequence, SplitSet } from '../plan/node.ts';
import type { Tuning } from '../plan/operator.ts';
import type { PlannerContext } from '../plan/planner.ts';
import type { TaskStats, WorkerGauges } from '../plan/stats.ts';
import type { Assignment, SubtaskOutcome, SubtaskResult, SubtaskServices, SubtaskUpdate } from '../plan/subtask.ts';

export type { TaskCommitMessage };

/** A bundled module, or the `Program` itself for an in-thread run. `mayJournal` is only a performance hint. */
export type JobSource = { url: string; file: string; mayJournal: boolean } | Program;

export interface RunSpec {
  job: JobSource;
  run: RunInfo;
  /** The id of the original run, if this run reruns its subtasks. */
  firstRunId?: string;
  params: Record<string, unknown>;
  format: ResultFormat;
  settings: Settings;
  /** The names of the explicitly set settings. */
  explicitSettingNames: string[];
  tuning: Tuning;
  budget: WorkerBudget;
  parallelism: number;
  workerCount: number;
  /** Equals the worker's thread count, unless a test runs several tasks of a stage on one thread. */
  slotsPerWorker: number;
  /** The run's temporary directory. `undefined` for a server run, which must outlive its coordinator. */
  tempDirectory: string | undefined;
}

export interface ExecutionPlan {
  graph: Graph;
  plannerContext: PlannerContext;
  /** The write handle that each sink's `open` returned, keyed by node id. */
  tickets: Record<number, unknown>;
  /** The node ids of the sinks that have an `abort`. */
  abortable: number[];
  /** A subset of the local files and directories that the tasks access. */
  paths: string[];
  /** Set for a checkpointed run, whose sinks have no write handles at planning time. */
  namedNodes: NamedNode[];
  /** Whether any source is unbounded, and the names of the ingest streams among the sources. */
  isUnbounded: boolean;
  endpoints: string[];
  /** Keyed by node id. */
  policies: Record<number, CallPolicy>;
  /** Must be unchanged for a journal to be resumed. Each string has one line per component. */
  fingerprint: { plan: string; inputs: string };
}

/** The spool location of an edge. For a consuming execution, `files` has each producer's spool file. */
export interface SpoolWiring {
  directory: string;
  files: StoredFile[];
}

/** Describes one attempt to run a subset of a plan's tasks. */
export interface DeploymentDescriptor extends ExecutionPlan {
  id: string;
  attempt: number;
  epoch: number;
  spec: RunSpec;
  placement: Placement;
  /** Keyed by edge id. */
  spooledEdges: Record<number, SpoolWiring>;
  /** The fractions of a task's planned state memory and of a worker's buffer memory that this execution may use. */
  stateMemoryRatio: number;
  bufferMemoryRatio: number;
  /** The execution is retried on error, so errors must not be written to the spool, where consumers would read them. */
  retriesErrors: boolean;
  /** Each source task's first split, by stage. */
  firstSplits: (SplitClaim | undefined)[][];
  /** For a checkpointed run: the state directory, and the checkpoint that the tasks restore. */
  checkpoints?: { directory: string; id: number; states: OperatorState[] };
}

/** A call that is still running after its timeout and grace period. */
export interface UnresponsiveCall {
  nodeId: number;
  callId: number;
  description: string;
  /** If false, the call may only be waiting for a thread that another call is blocking. */
  isConfirmed: boolean;
}

export interface TaskReport extends TaskId {
  stats: TaskStats;
}

/** RPCs from the coordinator to an executor. The methods declared before `setUpTasks` are sent only to the driver. */
export interface ExecutorCalls {
  loadJob(job: JobSource): { name: string; settings: SettingValues };
  /** `splitSets` holds the splits of the streaming run being resumed, keyed by source name. */
  planJob(spec: RunSpec, splitSets?: Record<string, SplitSet>): ExecutionPlan;
  explainJob(spec: RunSpec): { graph: Graph; notes: string[] };
  /** Returns the job's params, and builds its flows if no required param is missing. */
  inspectJob(spec: RunSpec): { params: ParamInfo[]; endpoints?: string[] };
  buildGraph(spec: RunSpec, plannerContext: PlannerContext): Graph;
  /** If `sequences` is set, opens only the sinks whose node ids are its keys. */
  openSinks(spec: RunSpec, sequences?: Record<number, CommitSequence>): ExecutionPlan['tickets'];
  prepareStreamCommit(
    spec: RunSpec,
    sink: { nodeId: number; writeHandle: unknown; commitContext: CommitContext },
    commitMessages: TaskCommitMessage[],
  ): unknown;
  /** Returns each sink's committable, keyed by node id. A sink without an entry will not commit. */
  prepareSinks(
    spec: RunSpec,
    executionPlan: ExecutionPlan,
    commitMessages: TaskCommitMessage[],
  ): Record<number, unknown>;
  commitSinks(spec: RunSpec, writeHandles: ExecutionPlan['tickets'], committables: Record<number, unknown>): void;
  abortSinks(spec: RunSpec, writeHandles: ExecutionPlan['tickets'], commitMessages: TaskCommitMessage[]): void;
  /** Creates the tasks of `slot`, which can then receive input. */
  setUpTasks(descriptor: DeploymentDescriptor, slot: Slot): void;
  startTasks(executionId: string): void;
  /** Sets the write handles for the records after barrier `barrierId`. */
  renewWriteHandles(executionId: string, barrierId: number, writeHandles: ExecutionPlan['tickets']): void;
  injectBarrier(executionId: string, id: number): void;
  onCheckpointComplete(executionId: string, id: number): void;
  stopTasks(executionId: string): { reports: TaskReport[]; commitMessages: TaskCommitMessage[] };
  openCalls(spec: RunSpec, executionPlan: ExecutionPlan, worker: number): void;
  /** `sentAtMs` is the coordinator's time, for a worker that does not share its clock. */
  updatePermits(nodeId: number, message: AllocatorMessage, sentAtMs?: number): void;
  assignSubtasks(nodeId: number, assignments: SerializedList<Assignment>): void;
  stopSubtasks(nodeId: number): void;
  stopSubtask(nodeId: number, id: number): void;
  /** Called when the worker is draining, so that it starts no more subtasks. */
  dropQueuedSubtasks(): void;
  /** Resolves once subtasks have ended. */
  endCalls(): void;
  /** Closes sources and resources. */
  endRun(): void;
}

/** RPCs from an executor to the coordinator. */
export interface CoordinatorCalls {
  claimSplit(executionId: string, task: TaskId): SplitClaim | undefined;
  shareValue(executionId: string, task: TaskId, nodeId: number, value: unknown, isUrgent: boolean): void;
  getSharedValues(executionId: string, nodeId: number): unknown[];
  /** `checkpointId` identifies the checkpoint that will include `chunk`. */
  deliverResults(executionId: string, chunk: ResultChunk, checkpointId: number): void;
  reportStats(executionId: string, reports: TaskReport[]): void;
  reportSnapshot(executionId: string, task: TaskId, barrierId: number, snapshot: TaskSnapshot): void;
  onTaskFinished(
    executionId: string,
    report: TaskReport,
    commitMessages: TaskCommitMessage[],
    snapshot: TaskSnapshot,
  ): void;
  onTaskFailed(executionId: string, stage: number, error: PackedError): void;
  rejectRecord(executionId: string, line: string, checkpointId: number): void;
  rejectLines(
    executionId: string,
    stage: number,
    rejected: { lines: RejectedLine[]; maxRejects: number },
    checkpointId: number,
  ): void;
  readInput(executionId: string, isFirst: boolean): Uint8Array | undefined;
  readIngest(executionId: string, streamName: string, position: number | undefined): IngestBatch | undefined;
  getIngestEndPosition(executionId: string, streamName: string): number | undefined;
  trimIngest(executionId: string, streamName: string, position: number): void;
  submitSubtaskInput(
    executionId: string,
    nodeId: number,
    event: Parameters<SubtaskServices['submitInput']>[0],
  ): boolean;
  readSubtaskResults(executionId: string, nodeId: number): SubtaskResult[] | 'end';
  updatePermits(nodeId: number, message: LimiterMessage): void;
  reportOutcomes(
    nodeId: number,
    outcomes: SerializedList<SubtaskOutcome>,
    startedCount: number,
    updates?: SubtaskUpdate[],
  ): void;
  onUnresponsiveCall(call: UnresponsiveCall): void;
}

export interface ListenOptions {
  token: string;
  /** The bind address. Defaults to loopback. */
  address?: string;
}

/** RPCs from the coordinator to a worker. */
export interface WorkerCalls<Stats = unknown, SpoolFile = unknown> {
  /** Starts the executors, or restarts them if `budget` has changed. */
  configureExecutors(budget: WorkerBudget): void;
  ping(): void;
  getGauges(): WorkerGauges;
  /** The worker terminates if it receives no ping for `leaseMs`. `null` disables the timeout. */
  expectPings(leaseMs: number | null): void;
  findMissingPath(paths: string[]): string | undefined;
  sendToExecutor(thread: number, envelope: Envelope): void;
  /** Creates the worker's output buffers. With `listenOptions`, serves them over HTTP and returns the address. */
  openExchange(
    descriptor: DeploymentDescriptor,
    worker: number,
    listenOptions: ListenOptions | undefined,
  ): string | undefined;
  /** Creates the worker's exchange clients. Called after all output buffers exist. */
  connectExchange(executionId: string, origins: (string | undefined)[]): void;
  /** Finalizes the spool files that the worker's tasks wrote, and returns them keyed by `edge.task`. */
  finishSpool(executionId: string): Record<string, SpoolFile>;
  closeExchange(executionId: string): Stats | undefined;
}

/** Events from a worker to the coordinator. */
export interface WorkerEvents {
  onExecutorMessage(thread: number, envelope: Envelope): void;
  onExchangeError(executionId: string, error: PackedError): void;
  /** An executor thread has crashed, which makes the worker unusable. */
  onExecutorExit(error: PackedError): void;
  onUnresponsiveCall(call: UnresponsiveCall): void;
}
