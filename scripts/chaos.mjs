// Runs the chaos rounds in new network, mount and PID namespaces. When PID 1 of the namespace exits for any reason,
// the kernel removes every other process, network link and file that the rounds created.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { parseRoundOptions } from './seeded.mjs';
import { findProgram } from './services.mjs';

const command = parseRoundOptions('chaos', 5);
if (process.getuid?.() !== 0 || process.platform !== 'linux')
  command.error('Creating namespaces requires root on Linux.');
findProgram('ip', 'apt-get install iproute2');

const main = join(import.meta.dirname, 'chaos/main.mjs');
// bash runs as PID 1 to reap orphaned processes, which Node does not do.
const init = ['bash', '-c', '"$@"; exit $?', 'init', process.execPath, main, JSON.stringify(command.opts())];
const namespaces = ['--net', '--pid', '--mount-proc', '--fork', '--kill-child'];
// The rounds stop when their standard input closes, as it does if this process is killed.
const child = spawn(findProgram('unshare', 'apt-get install util-linux'), [...namespaces, ...init], {
  stdio: ['pipe', 'inherit', 'inherit'],
});
const [code] = await once(child, 'exit');
process.exitCode = code ?? 1;
