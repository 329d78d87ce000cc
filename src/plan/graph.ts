/** The serializable form of a plan. The coordinator and a worker's main thread use only this form of a job. */
import type { Route } from './node.ts';

export interface StageInfo {
  id: number;
  tasks: number;
  /** The names of the stage's source, if any, and operators. */
  steps: string[];
  /** The split count and estimated size of the stage's source. */
  splits?: number;
  bytes?: number;
  isReadOnce?: boolean;
  /** The source's node id, if checkpoints record its read position. */
  checkpoints?: number;
  /** In a streaming run, the stage produces the right side of a join. */
  isTable?: boolean;
  /** The stage's single task must run on the driver. */
  isOnLead?: boolean;
  /** The stage has one task per worker. */
  isPerWorker?: boolean;
  /** The stage delivers the run's results. */
  delivers?: boolean;
  /** Set if the stage writes to a sink: whether a single task or only the entire sink can be restarted. */
  sink?: 'by-task' | 'whole';
  /** The node ids of the subtask journals that the stage reads and writes. */
  reads?: number;
  feeds?: number;
}

export interface EdgeInfo {
  id: number;
  from: number;
  to: number;
  route: Route;
  /** The edge carries segment markers, and a consumer with several producers reads the segments in order. */
  isOrdered: boolean;
  /** A full output buffer spills to disk instead of blocking the task. */
  spills: boolean;
}

export interface Graph {
  stages: StageInfo[];
  edges: EdgeInfo[];
}

/** An executor thread. */
export interface Slot {
  worker: number;
  thread: number;
}

/** Placeholder slot for a task that is not part of this deployment. */
export const EXTERNAL_SLOT: Slot = { worker: -1, thread: 0 };

/** The slot of each task of each stage. */
export type Placement = Slot[][];

export interface TaskId {
  stage: number;
  task: number;
}

export const describeStage = ({ id, steps }: StageInfo): string => `${id} (${steps.join(' → ') || 'pass-through'})`;
