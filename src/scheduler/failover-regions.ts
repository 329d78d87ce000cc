/**
 * Partitions a plan's tasks into failover regions: tasks that run, fail and restart together. Without a spool, stages
 * are pipelined and store no output, so the plan is one region. With a spool, most tasks form a single-task region.
 */
import type { Graph, TaskId } from '../plan/graph.ts';

export interface FailoverRegion {
  tasks: TaskId[];
  stages: number[];
  /** The stages whose spooled output the region reads. They must finish before the region starts. */
  upstreamStages: number[];
  /** Whether the region is one task of a stage, which needs one slot and has a fixed subset of the stage's splits. */
  isSingleTask: boolean;
}

const listStageTasks = ({ stages }: Graph, stage: number): TaskId[] =>
  Array.from({ length: stages[stage].tasks }, (_, task) => ({ stage, task }));

function createRegion(graph: Graph, stages: number[]): FailoverRegion {
  const inputEdges = graph.edges.filter(({ from, to }) => stages.includes(to) && !stages.includes(from));
  return {
    tasks: stages.flatMap((stage) => listStageTasks(graph, stage)),
    stages,
    upstreamStages: inputEdges.map(({ from }) => from),
    isSingleTask: false,
  };
}

/** Returns the groups of stages whose tasks cannot restart individually. */
function findCoupledStages({ stages }: Graph): number[][] {
  const findStageIds = (predicate: (stage: Graph['stages'][number]) => boolean | undefined) =>
    stages.filter(predicate).map(({ id }) => id);
  const coupledSets = [
    ...stages.map(({ feeds }) =>
      findStageIds((stage) => feeds !== undefined && [stage.feeds, stage.reads].includes(feeds)),
    ),
    // Results are verified against the delivered results as one stream, and all sinks are reopened together.
    findStageIds(({ delivers }) => delivers),
    stages.some(({ sink }) => sink === 'whole') ? findStageIds(({ sink }) => sink !== undefined) : [],
  ];
  let groups: number[][] = [];
  for (const coupledSet of coupledSets.filter((stageIds) => stageIds.length > 0)) {
    const hasOverlap = (group: number[]) => group.some((stage) => coupledSet.includes(stage));
    groups = [
      ...groups.filter((group) => !hasOverlap(group)),
      [...new Set([...groups.filter(hasOverlap).flat(), ...coupledSet])],
    ];
  }
  return groups;
}

function hasCycle(regions: FailoverRegion[]): boolean {
  const finished = new Set<number>();
  for (let remaining = regions; remaining.length > 0;) {
    const ready = remaining.filter(({ upstreamStages }) => upstreamStages.every((stage) => finished.has(stage)));
    if (ready.length === 0) return true;
    for (const stage of ready.flatMap(({ stages }) => stages)) finished.add(stage);
    remaining = remaining.filter((region) => !ready.includes(region));
  }
  return false;
}

export function computeFailoverRegions(graph: Graph, hasSpool: boolean): FailoverRegion[] {
  const stageIds = graph.stages.map(({ id }) => id);
  const singleRegion = [createRegion(graph, stageIds)];
  // An unbounded stage cannot be spooled to completion before it is read.
  const isUnbounded = graph.stages.some(
    ({ splits, bytes, reads }) => splits !== undefined && bytes === undefined && reads === undefined,
  );
  // A stage with one task per worker is replanned when the worker count changes.
  if (!hasSpool || isUnbounded || graph.stages.some(({ isPerWorker }) => isPerWorker)) return singleRegion;
  const coupledRegions = findCoupledStages(graph).map((stages) => createRegion(graph, stages));
  const stageRegions = stageIds
    .filter((id) => !coupledRegions.some(({ stages }) => stages.includes(id)))
    .map((id) => createRegion(graph, [id]));
  if (hasCycle([...coupledRegions, ...stageRegions])) return singleRegion;
  return [
    ...coupledRegions,
    ...stageRegions.flatMap((region) => region.tasks.map((task) => ({ ...region, tasks: [task], isSingleTask: true }))),
  ];
}
