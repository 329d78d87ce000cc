/** A consistent snapshot of a run: each source's read position, and every operator's state at that position. */
import { MillraceError } from '../base/errors/errors.ts';
import type { StoredFile } from '../files/file-system.ts';
import type { Frame } from '../page/frame.ts';

export interface SplitClaim {
  split: number;
  /** The resume position within the split. */
  position?: unknown;
}

/** The read progress of one source task. */
export interface SourceProgress {
  done: number[];
  current?: SplitClaim;
}

/** A split that is in neither `done` nor `partial` has not been started. */
export interface SourceState {
  done: number[];
  partial: SplitClaim[];
}

export interface OperatorState {
  /** The `NamedNode` name, which is stable across edits of the job. */
  name: string;
  /** The writing task's index and its stage's task count, which determine the key groups in this state. */
  task: number;
  tasks: number;
  /** Sealed frames: inline if the state is small, otherwise concatenated in a file. */
  frames: Frame[] | { file: StoredFile; lengths: number[] };
  shared: unknown[];
}

export interface TaskCommitMessage {
  nodeId: number;
  task: number;
  commitMessage: unknown;
}

export interface TaskSnapshot {
  progress?: SourceProgress;
  states: OperatorState[];
  /** Commit messages for the sink output written since the task's previous snapshot. */
  commitMessages?: TaskCommitMessage[];
}

export interface Checkpoint {
  id: number;
  /** Keyed by stage id. */
  sources: Record<number, SourceState>;
  states: OperatorState[];
}

/** Identifies a source, a sink or a stateful operator in checkpoints. */
export interface NamedNode {
  nodeId: number;
  role: 'source' | 'state' | 'sink';
  /** The node's kind and its ordinal among the nodes of that kind, such as `aggregateBy #2`. */
  name: string;
  /** State is restored only into a node with an equal signature. */
  signature: string;
}

export const createCorruptCheckpointError = (path: string, cause?: string): MillraceError =>
  new MillraceError(
    'CANNOT_RECOVER',
    `The checkpoint file ${path} is missing or corrupt${cause ? ` (${cause})` : ''}, so no state was restored.`,
    {
      hint: 'Restore state.storage from a backup, or start a new run.',
    },
  );
