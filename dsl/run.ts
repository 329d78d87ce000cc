import { fileURLToPath } from 'node:url';
import { isObservable, type Observable, ReplaySubject } from 'rxjs';
import { createIntegerType, parseValue } from '../src/base/settings/setting-types.ts';
import type { SettingValues } from '../src/base/settings/settings.ts';
import type { runOnServer } from '../src/client/remote-run.ts';
import { bundleJob } from '../src/cluster/bundle.ts';
import { type LaunchedRun, launchRun } from '../src/cluster/launch.ts';
import { createProcessCluster, MAX_LOCAL_WORKERS } from '../src/cluster/processes.ts';
import type { Progress, Summary } from '../src/coordinator/metrics/run-metrics.ts';
import { checkArgument, checkOptions } from './checks.ts';
import { NODE } from './flow.ts';
import { createRecordIterator, runInThread } from './run-in-thread.ts';
import { from } from './sources.ts';

export interface RunOptions {
  params?: Record<string, unknown>;
  settings?: SettingValues;
  /** The number of worker processes. Applies only to a job file. */
  workers?: number;
  /** Deploys the job file to this server and runs it there. Results are then serialized as JSON. */
  server?: string | URL;
  /** Allows sending the token to a non-loopback `server` over plain HTTP. */
  insecure?: boolean;
  signal?: AbortSignal;
}

export interface Run<T> {
  /** Applies backpressure to the run once a few megabytes are buffered. Ending the iteration early cancels the run. */
  results: AsyncIterable<T>;
  progress$: Observable<Progress>;
  /** Rejects with the run's error if it fails or is cancelled. */
  summary: Promise<Summary>;
}

const stderrHandlers = {
  onLog: (text: string) => void process.stderr.write(text),
  onNotice: (line: string) => console.error(line),
};

/** Imports the client lazily to keep it out of a local run's startup time. */
function launchOnServer(...args: Parameters<typeof runOnServer>): LaunchedRun {
  const pendingLaunch = import('../src/client/remote-run.ts').then((client) => client.runOnServer(...args));
  async function* readChunks(): LaunchedRun['chunks'] {
    yield* (await pendingLaunch).chunks;
  }
  return { chunks: readChunks(), outcome: pendingLaunch.then(({ outcome }) => outcome) };
}

/** Runs a job file on every core or on a server, or a Flow in the calling thread. */
export function run<T = unknown>(jobOrFlow: string | URL | Observable<T>, options: RunOptions = {}): Run<T> {
  checkOptions(options, ['params', 'settings', 'workers', 'server', 'insecure', 'signal'], 'run');
  const { params = {}, settings, workers = 1, server, insecure } = options;
  const progressSubject = new ReplaySubject<Progress>(1);
  const abortController = new AbortController();
  const signal = options.signal ? AbortSignal.any([options.signal, abortController.signal]) : abortController.signal;
  const commonOptions = {
    params,
    layers: { set: settings },
    signal,
    onProgress: (update: Progress) => progressSubject.next(update),
  };

  let runHandle: LaunchedRun;
  if (isObservable(jobOrFlow)) {
    checkArgument(
      workers === 1,
      'For a Flow, workers',
      workers,
      '1, since a Flow runs in the calling thread. For multiple workers, run a job file',
    );
    checkArgument(server === undefined, 'For a Flow, server', server, 'omitted, since only a job file can be deployed');
    runHandle = runInThread([from(jobOrFlow)[NODE]], commonOptions);
  } else {
    checkArgument(
      typeof jobOrFlow === 'string' || jobOrFlow instanceof URL,
      'The first argument of run',
      jobOrFlow,
      'the path of a job file, or a Flow',
    );
    const file = String(jobOrFlow).startsWith('file:') ? fileURLToPath(jobOrFlow) : String(jobOrFlow);
    const { onLog, onNotice } = stderrHandlers;
    if (server === undefined) {
      const cluster = createProcessCluster(
        parseValue(createIntegerType(1, MAX_LOCAL_WORKERS), workers, "run's workers"),
        onLog,
      );
      runHandle = launchRun({
        ...commonOptions,
        cluster,
        onNotice,
        format: 'pages',
        loadJob: (tempDirectory) => bundleJob(file, tempDirectory),
      });
    } else {
      checkArgument(
        workers === 1,
        'With a server, workers',
        workers,
        "omitted, since the run uses all of the server's workers",
      );
      runHandle = launchOnServer(file, {
        ...commonOptions,
        ...stderrHandlers,
        server: String(server),
        insecure,
        settings,
      });
    }
  }

  const summary = runHandle.outcome.then(({ summary, failure }) => {
    progressSubject.complete();
    if (failure) throw failure.error;
    return summary;
  });
  // Prevents an unhandled rejection: a caller that reads only `results` receives the error from the iterator.
  summary.catch(() => {});
  const results = createRecordIterator<T>(() => runHandle, abortController);
  return { results, progress$: progressSubject.asObservable(), summary };
}
