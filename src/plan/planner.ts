/** Splits a logical plan into stages at its exchanges. Deterministic for given nodes and `PlannerContext`. */

import type { Fields } from '../base/fields.ts';
import { MB } from '../base/settings/units.ts';
import type { EdgeInfo, Graph, StageInfo } from './graph.ts';
import {
  collectNodes,
  computeRequiredFields,
  type ExchangeSpec,
  getInputs,
  type JoinNode,
  type MergeNode,
  type OperatorNode,
  type OperatorSpec,
  type PlanNode,
  type Source,
  type SourceNode,
  type SplitSet,
} from './node.ts';
import { collectTableNodes, type ExecutionMode } from './streaming.ts';

/** The planner's inputs, which the driver collects before the run. */
export interface PlannerContext {
  parallelism: number;
  workerCount: number;
  hasSpool: boolean;
  mode: ExecutionMode;
  /** The memory of all stateful operators in one slot. */
  slotStateBytes: number;
  /** Keyed by node id. */
  splitSets: Record<number, SplitSet>;
}

export interface PlannedOperator {
  spec: OperatorSpec;
  nodeId: number;
  isExchanged: boolean;
  isBounded: boolean;
  /** For a `preShuffleOperator`: the id of the node that owns the exchange. */
  exchangeNodeId?: number;
  /** The id of the edge that supplies the operator's side input. */
  sideEdgeId?: number;
}

export interface Stage extends StageInfo {
  source?: { source: Source; nodeId: number; getRequiredFields(): Fields };
  /** The ids of the edges that supply the stage's main input. */
  inputs: number[];
  operators: PlannedOperator[];
}

export interface Edge extends EdgeInfo {
  weigh?: ExchangeSpec['getWeight'];
}

export interface Plan extends Graph {
  stages: Stage[];
  edges: Edge[];
  /** The memory of one stateful operator in one task. */
  stateBytes: number;
}

type PlannedExchange = ExchangeSpec & Pick<PlannedOperator, 'exchangeNodeId'>;

/** The output of a stage to which operators can still be appended. */
interface Stream {
  stage: Stage;
  isOrdered: boolean;
  /** The estimated size: the total size of the upstream sources, or Infinity if any may be unbounded. */
  bytes: number;
}

/** Every task builds its own hash table of a broadcast side, so partitioning is cheaper above this size. */
const MAX_BROADCAST_BYTES = 64 * MB;
/** The approximate ratio of a join hash table's size to its source's size. */
const TABLE_SIZE_FACTOR = 3;

class Planner {
  readonly stages: Stage[] = [];
  readonly edges: Edge[] = [];
  readonly stateBytes: number;
  /** Whether a sink with `needsOrder` receives an ordered stream in more than one task. */
  hasParallelOrderedSink = false;
  private readonly tableNodes: Set<PlanNode>;
  private readonly nodeIds: Map<PlanNode, number>;
  private readonly consumerCounts = new Map<PlanNode, number>();
  private readonly forks = new Map<PlanNode, Stream>();
  private readonly fusedNodes = new Map<PlanNode, OperatorNode>();
  private requiredFields: Map<PlanNode, Fields> | undefined;

  constructor(
    private readonly terminalNodes: readonly PlanNode[],
    private readonly context: PlannerContext,
    /** Limits each streaming source to one task. */
    private readonly isSerial: boolean,
  ) {
    this.tableNodes = context.mode === 'batch' ? new Set() : collectTableNodes(terminalNodes);
    const nodes = collectNodes(terminalNodes);
    this.nodeIds = new Map(nodes.map((node, id) => [node, id]));
    for (const input of nodes.flatMap(getInputs))
      this.consumerCounts.set(input, (this.consumerCounts.get(input) ?? 0) + 1);
    const specs = nodes.flatMap<OperatorSpec | undefined>((node) =>
      node.kind === 'operator' ? [node, node.exchange?.preShuffleOperator] : node.kind === 'join' ? [node] : [],
    );
    const statefulCount = specs.filter((spec) => spec?.isStateful).length;
    this.stateBytes = Math.floor(context.slotStateBytes / Math.max(1, statefulCount));
    for (const terminalNode of terminalNodes) this.getStream(terminalNode);
    this.markSpillingForks();
  }

  /** A node with several consumers runs once, and ends its stage. */
  private getStream(node: PlanNode): Stream {
    if ((this.consumerCounts.get(node) ?? 0) <= 1) return this.buildNode(node);
    const fork = this.forks.get(node) ?? this.buildNode(node);
    this.forks.set(node, fork);
    return { ...fork, stage: this.addExchange(fork, { route: 'forward', needsOrder: true }, fork.stage.tasks) };
  }

