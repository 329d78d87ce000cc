/**
 * Takes a streaming run's checkpoints sequentially, and starts each attempt from the latest. A checkpoint takes effect
 * in one atomic write to the run record, together with the sinks' committables. The sinks commit only after that write.
 */
import { basename } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { createDeferred, type Deferred } from '../../base/async/deferred.ts';
import { Mutex } from '../../base/async/mutex.ts';
import { setLongTimeout, waitWithTimeout } from '../../base/async/timer.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import { getFileSystem, joinPath } from '../../files/file-systems.ts';
import { createRandomId } from '../../files/temp-directory.ts';
import type { Checkpoint } from '../../plan/checkpoint.ts';
import type { DeploymentDescriptor, ExecutionPlan, RunSpec, TaskCommitMessage } from '../../protocol/rpc.ts';
import type { BatchCommitter } from '../commit/batch-committer.ts';
import type { RejectWriter } from '../commit/reject-writer.ts';
import { StreamCommitter } from '../commit/stream-committer.ts';
import type { CheckpointListener, RegionAttempt } from '../execution/region-attempt.ts';
import { getCheckpointDirectory } from '../run/run-files.ts';
import type { RunState } from '../run/run-state.ts';
import type { WorkerPool } from '../workers/worker-pool.ts';
import {
  type CheckpointManifest,
  getStateBytes,
  listStateFiles,
  NO_CHECKPOINT,
  readManifest,
  type StreamRecord,
  writeChecksummedFile,
} from './checkpoint-files.ts';

export interface CheckpointCoordinatorOptions {
  state: RunState;
  spec: RunSpec;
  pool: WorkerPool;
  committer: BatchCommitter;
}

/** The state of the interval between two checkpoint barriers. */
interface CheckpointInterval {
  writeHandles: ExecutionPlan['tickets'];
  commitMessages: TaskCommitMessage[];
  rejectWriter: RejectWriter;
  /** When the barrier that ends this interval was sent, from `performance.now()`. */
  barrierSentAtMs?: number;
}

interface ActiveAttempt {
  attempt: RegionAttempt;
  /** The manifest of the checkpoint that the attempt started from. */
  initialManifest: CheckpointManifest;
  startedMs: number;
  /** Replaced for each checkpoint operation: `Promise.race` leaks a reaction on a promise that never settles. */
  stopSignal: Deferred<void>;
  cancelTimer?(): void;
}

const STOP_TIMEOUT_MS = 5000;
/** An attempt with no new input counts as having made progress once it has taken checkpoints for this long. */
const HEALTHY_AFTER_MS = 600_000;

export class CheckpointCoordinator implements CheckpointListener {
  private readonly directory: string;
  private readonly mutex = new Mutex();
  private streamRecord!: StreamRecord;
  private streamCommitter: StreamCommitter | undefined;
  private manifest = NO_CHECKPOINT;
  /** Keyed by the id of the checkpoint that ends the interval. */
  private readonly intervals = new Map<number, CheckpointInterval>();
  private activeAttempt: ActiveAttempt | undefined;
  private isClosed = false;
  private failure: { error: unknown } | undefined;

  constructor(private readonly options: CheckpointCoordinatorOptions) {
    this.directory = getCheckpointDirectory(options.spec.settings, options.spec.run.id);
  }

  get latestCheckpoint(): Checkpoint {
    const { id, sources, states } = this.manifest;
    return {
      id,
      states,
      sources: Object.fromEntries(this.getSourceStages().map(([stage, name]) => [stage, sources[name]])),
    };
  }

