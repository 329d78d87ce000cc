/** Builds one task of a stage from the plan, and connects it to the exchange and the coordinator. */

import { Mutex } from '../base/async/mutex.ts';
import type { RpcEndpoint } from '../base/async/rpc-endpoint.ts';
import type { Codec } from '../base/codecs.ts';
import { isRetryableError, packError } from '../base/errors/errors.ts';
import { formatRejectLine } from '../connectors/reject-line.ts';
import { SpillFile } from '../page/spill.ts';
import type { TaskSnapshot } from '../plan/checkpoint.ts';
import type { TaskId } from '../plan/graph.ts';
import type { Program, ResultChunk } from '../plan/job.ts';
import type { OpenContext } from '../plan/node.ts';
import type { Operator, OperatorContext, RunServices } from '../plan/operator.ts';
import type { Plan, PlannedOperator, Stage } from '../plan/planner.ts';
import { createTaskStats } from '../plan/stats.ts';
import type { CoordinatorCalls, DeploymentDescriptor, TaskCommitMessage, TaskReport } from '../protocol/rpc.ts';
import { crossesSocket, type EdgeWiring, getProducerClients } from '../protocol/wiring.ts';
import { Chain } from '../runtime/chain.ts';
import { ExchangeInput } from '../runtime/exchange-input.ts';
import { ExchangeOutput } from '../runtime/exchange-output.ts';
import { mergeInputs } from '../runtime/input.ts';
import { RollingSink } from '../runtime/rolling-sink.ts';
import { SplitInput } from '../runtime/split-input.ts';
import { Task } from '../runtime/task.ts';
import type { CallSite } from './call-sites.ts';
import type { HostCalls } from './host-calls.ts';
import { TaskState } from './task-state.ts';

/** What the tasks of one execution share on one executor. */
export interface TaskEnvironment {
  descriptor: DeploymentDescriptor;
  plan: Plan;
  wirings: EdgeWiring[];
  codec: Codec;
  earlyReaders: Program['earlyReaders'];
  callSites: Map<number, CallSite>;
  host: RpcEndpoint<HostCalls>;
  coordinator: RpcEndpoint<CoordinatorCalls>;
}

/** Allowance above `record.max-size` for the page overhead or a serialized error. */
const FRAGMENT_OVERHEAD_BYTES = 2 ** 20;
/** For smaller inputs, loading the parser for projection analysis costs more than decoding all fields. */
const MIN_PROJECTION_BYTES = 4 * 2 ** 20;

export class StageTask {
  readonly inputs = new Map<number, ExchangeInput>();
  readonly outputs = new Map<number, ExchangeOutput>();
  private readonly stats = createTaskStats();
  readonly task = new Task(this.stats);
  private readonly stage: Stage;
  private readonly splitInput: SplitInput | undefined;
  readonly commitMessages: TaskCommitMessage[] = [];
  /** The open spill files. */
  private readonly spillFiles = new Set<SpillFile>();
  /** Undefined unless the task participates in checkpoints. */
  private readonly state: TaskState | undefined;
  private readonly snapshotMutex = new Mutex();
  /** The current checkpoint interval, identified by the id of the checkpoint that will end it. */
  private interval: number;
  /** Keyed by checkpoint interval. */
  private readonly writeHandles: Map<number, DeploymentDescriptor['tickets']>;

  constructor(
    readonly id: TaskId,
    private readonly environment: TaskEnvironment,
  ) {
    this.stage = environment.plan.stages[id.stage];
    const { descriptor } = environment;
    const { checkpoints } = descriptor;
    this.interval = (checkpoints?.id ?? 0) + 1;
    this.writeHandles = new Map([[this.interval, descriptor.tickets]]);
    if (checkpoints && !this.stage.isTable)
      this.state = new TaskState({ ...descriptor, checkpoints }, id, this.stage.tasks);
    for (const edge of environment.plan.edges) {
      if (edge.to === id.stage) this.inputs.set(edge.id, this.createExchangeInput(edge.id));
      if (edge.from === id.stage) this.outputs.set(edge.id, this.createExchangeOutput(edge.id));
    }
    this.splitInput = this.createSplitInput();
  }

  get report(): TaskReport {
    return { ...this.id, stats: { ...this.task.stats, lag: this.splitInput?.getLag() } };
  }

