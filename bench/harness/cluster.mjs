/** Starts server and worker processes on loopback for a benchmark. */
import { mkdtempSync } from 'node:fs';
import { join } from 'node:path';
import { CLI, createApiClient, createTokens, toSetFlags, waitUntil } from '../../scripts/server-client.mjs';
import { findFreePorts } from '../../scripts/services.mjs';
import { resolveProjectPath } from './paths.mjs';
import { runProcess } from './process.mjs';

/** Calls `callback` with functions that start processes, and kills those processes when it settles. */
export async function runWithCluster({ tempDirectory }, callback) {
  const env = { ...process.env, ...createTokens() };
  const [urls, processes] = [[], []];
  const runCli = (args, options) =>
    runProcess(process.execPath, [CLI, ...args], { env, cwd: tempDirectory, ...options });

  /** Uses a new process group, so that a signal also reaches the child workers, simulating the loss of a host. */
  const startProcess = (args) =>
    new Promise((resolve, reject) => {
      const onSpawn = (child) => {
        const sendSignal = (signalName) =>
          (child.exitCode ?? child.signalCode) === null && process.kill(-child.pid, signalName);
        processes.push({ sendSignal, ended });
        resolve({ child, sendSignal, ended });
      };
      const ended = runCli(args, { cwd: mkdtempSync(join(tempDirectory, 'host-')), detached: true, onSpawn });
      ended.catch(reject);
    });

  async function startServer(settings = {}) {
    const [port] = await findFreePorts(1);
    const url = `http://127.0.0.1:${port}`;
    const server = await startProcess(['server', `--port=${port}`, ...toSetFlags(settings)]);
    const api = createApiClient(url, env.MILLRACE_TOKEN);
    await Promise.race([server.ended, waitUntil('the server', () => api.getText('/healthz'))]);
    urls.push(url);
    env.MILLRACE_SERVER = urls.join(',');
    return { ...server, url, api };
  }

  try {
    return await callback({
      token: env.MILLRACE_TOKEN,
      startServer,
      startWorker: (settings) => startProcess(['worker', ...toSetFlags(settings)]),
      deployJob: (job, settings = {}) => runCli(['deploy', resolveProjectPath(job), ...toSetFlags(settings)]),
    });
  } finally {
    for (const { sendSignal } of processes) sendSignal('SIGKILL');
    await Promise.allSettled(processes.map(({ ended }) => ended));
  }
}
