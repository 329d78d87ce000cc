/** Views of a run's log and rejects. Each displays a bounded number of lines and offers a full download. */
import { useLayoutEffect, useRef } from 'preact/hooks';
import { ApiError, downloadFile, readEvents, readLines, sendRequest } from '../api.ts';
import type { Run } from '../api-types.ts';
import { ActionButton } from '../components/action.tsx';
import { AsyncContent, EmptyState, Section } from '../components/basics.tsx';
import { formatCount, truncateText } from '../format.ts';
import { createRunFilter, useLiveData } from '../live.ts';
import { appendQuery, encodePath } from '../router.ts';

const MAX_LOG_LINES = 1000;
const MAX_REJECTS = 100;
const MAX_LINE_LENGTH = 2000;

interface LogTail {
  lines: string[];
  /** The line offset at which the next read starts. */
  offset: number;
}

async function readLogTail(
  route: string,
  signal: AbortSignal,
  previous: LogTail = { lines: [], offset: 0 },
): Promise<LogTail> {
  const lines = [...previous.lines];
  let { offset } = previous;
  for await (const { name, id, data } of readEvents<string>(appendQuery(route, { offset }), signal)) {
    if (name === 'end') return { lines: lines.slice(-MAX_LOG_LINES), offset };
    if (name) break;
    if (id) offset = Number(id);
    if (lines.push(truncateText(data, MAX_LINE_LENGTH)) > 2 * MAX_LOG_LINES) lines.splice(0, MAX_LOG_LINES);
  }
  throw new ApiError(`The log stream closed at line ${offset}, before its end event.`, 'Reload the page.');
}

async function readFirstRejects(route: string, signal: AbortSignal): Promise<string[]> {
  const lines: string[] = [];
  for await (const line of readLines(await sendRequest(route, { signal }), MAX_LINE_LENGTH + 1)) {
    if (lines.push(truncateText(line, MAX_LINE_LENGTH)) > MAX_REJECTS) break;
  }
  return lines;
}

function TruncationNotice({ lines, rangeNotice }: { lines: string[]; rangeNotice: string | false }) {
  const hasLongLine = lines.some((line) => line.length > MAX_LINE_LENGTH);
  if (!rangeNotice && !hasLongLine) return null;
  return (
    <p class="quiet">
      {rangeNotice} {hasLongLine && 'Long lines are truncated.'} The download has the full content.
    </p>
  );
}

/** Scrolls to the last line when `text` changes, unless the user has scrolled up. */
function AutoScrollText({ text }: { text: string }) {
  const preRef = useRef<HTMLPreElement>(null);
  const isAtEnd =
    !preRef.current || preRef.current.scrollHeight - preRef.current.scrollTop - preRef.current.clientHeight < 20;
  useLayoutEffect(() => {
    if (isAtEnd) preRef.current?.scrollTo(0, preRef.current.scrollHeight);
  }, [text]);
  return (
    <pre ref={preRef} class="tall">
      {text}
    </pre>
  );
}

export function Log({ run: { id } }: { run: Run }) {
  const route = encodePath`/runs/${id}/logs`;
  const log = useLiveData<LogTail>(route, createRunFilter(id), (signal, previous) =>
    readLogTail(route, signal, previous),
  );
  const downloadButton = !!log.data?.lines.length && (
    <ActionButton name="Download" onAction={() => downloadFile(route, `${id}.log`)} />
  );
  return (
    <Section title="Log" aside={downloadButton}>
      <AsyncContent state={log}>
        {({ lines, offset }) =>
          lines.length === 0 ? (
            <EmptyState title="Nothing is logged">
              What the job writes with <code>console.log</code> appears here.
            </EmptyState>
          ) : (
            <>
              <TruncationNotice
                lines={lines}
                rangeNotice={
                  offset > MAX_LOG_LINES &&
                  `These are the last ${formatCount(lines.length)} of ${formatCount(offset)} lines.`
                }
              />
              <AutoScrollText text={lines.join('\n')} />
            </>
          )
        }
      </AsyncContent>
    </Section>
  );
}

export function Rejects({ run: { id, finishedAt } }: { run: Run }) {
  const route = encodePath`/runs/${id}/rejects`;
  const rejects = useLiveData(route, createRunFilter(id), (signal) => readFirstRejects(route, signal));
  const downloadButton = !!rejects.data?.length && (
    <ActionButton name="Download" onAction={() => downloadFile(route, `${id}.ndjson`)} />
  );
  return (
    <Section title="Rejects" aside={downloadButton}>
      <AsyncContent state={rejects}>
        {(lines) =>
          lines.length === 0 ? (
            <EmptyState title={finishedAt ? 'No rejects' : 'No rejects are stored yet'}>
              Records rejected by <code>onError: 'reject'</code> or <code>onFailure: 'reject'</code> appear here when
              the run ends, or at a stream's next checkpoint.
            </EmptyState>
          ) : (
            <>
              <TruncationNotice
                lines={lines}
                rangeNotice={lines.length > MAX_REJECTS && `These are the first ${MAX_REJECTS}.`}
              />
              {lines.slice(0, MAX_REJECTS).map((line, index) => (
                <pre key={index}>{line}</pre>
              ))}
            </>
          )
        }
      </AsyncContent>
    </Section>
  );
}
