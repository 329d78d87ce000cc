/** Draws each task attempt as a bar, grouped by worker. Attempts that overlap in time use separate rows. */

import type { Charts } from '../api-types.ts';
import { Section } from '../components/basics.tsx';
import { formatDuration } from '../format.ts';
import { getStageColor } from './colors.ts';
import { StageName } from './stage-table.tsx';

const ROW_HEIGHT = 14;
const MAX_WORKER_HEIGHT = 168;
const TICKS = [0, 0.25, 0.5, 0.75, 1];

type Task = Charts['tasks'][number];

export const TimeAxis = ({ spanMs }: { spanMs: number }) => (
  <p class="ticks quiet">
    {TICKS.map((fraction) => (
      <span key={fraction}>{formatDuration(fraction * spanMs)}</span>
    ))}
  </p>
);

function WorkerTimeline({ worker, tasks, spanMs }: { worker: string; tasks: Task[]; spanMs: number }) {
  const rowEndsMs: number[] = [];
  const bars = tasks
    .toSorted((a, b) => a.startMs - b.startMs)
    .map((task) => {
      const freeRowIndex = rowEndsMs.findIndex((endMs) => endMs <= task.startMs);
      const rowIndex = freeRowIndex < 0 ? rowEndsMs.length : freeRowIndex;
      rowEndsMs[rowIndex] = task.endMs ?? spanMs;
      return { ...task, rowIndex, durationMs: rowEndsMs[rowIndex] - task.startMs };
    });
  const rowHeight = Math.min(ROW_HEIGHT, MAX_WORKER_HEIGHT / rowEndsMs.length);
  return (
    <svg height={rowHeight * rowEndsMs.length} role="img" aria-label={`Tasks on ${worker}`}>
      {bars.map(({ stage, task, attempt, thread, state, startMs, rowIndex, durationMs }) => (
        <rect
          key={`${stage} ${task} ${attempt}`}
          class={state}
          x={`${(100 * startMs) / spanMs}%`}
          width={`${Math.max(0.3, (100 * durationMs) / spanMs)}%`}
          y={rowIndex * rowHeight}
          height={0.8 * rowHeight}
          rx="2"
          fill={getStageColor(stage)}
        >
          <title>{`Stage ${stage}, task ${task}, attempt ${attempt}, thread ${thread}: ${state}, ${formatDuration(durationMs)}`}</title>
        </rect>
      ))}
    </svg>
  );
}

export function Timeline({ tasks, nowMs }: { tasks: Task[]; nowMs: number }) {
  const spanMs = Math.max(1, nowMs, ...tasks.map(({ startMs, endMs }) => endMs ?? startMs));
  const workers = [...new Set(tasks.map(({ worker }) => worker))].sort();
  const legend = (
    <span class="key">
      {[...new Set(tasks.map(({ stage }) => stage))]
        .sort((a, b) => a - b)
        .map((id) => (
          <StageName key={id} id={id} />
        ))}
      {tasks.some(({ state }) => state === 'stopped') && <span>A pale bar was stopped.</span>}
    </span>
  );
  return (
    <Section title="Tasks by worker" aside={legend}>
      <div class="timeline">
        {workers.map((worker) => (
          <div key={worker}>
            <span>{worker}</span>
            <WorkerTimeline worker={worker} tasks={tasks.filter((task) => task.worker === worker)} spanMs={spanMs} />
          </div>
        ))}
        <TimeAxis spanMs={spanMs} />
      </div>
    </Section>
  );
}
