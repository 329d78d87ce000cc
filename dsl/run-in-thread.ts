/** Runs flows in the calling thread, and iterates over a run's results record by record. */
import { createInThreadCluster } from '../src/cluster/in-thread.ts';
import { type LaunchedRun, type LaunchOptions, launchRun } from '../src/cluster/launch.ts';
import { createResultsNode } from '../src/connectors/results.ts';
import type { Program } from '../src/plan/job.ts';
import { collectNodes, type PlanNode } from '../src/plan/node.ts';

export function runInThread(terminalNodes: PlanNode[], options: Partial<LaunchOptions> = {}): LaunchedRun {
  const sources = collectNodes(terminalNodes).flatMap((node) => (node.kind === 'source' ? [node.source] : []));
  const earlyReaders = new Map(
    sources.flatMap((source) => (source.openEagerly ? [[source, source.openEagerly()] as const] : [])),
  );
  const program: Program = {
    name: 'flow',
    settings: {},
    earlyReaders,
    buildNodes: (_params, _run, format) => terminalNodes.map((terminalNode) => createResultsNode(terminalNode, format)),
  };
  const runHandle = launchRun({
    cluster: createInThreadCluster(),
    params: {},
    layers: {},
    format: 'values',
    loadJob: () => program,
    ...options,
  });
  const closeReaders = () => {
    for (const reader of earlyReaders.values()) reader.close?.();
  };
  options.signal?.addEventListener('abort', closeReaders);
  void runHandle.outcome.then(() => {
    options.signal?.removeEventListener('abort', closeReaders);
    closeReaders();
  });
  return runHandle;
}

/**
 * Not an async generator, which allocates three promises per record and queues `return` behind a pending `next`.
 * `startRun` is called on the first `next`. `return` aborts `abortController`, even if `next` was never called.
 */
export function createRecordIterator<T>(
  startRun: (signal: AbortSignal) => LaunchedRun,
  abortController = new AbortController(),
): AsyncIterableIterator<T> {
  let runHandle: LaunchedRun | undefined;
  let records: T[] = [];
  let index = 0;
  let pendingRefill: Promise<boolean> | undefined;

  async function refillBuffer(): Promise<boolean> {
    try {
      runHandle ??= startRun(abortController.signal);
      const { done, value } = await runHandle.chunks.next();
      if (done) return false;
      records = value.content as T[];
      index = 0;
      return true;
    } catch (error) {
      if (abortController.signal.aborted) return false;
      throw error;
    } finally {
      pendingRefill = undefined;
    }
  }

  const doneResult = { done: true, value: undefined } as const;
  const iterator: AsyncIterableIterator<T> = {
    [Symbol.asyncIterator]: () => iterator,
    next() {
      if (abortController.signal.aborted) return Promise.resolve(doneResult);
      if (index < records.length) return Promise.resolve({ done: false, value: records[index++] });
      pendingRefill ??= refillBuffer();
      return pendingRefill.then((hasMore) => (hasMore ? iterator.next() : doneResult));
    },
    async return() {
      abortController.abort();
      await Promise.allSettled([runHandle?.outcome]);
      return doneResult;
    },
  };
  return iterator;
}
