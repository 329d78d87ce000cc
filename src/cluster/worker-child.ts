/** Starts a worker process. Has few imports, so that the CLI can fork a worker before its main bundle loads. */
import type { ChildProcess } from 'node:child_process';
import { resolvePackagePath } from '../base/package-files.ts';

/** The Node options that a worker inherits from its parent. Others, such as `--eval`, would break the worker. */
const INHERITED_OPTION = /^--(cpu-prof|heap-prof|trace-|enable-source-maps|no-warnings)/;

/** Stored on `globalThis`, because the CLI entry file and the main bundle each contain a copy of this module. */
const STANDBY_WORKER = Symbol.for('millrace.spareWorker');
const globals = globalThis as { [STANDBY_WORKER]?: ChildProcess };

function takeStandbyWorker(): ChildProcess | undefined {
  const standby = globals[STANDBY_WORKER];
  delete globals[STANDBY_WORKER];
  return standby;
}

export function startWorkerChild(env: NodeJS.ProcessEnv): ChildProcess {
  const standby = env === process.env ? takeStandbyWorker() : undefined;
  if (standby?.connected) return standby;
  return process.getBuiltinModule('node:child_process').fork(resolvePackagePath('dist/worker.cjs'), {
    execArgv: process.execArgv.filter((option) => INHERITED_OPTION.test(option)),
    // Huge pages make large hash tables cheaper to fill and to probe. Other systems ignore the variable.
    env: { GLIBC_TUNABLES: 'glibc.malloc.hugetlb=1', ...env },
    serialization: 'advanced',
    stdio: ['ignore', 'pipe', 'pipe', 'ipc'],
    detached: process.platform !== 'win32',
  });
}

/** Forks the worker that `startWorkerChild` returns next. It is killed unless claimed before `setImmediate` fires. */
export function startStandbyWorker(): void {
  // A standby worker that fails to start is skipped, and the next fork reports the error.
  globals[STANDBY_WORKER] = startWorkerChild(process.env).on('error', () => {});
  setImmediate(() => takeStandbyWorker()?.kill('SIGKILL'));
}
