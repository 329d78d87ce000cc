/**
 * Commits a streaming run's sinks once per checkpoint. Each committable is persisted with its checkpoint before the
 * commit, and each write handle before use, so that recovery can complete the commit and abort the open handles.
 */

import { MillraceError } from '../../base/errors/errors.ts';
import type { NamedNode } from '../../plan/checkpoint.ts';
import type { CommitSequence } from '../../plan/node.ts';
import type { ExecutionPlan, RunSpec, TaskCommitMessage } from '../../protocol/rpc.ts';
import type { WorkerHandle } from '../workers/worker-handle.ts';
import type { WorkerPool } from '../workers/worker-pool.ts';

interface SinkRecord {
  /** Open write handles that have no commit decision yet. */
  open: unknown[];
  commits: number;
  /** The committable of the last commit decision. `pending` holds its write handle until the commit completes. */
  prepared?: unknown;
  pending?: { ticket: unknown };
}

/** Keyed by sink name. */
export type StreamCommitterState = Record<string, SinkRecord>;

type WriteHandles = ExecutionPlan['tickets'];

export class StreamCommitter {
  private readonly sinks: NamedNode[];
  /** Reusable write handles from checkpoint intervals that wrote no records, by node id. */
  private unusedHandles: WriteHandles = {};
  private committingWorker: WorkerHandle | undefined;

  constructor(
    private readonly spec: RunSpec,
    private readonly pool: WorkerPool,
    namedNodes: NamedNode[],
    readonly state: StreamCommitterState,
  ) {
    this.sinks = namedNodes.filter(({ role }) => role === 'sink');
    for (const [name, { pending }] of Object.entries(state)) {
      if (!pending || this.sinks.some((sink) => sink.name === name)) continue;
      throw new MillraceError(
        'CANNOT_RECOVER',
        `The checkpoint has a pending commit for the sink ${name}, which is no longer in the job.`,
        {
          hint: 'Resume once with that sink, and then remove it.',
        },
      );
    }
    for (const { name } of this.sinks) state[name] ??= { open: [], commits: 0 };
  }

  get isEmpty(): boolean {
    return this.sinks.length === 0;
  }

  get hasUnusedHandles(): boolean {
    return Object.keys(this.unusedHandles).length > 0;
  }

  get hasPendingCommit(): boolean {
    return this.sinks.some(({ name }) => this.state[name].pending);
  }

  /** Returns a write handle for each sink. `hasNewHandles` means that `state` changed and must be persisted. */
  async open(): Promise<{ writeHandles: WriteHandles; hasNewHandles: boolean }> {
    const { unusedHandles, state } = this;
    const sinksToOpen = this.sinks.filter(({ nodeId }) => !(nodeId in unusedHandles));
    const commitSequences = sinksToOpen.map(({ nodeId, name }): [number, CommitSequence] => [
      nodeId,
      { runId: this.spec.run.id, commitNumber: state[name].commits },
    ]);
    this.unusedHandles = {};
    const openedHandles =
      sinksToOpen.length > 0
        ? await this.pool.driver.call('openSinks', this.spec, Object.fromEntries(commitSequences))
        : {};
    for (const { nodeId, name } of sinksToOpen) state[name].open.push(openedHandles[nodeId]);
    return { writeHandles: { ...unusedHandles, ...openedHandles }, hasNewHandles: sinksToOpen.length > 0 };
  }

  /** Returns a function that writes the commit decision to `state`. If `isLast`, a never-used sink commits too. */
  async prepare(writeHandles: WriteHandles, commitMessages: TaskCommitMessage[], isLast: boolean): Promise<() => void> {
    const stateUpdates: (() => void)[] = [];
    for (const { nodeId, name } of this.sinks) {
      const sinkRecord = this.state[name];
      const writeHandle = writeHandles[nodeId];
      if (!commitMessages.some((message) => message.nodeId === nodeId) && !(isLast && sinkRecord.commits === 0)) {
        this.unusedHandles[nodeId] = writeHandle;
        continue;
      }
      const commitContext = {
        runId: this.spec.run.id,
        commitNumber: sinkRecord.commits,
        previousCommittable: sinkRecord.prepared,
      };
      const committable = await this.pool.driver.call(
        'prepareStreamCommit',
        this.spec,
        { nodeId, writeHandle, commitContext },
        commitMessages,
      );
      stateUpdates.push(() => {
        this.state[name] = {
          open: sinkRecord.open.filter((openHandle) => openHandle !== writeHandle),
          commits: sinkRecord.commits + 1,
          prepared: committable,
          pending: { ticket: writeHandle },
        };
      });
    }
    return () => {
      for (const applyUpdate of stateUpdates) applyUpdate();
    };
  }

  async commit(): Promise<void> {
    // The lost worker may be unreachable but still committing.
    if (this.committingWorker?.isLost) await this.committingWorker.kill();
    for (const { nodeId, name } of this.sinks) {
      const sinkRecord = this.state[name];
      if (!sinkRecord.pending) continue;
      this.committingWorker = this.pool.driverWorker;
      await this.pool.driver.call(
        'commitSinks',
        this.spec,
        { [nodeId]: sinkRecord.pending.ticket },
        { [nodeId]: sinkRecord.prepared },
      );
      sinkRecord.pending = undefined;
    }
    this.committingWorker = undefined;
  }

  /** Aborts every open write handle, passing the commit messages that `intervals` has for it, if any. */
  async abort(intervals: { writeHandles: WriteHandles; commitMessages: TaskCommitMessage[] }[]): Promise<void> {
    this.unusedHandles = {};
    for (const { nodeId, name } of this.sinks) {
      for (const writeHandle of [...this.state[name].open]) {
        const commitMessages =
          intervals.find(({ writeHandles }) => writeHandles[nodeId] === writeHandle)?.commitMessages ?? [];
        await this.pool.driver.call('abortSinks', this.spec, { [nodeId]: writeHandle }, commitMessages);
        this.state[name].open.shift();
      }
    }
  }
}
