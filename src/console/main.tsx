import { render } from 'preact';
import { useEffect, useRef } from 'preact/hooks';
import { startClock } from './clock.ts';
import { ActionOutcome } from './components/action.tsx';
import { EmptyState } from './components/basics.tsx';
import { connection, subscribeToEvents } from './live.ts';
import { useObservableValue } from './observable-value.ts';
import { currentUrl, interceptLinks } from './router.ts';
import { session, signInFromLink, signOut } from './session.ts';
import { JobView } from './views/job.tsx';
import { Jobs } from './views/jobs.tsx';
import { RunView } from './views/run.tsx';
import { SignIn } from './views/sign-in.tsx';
import { Workers } from './views/workers.tsx';

const WARNINGS: Partial<Record<typeof connection.value, string>> = {
  lost: 'The connection to the server is lost, so this page may be out of date. Reconnecting…',
  standby: "This server is a standby. Open the leader's console, or wait for this server to take over.",
};

function View({ url: { pathname, searchParams: query } }: { url: URL }) {
  const [kind, name, tab, subtask] = pathname.split('/').slice(1).map(decodeURIComponent);
  if (kind === 'workers') return <Workers />;
  if (!name) return <Jobs />;
  if (kind === 'jobs') return <JobView key={name} name={name} query={query} />;
  if (kind === 'runs') return <RunView key={name} id={name} tab={tab} subtask={subtask} query={query} />;
  return <EmptyState title="There is no such page">Choose Jobs or Workers above.</EmptyState>;
}

function ConnectionBanner() {
  const warning = WARNINGS[useObservableValue(connection)];
  useEffect(subscribeToEvents, []);
  return warning ? (
    <p class="banner" role="alert">
      {warning}
    </p>
  ) : null;
}

function Console() {
  const { token, wasRejected } = useObservableValue(session);
  const url = useObservableValue(currentUrl);
  const mainRef = useRef<HTMLElement>(null);
  // Navigation may unmount the focused link, so keyboard focus moves to the main element.
  useEffect(() => {
    if (document.activeElement === document.body) mainRef.current?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [url.pathname, url.searchParams.get('after')]);
  const isWorkersPage = url.pathname === '/workers';
  return (
    <>
      <header class="top">
        <span class="brand">
          <img src="/console/icon.svg" alt="" width="22" height="22" /> Millrace
        </span>
        {token && (
          <>
            <nav class="tabs" aria-label="Main">
              <a href="/" aria-current={!isWorkersPage}>
                Jobs
              </a>
              <a href="/workers" aria-current={isWorkersPage}>
                Workers
              </a>
            </nav>
            <button type="button" class="link" onClick={() => signOut()}>
              Sign out
            </button>
          </>
        )}
      </header>
      {token && <ConnectionBanner key={token} />}
      <main ref={mainRef} tabIndex={-1}>
        {token ? <View url={url} /> : <SignIn wasRejected={wasRejected} />}
      </main>
      <ActionOutcome />
    </>
  );
}

signInFromLink();
addEventListener('hashchange', signInFromLink);
interceptLinks();
startClock();
render(<Console />, document.body.appendChild(document.createElement('div')));
