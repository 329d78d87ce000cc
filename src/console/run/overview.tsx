import { useLayoutEffect, useMemo, useState } from 'preact/hooks';
import type { Charts, Progress, RunDetail } from '../api-types.ts';
import { advanceClock } from '../clock.ts';
import { DescriptionList, EmptyState, Section, Time } from '../components/basics.tsx';
import { formatBytes, formatCount, formatDuration } from '../format.ts';
import { createRunFilter, latestEvent, useApi } from '../live.ts';
import { encodePath } from '../router.ts';
import { RunCharts } from './charts.tsx';
import { StageGraph } from './stage-graph.tsx';
import { ActivityLegend, StageTable } from './stage-table.tsx';
import { Timeline } from './timeline.tsx';

const RENDER_DELAY_MS = 250;
/** Longer than the interval between progress events, so that those events drive the clock. */
const CLOCK_DELAY_MS = 2000;

/**
 * Returns the run's `current` metrics and, while it is running, the `previous` snapshot for computing rates.
 * Frames dominate the cost, so rendering waits `RENDER_DELAY_MS` to share one frame with the charts and the clock.
 */
function useProgress(run: RunDetail): { current: Progress | null; previous?: Progress } {
  const snapshots = useMemo<{ current?: Progress; previous?: Progress; timer?: ReturnType<typeof setTimeout> }>(
    () => ({}),
    [run.state],
  );
  const [, forceRender] = useState<Progress>();
  useLayoutEffect(
    () =>
      latestEvent.subscribe((event) => {
        if (event.type !== 'progress' || event.id !== run.id) return;
        clearTimeout(snapshots.timer);
        Object.assign(snapshots, { current: event.progress, previous: snapshots.current });
        snapshots.timer = setTimeout(forceRender, RENDER_DELAY_MS, event.progress);
      }),
    [snapshots],
  );
  useLayoutEffect(() => {
    clearTimeout(snapshots.timer);
    if (!run.finishedAt) advanceClock(CLOCK_DELAY_MS);
  }, [snapshots.current]);
  return run.finishedAt
    ? { current: run.summary }
    : { current: snapshots.current ?? run.progress, previous: snapshots.previous };
}

function RunMetrics({ run, progress: { checkpoint, rejects } }: { run: RunDetail; progress: Progress }) {
  const summary = run.finishedAt ? run.summary : null;
  return (
    <DescriptionList
      items={{
        Spilled: !!summary?.spilledBytes && formatBytes(summary.spilledBytes),
        Rejects: !!rejects && <a href={encodePath`/runs/${run.id}/rejects`}>{formatCount(rejects)}</a>,
        'Last checkpoint': checkpoint && (
          <>
            Number {checkpoint.id}, {formatBytes(checkpoint.bytes)} in {formatDuration(checkpoint.durationMs)},{' '}
            <Time timestamp={checkpoint.at} />
          </>
        ),
      }}
    />
  );
}

export function Overview({ run }: { run: RunDetail }) {
  const { current, previous } = useProgress(run);
  const { data: charts } = useApi<Charts>(encodePath`/runs/${run.id}/charts`, createRunFilter(run.id));
  if (!current?.stages.length) {
    return (
      <section>
        {run.finishedAt ? (
          <EmptyState title="No stage ran">
            The <a href={encodePath`/runs/${run.id}/log`}>log</a> has any output that the run wrote before it ended.
          </EmptyState>
        ) : (
          <EmptyState title="No stage has started yet">
            Stages appear here when the run leaves the queue and is assigned a <a href="/workers">worker</a>.
          </EmptyState>
        )}
      </section>
    );
  }
  return (
    <>
      {run.state !== 'failed' && current.bottleneck && <p class="notice bottleneck">{current.bottleneck}</p>}
      <Section title="Stages" aside={<ActivityLegend />}>
        <StageGraph current={current} previous={previous} />
        <StageTable stages={current.stages} />
        <RunMetrics run={run} progress={current} />
      </Section>
      {charts && <RunCharts samples={charts.samples} isRunning={!run.finishedAt} />}
      {!!charts?.tasks.length && <Timeline tasks={charts.tasks} nowMs={current.durationMs} />}
    </>
  );
}
