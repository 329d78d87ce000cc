/** The logical plan: immutable nodes with their own factories, so the engine depends on no specific operator. */

import { type Fields, mergeFields } from '../base/fields.ts';
import type { Settings } from '../base/settings/settings.ts';
import type { TempDirectory } from '../files/temp-directory.ts';
import type { CallPolicy, PolicySource } from './limits.ts';
import type { Operator, OperatorContext, RunServices, Tuning } from './operator.ts';
import type { Lag } from './stats.ts';
import type { RunnerContext, SubtaskRunner } from './subtask.ts';

export interface Reader<T = unknown> {
  read(): T[] | 'end' | Promise<T[] | 'end'>;
  /** Returns a serializable resume position. Called between reads. If absent, checkpoints wait for the split to end. */
  getPosition?(): unknown;
  /** Called when a checkpoint at `position` completes. Earlier input will not be read again. */
  onCheckpointComplete?(position: unknown): void;
  /** Returns the amount of available input that has not been read. */
  getLag?(): Lag;
  close?(): void;
}

/** A source's splits, listed once per run and sent to every executor. */
export interface SplitSet<L = unknown> {
  /** May be Infinity. */
  splits: number;
  /** The estimated input size. `undefined` for a source that may be unbounded. */
  bytes?: number;
  details: L;
}

export interface ListContext {
  parallelism: number;
  settings: Settings;
  tuning: Tuning;
}

export interface OpenContext {
  settings: Settings;
  position?: unknown;
  takesCheckpoints: boolean;
  /** The reader may omit other fields from its records, but must still validate them. */
  getRequiredFields(): Fields;
  run: RunServices;
}

export interface Source<T = unknown, L = unknown> {
  /** Whether reading the source again returns the same records. */
  isReplayable: boolean;
  /** An unbounded source makes its run a streaming run. It has one split, and `close` ends a pending read. */
  isUnbounded?: boolean;
  /** The name of the ingest stream that the source reads. */
  endpoint?: string;
  /** Invalid records are written to the rejects file, and the run continues. */
  rejectsInvalidRecords?: boolean;
  /** For a hot source: an in-thread run opens it before `subscribe` returns, so that no records are missed. */
  openEagerly?(): Reader<T>;
  listSplits(context: ListContext): SplitSet<L> | Promise<SplitSet<L>>;
  open(details: L, split: number, context: OpenContext): Reader<T>;
  /** Returns lines that identify the input, which `--resume` compares to detect changes. */
  getFingerprint?(details: L): string[];
  /** Returns the files that must be accessible on every worker. */
  getPaths?(details: L): string[];
  /** Releases resources acquired by `listSplits`. Called on the same executor, unless its worker is lost. */
  close?(details: L): void | Promise<void>;
}

/** In a checkpointed run, a sink has one write handle per checkpoint interval. Up to three are open concurrently. */
export interface CommitSequence {
  runId: string;
  /** The number of commits decided before this one. At `open` it is a lower bound: more commits may precede it. */
  commitNumber: number;
}

export interface CommitContext<Committable = unknown> extends CommitSequence {
  /** The result of `prepare` for the previous commit, which has completed. */
  previousCommittable: Committable | undefined;
}

/**
 * A sink's two-phase commit, which runs on the driver. Its tasks are ordinary operators that report commit messages.
 * Write handles, commit messages and committables must be serializable: each method may run in a different process.
 */
export interface Sink<WriteHandle = unknown, CommitMessage = unknown, Committable = unknown> {
  /** The output destination. Must be unique among a job's sinks. */
  target: string;
  /** The sink's single task runs on the driver, so these methods can share in-memory objects with it. */
  runsOnDriver?: boolean;
  /** Only output listed in commit messages is committed, so one task can be retried without restarting the others. */
  supportsTaskRetry?: boolean;
  /** Commits must follow stream order, so a streaming source must not be read by parallel tasks. */
  needsOrder?: boolean;
  /** Returns the files and directories that must be accessible on every worker. */
  getPaths?(writeHandle: WriteHandle): string[];
  /** Called before tasks start. Throws if the sink could not commit. `storageDirectory` is `state.storage`. */
  open(
    tempDirectory: TempDirectory,
    sequence: CommitSequence | undefined,
    storageDirectory: string,
  ): WriteHandle | Promise<WriteHandle>;
  /** Performs all fallible work, without publishing the output. */
  prepare(
    writeHandle: WriteHandle,
    commitMessages: CommitMessage[],
    commitContext?: CommitContext<Committable>,
  ): Committable | Promise<Committable>;
  /** Publishes the output. Must be idempotent: after a crash it is called again to complete the commit. */
  commit(writeHandle: WriteHandle, committable: Committable): void | Promise<void>;
  /**
   * Deletes the staged output of a `writeHandle` that will not commit or whose commit failed. `commitMessages` are
   * those reported by tasks. When the stages restart, the sink is aborted and reopened.
   */
  abort?(writeHandle: WriteHandle, commitMessages: CommitMessage[]): void | Promise<void>;
}

