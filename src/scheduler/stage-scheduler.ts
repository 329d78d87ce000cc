/**
 * The state of one attempt at a plan's tasks, as a pure state machine: events in, commands out, with no clock or I/O.
 * Duplicate events and events from finished tasks have no effect.
 */

import type { Checkpoint, SplitClaim, TaskSnapshot } from '../plan/checkpoint.ts';
import type { Graph, TaskId } from '../plan/graph.ts';
import type { TaskCommitMessage } from '../protocol/rpc.ts';
import { SplitQueue } from './split-queue.ts';

export type StageEvent =
  | { type: 'finished'; task: TaskId; commitMessages: TaskCommitMessage[]; snapshot: TaskSnapshot }
  | { type: 'offered'; task: TaskId; nodeId: number; value: unknown; isUrgent: boolean }
  | { type: 'checkpointDue' }
  | { type: 'snapshot'; task: TaskId; barrier: number; snapshot: TaskSnapshot };

export type StageCommand =
  | { type: 'commit'; commitMessages: TaskCommitMessage[] }
  | { type: 'share'; nodeId: number; values: unknown[] }
  | { type: 'barrier'; id: number }
  | { type: 'saveCheckpoint'; checkpoint: Checkpoint; commitMessages: TaskCommitMessage[]; isLast: boolean };

interface TaskState extends TaskId {
  /** The task's state when it finished, which is used in every later checkpoint. */
  finalSnapshot?: TaskSnapshot;
  barrierSnapshot?: TaskSnapshot;
}

export class StageScheduler {
  private readonly tasks: TaskState[][];
  private readonly splitQueues: (SplitQueue | undefined)[];
  private readonly commitMessages: TaskCommitMessage[] = [];
  private readonly offers = new Map<number, { stage: number; values: Map<number, unknown>; isResolved: boolean }>();
  private readonly takesCheckpoints: boolean;
  private readonly tableStageIds: number[];
  private barrier: { id: number; isOpen: boolean };

  /** `restored` (even if empty) enables checkpoints. `attemptTasks` limits the attempt to a subset of the tasks. */
  constructor({ stages }: Graph, restored?: Checkpoint, attemptTasks?: TaskId[]) {
    this.tasks = stages.map(({ id, tasks }) =>
      attemptTasks
        ? attemptTasks.filter(({ stage }) => stage === id).map((task) => ({ ...task }))
        : Array.from({ length: tasks }, (_, task) => ({ stage: id, task })),
    );
    this.splitQueues = stages.map(({ id, tasks, splits }) => {
      const assignment = this.tasks[id].length === 1 ? { first: this.tasks[id][0].task, stride: tasks } : undefined;
      return splits === undefined ? undefined : new SplitQueue(splits, restored?.sources[id], assignment);
    });
    this.takesCheckpoints = restored !== undefined;
    this.tableStageIds = stages.filter(({ isTable }) => isTable).map(({ id }) => id);
    this.barrier = { id: restored?.id ?? 0, isOpen: false };
  }

  claimSplit(stage: number): SplitClaim | undefined {
    return this.splitQueues[stage]?.claimSplit();
  }

  isFinished(stage: number): boolean {
    return this.tasks[stage].every(({ finalSnapshot }) => finalSnapshot);
  }

  handleEvent(event: StageEvent): StageCommand[] {
    if (event.type === 'checkpointDue') {
      if (this.barrier.isOpen || this.areAllFinished) return [];
      this.barrier = { id: this.barrier.id + 1, isOpen: true };
      return [{ type: 'barrier', id: this.barrier.id }];
    }
    const task = this.tasks[event.task.stage].find((candidate) => candidate.task === event.task.task) as TaskState;
    if (task.finalSnapshot) return [];
    if (event.type === 'offered') {
      const offer = this.offers.getOrInsertComputed(event.nodeId, () => ({
        stage: task.stage,
        values: new Map(),
        isResolved: false,
      }));
      offer.values.set(task.task, event.value);
      return this.resolveOffers(event.isUrgent ? event.nodeId : undefined);
    }
    if (event.type === 'snapshot') {
      if (this.barrier.isOpen && event.barrier === this.barrier.id) task.barrierSnapshot = event.snapshot;
      return this.completeCheckpoint();
    }
    task.finalSnapshot = event.snapshot;
    this.commitMessages.push(...event.commitMessages);
    if (!this.areAllFinished) return [...this.resolveOffers(), ...this.completeCheckpoint()];
    const pendingCommands = this.completeCheckpoint();
    // The end of a stream triggers a final checkpoint.
    this.barrier = { id: this.barrier.id + 1, isOpen: this.takesCheckpoints };
    return [
      ...pendingCommands,
      ...this.completeCheckpoint(true),
      { type: 'commit', commitMessages: this.commitMessages },
    ];
  }

  private get areAllFinished(): boolean {
    return this.tasks.every((_, stage) => this.isFinished(stage));
  }

  /** Shares a node's values once each task has offered one or has finished (as after an error) without offering. */
  private resolveOffers(urgentNodeId?: number): StageCommand[] {
    const commands: StageCommand[] = [];
    for (const [nodeId, offer] of this.offers) {
      const isComplete = this.tasks[offer.stage].every(
        ({ task, finalSnapshot }) => finalSnapshot || offer.values.has(task),
      );
      if (offer.isResolved || !(isComplete || nodeId === urgentNodeId)) continue;
      offer.isResolved = true;
      commands.push({ type: 'share', nodeId, values: [...offer.values.values()] });
    }
    return commands;
  }

  private completeCheckpoint(isLast = false): StageCommand[] {
    const checkpointedTasks = this.tasks.flat().filter(({ stage }) => !this.tableStageIds.includes(stage));
    if (
      !this.barrier.isOpen ||
      !checkpointedTasks.every(({ barrierSnapshot, finalSnapshot }) => barrierSnapshot ?? finalSnapshot)
    )
      return [];
    const getSnapshot = ({ barrierSnapshot, finalSnapshot }: TaskState) =>
      (barrierSnapshot ?? finalSnapshot) as TaskSnapshot;
    const checkpoint: Checkpoint = {
      id: this.barrier.id,
      sources: {},
      states: checkpointedTasks.flatMap((task) => getSnapshot(task).states),
    };
    for (const [stage, queue] of this.splitQueues.entries()) {
      if (!queue || this.tableStageIds.includes(stage)) continue;
      const progress = this.tasks[stage].map((task) => getSnapshot(task).progress);
      const done = progress.flatMap((taskProgress) => taskProgress?.done ?? []);
      const partial = progress.flatMap((taskProgress) => taskProgress?.current ?? []);
      const restored = queue.getRestoredProgress(new Set([...done, ...partial.map(({ split }) => split)]));
      checkpoint.sources[stage] = { done: [...restored.done, ...done], partial: [...restored.partial, ...partial] };
    }
    const commitMessages = checkpointedTasks.flatMap((task) => getSnapshot(task).commitMessages ?? []);
    for (const task of checkpointedTasks) {
      if (!task.barrierSnapshot) task.finalSnapshot = { ...(task.finalSnapshot as TaskSnapshot), commitMessages: [] };
      task.barrierSnapshot = undefined;
    }
    this.barrier.isOpen = false;
    return [{ type: 'saveCheckpoint', checkpoint, commitMessages, isLast }];
  }
}
