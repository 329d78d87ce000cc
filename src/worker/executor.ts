/** The thread that runs user code. Each executor builds the job's plan and verifies that it equals the driver's. */

import { systemClock } from '../base/async/clock.ts';
import { acquireResourceScope } from '../base/async/resources.ts';
import { type Envelope, RpcEndpoint, type SendEnvelope } from '../base/async/rpc-endpoint.ts';
import { waitWithTimeout } from '../base/async/timer.ts';
import { loadCodec } from '../base/codecs.ts';
import { getErrorMessage, isMillraceError, MillraceError } from '../base/errors/errors.ts';
import { deserializeList, type SerializedList } from '../page/serialized-list.ts';
import { describeStage, type Graph, type Slot } from '../plan/graph.ts';
import { DEPLOYED_URL, DEPLOYED_URL_VARIABLE, JOB, type Program } from '../plan/job.ts';
import type { AllocatorMessage } from '../plan/limits.ts';
import { type CommitSequence, collectNodes, type PlanNode, type SplitSet } from '../plan/node.ts';
import { type Plan, type PlannerContext, planStages, toGraph } from '../plan/planner.ts';
import type { Assignment } from '../plan/subtask.ts';
import type {
  CoordinatorCalls,
  DeploymentDescriptor,
  ExecutionPlan,
  ExecutorCalls,
  JobSource,
  RunSpec,
  TaskCommitMessage,
  TaskReport,
} from '../protocol/rpc.ts';
import { createEdgeWirings, needsSockets } from '../protocol/wiring.ts';
import type { InputEvent } from '../runtime/exchange-input.ts';
import { type CallSite, openCallSites } from './call-sites.ts';
import { Driver } from './driver.ts';
import type { EdgePort, HostCalls, HostEvents } from './host-calls.ts';
import type { RpcHandlers } from './rpc-handlers.ts';
import { StageTask } from './stage-task.ts';

const REPORT_INTERVAL_MS = 250;
/** How long `endCalls` waits for stopped subtasks before resources may be closed. */
const STOP_TIMEOUT_MS = 500;

/** Runs `build`, and wraps any error other than a `MillraceError` in a `BAD_JOB` error. */
async function runBuildStep<T>(stepName: string, build: () => T | Promise<T>): Promise<T> {
  try {
    return await build();
  } catch (cause) {
    if (isMillraceError(cause)) throw cause;
    throw new MillraceError('BAD_JOB', `${stepName} threw: ${getErrorMessage(cause)}`, {
      cause,
      hint: 'Fix the job, and run it again.',
    });
  }
}

async function loadProgram(job: JobSource): Promise<Program> {
  if (!('url' in job)) return job;
  const module = await runBuildStep(
    `Loading ${job.file}`,
    () => import(job.url === DEPLOYED_URL ? (process.env[DEPLOYED_URL_VARIABLE] as string) : job.url),
  );
  // A CommonJS job's exports arrive as the default export.
  const program = module.default?.[JOB] ?? module.default?.default?.[JOB];
  if (program) return program;
  throw new MillraceError(
    'BAD_JOB',
    `${job.file} does not export a job: its default export is ${module.default === undefined ? 'missing' : `of type ${typeof module.default}`}, expected the result of job().`,
    { hint: 'Add this statement to the file: export default job({ name, flow }).' },
  );
}

function rebuildAndVerifyPlan(terminalNodes: PlanNode[], { plannerContext, graph }: DeploymentDescriptor): Plan {
  const sourceIds = collectNodes(terminalNodes).flatMap((node, id) => (node.kind === 'source' ? [String(id)] : []));
  const plan =
    sourceIds.join() === Object.keys(plannerContext.splitSets).join()
      ? planStages(terminalNodes, plannerContext)
      : undefined;
  if (plan && JSON.stringify(toGraph(plan)) === JSON.stringify(graph)) return plan;
  const formatStages = (stageGraph?: Graph) =>
    stageGraph?.stages.map(describeStage).join(', ') ?? 'a plan with different sources';
  throw new MillraceError(
    'BAD_JOB',
    `flow() built two different plans: ${formatStages(graph)} on one thread, and ${formatStages(plan)} on another.`,
    {
      hint: 'Every thread calls flow(). Use its params, run.id or run.scheduledAt instead of the current time or a random value.',
    },
  );
}

