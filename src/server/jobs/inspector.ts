/** Inspects a bundle by loading it in a temporary process, because job code never runs in the server process. */
import { addAbortListener } from 'node:events';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { Mutex } from '../../base/async/mutex.ts';
import {
  getErrorMessage,
  inspectValue,
  isMillraceError,
  isUsageError,
  MillraceError,
} from '../../base/errors/errors.ts';
import { formatDuration } from '../../base/settings/units.ts';
import type { Overrides } from '../../client/api-types.ts';
import { unpackJob } from '../../cluster/deployment.ts';
import { createCoordinator } from '../../cluster/launch.ts';
import { createProcessCluster, getSanitizedEnv } from '../../cluster/processes.ts';
import type { SessionContext } from '../context.ts';
import { toRunFailure } from '../views.ts';
import type { JobDefinition } from './version.ts';

const MAX_CONCURRENT_INSPECTIONS = 4;
const TIMEOUT_MS = 30_000;
/** Job names are restricted because they appear in URLs, logs and metrics. */
const JOB_NAME_PATTERN = /^(?!\.\.?$)[^\p{C}]{1,100}$/u;

export class Inspector {
  private readonly queues = Array.from({ length: MAX_CONCURRENT_INSPECTIONS }, () => new Mutex());

  constructor(private readonly context: SessionContext) {}

  async inspectBundle(zip: Uint8Array, overrides: Overrides): Promise<{ name: string; definition: JobDefinition }> {
    const queue = this.queues.reduce((shortest, candidate) =>
      candidate.pendingCount < shortest.pendingCount ? candidate : shortest,
    );
    if (queue.pendingCount * MAX_CONCURRENT_INSPECTIONS >= this.context.limits.queuedDeploys)
      throw new MillraceError(
        'TOO_MANY',
        `The deploy queue is full: the limit is ${this.context.limits.queuedDeploys} pending deploys.`,
        {
          hint: 'Retry after a pending deploy has finished.',
        },
      );
    const { name, settings, params, endpoints } = await queue.runExclusive(() => this.loadBundle(zip, overrides));
    if (!JOB_NAME_PATTERN.test(name)) {
      throw new MillraceError('BAD_JOB', `A deployed job cannot be named ${inspectValue(name)}.`, {
        hint: 'Use a name of 1 to 100 printable characters, other than "." and "..".',
      });
    }
    return { name, definition: { declaredParams: params, settings, deploy: overrides, endpoints } };
  }

  private async loadBundle(zip: Uint8Array, { params = {}, settings }: Overrides) {
    const { layers, signal: sessionSignal } = this.context;
    sessionSignal.throwIfAborted();
    const abortController = new AbortController();
    const abortLoad = () => abortController.abort();
    using _timer = setTimeout(abortLoad, TIMEOUT_MS);
    using _listener = addAbortListener(sessionSignal, abortLoad);
    try {
      return await createCoordinator({
        cluster: createProcessCluster(1, () => {}, getSanitizedEnv()),
        loadJob(tempDirectory) {
          const directory = tempDirectory.resolvePath('job');
          const { file } = unpackJob(zip, directory);
          return { url: pathToFileURL(join(directory, 'job.mjs')).href, file, mayJournal: false };
        },
        params,
        layers: { ...layers, set: { ...layers.set, ...settings, 'worker.threads': 1 } },
        format: 'ndjson',
        signal: abortController.signal,
      }).inspectJob();
    } catch (error) {
      sessionSignal.throwIfAborted();
      if (isUsageError(error) || isMillraceError(error, 'TOO_LARGE')) throw error;
      const { place: location, hint = 'Fix the job, and deploy it again.' } = toRunFailure(error);
      const cause = abortController.signal.aborted
        ? `loading timed out after ${formatDuration(TIMEOUT_MS)}.`
        : getErrorMessage(error);
      throw new MillraceError('BAD_JOB', `The job does not build${location ? ` (${location})` : ''}: ${cause}`, {
        hint,
        cause: error,
      });
    }
  }
}
