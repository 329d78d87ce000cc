import { sendJson } from '../api.ts';
import type { JobDetail, Run } from '../api-types.ts';
import { ActionButton, useAction } from '../components/action.tsx';
import {
  AsyncContent,
  Badge,
  DescriptionList,
  ElapsedTime,
  EmptyState,
  Pager,
  Section,
  ServerOnly,
  Table,
  Time,
  Title,
} from '../components/basics.tsx';
import { Settings } from '../components/settings.tsx';
import { formatValue, truncateText } from '../format.ts';
import { createJobFilter, useApi } from '../live.ts';
import { appendQuery, encodePath, navigateToUrl } from '../router.ts';
import { NextTrigger, Schedule } from './jobs.tsx';

const PAGE_SIZE = 20;

/** Omits empty fields from the request, so the deployed values apply, including passwords that the API redacts. */
function StartForm({ job }: { job: JobDetail }) {
  const [isBusy, runAction] = useAction();
  function handleSubmit(event: SubmitEvent) {
    event.preventDefault();
    const enteredParams = [...new FormData(event.target as HTMLFormElement)].filter(([, value]) => value !== '');
    void runAction(async () => {
      const { id } = await sendJson<Run>(encodePath`/jobs/${job.name}/runs`, {
        params: Object.fromEntries(enteredParams),
      });
      navigateToUrl(encodePath`/runs/${id}`);
    });
  }
  return (
    <form class="start" onSubmit={handleSubmit}>
      {job.declaredParams.map(({ name, type, default: declaredDefault }) => {
        const defaultValue = Object.hasOwn(job.params, name) ? formatValue(job.params[name]) : declaredDefault;
        return (
          <label key={name} class="field">
            {name}
            <input
              name={name}
              placeholder={defaultValue ?? `${type}, required`}
              title={type}
              required={defaultValue === undefined}
            />
          </label>
        );
      })}
      <button type="submit" class="primary" aria-disabled={isBusy}>
        Start run
      </button>
      <span class="quiet">
        {job.declaredParams.length > 0 ? 'An empty field keeps the value shown in it.' : 'This job takes no params.'}
      </span>
    </form>
  );
}

function Runs({ job, before }: { job: string; before: string | null }) {
  const runsState = useApi<Run[]>(appendQuery('/runs', { job, before, limit: PAGE_SIZE + 1 }), createJobFilter(job));
  const jobPath = encodePath`/jobs/${job}`;
  return (
    <AsyncContent state={runsState}>
      {(runs) =>
        runs.length === 0 ? (
          <EmptyState title="No runs yet">
            Start one above, or with <code>millrace start {job}</code>.
          </EmptyState>
        ) : (
          <>
            <Table label="Runs" columns={['Run', 'State', 'Trigger', 'Due', '#Took', 'Note']}>
              {runs
                .slice(0, PAGE_SIZE)
                .map(({ id, state, trigger, scheduledAt, startedAt, finishedAt, failure, note }) => (
                  <tr key={id}>
                    <td>
                      <a class="code" href={encodePath`/runs/${id}`}>
                        {id}
                      </a>
                    </td>
                    <td>
                      <Badge state={state} />
                    </td>
                    <td>{trigger}</td>
                    <td>
                      <Time timestamp={scheduledAt} />
                    </td>
                    <td class="number">{startedAt && <ElapsedTime from={startedAt} to={finishedAt} />}</td>
                    <td class="text">{truncateText(failure?.message ?? note ?? '', 140)}</td>
                  </tr>
                ))}
            </Table>
            <Pager
              first={before && jobPath}
              next={runs[PAGE_SIZE] && appendQuery(jobPath, { before: runs[PAGE_SIZE - 1].id })}
            />
          </>
        )
      }
    </AsyncContent>
  );
}

export function JobView({ name, query }: { name: string; query: URLSearchParams }) {
  const route = encodePath`/jobs/${name}`;
  return (
    <AsyncContent state={useApi<JobDetail>(route, createJobFilter(name))}>
      {(job) => (
        <>
          <Title text={name}>
            {job.schedule !== null && (
              <ActionButton
                name={job.isPaused ? 'Resume schedule' : 'Pause schedule'}
                onAction={() => sendJson(route, { isPaused: !job.isPaused }, 'PATCH')}
              />
            )}
          </Title>
          <DescriptionList
            items={{
              Schedule: <Schedule job={job} />,
              'Next trigger': job.schedule !== null && <NextTrigger job={job} />,
              Version: String(job.version),
              Deployed: <Time timestamp={job.deployedAt} />,
            }}
          />
          <ServerOnly>
            <Section title="Start a run">
              <StartForm job={job} />
            </Section>
          </ServerOnly>
          <Section title="Runs">
            <Runs job={name} before={query.get('before')} />
          </Section>
          <Settings settings={job.settings} />
        </>
      )}
    </AsyncContent>
  );
}
