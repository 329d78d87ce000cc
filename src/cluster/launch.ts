/** Starts a run and delivers its results with backpressure. The common entry point for all runs. */

import { createDeferred, type Deferred } from '../base/async/deferred.ts';
import { Queue } from '../base/queue.ts';
import { readEnvironmentSettings } from '../base/settings/settings.ts';
import { Coordinator, type RunOutcome } from '../coordinator/coordinator.ts';
import type { RunRequest } from '../coordinator/request.ts';
import { removeOrphanedTempDirectories, TempDirectory } from '../files/temp-directory.ts';
import type { ResultChunk } from '../plan/job.ts';
import type { JobSource } from '../protocol/rpc.ts';

export interface LaunchOptions extends Omit<RunRequest, 'tempDirectory' | 'loadJob' | 'onResults' | 'openInput'> {
  openInput?: RunRequest['openInput'];
  loadJob(tempDirectory: TempDirectory): JobSource | Promise<JobSource>;
}

export interface LaunchedRun {
  /** Ends when the run ends, and throws if the run failed. Ending the iteration early cancels the run. */
  chunks: AsyncGenerator<ResultChunk, void>;
  /** Never rejects. */
  outcome: Promise<RunOutcome>;
}

let hasScheduledCleanup = false;

export function createCoordinator(
  options: LaunchOptions,
  onResults: RunRequest['onResults'] = async () => {},
): Coordinator {
  const tempDirectory = new TempDirectory();
  if (!hasScheduledCleanup) setImmediate(removeOrphanedTempDirectories);
  hasScheduledCleanup = true;
  const layers = { ...options.layers, environment: readEnvironmentSettings(process.env) };
  return new Coordinator({
    openInput: () => process.stdin,
    ...options,
    layers,
    tempDirectory,
    loadJob: () => options.loadJob(tempDirectory),
    onResults,
  });
}

export function launchRun(options: LaunchOptions): LaunchedRun & { coordinator: Coordinator } {
  const pendingChunks = new Queue<{ chunk: ResultChunk; consumed: Deferred<void> }>();
  const abortController = new AbortController();
  const signal = options.signal ? AbortSignal.any([options.signal, abortController.signal]) : abortController.signal;
  let finalOutcome: RunOutcome | undefined;
  let notifyReader = () => {};

  const coordinator = createCoordinator({ ...options, signal }, (chunk) => {
    const consumed = createDeferred();
    pendingChunks.push({ chunk, consumed });
    notifyReader();
    return consumed.promise;
  });
  const outcome = coordinator.run();
  void outcome.then((result) => {
    finalOutcome = result;
    notifyReader();
  });

  async function* readChunks(): AsyncGenerator<ResultChunk, void> {
    try {
      while (!finalOutcome || (pendingChunks.length > 0 && finalOutcome.summary.state !== 'cancelled')) {
        const next = pendingChunks.shift();
        if (!next) {
          await new Promise<void>((resolve) => {
            notifyReader = resolve;
          });
          continue;
        }
        next.consumed.resolve();
        yield next.chunk;
      }
      if (finalOutcome.failure) throw finalOutcome.failure.error;
    } finally {
      abortController.abort();
      await outcome;
    }
  }
  return { chunks: readChunks(), outcome, coordinator };
}
