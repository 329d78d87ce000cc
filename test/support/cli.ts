/** Runs the built `millrace` command with an isolated working directory and temporary directory. */
import { spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { onTestFinished, vi } from 'vitest';
import { createTempDirectory, readText, resolveRepoPath } from './files.ts';
import { POLL_OPTIONS } from './poll-options.ts';

/** Returns the source code of a job whose `flow` is on line 5. It imports Millrace as `m` and RxJS as `rx`. */
export const createJobSource = (flow: string, fields = '', prelude = ''): string => `import * as m from 'millrace';
import * as rx from 'rxjs';
${prelude}
export default m.job({ name: 'test', ${fields}
  flow: (params) => ${flow},
});
`;

export interface CliOptions {
  env?: Record<string, string>;
  /** A shell command to run first, such as `ulimit`. */
  shellSetup?: string;
}

export function createProject(files: Record<string, string | Uint8Array>) {
  const directory = createTempDirectory(files);
  const tempDirectory = createTempDirectory();

  function startCli(args: string[], { env, shellSetup }: CliOptions = {}) {
    const command = [process.execPath, resolveRepoPath('dist/cli.cjs'), ...args];
    const [file, ...spawnArgs] = shellSetup ? ['sh', '-c', `${shellSetup}; exec "$@"`, 'sh', ...command] : command;
    const inheritedEnv = Object.entries(process.env).filter(([name]) => !name.startsWith('MILLRACE_'));
    const child = spawn(file, spawnArgs, {
      cwd: directory,
      env: { ...Object.fromEntries(inheritedEnv), TMPDIR: tempDirectory, ...env },
    });
    onTestFinished(() => void child.kill('SIGKILL'));
    const output = { stdout: '', stderr: '' };
    for (const name of ['stdout', 'stderr'] as const)
      child[name].setEncoding('utf8').on('data', (text) => (output[name] += text));
    const exitResult = new Promise<typeof output & { code: number | null }>((resolve) =>
      child.on('close', (code) => resolve({ ...output, code })),
    );
    async function waitForLog(text: string): Promise<string> {
      await vi.waitUntil(() => output.stderr.includes(text) || child.exitCode !== null, POLL_OPTIONS);
      if (!output.stderr.includes(text))
        throw new Error(`The command ended without logging ${text}:\n${output.stderr}`);
      return output.stderr;
    }
    return { child, exitResult, waitForLog };
  }

  return {
    directory,
    tempDirectory,
    startCli,
    runCli: (args: string[], options?: CliOptions) => startCli(args, options).exitResult,
    runJob: (args: string[] = [], options?: CliOptions) => startCli(['run', 'job.ts', ...args], options).exitResult,
  };
}

/** A `prelude` for `createJobSource` that makes each executor log its process id. */
export const LOG_PID = "console.log('pid', process.pid);";

export const parsePids = (stderr: string): number[] => [
  ...new Set([...stderr.matchAll(/pid (\d+)/g)].map(([, pid]) => Number(pid))),
];

/** Returns false for a zombie process, which a container's init process may never reap. */
export function isRunning(pid: number): boolean {
  try {
    return existsSync('/proc/self') ? !/\) Z /.test(readText(`/proc/${pid}/stat`)) : process.kill(pid, 0);
  } catch {
    return false;
  }
}