export type Route = 'gather' | 'hash' | 'range' | 'round-robin' | 'broadcast' | 'forward';

export interface OperatorSpec {
  name: string;
  createOperator(context: OperatorContext): Operator;
  /** A stateful operator is allocated a share of the worker's state memory. */
  isStateful?: boolean;
  /** Set if the operator takes snapshots. State is matched by its ordinal within `kind`, and by `signature`. */
  state?: { kind: string; signature: string };
  /** Defined if the operator's state cannot be checkpointed. `hint` describes the workaround. */
  getCheckpointBlocker?(): { subject: string; hint: string };
  /** Set if the operator emits only at the end of its input: the error hint for an unbounded input. */
  unboundedInputHint?: string;
  /** The output may be bounded even if the input is unbounded. */
  mayEnd?: boolean;
  /** Returns the advice that `explain` prints for an operator that runs as a single task. */
  getAdvice?(): string;
}

/** How records are partitioned over an operator's tasks. The planner omits the exchange between two single tasks. */
export interface ExchangeSpec {
  route: Route;
  /** Each consumer requires its records in stream order. Ignored if the stream is unordered. */
  needsOrder?: boolean;
  /** The exchange only preserves order, and is omitted if the stream is unordered. */
  isForOrderOnly?: boolean;
  /** Runs last in the producing stage. A hash or range route needs one, to set each batch's `target`. */
  preShuffleOperator?: OperatorSpec;
  /** `'workers'` means one task per worker. */
  taskCount?: number | 'workers';
  /** Returns the number of user records that the exchanged `record` represents. */
  getWeight?(record: never): number;
}

export interface SourceNode {
  kind: 'source';
  name: string;
  source: Source;
  /** The operator whose subtask results this source emits. */
  subtaskProducer?: OperatorNode;
}

export interface OperatorNode extends OperatorSpec {
  kind: 'operator';
  input: PlanNode;
  order: 'preserved' | 'sorted' | 'unspecified';
  exchange?: ExchangeSpec;
  sink?: Sink;
  /** The operator delivers the run's results. */
  deliversResults?: boolean;
  /** Defined for an operator whose calls acquire permits. */
  resolvePolicy?(source: PolicySource): CallPolicy;
  createRunner?(context: RunnerContext): SubtaskRunner;
  /** Returns the input fields needed to produce `requiredFields`. If absent, all input fields are required. */
  getRequiredInputFields?(requiredFields: Fields): Fields;
  /** Metadata that an upstream node's `fuseOperator` can inspect. */
  traits?: object;
  /** Returns a node that fuses this operator with `next`, its only consumer, or `undefined` if they cannot be fused. */
  fuseOperator?(next: OperatorNode): OperatorNode | undefined;
}

export interface JoinNode extends OperatorSpec {
  kind: 'join';
  input: PlanNode;
  /** The side input, which is read to its end first. */
  side: PlanNode;
  strategy: 'auto' | 'broadcast' | 'partitioned';
  partition: { input: ExchangeSpec; side: ExchangeSpec };
  getRequiredInputFields(requiredFields: Fields): [input: Fields, side: Fields];
}

export interface MergeNode {
  kind: 'merge';
  name: string;
  inputs: PlanNode[];
}

export type PlanNode = SourceNode | OperatorNode | JoinNode | MergeNode;

export function getInputs(node: PlanNode): PlanNode[] {
  if (node.kind === 'source') return node.subtaskProducer ? [node.subtaskProducer] : [];
  if (node.kind === 'merge') return node.inputs;
  return node.kind === 'join' ? [node.input, node.side] : [node.input];
}

/** Returns `terminalNodes` and all their upstream nodes in topological order. A node's index is its id. */
export function collectNodes(terminalNodes: readonly PlanNode[]): PlanNode[] {
  const visited = new Set<PlanNode>();
  const visitNode = (node: PlanNode) => {
    if (visited.has(node)) return;
    getInputs(node).forEach(visitNode);
    visited.add(node);
  };
  terminalNodes.forEach(visitNode);
  return [...visited];
}

/** Returns, for each input of `node`, the fields needed to produce `requiredFields`. */
function getRequiredInputFields(node: PlanNode, requiredFields: Fields): Fields[] {
  if (node.kind === 'join') return node.getRequiredInputFields(requiredFields);
  if (node.kind === 'merge') return node.inputs.map(() => requiredFields);
  return [(node.kind === 'operator' && node.getRequiredInputFields?.(requiredFields)) || 'all'];
}

/** Returns, for each node, the output fields that downstream operators can access. */
export function computeRequiredFields(terminalNodes: readonly PlanNode[]): Map<PlanNode, Fields> {
  const fieldsByNode = new Map<PlanNode, Fields>(terminalNodes.map((terminalNode) => [terminalNode, 'all']));
  for (const node of collectNodes(terminalNodes).reverse()) {
    const inputFields = getRequiredInputFields(node, fieldsByNode.get(node) as Fields);
    for (const [index, input] of getInputs(node).entries())
      fieldsByNode.set(input, mergeFields(fieldsByNode.get(input), inputFields[index]));
  }
  return fieldsByNode;
}
