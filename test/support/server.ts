/** Runs `millrace server` on a free loopback port, in an isolated project directory. */

import { vi } from 'vitest';
import { type CliOptions, createProject } from './cli.ts';
import { parseNdjson, readText } from './files.ts';
import { POLL_OPTIONS } from './poll-options.ts';

export interface ServerOptions extends CliOptions {
  files?: Record<string, string>;
  args?: string[];
  /** The directory of a previous server, to restart with its state. */
  project?: ReturnType<typeof createProject>;
}

export async function startServer({
  files = {},
  args = [],
  project = createProject(files),
  ...options
}: ServerOptions = {}) {
  const env = { MILLRACE_WORKER_THREADS: '1', ...options.env };
  const { child, exitResult } = project.startCli(['server', '--port', '0', ...args], { ...options, env });
  let output = '';
  for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (output += text));
  const findListeningLine = () => /^.*"msg":"listening".*\n/m.exec(output)?.[0];
  await vi.waitUntil(() => findListeningLine() !== undefined || child.exitCode !== null, POLL_OPTIONS);
  if (!findListeningLine()) throw new Error(`The server did not start:\n${(await exitResult).stderr}`);
  const [{ url }] = parseNdjson<{ url: string }>(findListeningLine() as string);
  const readToken = (kind: string) => readText(project.directory, '.millrace/tokens', kind).trim();
  const token = options.env?.MILLRACE_TOKEN ?? readToken('admin');

  /** Starts a CLI command that connects to this server. */
  const startCli = (cliArgs: string[], cliOptions: CliOptions = {}) =>
    project.startCli(cliArgs, { ...cliOptions, env: { MILLRACE_SERVER: url, ...env, ...cliOptions.env } });
  const runCli = (cliArgs: string[], cliOptions?: CliOptions) => startCli(cliArgs, cliOptions).exitResult;

  const sendRequest = (path: string, init: RequestInit = {}) =>
    fetch(url + path, { ...init, headers: { authorization: `Bearer ${token}`, ...init.headers } });

  /** Sends an API request, asserts that it succeeds, and returns the response body. */
  // biome-ignore lint/suspicious/noExplicitAny: the tests assert the response types.
  async function callApi<T = any>(method: string, path: string, body?: unknown): Promise<T> {
    const headers: Record<string, string> = body === undefined ? {} : { 'content-type': 'application/json' };
    const response = await sendRequest(path, { method, headers, body: JSON.stringify(body) });
    if (!response.ok)
      throw new Error(`${method} ${path} returned HTTP ${response.status}, expected 2xx: ${await response.text()}`);
    return (await response.json()) as T;
  }

  async function deployJob(file = 'job.ts', ...cliArgs: string[]): Promise<void> {
    const { code, stderr } = await runCli(['deploy', file, ...cliArgs]);
    if (code !== 0) throw new Error(`millrace deploy ${file} exited with code ${code}, expected 0:\n${stderr}`);
  }

  function stop(signal: NodeJS.Signals = 'SIGTERM') {
    child.kill(signal);
    return exitResult;
  }

  return {
    url,
    token,
    readToken,
    project,
    child,
    exitResult,
    getLog: () => output,
    startCli,
    runCli,
    sendRequest,
    callApi,
    deployJob,
    stop,
  };
}

export type TestServer = Awaited<ReturnType<typeof startServer>>;
