/** The interfaces through which a job kind runs. Each returns the elapsed seconds and the results as NDJSON. */
import { once } from 'node:events';
import { createReadStream } from 'node:fs';
import { request } from 'node:http';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { resolveProjectPath } from '../harness/paths.mjs';
import { runProcess } from '../harness/process.mjs';

export const JOB = 'bench/width/job.mjs';

const runNode = ({ tempDirectory }, file, args) =>
  runProcess(process.execPath, [resolveProjectPath(file), ...args], { cwd: tempDirectory });
const createHostRunner = (mode) => (context, params) =>
  runNode(context, 'bench/width/host.mjs', [mode, JSON.stringify(params)]);

export const runPlainRxjs = (context, params) => runNode(context, 'bench/width/plain.mjs', [JSON.stringify(params)]);

function runCli(context, params) {
  const flags = Object.entries(params).flatMap(([name, value]) => ['-p', `${name}=${value}`]);
  return runNode(context, 'dist/cli.cjs', ['run', resolveProjectPath(JOB), ...flags]);
}

async function runPipeRequest({ server }, { kind, data, input }) {
  const startedMs = performance.now();
  const pipeRequest = request(`${server.url}/v1/jobs/width/pipe?${new URLSearchParams({ kind, data })}`, {
    method: 'POST',
    headers: { authorization: `Bearer ${server.token}`, 'content-type': 'application/octet-stream' },
  });
  const receiveResponse = async () => {
    const [response] = await once(pipeRequest, 'response');
    const body = await buffer(response);
    if (response.statusCode !== 200) throw new Error(`/pipe responded with status ${response.statusCode}: ${body}`);
    return body;
  };
  const [body] = await Promise.all([
    receiveResponse(),
    pipeline(createReadStream(input, { highWaterMark: 2 ** 20 }), pipeRequest),
  ]);
  return { seconds: (performance.now() - startedMs) / 1000, stdout: body.toString() };
}

export const INTERFACES = [
  { name: 'cli', heading: 'CLI', run: runCli },
  { name: 'run', heading: 'run()', run: createHostRunner('run') },
  { name: 'flow', heading: 'Flow', run: createHostRunner('flow') },
  { name: 'pipe', heading: '/pipe', run: runPipeRequest, needsServer: true },
];
