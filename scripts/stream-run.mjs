// Controls a streaming `millrace run` process, for the kill rounds and the soak benchmark.
import { spawn } from 'node:child_process';
import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { CLI, createApiClient, createTokens } from './server-client.mjs';

const tokens = createTokens();

export const toNdjson = (records) => records.map((record) => `${JSON.stringify(record)}\n`).join('');

/** Runs in `directory`, with temporary files in its `tmp` subdirectory. The job must log `loaded in process PID`. */
export class StreamRun {
  log = '';
  hasEnded = false;

  constructor(directory, args) {
    const TMPDIR = join(directory, 'tmp');
    mkdirSync(TMPDIR, { recursive: true });
    this.child = spawn(process.execPath, [CLI, 'run', ...args], {
      cwd: directory,
      env: { ...process.env, ...tokens, TMPDIR },
      stdio: ['ignore', 'ignore', 'pipe'],
    });
    this.child.stderr.setEncoding('utf8').on('data', (text) => {
      this.log += text;
    });
    const killChild = () => this.child.kill('SIGKILL');
    process.prependListener('exit', killChild);
    this.child.on('close', () => {
      this.hasEnded = true;
      process.off('exit', killChild);
    });
  }

  /** The PIDs of all workers that the run has started, including those that have exited. */
  get workerPids() {
    const pids = new Set(this.log.matchAll(/loaded in process (\d+)\n/g).map(([, pid]) => Number(pid)));
    return [...pids].filter((pid) => pid !== this.child.pid);
  }

  get url() {
    return this.hasEnded ? undefined : /(http:\S+?)\/v1\/streams\//.exec(this.log)?.[1];
  }

  async postRecords(stream, records, key) {
    if (!this.url) throw new Error('The run is not listening for ingest requests.');
    const request = { method: 'POST', headers: { 'idempotency-key': key }, body: toNdjson(records) };
    return createApiClient(this.url, tokens.MILLRACE_INGEST_TOKEN).getJson(`/v1/streams/${stream}`, request);
  }
}
