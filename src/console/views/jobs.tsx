import type { Job, Run } from '../api-types.ts';
import { AsyncContent, Badge, EmptyState, Table, Time, Title } from '../components/basics.tsx';
import { createJobFilter, useApi } from '../live.ts';
import { appendQuery, encodePath } from '../router.ts';

const RECENT_RUN_COUNT = 12;
const STATE_SYMBOLS: Record<Run['state'], string> = {
  queued: '…',
  running: '▸',
  succeeded: '✓',
  failed: '✕',
  cancelled: '–',
  skipped: '»',
};

export const Schedule = ({ job: { schedule, timeZone } }: { job: Job }) =>
  schedule === null ? (
    <span class="quiet">on request</span>
  ) : (
    <>
      <code>{schedule}</code> <span class="quiet">{timeZone}</span>
    </>
  );

export function NextTrigger({ job: { isPaused, nextRunAt } }: { job: Job }) {
  if (isPaused) return <Badge state="paused" />;
  return nextRunAt ? <Time timestamp={nextRunAt} /> : <span class="quiet">none</span>;
}

function RecentRuns({ job }: { job: string }) {
  const { data: runs } = useApi<Run[]>(appendQuery('/runs', { job, limit: RECENT_RUN_COUNT }), createJobFilter(job));
  if (runs?.length === 0) return <span class="quiet">none yet</span>;
  return (
    <span class="recent">
      {runs?.map(({ id, state }) => (
        <a
          key={id}
          class={state}
          href={encodePath`/runs/${id}`}
          title={`${id} ${state}`}
          aria-label={`Run ${id}, ${state}`}
        >
          {STATE_SYMBOLS[state]}
        </a>
      ))}
    </span>
  );
}

export function Jobs() {
  const jobsState = useApi<Job[]>('/jobs', ({ type }) => type === 'job' || type === 'job-removed' || type === 'run');
  return (
    <>
      <Title text="Jobs" />
      <section>
        <AsyncContent state={jobsState}>
          {(jobs) =>
            jobs.length === 0 ? (
              <EmptyState title="No jobs yet">
                Deploy one with <code>millrace deploy job.ts</code>, and it appears here.
              </EmptyState>
            ) : (
              <Table
                label="Jobs"
                columns={['Job', 'Schedule', 'Next trigger', 'Recent runs, newest first', '#Running', '#Queued']}
              >
                {jobs.map((job) => (
                  <tr key={job.name}>
                    <td>
                      <a href={encodePath`/jobs/${job.name}`}>{job.name}</a>
                    </td>
                    <td>
                      <Schedule job={job} />
                    </td>
                    <td>
                      <NextTrigger job={job} />
                    </td>
                    <td>
                      <RecentRuns job={job.name} />
                    </td>
                    <td class="number">{job.running}</td>
                    <td class="number">{job.queued}</td>
                  </tr>
                ))}
              </Table>
            )
          }
        </AsyncContent>
      </section>
    </>
  );
}