  /** Loads the latest checkpoint. Returns the path of a file that must be accessible to every worker. */
  async open(): Promise<string> {
    const { state, spec, pool, committer } = this.options;
    const { namedNodes, plannerContext } = committer.executionPlan;
    const previousRecord = state.record.recovery.stream;
    if (previousRecord?.manifest) this.manifest = await readManifest(previousRecord.manifest);
    this.assertStateCompatible();
    const splitSetEntries = namedNodes
      .filter(({ role }) => role === 'source')
      .map(({ nodeId, name }) => [name, plannerContext.splitSets[nodeId]]);
    const splitSetsFile = await writeChecksummedFile(
      joinPath(this.directory, `splits-${createRandomId()}`),
      Object.fromEntries(splitSetEntries),
    );
    this.streamCommitter = new StreamCommitter(spec, pool, namedNodes, structuredClone(previousRecord?.sinks ?? {}));
    this.streamRecord = {
      listings: splitSetsFile,
      manifest: previousRecord?.manifest,
      sinks: this.streamCommitter.state,
    };
    await this.saveStreamRecord();
    return splitSetsFile.path;
  }

  /** Called before each attempt. Completes the pending commit, and discards all state after the latest checkpoint. */
  async restoreLatestCheckpoint(): Promise<void> {
    const { state, committer } = this.options;
    const streamCommitter = this.streamCommitter as StreamCommitter;
    // The previous attempt may still be storing a checkpoint, or may have failed to persist `streamRecord`.
    await this.mutex.runExclusive(() => this.saveStreamRecord());
    const { manifest } = this;
    this.failure = undefined;
    if (streamCommitter.hasPendingCommit) await state.record.waitForLeaseExpiry();
    await streamCommitter.commit();
    await this.abortIntervals();
    await state.streamResults.beginReplay(manifest.id, manifest.results);
    await state.rejects.restoreCheckpoint(manifest.rolledRejects, manifest.rejects);
    state.rejects.tableStages = committer.executionPlan.graph.stages.flatMap(({ id, isTable }) => (isTable ? id : []));
    const fileSystem = getFileSystem(this.directory);
    // Compare base names, because a resumed run may access the directory through a different path.
    const retainedNames = [
      ...listStateFiles(manifest),
      this.streamRecord.listings.path,
      this.streamRecord.manifest?.path ?? '',
    ].map((path) => basename(path));
    for (const { path } of await fileSystem.list(this.directory))
      if (!retainedNames.includes(basename(path))) await fileSystem.remove(path);
    await this.openInterval(manifest.id + 1);
    await this.saveStreamRecord();
  }

  getDescriptorFields(): Pick<DeploymentDescriptor, 'checkpoints' | 'tickets'> {
    const { id, states } = this.manifest;
    return { checkpoints: { directory: this.directory, id, states }, tickets: this.getInterval(id + 1).writeHandles };
  }

  /** Table tasks receive no barriers, so their `interval` can be stale. Their rejects go to the next checkpoint. */
  getRejectWriter(interval: number): RejectWriter {
    return this.getInterval(Math.max(interval, this.manifest.id + 1)).rejectWriter;
  }

  /** Schedules the first checkpoint of `attempt`. */
  onAttemptStarted(attempt: RegionAttempt): void {
    this.activeAttempt = {
      attempt,
      initialManifest: this.manifest,
      startedMs: performance.now(),
      stopSignal: createDeferred(),
    };
    this.scheduleCheckpoint(this.options.spec.settings['checkpoint.interval'] as number);
  }

  completeCheckpoint(
    {
      checkpoint,
      commitMessages,
      isLast,
    }: { checkpoint: Checkpoint; commitMessages: TaskCommitMessage[]; isLast: boolean },
    attempt: RegionAttempt,
  ): void {
    const interval = this.getInterval(checkpoint.id);
    interval.commitMessages = commitMessages;
    this.enqueueOperation(async () => {
      const { barrierSentAtMs = performance.now() } = interval;
      await this.storeCheckpoint(checkpoint, interval, isLast);
      for (const executor of attempt.executors)
        executor.send('onCheckpointComplete', attempt.descriptor.id, checkpoint.id);
      const durationMs = Math.round(performance.now() - barrierSentAtMs);
      this.options.state.metrics.checkpoint = {
        id: checkpoint.id,
        at: new Date().toISOString(),
        durationMs,
        bytes: getStateBytes(this.manifest),
      };
      // Wait at least `durationMs`, so that checkpoints take at most half of the elapsed time.
      const intervalMs = this.options.spec.settings['checkpoint.interval'] as number;
      if (!isLast) this.scheduleCheckpoint(Math.max(intervalMs - durationMs, durationMs));
    });
  }

