import { downloadFile } from '../api.ts';
import type { Run, SubtaskDetail, TextPreview } from '../api-types.ts';
import { ActionButton } from '../components/action.tsx';
import { AsyncContent, Badge, LongText, Section } from '../components/basics.tsx';
import { createRunFilter, useApi } from '../live.ts';
import { encodePath } from '../router.ts';
import { getSubtaskName, SubtaskAction } from './subtasks.tsx';

const NO_RESULT_MESSAGES = {
  waiting: 'None yet.',
  running: 'None yet.',
  succeeded: 'None.',
  failed: 'No result: the subtask failed.',
};

export function Subtask({ run, id }: { run: Run; id: string }) {
  const route = encodePath`/runs/${run.id}/subtasks/${id}`;
  const renderPreview = ({ text, isCut }: TextPreview) => (
    <>
      <pre>{text}</pre>
      {isCut && (
        <p class="quiet">
          This text is truncated.{' '}
          <ActionButton
            name="Download full text"
            onAction={() => downloadFile(`${route}?whole=true`, `${run.id}-${id}.json`)}
          />
        </p>
      )}
    </>
  );
  return (
    <AsyncContent state={useApi<SubtaskDetail>(route, createRunFilter(run.id))}>
      {(subtask) => (
        <>
          <div class="title">
            <h2>
              <LongText text={getSubtaskName(subtask)} />
            </h2>
            <span role="status" aria-label="State of the subtask">
              <Badge state={subtask.state} />
            </span>
            <SubtaskAction run={run} subtask={subtask} />
          </div>
          <div class="pair">
            <Section title="Input">{renderPreview(subtask.input)}</Section>
            <Section title="Result">
              {subtask.result ? (
                renderPreview(subtask.result)
              ) : (
                <p class="quiet">{NO_RESULT_MESSAGES[subtask.state]}</p>
              )}
            </Section>
          </div>
          {subtask.attempts.length === 0 && <p class="quiet">No attempt is recorded.</p>}
          {subtask.attempts.toReversed().map(({ attempt, worker, workerName, error, log }, index) => (
            <Section
              key={index}
              title={`Attempt ${attempt}`}
              aside={worker && <span class="quiet">{workerName ?? `worker ${worker}`}</span>}
            >
              {error !== null && (
                <p class="notice failed">
                  <LongText text={error} maxLength={600} />
                </p>
              )}
              {log.text ? (
                renderPreview(log)
              ) : (
                <p class="quiet">
                  This attempt wrote nothing to <code>ctx.log</code>.
                </p>
              )}
            </Section>
          ))}
        </>
      )}
    </AsyncContent>
  );
}
