import type { StageSummary } from '../api-types.ts';
import { Meter, Table } from '../components/basics.tsx';
import { formatBytes, formatCount, formatPercent } from '../format.ts';
import { getStageColor } from './colors.ts';

const ACTIVITIES = { busy: 'working', starved: 'waiting for input', blocked: 'waiting to send output' };
const ACTIVITY_NAMES = Object.keys(ACTIVITIES) as (keyof typeof ACTIVITIES)[];

function getActivityFractions(stage: StageSummary) {
  const totalMs = stage.busyMs + stage.starvedMs + stage.blockedMs || 1;
  return ACTIVITY_NAMES.map((name) => ({ name, fraction: stage[`${name}Ms`] / totalMs }));
}

export const ActivityLegend = () => (
  <span class="key">
    {ACTIVITY_NAMES.map((name) => (
      <span key={name}>
        <i class={name} /> {name}: {ACTIVITIES[name]}
      </span>
    ))}
  </span>
);

export const ActivityBar = ({ stage }: { stage: StageSummary }) => (
  <div class="activity">
    {getActivityFractions(stage).map(({ name, fraction }) => (
      <i key={name} class={name} title={`${name} ${formatPercent(fraction)}`} style={{ width: `${100 * fraction}%` }} />
    ))}
  </div>
);

export const StageName = ({ id }: { id: number }) => (
  <span class="stage-name">
    <i style={{ background: getStageColor(id) }} /> Stage {id}
  </span>
);

function StageProgress({ stage: { id, done, subtasks } }: { stage: StageSummary }) {
  if (done === undefined) return <span class="quiet">–</span>;
  return (
    <>
      <Meter fraction={done} label={`Progress of stage ${id}`} />{' '}
      {subtasks && (
        <span class="quiet">
          {formatCount(subtasks.finished)} of {formatCount(subtasks.total)}
        </span>
      )}
    </>
  );
}

const formatLag = ({ lag }: StageSummary) =>
  lag && (lag.records === undefined ? formatBytes(lag.bytes ?? 0) : formatCount(lag.records));

/** A watermark is infinite before the first record and after the last, and JSON serializes infinity as null. */
const formatWatermark = ({ watermark }: StageSummary) => new Date(watermark ?? Number.NaN).toJSON();

export function StageTable({ stages }: { stages: StageSummary[] }) {
  const isStream = stages.some((stage) => formatLag(stage) || formatWatermark(stage));
  const columns = ['Stage', '#Tasks', '#Records in', '#Records out', '#Busy', '#Starved', '#Blocked'];
  return (
    <Table label="Stages" columns={[...columns, ...(isStream ? ['#Lag', 'Watermark'] : ['Done'])]}>
      {stages.map((stage) => (
        <tr key={stage.id}>
          <td>
            <StageName id={stage.id} />
          </td>
          <td class="number">
            {stage.tasks} {stage.attempts > stage.tasks && <span class="quiet">in {stage.attempts} attempts</span>}
          </td>
          <td class="number">{formatCount(stage.recordsIn)}</td>
          <td class="number">{formatCount(stage.recordsOut)}</td>
          {getActivityFractions(stage).map(({ name, fraction }) => (
            <td key={name} class="number">
              {formatPercent(fraction)}
            </td>
          ))}
          {isStream && <td class="number">{formatLag(stage) ?? '–'}</td>}
          <td>{isStream ? (formatWatermark(stage) ?? '–') : <StageProgress stage={stage} />}</td>
        </tr>
      ))}
    </Table>
  );
}
