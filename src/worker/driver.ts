/** The once-per-run operations, on one executor: listing splits, planning, and opening and committing sinks. */

import { getErrorMessage, isMillraceError, MillraceError } from '../base/errors/errors.ts';
import { getStoragePath, isS3 } from '../files/file-systems.ts';
import { TempDirectory } from '../files/temp-directory.ts';
import type { Graph } from '../plan/graph.ts';
import {
  type CommitContext,
  type CommitSequence,
  collectNodes,
  type OperatorNode,
  type PlanNode,
  type SplitSet,
} from '../plan/node.ts';
import { type PlannerContext, planStages, toGraph } from '../plan/planner.ts';
import { type ExecutionMode, getIngestEndpoints, getNamedNodes, resolveExecutionMode } from '../plan/streaming.ts';
import type { ExecutionPlan, RunSpec, TaskCommitMessage } from '../protocol/rpc.ts';

/** The limit per source or sink. The first few paths are enough to detect a missing mount. */
const MAX_CHECKED_PATHS = 100;

const getSinkCommitMessages = (nodeId: number, commitMessages: TaskCommitMessage[]): unknown[] =>
  commitMessages
    .filter((message) => message.nodeId === nodeId)
    .sort((a, b) => a.task - b.task)
    .map(({ commitMessage }) => commitMessage);

/** Logs an error from `cleanup` instead of throwing it, so that it does not mask the run's outcome. */
async function runCleanup(subject: string, cleanup: () => unknown): Promise<void> {
  try {
    await cleanup();
  } catch (error) {
    console.error(`Cleanup of ${subject} failed: ${getErrorMessage(error)}`);
  }
}

export class Driver {
  readonly mode: ExecutionMode;
  readonly endpoints: string[];
  private readonly nodes: PlanNode[];
  private readonly sourceClosers: (() => Promise<void>)[] = [];

  constructor(
    private readonly terminalNodes: PlanNode[],
    private readonly spec: RunSpec,
  ) {
    this.nodes = collectNodes(terminalNodes);
    this.mode = resolveExecutionMode(terminalNodes, spec.settings);
    this.endpoints = getIngestEndpoints(terminalNodes);
  }

  async createPlan(previousSplitSets: Record<string, SplitSet> = {}): Promise<ExecutionPlan> {
    const { mode, endpoints } = this;
    const isUnbounded = this.nodes.some((node) => node.kind === 'source' && node.source.isUnbounded);
    const checkpointedNodes = mode === 'checkpointed' ? getNamedNodes(this.terminalNodes) : [];
    const plannerContext = this.createPlannerContext(
      await this.listSplits(
        Object.fromEntries(checkpointedNodes.map(({ nodeId, name }) => [nodeId, previousSplitSets[name]])),
      ),
    );
    const graph = this.buildGraph(plannerContext);
    const policies = Object.fromEntries(
      this.findOperatorsByProperty('resolvePolicy').map(([nodeId, policy]) => [nodeId, policy(this.spec)]),
    );
    const abortableNodeIds = this.findOperatorsByProperty('sink').flatMap(([nodeId, sink]) =>
      sink.abort ? [nodeId] : [],
    );
    const fingerprint = this.computeFingerprint(plannerContext);
    const writeHandles = mode === 'checkpointed' ? {} : await this.openSinks();
    return {
      graph,
      plannerContext,
      policies,
      fingerprint,
      abortable: abortableNodeIds,
      tickets: writeHandles,
      namedNodes: checkpointedNodes,
      isUnbounded,
      endpoints,
      paths: this.listLocalPaths(plannerContext, writeHandles),
    };
  }

  buildGraph(plannerContext: PlannerContext): Graph {
    return toGraph(planStages(this.terminalNodes, plannerContext));
  }

  async explainJob(): Promise<{ graph: Graph; notes: string[] }> {
    const notes: string[] = [];
    const splitSets = await this.listSplits({}, (error) => {
      notes.push(`${error.message} The plan assumes a large input.`);
      return { splits: this.spec.parallelism, bytes: Number.MAX_SAFE_INTEGER, details: undefined };
    });
    const plan = planStages(this.terminalNodes, this.createPlannerContext(splitSets));
    for (const { spec } of plan.stages.flatMap(({ operators }) => operators))
      if (spec.getAdvice) notes.push(spec.getAdvice());
    return { graph: toGraph(plan), notes };
  }

  /** Skips a sink that lacks a commit message from some task, as when a caught error ended its input early. */
  async prepareSinks(
    { plannerContext, tickets: writeHandles }: ExecutionPlan,
    commitMessages: TaskCommitMessage[],
  ): Promise<Record<number, unknown>> {
    const { stages } = planStages(this.terminalNodes, plannerContext);
    const committables: Record<number, unknown> = {};
    for (const [nodeId, sink] of this.findOperatorsByProperty('sink')) {
      const sinkMessages = getSinkCommitMessages(nodeId, commitMessages);
      const stage = stages.find(({ operators }) => operators.some((operator) => operator.nodeId === nodeId));
      if (sinkMessages.length === stage?.tasks)
        committables[nodeId] = await sink.prepare(writeHandles[nodeId], sinkMessages);
    }
    return committables;
  }

  prepareStreamCommit(
    { nodeId, writeHandle, commitContext }: { nodeId: number; writeHandle: unknown; commitContext: CommitContext },
    commitMessages: TaskCommitMessage[],
  ): unknown {
    return (this.nodes[nodeId] as OperatorNode).sink?.prepare(
      writeHandle,
      getSinkCommitMessages(nodeId, commitMessages),
      commitContext,
    );
  }