  private buildNode(node: PlanNode): Stream {
    if (node.kind === 'source') return this.buildSource(node);
    if (node.kind === 'merge') return this.buildMerge(node);
    return node.kind === 'join' ? this.buildJoin(node) : this.buildOperator(node);
  }

  private buildSource(node: SourceNode): Stream {
    const nodeId = this.getNodeId(node);
    const { splits, bytes } = this.context.splitSets[nodeId];
    const producerStream = node.subtaskProducer && this.getStream(node.subtaskProducer);
    const isTable = this.tableNodes.has(node);
    const stage = this.addStage(
      this.isSerial && !isTable ? 1 : Math.max(1, Math.min(this.context.parallelism, splits)),
      isTable,
    );
    if (this.context.mode === 'checkpointed' && !isTable) stage.checkpoints = nodeId;
    Object.assign(stage, {
      source: { source: node.source, nodeId, getRequiredFields: () => this.getRequiredFields(node) },
      splits,
      bytes,
      steps: node.name ? [node.name] : [],
    });
    if (!node.source.isReplayable) stage.isReadOnce = true;
    if (producerStream) stage.reads = producerStream.stage.feeds = this.getNodeId(node.subtaskProducer as OperatorNode);
    return { stage, isOrdered: true, bytes: producerStream?.bytes ?? bytes ?? Infinity };
  }

  private getRequiredFields(node: SourceNode): Fields {
    // Disable projection: an edited job that resumes from the spool may read additional fields.
    if (this.context.hasSpool) return 'all';
    this.requiredFields ??= computeRequiredFields(this.terminalNodes);
    return this.requiredFields.get(node) as Fields;
  }

  private buildMerge(node: MergeNode): Stream {
    const inputs = node.inputs.map((input) => this.getStream(input));
    const stage = this.addStage(
      Math.min(
        this.context.parallelism,
        inputs.reduce((sum, input) => sum + input.stage.tasks, 0),
      ),
      this.tableNodes.has(node),
    );
    stage.steps.push(node.name);
    for (const input of inputs) {
      stage.inputs.push(
        this.addEdge(input, { route: input.stage.tasks === stage.tasks ? 'forward' : 'round-robin' }, stage),
      );
    }
    return { stage, isOrdered: false, bytes: inputs.reduce((sum, input) => sum + input.bytes, 0) };
  }

  private buildOperator(originalNode: OperatorNode): Stream {
    const node = this.fuseOperators(originalNode);
    const input = this.getStream(node.input);
    const { exchange } = node;
    const requestedTaskCount = exchange?.taskCount === 'workers' ? this.context.workerCount : exchange?.taskCount;
    const taskCount = exchange?.route === 'gather' ? 1 : (requestedTaskCount ?? this.context.parallelism);
    // With a spool, a single task delivers the results, so that the upstream stage's tasks can restart individually.
    const isExchangeRequested =
      input.isOrdered || !exchange?.isForOrderOnly || (this.context.hasSpool && node.deliversResults);
    const isExchangeNeeded = (taskCount > 1 || input.stage.tasks > 1) && isExchangeRequested;
    const stage =
      exchange && isExchangeNeeded
        ? this.addExchange(input, { ...exchange, exchangeNodeId: this.getNodeId(originalNode) }, taskCount)
        : input.stage;
    this.appendOperator(
      stage,
      { spec: node, nodeId: this.getNodeId(originalNode), isExchanged: stage !== input.stage },
      input,
    );
    if (node.sink?.needsOrder && input.isOrdered && stage.tasks > 1) this.hasParallelOrderedSink = true;
    if (node.sink?.runsOnDriver) stage.isOnLead = true;
    if (node.sink) stage.sink = node.sink.supportsTaskRetry && stage.sink !== 'whole' ? 'by-task' : 'whole';
    if (node.deliversResults) stage.delivers = true;
    if (exchange?.taskCount === 'workers') stage.isPerWorker = true;
    const isOrdered = node.order === 'sorted' || stage.tasks === 1 || (node.order === 'preserved' && input.isOrdered);
    return { stage, isOrdered, bytes: input.bytes };
  }

  private fuseOperators(node: OperatorNode): OperatorNode {
    if (node.input.kind !== 'operator' || this.consumerCounts.get(node.input) !== 1) return node;
    const upstream = this.fusedNodes.get(node.input) ?? this.fuseOperators(node.input);
    this.fusedNodes.set(node.input, upstream);
    return upstream.fuseOperator?.(node) ?? node;
  }

