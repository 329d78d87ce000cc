/** Paginated list of a run's subtasks. The filter and the page cursor are stored in the URL. */
import { useEffect, useState } from 'preact/hooks';
import { SUBTASK_STATES } from '../../client/api-types.ts';
import { sendJson } from '../api.ts';
import type { RerunResult, Run, SubtaskList } from '../api-types.ts';
import { ActionButton } from '../components/action.tsx';
import { AsyncContent, Badge, EmptyState, Pager, ServerOnly, Table } from '../components/basics.tsx';
import { formatCount, formatPlural, truncateText } from '../format.ts';
import { createRunFilter, useApi } from '../live.ts';
import { appendQuery, encodePath, navigateToUrl } from '../router.ts';

const DEBOUNCE_MS = 200;

type SubtaskSummary = Pick<SubtaskList['subtasks'][number], 'id' | 'label' | 'state'>;

export const getSubtaskName = ({ id, label }: SubtaskSummary): string => label || `Subtask ${id}`;

async function rerunSubtasks(runId: string, route: string): Promise<string> {
  const response = await sendJson<RerunResult>(route);
  if (response.run !== runId) {
    const redirectPath = location.pathname.replace(encodePath`/runs/${runId}`, encodePath`/runs/${response.run}`);
    navigateToUrl(appendQuery(redirectPath, { search: new URLSearchParams(location.search).get('search') }));
  }
  return `${formatPlural(response.count, 'subtask')} will run again${response.run === runId ? '' : `, in the run ${response.run}`}.`;
}

function RerunAction({ run, name, route }: { run: Run; name: string; route: string }) {
  const action = <ActionButton name={name} onAction={() => rerunSubtasks(run.id, route)} />;
  return <ServerOnly fallback={!run.finishedAt && action}>{action}</ServerOnly>;
}

export function SubtaskAction({ run, subtask: { id, state } }: { run: Run; subtask: SubtaskSummary }) {
  const route = encodePath`/runs/${run.id}/subtasks/${id}`;
  if (state === 'failed') return <RerunAction run={run} name="Rerun" route={`${route}/rerun`} />;
  if (state === 'succeeded' || run.finishedAt) return null;
  return <ActionButton name="Stop" onAction={() => sendJson(`${route}/stop`)} />;
}

function SearchInput({ search, onSearch }: { search: string; onSearch(text: string): void }) {
  const [pendingText, setPendingText] = useState<string>();
  useEffect(() => {
    if (pendingText === undefined) return;
    const timer = setTimeout(() => {
      onSearch(pendingText);
      setPendingText(undefined);
    }, DEBOUNCE_MS);
    return () => clearTimeout(timer);
  }, [pendingText]);
  return (
    <input
      type="search"
      aria-label="Search by label"
      placeholder="Search by label"
      maxLength={200}
      value={pendingText ?? search}
      onInput={(event) => setPendingText(event.currentTarget.value)}
    />
  );
}

const SubtaskTable = ({ run, subtasks }: { run: Run; subtasks: SubtaskList['subtasks'] }) => (
  <Table label="Subtasks" columns={['Label', 'State', '#Attempts', '']}>
    {subtasks.map((subtask) => (
      <tr key={subtask.id}>
        <td class="text">
          <a href={encodePath`/runs/${run.id}/subtasks/${subtask.id}`}>{truncateText(getSubtaskName(subtask), 200)}</a>
        </td>
        <td>
          <Badge state={subtask.state} />
        </td>
        <td class="number">{subtask.attempts}</td>
        <td class="number">
          <SubtaskAction run={run} subtask={subtask} />
        </td>
      </tr>
    ))}
  </Table>
);

export function Subtasks({ run, query }: { run: Run; query: URLSearchParams }) {
  const { id, finishedAt } = run;
  const [state, search, after] = ['state', 'search', 'after'].map((name) => query.get(name) ?? '');
  const route = encodePath`/runs/${id}/subtasks`;
  const createViewUrl = (overrides: Record<string, string>) => appendQuery(route, { state, search, ...overrides });
  const page = useApi<SubtaskList>(createViewUrl({ after }), createRunFilter(id));
  return (
    <section aria-label="Subtasks">
      <AsyncContent state={page}>
        {({ counts, matches, subtasks, next }) => {
          const total = SUBTASK_STATES.reduce((sum, subtaskState) => sum + counts[subtaskState], 0);
          if (total === 0) {
            return (
              <EmptyState title={finishedAt ? 'This run has no subtasks' : 'No subtasks so far'}>
                A job creates subtasks with <code>subtasks(work, {'{ label }'})</code>. Each can then be found, stopped
                and rerun here.
              </EmptyState>
            );
          }
          return (
            <>
              <nav class="counts" aria-label="Subtasks by state">
                {(['', ...SUBTASK_STATES] as const).map((subtaskState) => (
                  <a
                    key={subtaskState}
                    class={subtaskState}
                    href={createViewUrl({ state: subtaskState })}
                    aria-current={subtaskState === state}
                  >
                    <strong>{formatCount(subtaskState ? counts[subtaskState] : total)}</strong> {subtaskState || 'all'}
                  </a>
                ))}
              </nav>
              <div class="toolbar">
                <SearchInput
                  search={search}
                  onSearch={(text) => navigateToUrl(createViewUrl({ search: text }), 'replaceState')}
                />
                <span class="quiet">{search && `${formatCount(matches)} found`}</span>
                {counts.failed > 0 && <RerunAction run={run} name="Rerun all failed" route={`${route}/rerun-failed`} />}
              </div>
              {subtasks.length > 0 ? (
                <SubtaskTable run={run} subtasks={subtasks} />
              ) : (
                <EmptyState title="No subtask matches">
                  Try another part of the label, or <a href={route}>show them all</a>.
                </EmptyState>
              )}
              <Pager first={after && createViewUrl({})} next={next && createViewUrl({ after: next })} />
            </>
          );
        }}
      </AsyncContent>
    </section>
  );
}
