// Runs commands as in a user's shell: the current Node is first on PATH, and variables set by `npm run` are removed.
import { execFile, spawn, spawnSync } from 'node:child_process';
import { delimiter, dirname, join } from 'node:path';
import { promisify } from 'node:util';

const TIMEOUT_MS = 480_000;
const EXCLUDED_VARIABLE_PATTERN =
  /^(MILLRACE_|NODE_(PATH|OPTIONS|NO_WARNINGS)$|npm_(package_|lifecycle_|config_(local_prefix|loglevel)$))/;

export function createShell(cwd) {
  const inherited = Object.entries(process.env).filter(([name]) => !EXCLUDED_VARIABLE_PATTERN.test(name));
  const directories = process.env.PATH.split(delimiter).filter((directory) => !directory.includes('node_modules'));
  const PATH = [dirname(process.execPath), join(cwd, 'node_modules/.bin'), ...directories].join(delimiter);
  const options = { cwd, env: { ...Object.fromEntries(inherited), PATH }, timeout: TIMEOUT_MS };

  /** Throws unless the command succeeds. */
  function runCommand(command, ...args) {
    const { status, error, stdout, stderr } = spawnSync(command, args, { ...options, encoding: 'utf8' });
    if (status !== 0) throw new Error(`${command} ${args.join(' ')} failed: ${error ?? status}\n${stdout}${stderr}`);
    return { stdout, stderr };
  }
  return {
    runCommand,
    runCommandAsync: (command, ...args) => promisify(execFile)(command, args, options),
    startCommand: (command, ...args) => spawn(command, args, options),
  };
}
