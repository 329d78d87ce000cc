/** Starts real processes that accept ingest requests, and provides the HTTP client for them. */
import { createJobSource, type createProject } from '../../support/cli.ts';
import { parseNdjson } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';

export const TOKENS = { MILLRACE_TOKEN: 'admin', MILLRACE_WORKER_TOKEN: 'worker', MILLRACE_INGEST_TOKEN: 'ingest' };
export const ECHO_JOB_FILES = { 'job.ts': createJobSource("m.fromHttp('events')") };

export const createNumberLines = (start: number, count: number) =>
  createRange(count)
    .map((n) => `${start + n}\n`)
    .join('');
export const createIdempotencyHeader = (key: string) => ({ 'idempotency-key': key });

export async function postRecords(url: string, body: string | Buffer, headers = {}, streamName = 'events') {
  const response = await fetch(`${url}/v1/streams/${streamName}`, {
    method: 'POST',
    body: body as string,
    headers: { authorization: 'Bearer ingest', ...headers },
  });
  return {
    status: response.status,
    retryAfter: response.headers.get('retry-after'),
    ...((await response.json()) as object),
  };
}

export async function startIngestRun(testProject: ReturnType<typeof createProject>, args: string[] = [], env = {}) {
  const command = testProject.startCli(['run', 'job.ts', '--port', '0', ...args], {
    env: { MILLRACE_WORKER_THREADS: '2', ...TOKENS, ...env },
  });
  let output = '';
  command.child.stdout.on('data', (text) => (output += text));
  const [url] = /http:\/\/[\d.:]+/.exec(await command.waitForLog('bearer token')) as string[];
  return {
    ...command,
    url,
    getResults: () => parseNdjson(output.slice(0, output.lastIndexOf('\n') + 1)),
    killProcess(signal: NodeJS.Signals = 'SIGKILL') {
      command.child.kill(signal);
      return command.exitResult;
    },
  };
}
