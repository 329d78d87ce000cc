/** The layout shared by a run's views: state, actions, failure and tabs. */
import { sendJson } from '../api.ts';
import type { RunDetail, RunFailure } from '../api-types.ts';
import { ActionButton } from '../components/action.tsx';
import {
  AsyncContent,
  Badge,
  DescriptionList,
  ElapsedTime,
  EmptyState,
  LongText,
  Section,
  ServerOnly,
  Table,
  Time,
  Title,
} from '../components/basics.tsx';
import { Settings } from '../components/settings.tsx';
import { formatValue } from '../format.ts';
import { createRunFilter, useApi } from '../live.ts';
import { encodePath } from '../router.ts';
import { Log, Rejects } from '../run/output.tsx';
import { Overview } from '../run/overview.tsx';
import { Subtask } from '../run/subtask.tsx';
import { Subtasks } from '../run/subtasks.tsx';

const TABS = { '': 'Overview', subtasks: 'Subtasks', log: 'Log', rejects: 'Rejects', settings: 'Params and settings' };

function collectStacks({ error }: RunFailure['packed']): string[] {
  if (!error) return [];
  return [error.stack ?? error.message, ...(error.fields.cause ? collectStacks(error.fields.cause) : [])];
}

function collectCauses({ error }: RunFailure['packed']): string[] {
  const cause = error?.fields.cause;
  return cause ? [cause.error?.message ?? formatValue(cause.value ?? null), ...collectCauses(cause)] : [];
}

function Failure({ failure: { message, place: location, hint, packed } }: { failure: RunFailure }) {
  const stack = collectStacks(packed).join('\n\nCaused by ');
  return (
    <section class="notice failed" aria-label="Failure">
      <strong>
        <LongText text={message} maxLength={600} />
      </strong>
      {collectCauses(packed)
        .filter((cause) => !message.includes(cause))
        .map((cause, index) => (
          <p key={index}>
            Caused by: <LongText text={cause} maxLength={600} />
          </p>
        ))}
      {location && (
        <p>
          At <code>{location}</code>
        </p>
      )}
      {hint && <p>{hint}</p>}
      {stack && (
        <details>
          <summary>Stack trace</summary>
          <pre>{stack}</pre>
        </details>
      )}
    </section>
  );
}

const Params = ({ params }: Pick<RunDetail, 'params'>) => (
  <Section title="Params">
    {Object.keys(params).length === 0 ? (
      <p class="quiet">None were given, so the job's defaults apply.</p>
    ) : (
      <Table label="Params" columns={['Param', 'Value']}>
        {Object.entries(params).map(([name, value]) => (
          <tr key={name}>
            <td class="code">{name}</td>
            <td class="code">
              <LongText text={formatValue(value)} />
            </td>
          </tr>
        ))}
      </Table>
    )}
  </Section>
);

interface RouteParams {
  tab?: string;
  subtask?: string;
  query: URLSearchParams;
}

function Tab({ run, tab, subtask, query }: RouteParams & { run: RunDetail }) {
  switch (tab) {
    case '':
      return <Overview run={run} />;
    case 'subtasks':
      return subtask ? <Subtask key={subtask} run={run} id={subtask} /> : <Subtasks run={run} query={query} />;
    case 'log':
      return <Log run={run} />;
    case 'rejects':
      return <Rejects run={run} />;
    case 'settings':
      return (
        <>
          <Params params={run.params} />
          <Settings settings={run.settings} />
        </>
      );
    default:
      return <EmptyState title="There is no such page">Choose one of the tabs above.</EmptyState>;
  }
}

export function RunView({ id, tab = '', ...routeParams }: RouteParams & { id: string }) {
  const route = encodePath`/runs/${id}`;
  return (
    <AsyncContent state={useApi<RunDetail>(route, (event) => event.type === 'run' && createRunFilter(id)(event))}>
      {(run) => (
        <>
          <Title text={`Run ${id}`}>
            <span role="status" aria-label="State of the run">
              <Badge state={run.state} />
            </span>
            {run.finishedAt === null && <ActionButton name="Cancel" onAction={() => sendJson(`${route}/cancel`)} />}
            {(run.state === 'failed' || run.state === 'cancelled') && (
              <ServerOnly
                fallback={
                  <span class="quiet">
                    To continue, run the command again with <code>--resume</code>.
                  </span>
                }
              >
                <ActionButton name="Resume" onAction={() => sendJson(`${route}/resume`)} />
              </ServerOnly>
            )}
          </Title>
          <DescriptionList
            items={{
              Job: <a href={encodePath`/jobs/${run.job}`}>{run.job}</a>,
              Version: String(run.version),
              Trigger: run.trigger,
              [run.startedAt ? 'Started' : 'Due']: <Time timestamp={run.startedAt ?? run.scheduledAt} />,
              [run.finishedAt ? 'Took' : 'Elapsed']: run.startedAt && (
                <ElapsedTime from={run.startedAt} to={run.finishedAt} />
              ),
            }}
          />
          {run.note && <p class="notice">{run.note}</p>}
          {run.failure && run.state === 'failed' && <Failure failure={run.failure} />}
          <nav class="tabs" aria-label="Run">
            {Object.entries(TABS).map(([name, text]) => (
              <a key={name} href={name ? `${route}/${name}` : route} aria-current={name === tab && 'page'}>
                {text}
              </a>
            ))}
          </nav>
          <Tab run={run} tab={tab} {...routeParams} />
        </>
      )}
    </AsyncContent>
  );
}
