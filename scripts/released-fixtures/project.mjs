// Runs a release in a directory whose path is the same on every machine, and collects the files that it writes.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import * as fs from 'node:fs';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';

const WORK_DIRECTORY = '/tmp/millrace-released';
/** These two values must match those in test/e2e/released/restore.ts. */
const PROJECT_DIRECTORY = join(WORK_DIRECTORY, 'project');
export const MODIFIED_AT = new Date('2020-01-01T00:00:00Z');

const RELEASE_DIRECTORY = join(WORK_DIRECTORY, 'release');
const TIMEOUT_MS = 60_000;
/** Secrets, and the index of SQLite's write-ahead log, which SQLite rebuilds. */
const EXCLUDED_PATH = /^\.millrace\/(tokens|state\.db-shm)/;

/** Copies the build, so that no stack trace names `checkout`. Throws EEXIST if the work directory is in use. */
export function installRelease(checkout) {
  fs.mkdirSync(WORK_DIRECTORY);
  fs.mkdirSync(join(WORK_DIRECTORY, 'tmp'));
  for (const name of ['dist', 'package.json'])
    fs.cpSync(join(checkout, name), join(RELEASE_DIRECTORY, name), { recursive: true });
  fs.symlinkSync(join(checkout, 'node_modules'), join(RELEASE_DIRECTORY, 'node_modules'));
  fs.cpSync(join(import.meta.dirname, 'preload.cjs'), join(WORK_DIRECTORY, 'preload.cjs'));
  return { [Symbol.dispose]: () => fs.rmSync(WORK_DIRECTORY, { recursive: true, force: true }) };
}

export class Project {
  #commands = [];

  constructor(jobName) {
    fs.mkdirSync(PROJECT_DIRECTORY);
    for (const [from, to] of [
      [`${jobName}.mjs`, 'job.mjs'],
      ['common.mjs', 'common.mjs'],
    ])
      this.writeFile(to, fs.readFileSync(join(import.meta.dirname, 'jobs', from)));
  }

  getPath(name) {
    return join(PROJECT_DIRECTORY, name);
  }

  writeFile(name, content) {
    fs.mkdirSync(dirname(this.getPath(name)), { recursive: true });
    fs.writeFileSync(this.getPath(name), content);
    fs.utimesSync(this.getPath(name), MODIFIED_AT, MODIFIED_AT);
  }

  /** Returns undefined if the file does not exist. */
  readText(name) {
    return fs.existsSync(this.getPath(name)) ? fs.readFileSync(this.getPath(name), 'utf8') : undefined;
  }

  startCommand(args, env = {}) {
    const child = spawn(process.execPath, [join(RELEASE_DIRECTORY, 'dist/cli.cjs'), ...args], {
      cwd: PROJECT_DIRECTORY,
      env: {
        NODE_OPTIONS: `--require ${join(WORK_DIRECTORY, 'preload.cjs')}`,
        NODE_DISABLE_COMPILE_CACHE: '1',
        TMPDIR: join(WORK_DIRECTORY, 'tmp'),
        ...env,
      },
    });
    const command = { output: '', closed: once(child, 'close') };
    for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (command.output += text));
    command.stop = async (signal) => {
      child.kill(signal);
      await command.closed;
    };
    this.#commands.push(command);
    return command;
  }

  /** Throws unless the command's output contains `expectedText`. */
  async runCommand(args, expectedText, env) {
    const command = this.startCommand(args, env);
    await command.closed;
    if (!command.output.includes(expectedText))
      throw new Error(`millrace ${args.join(' ')} did not print "${expectedText}":\n${command.output}`);
  }

  /** Polls until `getValue` returns a truthy value, and returns that value. */
  async waitUntil(getValue) {
    for (const deadlineMs = Date.now() + TIMEOUT_MS; Date.now() < deadlineMs; await sleep(25)) {
      const value = await getValue();
      if (value) return value;
    }
    const outputs = this.#commands.map(({ output }) => output.slice(-4000));
    throw new Error(`Timed out after ${TIMEOUT_MS} ms waiting for ${getValue}:\n${outputs.join('\n')}`);
  }

  waitForFile(name) {
    return this.waitUntil(() => fs.existsSync(this.getPath(name)));
  }

  /** Returns the project's files, keyed by relative path. A directory's path ends in a slash. */
  collectFiles() {
    const names = fs.readdirSync(PROJECT_DIRECTORY, { recursive: true }).filter((name) => !EXCLUDED_PATH.test(name));
    const readEntry = (name) =>
      fs.statSync(this.getPath(name)).isDirectory()
        ? [`${name}/`, new Uint8Array()]
        : [name, fs.readFileSync(this.getPath(name))];
    return Object.fromEntries(names.sort().map(readEntry));
  }

  async [Symbol.asyncDispose]() {
    await Promise.all(this.#commands.map((command) => command.stop('SIGKILL')));
    fs.rmSync(PROJECT_DIRECTORY, { recursive: true, force: true });
  }
}
