/** Exposes a server run like a local run. Delivers each result and log line once, across restarts and failovers. */

import { setTimeout as sleep } from 'node:timers/promises';
import { createParser } from 'eventsource-parser';
import { Retrier } from '../base/async/retrier.ts';
import { getErrorMessage, isMillraceError, MillraceError, unpackError } from '../base/errors/errors.ts';
import { formatDuration } from '../base/settings/units.ts';
import { packJob } from '../cluster/deployment.ts';
import type { LaunchedRun } from '../cluster/launch.ts';
import type { RunOutcome } from '../coordinator/coordinator.ts';
import { type Progress, RunMetrics } from '../coordinator/metrics/run-metrics.ts';
import { countLines } from '../store/chunk-store.ts';
import type { JobDetail, Overrides, Run, RunDetail } from './api-types.ts';
import { Client, type ClientOptions, getJobPath, getRunPath, toMillraceError } from './client.ts';

const RETRY_TIMEOUT_MS = 120_000;
const RETRY_INTERVAL_MS = 250;
const POLL_INTERVAL_MS = 500;

export interface RunObserver {
  /** Cancels the run. */
  signal: AbortSignal;
  onLog(text: string): void;
  onNotice(line: string): void;
  onProgress?(progress: Progress): void;
}

export async function deployJob(
  client: Client,
  file: string,
  overrides: Overrides & { keepsOverrides?: boolean },
  onNotice: RunObserver['onNotice'],
): Promise<JobDetail> {
  const bundle = Buffer.from(await packJob(file, onNotice)).toString('base64');
  return client.requestJson('POST', '/v1/jobs', { bundle, ...overrides });
}

function toOutcome({ state, summary, failure, note }: RunDetail): RunOutcome {
  const effectiveSummary = summary ?? new RunMetrics().getSummary(state === 'cancelled' ? state : 'failed');
  if (state === 'succeeded') return { summary: effectiveSummary };
  const error = failure ? unpackError(failure.packed) : new MillraceError('CONFLICT', note ?? `The run was ${state}.`);
  return { summary: effectiveSummary, failure: { error } };
}

export class RemoteRun {
  private readonly path: string;
  /** Shared by result, log and status requests, so a response to any of them resets the retry timeout for all. */
  private readonly retrier = new Retrier({
    isRetryable: (error) => isMillraceError(error, 'UNAVAILABLE') || isMillraceError(error, 'NO_ANSWER'),
    getDelayMs: () => RETRY_INTERVAL_MS,
    timeoutMs: RETRY_TIMEOUT_MS,
    createLimitError: (error) =>
      new MillraceError(
        'NO_ANSWER',
        `Run ${this.id} is unreachable after ${formatDuration(RETRY_TIMEOUT_MS)} of retries. ${getErrorMessage(error)}`,
        {
          hint: 'The run resumes when a server is available. "millrace runs" then shows its final state.',
        },
      ),
  });

  constructor(
    private readonly client: Client,
    private readonly id: string,
    private readonly onNotice: RunObserver['onNotice'],
    /** The line number of the next log line to read. */
    public logOffset = 0,
  ) {
    this.path = getRunPath(id);
  }

  async *readResults(signal: AbortSignal): LaunchedRun['chunks'] {
    for (let offset = 0; ;) {
      try {
        for await (const content of this.client.streamLines(`${this.path}/results?offset=${offset}`, { signal })) {
          const lineCount = countLines(content);
          offset += lineCount;
          this.retrier.reset();
          yield { count: lineCount, content };
        }
        return;
      } catch (error) {
        await this.retrier.waitBeforeRetry(error, signal);
      }
    }
  }

  readLogs(follow: boolean, onLine: (line: string) => void, signal?: AbortSignal): Promise<void> {
    const readLog = async () => {
      const path = `${this.path}/logs?follow=${follow}&offset=${this.logOffset}`;
      const parser = createParser({
        onEvent: ({ event, id, data }) => {
          if (event === 'error') throw toMillraceError(JSON.parse(data).error);
          if (id !== undefined) this.logOffset = Number(id);
          if (event === undefined) onLine(JSON.parse(data));
        },
      });
      // Each chunk ends at a line break, so none splits a UTF-8 sequence.
      for await (const bytes of this.client.streamLines(path, { accept: 'text/event-stream', signal }))
        parser.feed(bytes.toString());
    };
    return follow ? this.retrier.run(readLog, signal) : readLog();
  }

