/** Identifies a run's bottleneck from each stage's `busyMs`, `starvedMs` and `blockedMs`. */
import { formatBytes } from '../../base/settings/units.ts';
import type { ExchangeStats } from '../../exchange/protocol.ts';
import { describeStage, type Graph } from '../../plan/graph.ts';
import type { StageSummary } from '../../plan/stats.ts';

const ASYNC_CALL_STEPS = ['mergeMap', 'concatMap', 'once', 'eachWorker'];

type Activity = 'busyMs' | 'starvedMs' | 'blockedMs';

export function describeBottleneck(
  run: { state: string; durationMs: number; stages: StageSummary[] },
  graph: Graph,
  exchange: ExchangeStats,
): string {
  const { stages, durationMs } = run;
  const isRunning = run.state === 'running';
  const getMeanTaskMs = (stage: StageSummary, activity: Activity) => stage[activity] / stage.tasks;
  const getStageSpanMs = (stage: StageSummary) => (stage.busyMs + stage.starvedMs + stage.blockedMs) / stage.tasks;
  const maxSpanMs = Math.max(0, ...stages.map(getStageSpanMs));
  if (isRunning && maxSpanMs === 0) return 'The run is starting.';
  if (!isRunning && maxSpanMs < durationMs / 3 && stages.some(({ attempts, tasks }) => attempts > tasks)) {
    return 'The bottleneck was recovery: the last attempt at the stages took under a third of the run.';
  }
  if (!isRunning && (maxSpanMs === 0 || maxSpanMs < durationMs / 3))
    return 'The bottleneck was startup and shutdown: the tasks took under a third of the run.';

  const formatStage = (stage: StageSummary) => `stage ${describeStage(graph.stages[stage.id])}`;
  // A percentage of the stage's own elapsed time, as in the stage table.
  const formatTimeShare = (elapsedMs: number, stage: StageSummary) =>
    `${Math.round((100 * elapsedMs) / (getStageSpanMs(stage) || 1))}% of the time`;
  const candidates: { durationMs: number; description: string }[] = [];
  for (const stage of stages) {
    const [busyMs, starvedMs, blockedMs] = (['busyMs', 'starvedMs', 'blockedMs'] as const).map((activity) =>
      getMeanTaskMs(stage, activity),
    );
    const singleTaskSuffix = stage.tasks === 1 && stages.some(({ tasks }) => tasks > 1) ? ', in a single task' : '';
    const hasCalls = stage.steps.some((step) => ASYNC_CALL_STEPS.includes(step));
    const asyncCallSuffix = hasCalls ? ', which includes waiting for its calls and their limits' : '';
    candidates.push({
      durationMs: busyMs,
      description: `${formatStage(stage)}: it was busy ${formatTimeShare(busyMs, stage)}${asyncCallSuffix}${singleTaskSuffix}`,
    });
    if (graph.stages[stage.id].reads !== undefined) {
      candidates.push({
        durationMs: starvedMs,
        description: `the subtasks, or their limits: ${formatStage(stage)} waited for them ${formatTimeShare(starvedMs, stage)}`,
      });
    } else if (graph.stages[stage.id].splits !== undefined) {
      candidates.push({
        durationMs: starvedMs,
        description: `the input of ${formatStage(stage)}: the stage waited for it ${formatTimeShare(starvedMs, stage)}`,
      });
    }
    if (graph.stages[stage.id].feeds === undefined && !graph.edges.some(({ from }) => from === stage.id)) {
      candidates.push({
        durationMs: blockedMs,
        description: `the consumer of the output of ${formatStage(stage)}: the stage waited for it ${formatTimeShare(blockedMs, stage)}`,
      });
    }
  }
  for (const { from, to } of graph.edges) {
    // Consumer wait time beyond the producer's busy and starved time is attributed to the exchange.
    const producingMs = getMeanTaskMs(stages[from], 'busyMs') + getMeanTaskMs(stages[from], 'starvedMs');
    const exchangeWaitMs = getMeanTaskMs(stages[to], 'starvedMs') - producingMs;
    const networkSuffix = exchange.wireBytes > 0 ? `, and ${formatBytes(exchange.wireBytes)} crossed the network` : '';
    candidates.push({
      durationMs: exchangeWaitMs,
      description: `the exchange from stage ${from} to stage ${to}: data waited in it ${formatTimeShare(exchangeWaitMs, stages[to])}${networkSuffix}`,
    });
  }
  return `The bottleneck ${isRunning ? 'so far is' : 'was'} ${candidates.reduce((longest, candidate) => (candidate.durationMs > longest.durationMs ? candidate : longest)).description}.`;
}