  /** Resolves once every checkpoint that has been completed is stored and committed. */
  async waitForPendingCheckpoints(): Promise<void> {
    await this.mutex.runExclusive(async () => {});
    if (this.failure) throw this.failure.error;
  }

  /** Ends the attempt, and returns whether it made progress. `commitMessages` are those not in any checkpoint. */
  async stop(commitMessages: TaskCommitMessage[]): Promise<boolean> {
    const { activeAttempt } = this;
    this.activeAttempt = undefined;
    activeAttempt?.cancelTimer?.();
    activeAttempt?.stopSignal.resolve();
    this.intervals
      .values()
      .find((interval) => interval.commitMessages.length === 0)
      ?.commitMessages.push(...commitMessages);
    await waitWithTimeout(
      this.mutex.runExclusive(async () => {}),
      STOP_TIMEOUT_MS,
    );
    if (!activeAttempt || this.manifest === activeAttempt.initialManifest) return false;
    // A new checkpoint alone is not progress: checkpoints continue while a source waits on input that may fail again.
    const hasAdvanced =
      !isDeepStrictEqual(this.manifest.sources, activeAttempt.initialManifest.sources) ||
      performance.now() - activeAttempt.startedMs > HEALTHY_AFTER_MS;
    this.options.state.hasAdvanced ||= hasAdvanced;
    return hasAdvanced;
  }

  /** Aborts the write handles that are not in any checkpoint, waiting at most `STOP_TIMEOUT_MS`. */
  async close(): Promise<void> {
    const discardIntervals = async () => {
      await this.abortIntervals();
      await this.saveStreamRecord();
    };
    if (this.intervals.size > 0 || this.streamCommitter?.hasUnusedHandles) {
      this.options.pool.replaceLostDriver();
      await waitWithTimeout(this.mutex.runExclusive(discardIntervals), STOP_TIMEOUT_MS);
    }
    this.isClosed = true;
  }

  private scheduleCheckpoint(delayMs: number): void {
    const { activeAttempt } = this;
    if (!activeAttempt) return;
    const { attempt } = activeAttempt;
    const triggerCheckpoint = async () => {
      const { id } = this.manifest;
      const interval = this.intervals.get(id + 1);
      // The stream ended after this checkpoint was scheduled.
      if (!interval) return;
      const { writeHandles } = await this.openInterval(id + 2);
      const sendWriteHandles = (executor: RegionAttempt['executors'][number]) =>
        executor.call('renewWriteHandles', attempt.descriptor.id, id + 1, writeHandles);
      if (!this.streamCommitter?.isEmpty)
        await Promise.race([activeAttempt.stopSignal.promise, Promise.all(attempt.executors.map(sendWriteHandles))]);
      interval.barrierSentAtMs = performance.now();
      attempt.handleEvent({ type: 'checkpointDue' });
    };
    activeAttempt.cancelTimer = setLongTimeout(delayMs, () => this.enqueueOperation(triggerCheckpoint));
  }

  private enqueueOperation(operation: () => Promise<void>): void {
    const { activeAttempt } = this;
    const runOperation = async () => {
      if (!activeAttempt || activeAttempt !== this.activeAttempt || this.failure) return;
      activeAttempt.stopSignal = createDeferred();
      try {
        await operation();
      } catch (error) {
        this.failure = { error };
        activeAttempt.attempt.abort(error);
      }
    };
    void this.mutex.runExclusive(runOperation);
  }

