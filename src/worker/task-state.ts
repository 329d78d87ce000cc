/**
 * Saves and restores one task's operator state for checkpoints. State is captured synchronously, spilling to a
 * temporary file if it is large, and is stored asynchronously while the task continues.
 */
import { NO_CODEC } from '../base/codecs.ts';
import { isMillraceError } from '../base/errors/errors.ts';
import { KB } from '../base/settings/units.ts';
import { readSlice, type StoredFile } from '../files/file-system.ts';
import { getFileSystem, joinPath, openFile, writeWholeFile } from '../files/file-systems.ts';
import { decodeFrameBody, type Frame, sealFrame, verifyChecksum } from '../page/frame.ts';
import { Page } from '../page/page.ts';
import { PageEncoder } from '../page/page-encoder.ts';
import { type Extent, SpillFile } from '../page/spill.ts';
import { createCorruptCheckpointError, type OperatorState } from '../plan/checkpoint.ts';
import type { TaskId } from '../plan/graph.ts';
import type { Operator } from '../plan/operator.ts';
import type { PlannedOperator } from '../plan/planner.ts';
import type { DeploymentDescriptor } from '../protocol/rpc.ts';

type CapturedState = Omit<OperatorState, 'frames'> & {
  frames: Frame[];
  spill?: { file: SpillFile; extents: Extent[] };
};

/** State up to this size is stored inline in the checkpoint manifest. */
const MAX_INLINE_BYTES = 64 * KB;

async function* readStateFrames({ frames }: OperatorState): AsyncGenerator<Frame> {
  if (Array.isArray(frames)) return yield* frames;
  const { path, size } = frames.file;
  // Stat the file again, because a file restored from a backup has a different modification time.
  const storedFile = await getFileSystem(path).stat(path);
  if (storedFile?.size !== size)
    throw createCorruptCheckpointError(path, storedFile && `${storedFile.size} bytes, expected ${size}`);
  using file = openFile(storedFile);
  try {
    let position = 0;
    for (const length of frames.lengths) {
      const frame = await readSlice(file, position, length);
      position += length;
      verifyChecksum(frame);
      yield frame;
    }
  } catch (error) {
    throw isMillraceError(error, 'CORRUPT_PAGE') ? createCorruptCheckpointError(path) : error;
  }
}

export class TaskState {
  private readonly encoders = new Map<number, PageEncoder>();
  private readonly spillFiles = new Set<SpillFile>();
  private capturedStates: CapturedState[] = [];

  constructor(
    private readonly descriptor: DeploymentDescriptor & Required<Pick<DeploymentDescriptor, 'checkpoints'>>,
    private readonly id: TaskId,
    private readonly taskCount: number,
  ) {}

  async restoreOperator(operator: Operator, plannedOperator: PlannedOperator): Promise<void> {
    const { taskCount } = this;
    const { task } = this.id;
    const states = this.descriptor.checkpoints.states.filter(({ name }) => name === this.getStateName(plannedOperator));
    const shared = states.flatMap((state) => state.shared);
    if (shared.length > 0) operator.restoreSharedState?.(shared);
    if (plannedOperator.exchangeNodeId !== undefined) return;
    for (const state of states) {
      // Task i of n owns the key groups from i/n to (i+1)/n.
      if (state.task * taskCount > (task + 1) * state.tasks || task * state.tasks > (state.task + 1) * taskCount)
        continue;
      for await (const frame of readStateFrames(state))
        for (const stateChunk of new Page(decodeFrameBody(frame)).decodeRows()) operator.restore?.(stateChunk);
    }
  }

  captureOperator(operator: Operator, plannedOperator: PlannedOperator): void {
    const name = this.getStateName(plannedOperator);
    if (name === undefined) return;
    const shared = operator.snapshotSharedState ? [structuredClone(operator.snapshotSharedState())] : [];
    const state: CapturedState = { name, task: this.id.task, tasks: this.taskCount, shared, frames: [] };
    const encoder = this.encoders.getOrInsertComputed(plannedOperator.nodeId, () => new PageEncoder());
    let totalBytes = 0;
    for (const stateChunk of (plannedOperator.exchangeNodeId === undefined && operator.snapshot?.()) || []) {
      const frame = sealFrame(encoder.encode([stateChunk])[0], NO_CODEC);
      state.frames.push(frame);
      totalBytes += frame.length;
      if (totalBytes <= MAX_INLINE_BYTES) continue;
      state.spill ??= { file: new SpillFile(() => {}, this.spillFiles), extents: [] };
      for (const bufferedFrame of state.frames.splice(0))
        state.spill.extents.push(state.spill.file.append(bufferedFrame));
    }
    this.capturedStates.push(state);
  }

  /** Stores what has been captured since the last call. */
  storeCapturedStates(checkpointId: number): Promise<OperatorState[]> {
    const { epoch, checkpoints } = this.descriptor;
    const storedStates = this.capturedStates
      .splice(0)
      .map(async ({ spill, ...state }, index): Promise<OperatorState> => {
        if (!spill) return state;
        const path = joinPath(
          checkpoints.directory,
          [checkpointId, epoch, this.id.stage, this.id.task, index].join('-'),
        );
        const readSpilledFrames = function* () {
          for (const extent of spill.extents) yield spill.file.read(extent);
        };
        await writeWholeFile(path, readSpilledFrames(), { isDurable: true }).finally(() => spill.file.close());
        const file = (await getFileSystem(path).stat(path)) as StoredFile;
        return { ...state, frames: { file, lengths: spill.extents.map(({ length }) => length) } };
      });
    return Promise.all(storedStates);
  }

  close(): void {
    for (const file of this.spillFiles) file.close();
  }

  private getStateName({ nodeId, exchangeNodeId = nodeId }: PlannedOperator): string | undefined {
    return this.descriptor.namedNodes.find((node) => node.nodeId === exchangeNodeId && node.role === 'state')?.name;
  }
}