  async run(): Promise<void> {
    const { coordinator, descriptor } = this.environment;
    const { operators: plannedOperators, inputs } = this.stage;
    const getInput = (edge: number) => this.inputs.get(edge) as ExchangeInput;
    const reportFailure = (error: unknown) =>
      coordinator.send('onTaskFailed', descriptor.id, this.id.stage, packError(error));
    try {
      const operators = plannedOperators.map((operator) => this.createOperator(operator));
      if (this.state)
        for (const [index, operator] of operators.entries())
          await this.state.restoreOperator(operator, plannedOperators[index]);
      const isComplete = await this.task.run({
        input: this.splitInput ?? mergeInputs(inputs.map(getInput)),
        sideInputs: new Map(
          plannedOperators.flatMap(({ sideEdgeId }, index) =>
            sideEdgeId === undefined ? [] : [[index, getInput(sideEdgeId)]],
          ),
        ),
        chain: new Chain(operators, (index) => this.state?.captureOperator(operators[index], plannedOperators[index])),
        outputs: [...this.outputs.values()],
        isLowLatency: descriptor.isUnbounded,
        isFatalError: (error) => descriptor.retriesErrors && isRetryableError(error),
        onBarrier: (checkpointId) =>
          void this.finishInterval((snapshot) =>
            coordinator.send('reportSnapshot', descriptor.id, this.id, checkpointId, snapshot),
          ).catch(reportFailure),
      });
      if (isComplete)
        await this.finishInterval((snapshot) =>
          coordinator.send('onTaskFinished', descriptor.id, this.report, this.commitMessages, snapshot),
        );
    } catch (error) {
      reportFailure(error);
    } finally {
      this.state?.close();
      for (const file of this.spillFiles) file.close();
    }
  }

  renewWriteHandles(barrierId: number, writeHandles: DeploymentDescriptor['tickets']): void {
    this.writeHandles.set(barrierId + 1, writeHandles);
  }

  requestBarrier(checkpointId: number): void {
    if (this.state) this.splitInput?.requestBarrier(checkpointId);
    this.task.wake();
  }

  onCheckpointComplete(checkpointId: number): void {
    this.splitInput?.onCheckpointComplete(checkpointId);
    // Finished tasks and table tasks receive no barriers, so `finishInterval` does not delete their entry.
    this.writeHandles.delete(checkpointId);
  }

  private createOperator({ spec, nodeId, isExchanged, isBounded }: PlannedOperator): Operator {
    const { descriptor, plan } = this.environment;
    const { task: taskIndex } = this.id;
    const { tasks: taskCount } = this.stage;
    const outputEdge = plan.edges.find(({ from }) => from === this.id.stage);
    const context: OperatorContext = {
      taskIndex,
      taskCount,
      targetCount: outputEdge ? plan.stages[outputEdge.to].tasks : 1,
      isExchanged,
      isBounded,
      isPlain: false,
      memoryBytes: descriptor.spec.tuning.stateBytes ?? plan.stateBytes * descriptor.stateMemoryRatio,
      settings: descriptor.spec.settings,
      wake: this.task.wake,
      isStarved: this.task.isStarved,
      createSpillFile: () => this.createSpillFile(),
      run: this.createRunServices(nodeId),
    };
    if (!this.state || !('sink' in spec)) return spec.createOperator(context);
    return new RollingSink(() => spec.createOperator({ ...context, run: this.createRunServices(nodeId) }));
  }

  private createRunServices(nodeId: number): RunServices {
    const { coordinator, descriptor, callSites } = this.environment;
    return {
      attempt: descriptor.attempt,
      epoch: descriptor.epoch,
      worker: descriptor.placement[this.id.stage][this.id.task].worker,
      getCallHost: () => (callSites.get(nodeId) as CallSite).host,
      subtasks: {
        submitInput: (event) => coordinator.call('submitSubtaskInput', descriptor.id, nodeId, event),
        readResults: () => coordinator.call('readSubtaskResults', descriptor.id, nodeId),
      },
      ingest: {
        read: (name, position) => coordinator.call('readIngest', descriptor.id, name, position),
        getEndPosition: (name) => coordinator.call('getIngestEndPosition', descriptor.id, name),
        trimLog: (name, position) => coordinator.send('trimIngest', descriptor.id, name, position),
      },
      rejectRecord: (reject) =>
        coordinator.send('rejectRecord', descriptor.id, formatRejectLine(this.id.stage, reject), this.interval),
      rejectLines: (lines, maxRejects) =>
        coordinator.call('rejectLines', descriptor.id, this.id.stage, { lines, maxRejects }, this.interval),
      readInput: (isFirst) => coordinator.call('readInput', descriptor.id, isFirst),
      writeHandle: this.writeHandles.get(this.interval)?.[nodeId],
      shareValue: (value, isUrgent) => coordinator.send('shareValue', descriptor.id, this.id, nodeId, value, isUrgent),
      getSharedValues: () => coordinator.call('getSharedValues', descriptor.id, nodeId),
      reportCommitMessage: (commitMessage) => this.commitMessages.push({ nodeId, task: this.id.task, commitMessage }),
      deliverResults: (chunk) => coordinator.call('deliverResults', descriptor.id, chunk as ResultChunk, this.interval),
      countOutputRecords: (recordCount) => {
        this.stats.recordsOut += recordCount;
      },
    };
  }

