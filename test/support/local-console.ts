/** Runs `millrace run job.ts --console` in an isolated project directory. */
import { readFileSync } from 'node:fs';
import { createProject } from './cli.ts';

export async function startLocalConsole(files: Record<string, string>, args: string[] = []) {
  const { directory, startCli, runJob } = createProject(files);
  const command = startCli(['run', 'job.ts', '--console', ...args], { env: { MILLRACE_WORKER_THREADS: '1' } });
  const stderr = await command.waitForLog('The console is at');
  const [, linkFile] = /sign-in link is in (.+)/.exec(stderr) as RegExpExecArray;
  const [link, url, id, token] = /(http:\S+)\/runs\/(\w+)#token=(\S+)/.exec(
    readFileSync(linkFile, 'utf8'),
  ) as RegExpExecArray;
  const sendRequest = (path: string, init: RequestInit = {}) =>
    fetch(url + path, { ...init, headers: { authorization: `Bearer ${token}` } });
  // biome-ignore lint/suspicious/noExplicitAny: the tests assert the response types.
  const callApi = async (path: string, method = 'GET'): Promise<any> => (await sendRequest(path, { method })).json();
  return { ...command, directory, runJob, link, linkFile, token, url, id, sendRequest, callApi };
}
