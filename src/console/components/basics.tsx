/** Basic components shared by all views. */
import type { ComponentChildren } from 'preact';
import { useLayoutEffect, useState } from 'preact/hooks';
import type { ApiError } from '../api.ts';
import { useNow } from '../clock.ts';
import { formatDuration, formatPercent, truncateText } from '../format.ts';
import { isSingleRun, type LoadState } from '../live.ts';
import { useObservableValue } from '../observable-value.ts';

interface ChildrenProps {
  children?: ComponentChildren;
}

export function Title({ text, children }: { text: string } & ChildrenProps) {
  useLayoutEffect(() => {
    document.title = `${text} · Millrace`;
  }, [text]);
  return (
    <div class="title">
      <h1>{text}</h1>
      {children}
    </div>
  );
}

export const Section = ({ title, aside, children }: { title: string; aside?: ComponentChildren } & ChildrenProps) => (
  <section aria-label={title}>
    <header>
      <h2>{title}</h2>
      {aside}
    </header>
    {children}
  </section>
);

/** Renders `fallback` instead of `children` under `millrace run --console`, which rejects server-only actions. */
export const ServerOnly = ({ children, fallback }: { fallback?: ComponentChildren } & ChildrenProps) => (
  <>{useObservableValue(isSingleRun) ? fallback : children}</>
);

export const Badge = ({ state }: { state: string }) => <span class={`badge ${state}`}>{state}</span>;

export const EmptyState = ({ title, children }: { title: string } & ChildrenProps) => (
  <div class="empty">
    <strong>{title}</strong>
    <p>{children}</p>
  </div>
);

export const ErrorNotice = ({ error }: { error: Pick<ApiError, 'message' | 'hint'> }) => (
  <p class="notice failed" role="alert">
    <strong>{error.message}</strong> {error.hint}
  </p>
);

/** Keeps showing loaded data after a network or 5xx error. `ConnectionBanner` reports the lost connection. */
export function AsyncContent<T>({
  state: { data, error },
  children,
}: {
  state: LoadState<T>;
  children(data: T): ComponentChildren;
}) {
  if (error && (data === undefined || (error.status ?? 500) < 500)) return <ErrorNotice error={error} />;
  return data === undefined ? <p class="quiet">Loading…</p> : children(data);
}

/** A `#` prefix in `columns` marks a numeric column. */
export const Table = ({ label, columns, children }: { label: string; columns: string[] } & ChildrenProps) => (
  <div class="scroll">
    <table aria-label={label}>
      <thead>
        <tr>
          {columns.map((name) => (
            <th key={name} scope="col" class={name.startsWith('#') ? 'number' : undefined}>
              {name.replace(/^#/, '')}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>{children}</tbody>
    </table>
  </div>
);

/** Omits entries of `items` whose value is falsy. */
export const DescriptionList = ({ items }: { items: Record<string, ComponentChildren> }) => (
  <dl class="facts">
    {Object.entries(items).map(
      ([name, value]) =>
        value && (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ),
    )}
  </dl>
);

export const Meter = ({ fraction, label }: { fraction: number; label: string }) => (
  <span class="meter">
    <meter value={fraction} aria-label={label} /> {formatPercent(fraction)}
  </span>
);

const dateFormat = new Intl.DateTimeFormat(undefined, { dateStyle: 'medium', timeStyle: 'medium' });

const formatRoundedDuration = (ms: number) => formatDuration(Math.max(1000, ms)).replace(/\.\d/, '');

export function Time({ timestamp }: { timestamp: string }) {
  const offsetMs = Date.parse(timestamp) - useNow();
  return (
    <time dateTime={timestamp} title={timestamp}>
      {dateFormat.format(new Date(timestamp))}{' '}
      <span class="quiet">
        {offsetMs > 0 ? `in ${formatRoundedDuration(offsetMs)}` : `${formatRoundedDuration(-offsetMs)} ago`}
      </span>
    </time>
  );
}

export function ElapsedTime({ from, to }: { from: string; to: string | null }) {
  const nowMs = useNow();
  return (
    <>{to ? formatDuration(Date.parse(to) - Date.parse(from)) : formatRoundedDuration(nowMs - Date.parse(from))}</>
  );
}

/** Truncates `text` to `maxLength` characters, with a button that expands it. */
export function LongText({ text, maxLength = 300 }: { text: string; maxLength?: number }) {
  const [isOpen, setOpen] = useState(false);
  return (
    <>
      {isOpen ? text : truncateText(text, maxLength)}{' '}
      {text.length > maxLength && (
        <button type="button" class="link" onClick={() => setOpen(!isOpen)}>
          {isOpen ? 'Show less' : 'Show all'}
        </button>
      )}
    </>
  );
}

export const Pager = ({ first, next }: { first?: string | null; next?: string | null }) =>
  first || next ? (
    <nav class="pager" aria-label="Pages">
      {first && <a href={first}>First page</a>}
      {next && <a href={next}>Next page</a>}
    </nav>
  ) : null;