  async commitSinks(writeHandles: ExecutionPlan['tickets'], committables: Record<number, unknown>): Promise<void> {
    for (const [nodeId, sink] of this.findOperatorsByProperty('sink'))
      if (nodeId in committables) await sink.commit(writeHandles[nodeId], committables[nodeId]);
  }

  async abortSinks(writeHandles: ExecutionPlan['tickets'], commitMessages: TaskCommitMessage[]): Promise<void> {
    const openSinks = this.findOperatorsByProperty('sink').filter(([nodeId]) => nodeId in writeHandles);
    await Promise.all(
      openSinks.map(([nodeId, sink]) =>
        runCleanup(sink.target, () =>
          sink.abort?.(writeHandles[nodeId], getSinkCommitMessages(nodeId, commitMessages)),
        ),
      ),
    );
  }

  async closeSources(): Promise<void> {
    await Promise.all(this.sourceClosers.splice(0).map((close) => close()));
  }

  private findOperatorsByProperty<Property extends keyof OperatorNode>(
    property: Property,
  ): [nodeId: number, NonNullable<OperatorNode[Property]>][] {
    return this.nodes.flatMap((node, nodeId) =>
      node.kind === 'operator' && node[property] ? [[nodeId, node[property]]] : [],
    );
  }

  private async listSplits(
    previousSplitSets: Record<number, SplitSet | undefined>,
    getFallback?: (error: MillraceError) => SplitSet,
  ): Promise<Record<number, SplitSet>> {
    const splitSets: Record<number, SplitSet> = {};
    for (const [nodeId, node] of this.nodes.entries()) {
      try {
        if (node.kind !== 'source') continue;
        // Reuse a bounded source's previous splits, because checkpointed positions refer to them.
        splitSets[nodeId] =
          (!node.source.isUnbounded && previousSplitSets[nodeId]) || (await node.source.listSplits(this.spec));
        this.sourceClosers.push(() => runCleanup(node.name, () => node.source.close?.(splitSets[nodeId].details)));
      } catch (error) {
        if (!getFallback || !isMillraceError(error)) throw error;
        splitSets[nodeId] = getFallback(error);
      }
    }
    return splitSets;
  }

  private createPlannerContext(splitSets: Record<number, SplitSet>): PlannerContext {
    const { parallelism, workerCount, budget, slotsPerWorker, settings } = this.spec;
    const { mode } = this;
    return {
      parallelism: mode === 'batch' ? parallelism : workerCount * slotsPerWorker,
      workerCount,
      mode,
      hasSpool: mode === 'batch' && settings['exchange.spool'] !== null,
      splitSets,
      slotStateBytes: budget.stateBytes / slotsPerWorker,
    };
  }

  private listLocalPaths({ splitSets }: PlannerContext, writeHandles: ExecutionPlan['tickets']): string[] {
    const paths = this.nodes.flatMap((node, id) => {
      const nodePaths =
        node.kind === 'source'
          ? node.source.getPaths?.(splitSets[id].details)
          : id in writeHandles && 'sink' in node && node.sink?.getPaths?.(writeHandles[id]);
      return [...new Set(nodePaths || [])].slice(0, MAX_CHECKED_PATHS);
    });
    return paths.filter((path) => !isS3(path));
  }

  /** Covers only the nodes upstream of subtasks. Downstream nodes are recomputed on resume, so they may change. */
  private computeFingerprint({ splitSets }: PlannerContext): ExecutionPlan['fingerprint'] {
    const nodes = collectNodes(this.nodes.filter((node) => node.kind === 'source' && node.subtaskProducer));
    const getNodeId = (node: PlanNode) => this.nodes.indexOf(node);
    const inputs = nodes.flatMap(
      (node) => (node.kind === 'source' && node.source.getFingerprint?.(splitSets[getNodeId(node)].details)) || [],
    );
    return {
      plan: nodes.map((node) => `${node.name || 'a source'} as step ${getNodeId(node) + 1}`).join('\n'),
      inputs: inputs.join('\n'),
    };
  }

  /** Opens the sinks. If one fails to open, aborts those already opened. */
  async openSinks(commitSequences?: Record<number, CommitSequence>): Promise<ExecutionPlan['tickets']> {
    const writeHandles: ExecutionPlan['tickets'] = {};
    try {
      await this.openSinksSequentially(writeHandles, commitSequences);
      return writeHandles;
    } catch (error) {
      await this.abortSinks(writeHandles, []);
      throw error;
    }
  }

  private async openSinksSequentially(
    writeHandles: ExecutionPlan['tickets'],
    commitSequences?: Record<number, CommitSequence>,
  ): Promise<void> {
    const tempDirectory = new TempDirectory(
      this.spec.tempDirectory,
      this.spec.tempDirectory !== undefined && !commitSequences,
    );
    const targets: string[] = [];
    for (const [nodeId, sink] of this.findOperatorsByProperty('sink')) {
      const { target } = sink;
      const overlappingTarget = targets.find(
        (otherTarget) => `${otherTarget}/`.startsWith(`${target}/`) || target.startsWith(`${otherTarget}/`),
      );
      if (overlappingTarget !== undefined) {
        const description =
          overlappingTarget === target ? target : `overlapping targets: ${overlappingTarget} and ${target}`;
        throw new MillraceError('BAD_JOB', `Two sinks write to ${description}.`, {
          hint: 'Use a separate path for each sink, or merge the flows first.',
        });
      }
      targets.push(target);
      if (!commitSequences || commitSequences[nodeId])
        writeHandles[nodeId] = await sink.open(
          tempDirectory,
          commitSequences?.[nodeId],
          getStoragePath(this.spec.settings),
        );
    }
  }
}
