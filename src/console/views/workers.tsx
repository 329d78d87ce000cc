import { sendJson } from '../api.ts';
import type { WorkerStatus } from '../api-types.ts';
import { ActionButton } from '../components/action.tsx';
import { AsyncContent, Badge, EmptyState, ServerOnly, Table, Time, Title } from '../components/basics.tsx';
import { formatBytes } from '../format.ts';
import { refreshData, useApi, useInterval } from '../live.ts';
import { encodePath } from '../router.ts';

/** The view polls because changes in load and memory usage emit no event. */
const POLL_INTERVAL_MS = 2000;
const COLUMNS = ['Worker', 'State', '#Threads', '#Load', '#Memory in use', '#Permits in use', '#Runs', 'Joined', ''];

function WorkerRow({ worker }: { worker: WorkerStatus }) {
  async function drainWorker() {
    await sendJson(encodePath`/workers/${worker.id}/drain`);
    return `${worker.name} accepts no new work, and exits when its current work is finished.`;
  }
  return (
    <tr>
      <td class="text">
        {worker.name} <span class="quiet">({worker.isLocal ? 'local to the server' : worker.address})</span>
      </td>
      <td>
        <Badge state={worker.state} />
      </td>
      <td class="number">{worker.threads}</td>
      <td class="number">{worker.load.toFixed(2)}</td>
      <td class="number">
        {formatBytes(worker.usedBytes)} <span class="quiet">of {formatBytes(worker.memoryBytes)}</span>
      </td>
      <td class="number">{worker.permits}</td>
      <td class="number">{worker.runs}</td>
      <td>
        <Time timestamp={worker.joinedAt} />
      </td>
      <td class="number">
        {worker.state === 'ready' && (
          <ServerOnly>
            <ActionButton name="Drain" onAction={drainWorker} />
          </ServerOnly>
        )}
      </td>
    </tr>
  );
}

export function Workers() {
  const workersState = useApi<WorkerStatus[]>('/workers', ({ type }) => type === 'workers');
  useInterval(refreshData, POLL_INTERVAL_MS);
  return (
    <>
      <Title text="Workers" />
      <section>
        <AsyncContent state={workersState}>
          {(workers) =>
            workers.length === 0 ? (
              <EmptyState title="No workers">
                Runs wait until one joins. Start one with <code>millrace worker --server {location.origin}</code>.
              </EmptyState>
            ) : (
              <Table label="Workers" columns={COLUMNS}>
                {workers.map((worker) => (
                  <WorkerRow key={worker.id} worker={worker} />
                ))}
              </Table>
            )
          }
        </AsyncContent>
      </section>
    </>
  );
}
