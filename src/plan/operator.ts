/** The contract between the task loop and every operator. */

import type { Settings } from '../base/settings/settings.ts';
import type { Page } from '../page/page.ts';
import type { ShapedColumns } from '../page/shape-code.ts';
import type { SpillFile } from '../page/spill.ts';
import type { IngestServices } from './ingest.ts';
import type { CallHost, RejectedLine, RejectedRecord } from './limits.ts';
import type { SubtaskServices } from './subtask.ts';

/**
 * Marks the start of a segment. A stream is ordered by segment index, then by record order within the segment.
 * A task processes segments in ascending order.
 */
export type Segment = { kind: 'segment'; index: number };
/** No record with an earlier event time follows. Infinity marks the end of the stream, `IDLE_TIME` an idle input. */
export type Watermark = { kind: 'watermark'; time: number };
export type Barrier = { kind: 'barrier'; id: number };
/** An error that propagates in stream order and terminates the stream. */
export type Failure = { kind: 'error'; error: unknown };
export type Signal = Segment | Watermark | Barrier | Failure;

export const createWatermark = (time: number): Watermark => ({ kind: 'watermark', time });
export const END: Watermark = { kind: 'watermark', time: Infinity };

export interface Batch<T = unknown> {
  kind: 'batch';
  records: T[];
  /** The page that `records` were decoded from, for an operator that retains pages instead of objects. */
  page?: Page<T>;
  /** The same records in columnar form. Valid only until the batch has been passed to the next operator. */
  columns?: ShapedColumns;
  /** The index of the consumer task for these records. Set by the exchange's `preShuffleOperator`. */
  target?: number;
}

export type Element<T = unknown> = Batch<T> | Signal;

export type Status =
  /** Has no output, and accepts more input. */
  | 'ready'
  /** Currently accepts only side input. */
  | 'side'
  /** Has async work in progress, and will call `wake`. */
  | 'busy'
  /** Is blocked by backpressure from an external consumer, and will call `wake`. */
  | 'blocked'
  /** Has finished early, which cancels its upstream operators. */
  | 'done';

export type PullResult<O> = O[] | Batch<O> | Segment | Watermark | Status;

/**
 * All methods are synchronous. The task loop pushes records or a signal only after `pull` returns `'ready'`, and
 * forwards a signal to the next operator only when `pull` returns `'ready'` again.
 */
export interface Operator<I = unknown, O = unknown> {
  /** The operator emits its own segment markers, and those of its input are not forwarded. */
  readonly ownsOrder?: boolean;
  /** The operator emits watermarks itself, after its buffered records. The chain still forwards `END`. */
  readonly defersWatermarks?: boolean;
  push(records: I[], page?: Page<I>): void;
  /** Called instead of `push` for columnar input, to avoid materializing every record as an object. */
  pushColumns?(columns: ShapedColumns, page?: Page<I>): void;
  pull(): PullResult<O>;
  /** Receives the next batch of the side input, or `undefined` at its end. */
  pushSideInput?(batch: Batch | undefined): void;
  startSegment?(index: number): void;
  advanceWatermark?(time: number): void;
  /** Called before a barrier. The operator must emit any buffered output that its snapshot does not include. */
  flush?(): void;
  /** Handles an upstream error. If this method is absent, the operator is closed and the error propagates. */
  handleError?(error: unknown): void;
  /** Called on a drained operator at a barrier and at the end. The chunks are consumed before processing resumes. */
  snapshot?(): Iterable<unknown>;
  /** Receives each `chunk` of every previous task's snapshot that may contain this task's keys. */
  restore?(chunk: unknown): void;
  /** Returns a small value to restore in all tasks of this node and of its exchange's `preShuffleOperator`. */
  snapshotSharedState?(): unknown;
  /** Called before `restore`, with every `snapshotSharedState` value of the node and of its `preShuffleOperator`. */
  restoreSharedState?(values: unknown[]): void;
  close?(): void;
}

/** Size overrides with which tests exercise splitting and spilling on small inputs. */
export interface Tuning {
  /** The split size: bytes for a file, records for an array. */
  splitSize?: number;
  /** The memory limit per stateful operator. */
  stateBytes?: number;
}

export interface OperatorContext {
  readonly taskIndex: number;
  readonly taskCount: number;
  /** The number of consumers of the stage's output exchange. */
  readonly targetCount: number;
  /** Whether the planner kept the node's exchange. If so, the input is the output of its `preShuffleOperator`. */
  readonly isExchanged: boolean;
  /** Whether the input is finite and is not processed in streaming mode. */
  readonly isBounded: boolean;
  /** The operator serves one subscription to a plain Observable: it must start cheaply, and stores state as objects. */
  readonly isPlain: boolean;
  /** The operator spills when its state exceeds this limit. */
  readonly memoryBytes: number;
  readonly settings: Settings;
  wake(): void;
  /** Whether the task is waiting for its main input and has capacity to process it. */
  isStarved(): boolean;
  /** Creates a spill file, which is closed no later than the task. */
  createSpillFile(): SpillFile;
  readonly run: RunServices;
}

/** Run-level services available to an operator. */
export interface RunServices {
  /** The 1-based attempt number of this execution. */
  readonly attempt: number;
  readonly epoch: number;
  readonly worker: number;
  /** Returns this thread's `CallHost`. Only for an operator that defines `resolvePolicy`. */
  getCallHost(): CallHost;
  readonly subtasks: SubtaskServices;
  readonly ingest: IngestServices;
  rejectRecord(rejectedRecord: RejectedRecord): void;
  /** Resolves once `lines` are written. The run fails if the stage's tasks reject more than `maxRejects` in total. */
  rejectLines(lines: RejectedLine[], maxRejects: number): Promise<void>;
  /**
   * Returns the next chunk of the run's standard input, or `undefined` at EOF. Calls must not overlap.
   * The call after next may overwrite the returned buffer. `isFirst` may be true only once per run.
   */
  readInput(isFirst: boolean): Promise<Uint8Array | undefined>;
  /** Shares `value` with the operator's other tasks. `isUrgent` resolves `getSharedValues` without waiting for all. */
  shareValue(value: unknown, isUrgent: boolean): void;
  /** Returns the values passed to `shareValue`. Every task receives the same values. */
  getSharedValues(): Promise<unknown[]>;
  /** The value that this operator's sink returned from `open`. */
  readonly writeHandle: unknown;
  /** Reports that this task's part of the sink is complete. */
  reportCommitMessage(commitMessage: unknown): void;
  /** Sends `chunk` to the run's caller. Resolves once it has been consumed. */
  deliverResults(chunk: unknown): Promise<void>;
  /** Counts records that leave the stage other than through an exchange. */
  countOutputRecords(recordCount: number): void;
}
