/** Runs and times child processes. */
import { spawn } from 'node:child_process';

const MAX_ERROR_LINES = 20;
const runningChildren = new Set();
let isStopping = false;

/** Resolves to `stdout` and the `seconds` from spawn to exit. On failure, rejects with the tail of standard error. */
export function runProcess(command, args, { onSpawn, ...options } = {}) {
  return new Promise((resolve, reject) => {
    const startedMs = performance.now();
    const child = spawn(command, args, { ...options, stdio: ['ignore', 'pipe', 'pipe'] });
    const output = { stdout: '', stderr: '' };
    let seconds;
    runningChildren.add(child);
    for (const stream of ['stdout', 'stderr']) {
      child[stream].setEncoding('utf8').on('data', (text) => {
        output[stream] += text;
      });
    }
    child.on('spawn', () => onSpawn?.(child));
    child.on('error', reject);
    child.on('exit', () => {
      seconds = (performance.now() - startedMs) / 1000;
    });
    child.on('close', (code, signal) => {
      runningChildren.delete(child);
      // The promise stays pending during shutdown, so that the benchmark does not start its next run.
      if (isStopping) return;
      if (code === 0) return resolve({ seconds, stdout: output.stdout });
      const cause = output.stderr.trim().split('\n').slice(-MAX_ERROR_LINES).join('\n');
      reject(new Error(cause || `${command} exited with ${signal ?? `code ${code}`}.`));
    });
  });
}

export function stopChildren() {
  isStopping = true;
  const stopChild = (child) => new Promise((resolve) => child.on('close', resolve).kill());
  return Promise.all([...runningChildren].map(stopChild));
}