  private async storeCheckpoint(
    { id, sources, states }: Checkpoint,
    interval: CheckpointInterval,
    isLast: boolean,
  ): Promise<void> {
    const { state, committer } = this.options;
    const { activeAttempt } = this;
    const streamCommitter = this.streamCommitter as StreamCommitter;
    const resultOffset = await Promise.race([
      activeAttempt?.stopSignal.promise,
      state.streamResults.captureOffset(id, isLast),
    ]);
    if (!resultOffset) return;
    const applyCommitDecision = await streamCommitter.prepare(interval.writeHandles, interval.commitMessages, isLast);
    const { rejectWriter } = interval;
    interval.rejectWriter = this.intervals.get(id + 1)?.rejectWriter ?? rejectWriter;
    await state.rejects.releaseStagingWriter(rejectWriter, true);
    const rolled = await state.rejects.copyToPartIfFull();
    if (!rolled) await state.rejects.uploadFile();
    const manifest: CheckpointManifest = {
      id,
      signatures: Object.fromEntries(
        committer.executionPlan.namedNodes
          .filter(({ role }) => role !== 'sink')
          .map(({ name, signature }) => [name, signature]),
      ),
      sources: Object.fromEntries(this.getSourceStages().map(([stage, name]) => [name, sources[stage]])),
      states,
      rejects: rolled ? 0 : state.rejects.directWriter.rejectCount - state.rejects.directWriter.tableRejectCount,
      rolledRejects: rolled ?? this.manifest.rolledRejects,
      results: resultOffset,
    };
    const manifestFile = await writeChecksummedFile(joinPath(this.directory, `${id}-${createRandomId()}`), manifest);
    const previousFiles = [...listStateFiles(this.manifest), this.streamRecord.manifest?.path ?? []].flat();
    applyCommitDecision();
    this.streamRecord.manifest = manifestFile;
    this.manifest = manifest;
    this.intervals.delete(id);
    await this.saveStreamRecord();
    if (rolled) {
      await state.rejects.finishRoll(rolled);
      if (rolled.parts === 1)
        state.request.onNotice?.(
          `Older rejects are now moved to ${state.rejects.partsDirectory}. Delete the files that you no longer need.`,
        );
    }
    if (streamCommitter.hasPendingCommit) {
      await streamCommitter.commit();
      await this.saveStreamRecord();
    }
    for (const path of previousFiles)
      if (!listStateFiles(manifest).includes(path)) await getFileSystem(path).remove(path);
    state.streamResults.onCheckpointComplete(id);
  }

  private async openInterval(id: number): Promise<CheckpointInterval> {
    const { writeHandles, hasNewHandles } = await (this.streamCommitter as StreamCommitter).open();
    const interval = {
      writeHandles,
      commitMessages: [],
      rejectWriter: this.options.state.rejects.createStagingWriter(),
    };
    this.intervals.set(id, interval);
    if (hasNewHandles) await this.saveStreamRecord();
    return interval;
  }

  private async abortIntervals(): Promise<void> {
    const intervals = [...this.intervals.values()];
    this.intervals.clear();
    for (const { rejectWriter } of intervals)
      await this.options.state.rejects.releaseStagingWriter(rejectWriter, false);
    await this.streamCommitter?.abort(intervals);
  }

  private getInterval(id: number): CheckpointInterval {
    return this.intervals.get(id) as CheckpointInterval;
  }

  private async saveStreamRecord(): Promise<void> {
    // The next run attempt may already have started from the previous checkpoint.
    if (this.isClosed)
      throw new MillraceError('CANCELLED', `Cannot save checkpoint ${this.manifest.id}: its attempt has ended.`);
    await this.options.state.record.saveRecovery({ stream: structuredClone(this.streamRecord) });
  }

  private getSourceStages(): [stage: number, name: string][] {
    const { graph, namedNodes } = this.options.committer.executionPlan;
    return graph.stages.flatMap(({ id, checkpoints }) =>
      namedNodes.filter(({ nodeId }) => nodeId === checkpoints).map(({ name }): [number, string] => [id, name]),
    );
  }

  /** Throws if checkpointed state has no node with the same name and signature. New nodes start with empty state. */
  private assertStateCompatible(): void {
    const { namedNodes } = this.options.committer.executionPlan;
    for (const [name, signature] of Object.entries(this.manifest.signatures)) {
      const node = namedNodes.find((candidate) => candidate.name === name);
      if (node?.signature === signature) continue;
      const change = node ? `was ${signature} and is now ${node.signature}` : 'the job no longer has';
      throw new MillraceError('CANNOT_RECOVER', `The checkpoint holds the state of ${name}, which ${change}.`, {
        hint: 'Undo that change, or start a new run.',
      });
    }
  }
}