export class Executor implements HostEvents, RpcHandlers<ExecutorCalls> {
  readonly host: RpcEndpoint<HostCalls>;
  private readonly coordinator: RpcEndpoint<CoordinatorCalls>;
  private readonly executions = new Map<
    string,
    { tasks: StageTask[]; timer?: NodeJS.Timeout; completion?: Promise<unknown> }
  >();
  private cachedBuild: { runId: string; terminalNodes: Promise<PlanNode[]> } | undefined;
  private driver: Driver | undefined;
  private callSites = new Map<number, CallSite>();
  private closeResources: (() => Promise<void>) | undefined;

  constructor(send: SendEnvelope) {
    this.host = new RpcEndpoint(send, this);
    this.coordinator = new RpcEndpoint((envelope) => this.host.send('forwardToCoordinator', envelope), this);
  }

  onCoordinatorMessage(envelope: Envelope): void {
    this.coordinator.receive(envelope);
  }

  async loadJob(job: JobSource) {
    const { name, settings } = await loadProgram(job);
    return { name, settings };
  }

  async planJob(spec: RunSpec, splitSets?: Record<string, SplitSet>) {
    return (await this.getDriver(spec)).createPlan(splitSets);
  }

  async explainJob(spec: RunSpec) {
    return (await this.getDriver(spec)).explainJob();
  }

  async inspectJob(spec: RunSpec) {
    const params = (await loadProgram(spec.job)).inspectParams?.(spec.params) ?? [];
    const hasAllParams = params.every((param) => param.default !== undefined || spec.params[param.name] !== undefined);
    return { params, endpoints: hasAllParams ? (await this.getDriver(spec)).endpoints : undefined };
  }

  async buildGraph(spec: RunSpec, plannerContext: PlannerContext) {
    return (await this.getDriver(spec)).buildGraph(plannerContext);
  }

  async openSinks(spec: RunSpec, commitSequences?: Record<number, CommitSequence>) {
    return (await this.getDriver(spec)).openSinks(commitSequences);
  }

  async prepareStreamCommit(spec: RunSpec, ...args: Parameters<Driver['prepareStreamCommit']>) {
    return (await this.getDriver(spec)).prepareStreamCommit(...args);
  }

  async prepareSinks(spec: RunSpec, executionPlan: ExecutionPlan, commitMessages: TaskCommitMessage[]) {
    return (await this.getDriver(spec)).prepareSinks(executionPlan, commitMessages);
  }

  async commitSinks(spec: RunSpec, writeHandles: ExecutionPlan['tickets'], committables: Record<number, unknown>) {
    return (await this.getDriver(spec)).commitSinks(writeHandles, committables);
  }

  async abortSinks(spec: RunSpec, writeHandles: ExecutionPlan['tickets'], commitMessages: TaskCommitMessage[]) {
    return (await this.getDriver(spec)).abortSinks(writeHandles, commitMessages);
  }

  async setUpTasks(descriptor: DeploymentDescriptor, slot: Slot): Promise<void> {
    const { spec, placement } = descriptor;
    const entry = { tasks: [] as StageTask[] };
    this.executions.set(descriptor.id, entry);
    const environment = {
      descriptor,
      plan: rebuildAndVerifyPlan(await this.buildFlows(spec), descriptor),
      wirings: createEdgeWirings(descriptor),
      codec: await loadCodec(
        needsSockets(descriptor) || descriptor.plannerContext.hasSpool
          ? spec.settings['exchange.compression-codec']
          : 'NONE',
      ),
      earlyReaders: (await loadProgram(spec.job)).earlyReaders,
      callSites: this.callSites,
      host: this.host,
      coordinator: this.coordinator,
    };
    entry.tasks = placement.flatMap((slots, stage) =>
      slots.flatMap(({ worker, thread }, task) =>
        worker === slot.worker && thread === slot.thread ? [new StageTask({ stage, task }, environment)] : [],
      ),
    );
  }

  startTasks(executionId: string): void {
    const entry = this.executions.get(executionId);
    if (!entry) return;
    const sendReports = () =>
      this.coordinator.send(
        'reportStats',
        executionId,
        entry.tasks.map((task) => task.report),
      );
    entry.timer = setInterval(sendReports, REPORT_INTERVAL_MS).unref();
    entry.completion = Promise.all(entry.tasks.map((task) => task.run()));
  }

  renewWriteHandles(executionId: string, barrierId: number, writeHandles: ExecutionPlan['tickets']): void {
    for (const task of this.executions.get(executionId)?.tasks ?? []) task.renewWriteHandles(barrierId, writeHandles);
  }

