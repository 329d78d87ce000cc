/** Draws the stages from left to right, labelling each edge with its record rate and the utilization of its buffers. */
import { Graph, layout, type Point } from '@dagrejs/dagre';
import { useMemo } from 'preact/hooks';
import type { Progress } from '../api-types.ts';
import { formatCompact, formatPercent, formatPlural } from '../format.ts';
import { ActivityBar, StageName } from './stage-table.tsx';

const NODE_SIZE = { width: 196, height: 92 };
const LABEL_SIZE = { width: 130, height: 92 };
/** Below this scale factor, the graph scrolls instead of shrinking. */
const MIN_SCALE = 0.75;

type Edge = Progress['edges'][number];

function computeLayout(stages: Progress['stages'], edges: Edge[]) {
  const graph = new Graph({ multigraph: true }).setGraph({ rankdir: 'LR', ranksep: 24, marginx: 2, marginy: 2 });
  for (const { id } of stages) graph.setNode(String(id), { ...NODE_SIZE });
  for (const [index, { from, to }] of edges.entries())
    graph.setEdge(String(from), String(to), { ...LABEL_SIZE, labelpos: 'c' }, String(index));
  layout(graph);
  return {
    size: graph.graph() as typeof NODE_SIZE,
    nodes: stages.map(({ id }) => graph.node(String(id)) as Point),
    lines: edges.map(
      ({ from, to }, index) => graph.edge(String(from), String(to), String(index)) as Point & { points: Point[] },
    ),
  };
}

const getBoundingBox = ({ x, y }: Point, size: typeof NODE_SIZE) => ({
  x: x - size.width / 2,
  y: y - size.height / 2,
  ...size,
});

/** Uses the receiver's count if this edge is its only input: a sender may fill the buffers and finish much earlier. */
function getEdgeRecordCount(progress: Progress | undefined, edgeIndex: number): number {
  if (!progress?.edges[edgeIndex]) return 0;
  const { to, route, records } = progress.edges[edgeIndex];
  const { subtasks, recordsIn, done } = progress.stages[to];
  if (route === 'journal') return subtasks?.finished ?? 0;
  const hasOwnSource = done !== undefined || route === 'broadcast';
  return !hasOwnSource && progress.edges.filter((edge) => edge.to === to).length === 1 ? recordsIn : records;
}

const BufferFill = ({ name, fraction }: { name: string; fraction: number }) => (
  <div class="fill" title={`The ${name}'s buffer is ${formatPercent(fraction)} full`}>
    {name} <meter value={fraction} aria-label={`Buffer of the ${name}`} /> {formatPercent(fraction)}
  </div>
);

function EdgeLabel({ edge, rate, isRunning }: { edge: Edge; rate: number; isRunning: boolean }) {
  const isJournal = edge.route === 'journal';
  return (
    <div class="edge">
      <div>
        <span class="quiet">{isJournal ? 'subtasks' : edge.route}</span>
        <strong>
          {formatCompact(rate)} {isJournal ? 'done' : 'records'}/s
        </strong>
      </div>
      <div>
        {isRunning && !isJournal ? (
          <>
            <BufferFill name="sender" fraction={edge.sinkFill} />
            <BufferFill name="receiver" fraction={edge.clientFill} />
          </>
        ) : (
          <span class="quiet">{formatCompact(edge.records)} in total</span>
        )}
      </div>
    </div>
  );
}

export function StageGraph({ current, previous }: { current: Progress; previous?: Progress }) {
  // The summary of a run from an earlier version has no edges.
  const { stages, edges = [] } = current;
  const topologyKey = `${stages.length} ${edges.map(({ from, to }) => `${from}>${to}`)}`;
  const { size, nodes, lines } = useMemo(() => computeLayout(stages, edges), [topologyKey]);
  const elapsedSeconds = (current.durationMs - (previous?.durationMs ?? 0)) / 1000 || 1;
  // Clamped to 0 because a retry resets the record counts.
  const getEdgeRate = (edgeIndex: number) =>
    Math.max(0, (getEdgeRecordCount(current, edgeIndex) - getEdgeRecordCount(previous, edgeIndex)) / elapsedSeconds);
  return (
    <div class="scroll">
      <svg
        class="graph"
        aria-label="Stage graph"
        viewBox={`0 0 ${size.width} ${size.height}`}
        style={{ maxWidth: `${size.width}px`, minWidth: `${MIN_SCALE * size.width}px` }}
      >
        <marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">
          <path d="M0 0L8 4L0 8z" />
        </marker>
        {lines.map((line, index) => (
          <g key={index}>
            <polyline points={line.points.map(({ x, y }) => `${x},${y}`).join(' ')} marker-end="url(#arrow)" />
            <foreignObject {...getBoundingBox(line, LABEL_SIZE)}>
              <EdgeLabel edge={edges[index]} rate={getEdgeRate(index)} isRunning={current.state === 'running'} />
            </foreignObject>
          </g>
        ))}
        {stages.map((stage, index) => (
          <foreignObject key={stage.id} {...getBoundingBox(nodes[index], NODE_SIZE)}>
            <div class="node">
              <header>
                <StageName id={stage.id} /> <span class="quiet">{formatPlural(stage.tasks, 'task')}</span>
              </header>
              <p title={stage.steps.join(' → ')}>{stage.steps.join(' → ')}</p>
              <ActivityBar stage={stage} />
            </div>
          </foreignObject>
        ))}
      </svg>
    </div>
  );
}