  /** Ends the checkpoint interval. Calls `send` once the task's state is stored and earlier snapshots are sent. */
  private async finishInterval(send: (snapshot: TaskSnapshot) => void): Promise<void> {
    const { state } = this;
    if (!state) return send({ states: [] });
    const snapshot = { progress: this.splitInput?.getProgress(), commitMessages: this.commitMessages.splice(0) };
    const storedStates = state.storeCapturedStates(this.interval);
    this.writeHandles.delete(this.interval++);
    await this.snapshotMutex.runExclusive(async () => send({ ...snapshot, states: await storedStates }));
  }

  private createSpillFile(): SpillFile {
    return new SpillFile((bytes) => {
      this.stats.spilledBytes += bytes;
    }, this.spillFiles);
  }

  private createSplitInput(): SplitInput | undefined {
    if (!this.stage.source) return undefined;
    const { source, nodeId, getRequiredFields } = this.stage.source;
    const { descriptor, coordinator, earlyReaders } = this.environment;
    const { details, splits, bytes = Infinity } = descriptor.plannerContext.splitSets[nodeId];
    const { settings, tuning } = descriptor.spec;
    const runServices = this.createRunServices(this.stage.reads ?? nodeId);
    const context: OpenContext = {
      settings,
      run: runServices,
      takesCheckpoints: this.state !== undefined,
      getRequiredFields: bytes >= MIN_PROJECTION_BYTES || tuning.splitSize ? getRequiredFields : () => 'all',
    };
    return new SplitInput({
      firstClaim: descriptor.firstSplits[this.id.stage][this.id.task],
      claimSplit: async () =>
        splits <= this.stage.tasks ? undefined : coordinator.call('claimSplit', descriptor.id, this.id),
      openReader: ({ split, position }) =>
        earlyReaders?.get(source) ?? source.open(details, split, { ...context, position }),
      emitsSegments: this.stage.tasks > 1,
      tracksProgress: this.state !== undefined,
      stats: this.stats,
      wake: this.task.wake,
    });
  }

  private createExchangeInput(edge: number): ExchangeInput {
    const { descriptor, plan, codec, host } = this.environment;
    const port = { executionId: descriptor.id, edge, task: this.id.task };
    return new ExchangeInput({
      edge: plan.edges[edge],
      codec,
      maxBodyBytes: descriptor.spec.settings['record.max-size'] + FRAGMENT_OVERHEAD_BYTES,
      stats: this.stats,
      onProcessed: (bytes) => host.send('acknowledgeBytes', port, bytes),
      release: () => host.send('releaseInput', port),
    });
  }

  private createExchangeOutput(edge: number): ExchangeOutput {
    const { descriptor, plan, wirings, codec, host } = this.environment;
    const { settings } = descriptor.spec;
    const { task } = this.id;
    const { worker } = descriptor.placement[this.id.stage][task];
    const port = { executionId: descriptor.id, edge, task };
    return new ExchangeOutput({
      edge: plan.edges[edge],
      wiring: wirings[edge],
      isRemote: getProducerClients(wirings[edge], task).map((client) => crossesSocket(worker, client.worker, settings)),
      firstTarget: task,
      codec,
      maxRecordBytes: settings['record.max-size'],
      createSpillFile: () => this.createSpillFile(),
      // Copied, not transferred: once a thread has detached a buffer, V8 checks every typed-array access in it.
      send: (frame, target) => host.send('enqueueFrame', port, frame, target),
    });
  }
}
