/** The page's single event stream, and hooks that reload data in response to its events. */
import { useEffect, useLayoutEffect, useRef, useState } from 'preact/hooks';
import { type ApiError, getJson, readEvents } from './api.ts';
import type { ServerEvent } from './api-types.ts';
import { ObservableValue } from './observable-value.ts';

const RECONNECT_DELAY_MS = 1000;
const MIN_RELOAD_INTERVAL_MS = 250;
/** The server polls every 250 ms, so this interval yields a progress event every 1.75 s. */
const PROGRESS_INTERVAL_MS = 1700;
const MAX_THROTTLE_MS = 5000;
/** After a load, progress events are ignored for this multiple of its duration, to limit overhead on the run. */
const THROTTLE_FACTOR = 30;

export const connection = new ObservableValue<'connecting' | 'leader' | 'standby' | 'lost'>('connecting');
/** True under `millrace run --console`, where start, resume and drain are unavailable. */
export const isSingleRun = new ObservableValue(false);
export const latestEvent = new ObservableValue<ServerEvent>({ type: 'workers' });

const sleep = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));

async function consumeEvents(signal: AbortSignal): Promise<void> {
  while (!signal.aborted) {
    try {
      for await (const { data } of readEvents<ServerEvent>(`/events?progressMs=${PROGRESS_INTERVAL_MS}`, signal)) {
        if (data.type === 'role') connection.set(data.role);
        if ('isSingleRun' in data) isSingleRun.set(true);
        latestEvent.set(data);
      }
    } catch {
      // Any stream error is handled below: the connection is marked as lost and reopened.
    }
    if (!signal.aborted) connection.set('lost');
    await sleep(RECONNECT_DELAY_MS);
  }
}

/** Closes the stream while the tab is hidden, since browsers allow only six connections per server. */
export function subscribeToEvents(): () => void {
  let abortController = new AbortController();
  const restartStream = () => {
    abortController.abort();
    abortController = new AbortController();
    if (!document.hidden) void consumeEvents(abortController.signal);
  };
  restartStream();
  document.addEventListener('visibilitychange', restartStream);
  return () => {
    document.removeEventListener('visibilitychange', restartStream);
    abortController.abort();
  };
}

export interface LoadState<T> {
  data?: T;
  error?: ApiError;
}

type EventPredicate = (event: ServerEvent) => boolean;

const refreshRequests = new ObservableValue(undefined);

/** Reloads all displayed data. Called after an action, which may not emit an event. */
export const refreshData = (): void => refreshRequests.set(undefined);

/** Calls `loadData` serially: when `key` changes, on events that match `isChangedBy`, and after a reconnection. */
export function useLiveData<T>(
  key: string,
  isChangedBy: EventPredicate,
  loadData: (signal: AbortSignal, previous?: T) => Promise<T>,
): LoadState<T> {
  const [state, setState] = useState<LoadState<T>>({});
  const callbacks = useRef({ isChangedBy, loadData });
  callbacks.current = { isChangedBy, loadData };

  useLayoutEffect(() => {
    const abortController = new AbortController();
    let data: T | undefined;
    let isStale = false;
    let isLoading = false;
    let throttledUntilMs = 0;
    async function reloadData() {
      isStale = true;
      if (isLoading) return;
      for (isLoading = true; isStale && !abortController.signal.aborted; await sleep(MIN_RELOAD_INTERVAL_MS)) {
        isStale = false;
        const startMs = Date.now();
        let error: ApiError | undefined;
        try {
          data = await callbacks.current.loadData(abortController.signal, data);
        } catch (thrown) {
          error = thrown as ApiError;
        }
        if (!abortController.signal.aborted) setState({ data, error });
        const throttleMs = THROTTLE_FACTOR * (Date.now() - startMs);
        throttledUntilMs = Date.now() + Math.min(throttleMs, MAX_THROTTLE_MS);
      }
      isLoading = false;
    }
    void reloadData();
    const unsubscribers = [
      refreshRequests.subscribe(reloadData),
      latestEvent.subscribe((event) => {
        if (event.type === 'progress' && (isLoading || Date.now() < throttledUntilMs)) return;
        if (event.type === 'role' || callbacks.current.isChangedBy(event)) void reloadData();
      }),
    ];
    return () => {
      abortController.abort();
      for (const unsubscribe of unsubscribers) unsubscribe();
    };
  }, [key]);
  return state;
}

export const useApi = <T>(route: string, isChangedBy: EventPredicate): LoadState<T> =>
  useLiveData(route, isChangedBy, (signal) => getJson<T>(route, signal));

export const createRunFilter =
  (id: string): EventPredicate =>
  (event) =>
    (event.type === 'run' && event.run.id === id) || (event.type === 'progress' && event.id === id);

export const createJobFilter =
  (name: string): EventPredicate =>
  (event) =>
    (event.type === 'job' && event.job.name === name) ||
    (event.type === 'job-removed' && event.name === name) ||
    (event.type === 'run' && event.run.job === name);

/** Calls `callback` every `intervalMs` while the page is visible. */
export function useInterval(callback: () => void, intervalMs: number): void {
  useEffect(() => {
    const timer = setInterval(() => document.hidden || callback(), intervalMs);
    return () => clearInterval(timer);
  }, [intervalMs]);
}