  private buildJoin(node: JoinNode): Stream {
    const input = this.getStream(node.input);
    const side = this.getStream(node.side);
    const { parallelism } = this.context;
    const isSmall = side.bytes <= Math.min(input.bytes, MAX_BROADCAST_BYTES, this.stateBytes / TABLE_SIZE_FACTOR);
    // If each task's partition would spill anyway, the join partitions the left side on disk and needs no shuffle.
    const spillsWhenPartitioned =
      (side.bytes * TABLE_SIZE_FACTOR) / parallelism > this.stateBytes && side.bytes * parallelism < input.bytes / 2;
    const isSingleTask = parallelism === 1 && input.stage.tasks === 1;
    const isBroadcast =
      isSingleTask || node.strategy === 'broadcast' || (node.strategy === 'auto' && (isSmall || spillsWhenPartitioned));
    const stage = isBroadcast ? input.stage : this.addExchange(input, node.partition.input, parallelism);
    const sideEdgeId = this.addEdge(side, isBroadcast ? { route: 'broadcast' } : node.partition.side, stage);
    const spec = { ...node, name: `${node.name} ${isBroadcast ? 'broadcast' : 'partitioned'}` };
    this.appendOperator(stage, { spec, nodeId: this.getNodeId(node), isExchanged: !isBroadcast, sideEdgeId }, input);
    return { stage, isOrdered: false, bytes: input.bytes + side.bytes };
  }

  /** Ends the stage of `from`, and returns a new stage that consumes it. */
  private addExchange(from: Stream, spec: PlannedExchange, taskCount: number): Stage {
    const stage = this.addStage(taskCount, from.stage.isTable);
    stage.inputs.push(this.addEdge(from, spec, stage));
    return stage;
  }

  private addEdge(
    from: Stream,
    { route, preShuffleOperator, needsOrder = false, getWeight, exchangeNodeId }: PlannedExchange,
    to: Stage,
  ): number {
    if (preShuffleOperator)
      this.appendOperator(
        from.stage,
        { spec: preShuffleOperator, nodeId: -1 - this.edges.length, isExchanged: false, exchangeNodeId },
        from,
      );
    const isOrdered = needsOrder && from.isOrdered && from.stage.tasks > 1;
    return (
      this.edges.push({
        id: this.edges.length,
        from: from.stage.id,
        to: to.id,
        route,
        isOrdered,
        spills: false,
        weigh: getWeight,
      }) - 1
    );
  }

  private appendOperator(stage: Stage, operator: Omit<PlannedOperator, 'isBounded'>, input: Stream): void {
    stage.operators.push({
      ...operator,
      isBounded: input.bytes < Infinity && (this.context.mode === 'batch' || stage.isTable === true),
    });
    if (operator.spec.name) stage.steps.push(operator.spec.name);
  }

  private addStage(taskCount: number, isTable = false): Stage {
    const stage: Stage = { id: this.stages.length, tasks: taskCount, steps: [], inputs: [], operators: [] };
    if (isTable) stage.isTable = true;
    this.stages.push(stage);
    return stage;
  }

  private getNodeId(node: PlanNode): number {
    return this.nodeIds.get(node) as number;
  }

  /** A join reads its side input to the end first. A fork that feeds both inputs must spill, or it would deadlock. */
  private markSpillingForks(): void {
    const getOutputEdges = (stageId: number) => this.edges.filter((edge) => edge.from === stageId);
    const reachesJoin = (stageId: number): boolean =>
      this.stages[stageId].operators.some(({ sideEdgeId }) => sideEdgeId !== undefined) ||
      getOutputEdges(stageId).some(({ to }) => reachesJoin(to)) ||
      this.stages.some(
        ({ id, reads }) => reads !== undefined && reads === this.stages[stageId].feeds && reachesJoin(id),
      );
    for (const edge of this.edges) edge.spills = getOutputEdges(edge.from).length > 1 && reachesJoin(edge.to);
  }
}

export function planStages(terminalNodes: readonly PlanNode[], context: PlannerContext): Plan {
  const parallelPlanner = new Planner(terminalNodes, context, false);
  // A consumer that reads its producers in segment order could never align their barriers.
  const mergesOrder = parallelPlanner.edges.some(
    ({ from, route, isOrdered }) => isOrdered && route !== 'forward' && !parallelPlanner.stages[from].isTable,
  );
  const { stages, edges, stateBytes } =
    context.mode === 'checkpointed' && (mergesOrder || parallelPlanner.hasParallelOrderedSink)
      ? new Planner(terminalNodes, context, true)
      : parallelPlanner;
  return { stages, edges, stateBytes };
}

export function toGraph(plan: Plan): Graph {
  return {
    stages: plan.stages.map(({ source: _source, inputs: _inputs, operators: _operators, ...stage }) => stage),
    edges: plan.edges.map(({ weigh: _getWeight, ...edge }) => edge),
  };
}

/** Returns the number of user records that `records` represent on the edge. */
export function getTotalWeight({ weigh }: Edge, records: readonly unknown[]): number {
  return weigh ? records.reduce((sum: number, record) => sum + weigh(record as never), 0) : records.length;
}