  /** Returns the finished run after every log line has been passed to `onLine`. */
  async followRun(onLine: (line: string) => void, onState?: (run: RunDetail) => void): Promise<RunDetail> {
    const abortController = new AbortController();
    let hasLogEnded = false;
    const logRead = this.readLogs(true, onLine, abortController.signal).finally(() => (hasLogEnded = true));
    const logSettled = logRead.catch(() => {});
    try {
      for (;;) {
        const run = await this.requestWithRetry<RunDetail>('GET', '');
        onState?.(run);
        if (run.finishedAt !== null) return await logRead.then(() => run);
        const pollDelay = sleep(POLL_INTERVAL_MS, undefined, { signal: abortController.signal });
        await (hasLogEnded ? pollDelay : Promise.race([pollDelay, logSettled]));
      }
    } finally {
      abortController.abort();
    }
  }

  async cancel(): Promise<void> {
    // Errors are ignored: only a finished run rejects a cancel, and `followRun` reports an unreachable server.
    await this.requestWithRetry('POST', '/cancel').catch(() => {});
  }

  private requestWithRetry<T>(method: string, subpath: string): Promise<T> {
    return this.retrier.run((attempt) => {
      if (attempt === 2)
        this.onNotice(`No server is available. Retrying for up to ${formatDuration(RETRY_TIMEOUT_MS)}.`);
      return this.client.requestJson<T>(method, this.path + subpath);
    });
  }
}

/** A started or resumed run. `logOffset` is the line number at which its new log output starts. */
export type StartedRun = Run & { logOffset?: number };

/** Watches the run that `startedRunPromise` resolves to. Closing the `chunks` iterator early cancels the run. */
export function watchRun(client: Client, startedRunPromise: Promise<StartedRun>, observer: RunObserver): LaunchedRun {
  const abandonController = new AbortController();
  const signal = AbortSignal.any([observer.signal, abandonController.signal]);
  const remoteRunPromise = startedRunPromise.then(
    ({ id, logOffset }) => new RemoteRun(client, id, observer.onNotice, logOffset),
  );

  async function waitForOutcome(): Promise<RunOutcome> {
    const run = await remoteRunPromise;
    const cancelRun = () => void run.cancel();
    if (signal.aborted) cancelRun();
    signal.addEventListener('abort', cancelRun);
    let lastNote: string | null = null;
    const onState = ({ progress, note, state }: RunDetail) => {
      if (progress) observer.onProgress?.(progress);
      if (state === 'queued' && note && note !== lastNote) observer.onNotice(note);
      lastNote = note;
    };
    try {
      return toOutcome(await run.followRun((line) => observer.onLog(`${line}\n`), onState));
    } finally {
      signal.removeEventListener('abort', cancelRun);
    }
  }
  const outcome = waitForOutcome().catch(
    (error): RunOutcome => ({ summary: new RunMetrics().getSummary('failed'), failure: { error } }),
  );

  async function* readChunks(): LaunchedRun['chunks'] {
    let isComplete = false;
    let readFailure: { error: unknown } | undefined;
    try {
      yield* (await remoteRunPromise).readResults(signal);
      isComplete = true;
    } catch (error) {
      readFailure = { error };
    } finally {
      if (!isComplete) abandonController.abort();
      await outcome;
    }
    const { failure } = await outcome;
    // Prefer the run's error, unless it is only the cancellation that the read failure triggered.
    const prefersRunFailure = observer.signal.aborted || !isMillraceError(failure?.error, 'CANCELLED');
    const cause = prefersRunFailure ? (failure ?? readFailure) : (readFailure ?? failure);
    if (cause) throw cause.error;
  }
  return { chunks: readChunks(), outcome };
}

export const startJob = (client: Client, name: string, overrides: Overrides): Promise<Run> =>
  client.requestJson('POST', `${getJobPath(name)}/runs`, overrides);

/** Deploys a job file and runs it. The results are records, parsed from JSON. */
export function runOnServer(file: string, options: ClientOptions & Overrides & RunObserver): LaunchedRun {
  const { params, settings, signal, onNotice } = options;
  const client = new Client(options);
  const startedRunPromise = deployJob(client, file, { keepsOverrides: true }, onNotice).then(({ name }) => {
    if (signal.aborted) throw new MillraceError('CANCELLED', 'The run was cancelled.');
    return startJob(client, name, { params, settings });
  });
  const { chunks, outcome } = watchRun(client, startedRunPromise, options);
  async function* parseChunks(): LaunchedRun['chunks'] {
    for await (const { count, content } of chunks)
      yield {
        count,
        content: content
          .toString()
          .split('\n', count)
          .map((line) => JSON.parse(line)),
      };
  }
  return { chunks: parseChunks(), outcome };
}
