/** The entry point of a worker process. Kills its process group when the coordinator disconnects. */
import { setFlagsFromString } from 'node:v8';
import { Worker as Thread } from 'node:worker_threads';
import type { Envelope } from '../base/async/rpc-endpoint.ts';
import { cacheBytecode } from '../base/code-cache.ts';
import { getErrorMessage, MillraceError } from '../base/errors/errors.ts';
import { formatLocation, parseUserLocations } from '../base/errors/source-location.ts';
import { resolvePackagePath } from '../base/package-files.ts';
import { formatBytes, MB } from '../base/settings/units.ts';
import { Worker, type WorkerOptions } from './worker.ts';

function createUnhandledError(cause: unknown): MillraceError {
  const [location] = parseUserLocations((cause as Error | undefined)?.stack);
  const message = `An uncaught exception or unhandled rejection terminated a worker: ${getErrorMessage(cause)}${location ? ` (${formatLocation(location)})` : ''}.`;
  return new MillraceError('UNHANDLED_ERROR', message, {
    cause,
    hint: 'Await every promise, and catch errors in timers and event handlers.',
  });
}

const startExecutor: WorkerOptions['startExecutor'] = ({ heapBytes }, onMessage, onCrash) => {
  // With `stdout` and `stderr` set, Node does not open the process's own streams, so they stay in blocking mode.
  const resourceLimits = { maxOldGenerationSizeMb: Math.ceil(heapBytes / MB) };
  const thread = new Thread(resolvePackagePath('dist/executor.cjs'), { resourceLimits, stdout: true, stderr: true });
  let isStopped = false;
  const reportCrash = (error: unknown) => {
    if (!isStopped) onCrash(error);
    isStopped = true;
  };
  thread.on('message', onMessage);
  // An executor has a larger stack, so it can send a value too deep for the main thread to deserialize. Node drops it.
  thread.on('messageerror', (cause) => {
    const hint = 'Check the job for an error or a value that is nested thousands of levels deep.';
    reportCrash(
      new MillraceError(
        'UNHANDLED_ERROR',
        `Cannot deserialize a message from an executor thread: ${getErrorMessage(cause)}.`,
        { hint },
      ),
    );
  });
  thread.on('error', (error: NodeJS.ErrnoException) => {
    const hint = 'Check the job for code that retains records, such as an RxJS operator, or increase worker.memory.';
    const isOutOfMemory = error?.code === 'ERR_WORKER_OUT_OF_MEMORY';
    reportCrash(
      isOutOfMemory
        ? new MillraceError(
            'WORKER_LOST',
            `An executor thread ran out of memory: its heap limit is ${formatBytes(heapBytes)}.`,
            { hint },
          )
        : createUnhandledError(error),
    );
  });
  thread.on('exit', (code) => {
    reportCrash(
      new MillraceError('WORKER_LOST', `The job called process.exit(${code}).`, {
        hint: 'Throw an error to fail the run, or use take to end it early.',
      }),
    );
  });
  return {
    send: (envelope, transfer) => thread.postMessage(envelope, transfer),
    stop() {
      isStopped = true;
      void thread.terminate();
    },
  };
};

/** Call only after the threads have started: changing a flag invalidates the code cache that Node starts them from. */
function tuneV8(): void {
  // Records live for one batch, but a batch that survives a GC makes V8 allocate later records in the old generation.
  setFlagsFromString('--no-allocation-site-pretenuring');
  // V8 counts new buffers against the old generation's limit. With a small live heap, that causes frequent full GCs.
  setFlagsFromString('--heap-growing-percent=300');
  // The executors use all cores, so a parallel scavenge would only wait for its helper threads.
  setFlagsFromString('--no-parallel-scavenge');
}

cacheBytecode(resolvePackagePath('dist/executor-main.cjs'));

const killProcessGroup = () => process.kill(process.platform === 'win32' ? process.pid : -process.pid, 'SIGKILL');
let leaseTimer: NodeJS.Timeout | undefined;
const worker = new Worker(
  (envelope) => process.send?.(envelope, (error: Error | null) => error && killProcessGroup()),
  {
    startExecutor,
    expectPings(leaseMs) {
      clearTimeout(leaseTimer);
      leaseTimer = leaseMs === null ? undefined : setTimeout(killProcessGroup, Math.min(2 ** 31 - 1, leaseMs));
    },
  },
);
process.on('message', (envelope: Envelope) => {
  leaseTimer?.refresh();
  if (envelope.method === 'connectExchange') tuneV8();
  worker.coordinator.receive(envelope);
});
process.on('disconnect', killProcessGroup);
if (!process.connected) killProcessGroup();
