/** Workers as child processes. Each is a process group leader, so its descendants are killed with it. */
import { createDeferred } from '../base/async/deferred.ts';
import { getDefaultCapacity } from '../base/memory.ts';
import type { Cluster, Host, WorkerLink, WorkerListener } from '../coordinator/workers/cluster.ts';
import { startWorkerChild } from './worker-child.ts';

export const MAX_LOCAL_WORKERS = 256;
/** How long to wait for the remaining stdout and stderr of a worker that has exited. */
const OUTPUT_TIMEOUT_MS = 200;

/** Secret environment variables, which a deployed job does not need and could log. */
const SECRET_VARIABLE = /^MILLRACE_(\w*TOKEN|STATE_URL|JOB_ALERT_URL)$/;

export const getSanitizedEnv = (): NodeJS.ProcessEnv =>
  Object.fromEntries(Object.entries(process.env).filter(([name]) => !SECRET_VARIABLE.test(name)));

export function forkWorker(
  { onMessage, onExit }: WorkerListener,
  onLog: (text: string) => void,
  env = process.env,
): WorkerLink & { pid?: number } {
  const child = startWorkerChild(env);
  const closed = createDeferred();
  const killGroup = () => {
    try {
      if (child.pid) process.kill(process.platform === 'win32' ? child.pid : -child.pid, 'SIGKILL');
    } catch {
      // The process group has already exited.
    }
  };
  for (const stream of [child.stdout, child.stderr]) stream?.setEncoding('utf8').on('data', onLog);
  child.on('message', onMessage);
  child.on('error', (error) => {
    onExit(`could not be started: ${error.message}`);
    closed.resolve();
  });
  child.on('exit', (code, signal) => {
    killGroup();
    const timer = setTimeout(closed.resolve, OUTPUT_TIMEOUT_MS);
    void closed.promise.then(() => {
      clearTimeout(timer);
      for (const stream of [child.stdout, child.stderr]) stream?.destroy();
      onExit(signal ? `was killed by ${signal}` : `exited with code ${code}`);
    });
  });
  child.on('close', () => closed.resolve());
  return {
    pid: child.pid,
    // A send error means that the worker has exited, which the `exit` event reports.
    send: (envelope) => child.send(envelope, () => {}),
    kill() {
      if (child.exitCode === null && child.signalCode === null) killGroup();
      return closed.promise;
    },
  };
}

export function createProcessCluster(workerCount: number, onLog: (text: string) => void, env = process.env): Cluster {
  const startWorker: Host['start'] = (listener) => forkWorker(listener, onLog, env);
  const hosts = Array.from({ length: workerCount }, () => ({
    capacity: getDefaultCapacity(workerCount),
    start: startWorker,
  }));
  return { isInThread: false, listHosts: () => hosts };
}