  onCheckpointComplete(executionId: string, checkpointId: number): void {
    for (const task of this.executions.get(executionId)?.tasks ?? []) task.onCheckpointComplete(checkpointId);
  }

  injectBarrier(executionId: string, checkpointId: number): void {
    for (const task of this.executions.get(executionId)?.tasks ?? []) task.requestBarrier(checkpointId);
  }

  /** Resolves after the tasks have closed their operators, so that sinks are aborted only after that. */
  async stopTasks(executionId: string): Promise<{ reports: TaskReport[]; commitMessages: TaskCommitMessage[] }> {
    const { tasks = [], timer, completion } = this.executions.get(executionId) ?? {};
    this.executions.delete(executionId);
    clearInterval(timer);
    const reports = tasks.map((task) => task.report);
    for (const { task } of tasks) task.stop();
    await completion;
    return { reports, commitMessages: tasks.flatMap(({ commitMessages }) => commitMessages) };
  }

  async openCalls(spec: RunSpec, { policies }: ExecutionPlan, worker: number): Promise<void> {
    const nodes = collectNodes(await this.buildFlows(spec));
    this.callSites = openCallSites({
      spec,
      policies,
      nodes,
      worker,
      mainThread: this.host,
      coordinator: this.coordinator,
    });
  }

  updatePermits(nodeId: number, message: AllocatorMessage, sentAtMs?: number): void {
    // Convert the permit times to the local clock. Message latency can only delay a permit, which is safe.
    if (sentAtMs !== undefined) for (const permit of message.grants) permit[1] += systemClock.getTimeMs() - sentAtMs;
    this.callSites.get(nodeId)?.host.limiter.receive(message);
  }

  assignSubtasks(nodeId: number, assignments: SerializedList<Assignment>): void {
    this.callSites.get(nodeId)?.runner?.assignSubtasks(deserializeList(assignments));
  }

  stopSubtasks(nodeId: number): void {
    void this.callSites.get(nodeId)?.runner?.stop();
  }

  stopSubtask(nodeId: number, id: number): void {
    this.callSites.get(nodeId)?.runner?.stopSubtask(id);
  }

  dropQueuedSubtasks(): void {
    for (const { runner } of this.callSites.values()) runner?.dropQueuedSubtasks();
  }

  async endCalls(): Promise<void> {
    const callSites = [...this.callSites.values()];
    await waitWithTimeout(Promise.all(callSites.map(({ runner }) => runner?.stop())), STOP_TIMEOUT_MS);
    for (const { host } of callSites) host.limiter.close();
  }

  async endRun(): Promise<void> {
    const { closeResources } = this;
    this.closeResources = undefined;
    await this.driver?.closeSources();
    await closeResources?.();
  }

  onInputMessage(port: EdgePort, message: InputEvent): void {
    this.wakePortTask(port, ({ inputs }) => inputs.get(port.edge))?.receive(message);
  }

  onOutputFreed(port: EdgePort, bytes: number): void {
    this.wakePortTask(port, ({ outputs }) => outputs.get(port.edge))?.onBytesFreed(bytes);
  }

  onOutputAbandoned(port: EdgePort): void {
    this.wakePortTask(port, ({ outputs }) => outputs.get(port.edge))?.abort();
  }

  /** Returns the edge endpoint for a port and wakes its task, which resumes only after the caller has returned. */
  private wakePortTask<T>(
    { executionId, task }: EdgePort,
    getEndpoint: (task: StageTask) => T | undefined,
  ): T | undefined {
    const owner = this.executions
      .get(executionId)
      ?.tasks.find((stageTask) => stageTask.id.task === task && getEndpoint(stageTask));
    owner?.task.wake();
    return owner && getEndpoint(owner);
  }

  private async getDriver(spec: RunSpec): Promise<Driver> {
    const terminalNodes = await this.buildFlows(spec);
    this.driver ??= new Driver(terminalNodes, spec);
    return this.driver;
  }

  private async buildFlows({ job, params, run, format }: RunSpec): Promise<PlanNode[]> {
    this.closeResources ??= acquireResourceScope();
    if (this.cachedBuild?.runId !== run.id) {
      const terminalNodes = loadProgram(job).then((program) =>
        runBuildStep('flow()', () => program.buildNodes(params, run, format)),
      );
      this.cachedBuild = { runId: run.id, terminalNodes };
      this.driver = undefined;
      this.callSites = new Map();
    }
    return this.cachedBuild.terminalNodes;
  }
}
