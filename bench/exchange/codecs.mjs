// Times each codec end to end in `millrace run --workers 2`, on loopback and on loopback throttled to 100 Mbit/s.

import { deepStrictEqual } from 'node:assert';
import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { promisify } from 'node:util';
import { summarizeTimings } from '../harness/measurements.mjs';
import { resolveProjectPath } from '../harness/paths.mjs';
import { createTable, MB } from './shared.mjs';

const CODECS = ['NONE', 'LZ4', 'ZSTD'];
const ROUNDS = 3;
const SUMMARY_FILE = resolveProjectPath('bench/.work/exchange-summary.json');

const runCommand = ([command, ...args], signal) => promisify(execFile)(command, args, { signal });

async function runShuffle({ prefix, rows, signal }, codec) {
  const command = [
    process.execPath,
    resolveProjectPath('dist/cli.cjs'),
    'run',
    resolveProjectPath('bench/exchange/job.mjs'),
    '--workers',
    '2',
  ];
  const options = ['-p', `rows=${rows}`, '--set', `exchange.compression-codec=${codec}`, '--summary', SUMMARY_FILE];
  const startedMs = performance.now();
  const { stdout } = await runCommand([...prefix, ...command, ...options], signal);
  const seconds = (performance.now() - startedMs) / 1000;
  deepStrictEqual(JSON.parse(stdout), { rows, ids: (rows * (rows - 1)) / 2 });
  return { seconds, ...JSON.parse(readFileSync(SUMMARY_FILE, 'utf8')).exchange };
}

async function measureCodecs(link, options) {
  const runs = CODECS.map(() => []);
  for (let round = 0; round < ROUNDS; round++) {
    for (const [index, codec] of CODECS.entries()) runs[index].push(await runShuffle(options, codec));
  }
  return createTable(
    `Shuffling ${options.rows} order rows between two workers, on ${link}`,
    ['Codec', 'Seconds, whole run', 'Sent, decoded MB', 'On the wire, MB', 'Ratio', 'Decoded MB/s'],
    CODECS.map((codec, index) => {
      const seconds = summarizeTimings(runs[index].map((run) => run.seconds)).medianSeconds;
      const { rawBytes, bypassedBytes, wireBytes } = runs[index][0];
      const [sentMb, wireMb] = [(rawBytes - bypassedBytes) / MB, wireBytes / MB];
      const ratio = (sentMb / wireMb).toFixed(2);
      return [codec, seconds.toFixed(2), sentMb.toFixed(1), wireMb.toFixed(1), ratio, (sentMb / seconds).toFixed(1)];
    }),
  );
}

/** Throttles only the loopback interface of a new network namespace, so other processes are unaffected. */
async function measureThrottledLink(rowCount) {
  const reportSkip = (reason) => console.log(`Skipped the 100 Mbit/s link: ${reason}\n`);
  if (process.platform !== 'linux' || process.getuid() !== 0)
    return reportSkip('creating a network namespace requires root on Linux.');
  const namespace = `millrace-bench-${process.pid}`;
  const prefix = ['ip', 'netns', 'exec', namespace];
  const tryCommand = (command) =>
    runCommand(command).then(
      () => true,
      (error) =>
        reportSkip(`\`${command.join(' ')}\` (from iproute2) failed: ${error.stderr?.trim() || error.message}`),
    );
  if (!(await tryCommand(['ip', 'netns', 'add', namespace]))) return;
  // Aborts the run on a signal instead of terminating this process, which would leak the namespace.
  const interruptController = new AbortController();
  const handleInterrupt = () => interruptController.abort();
  process.once('SIGINT', handleInterrupt).once('SIGTERM', handleInterrupt);
  try {
    const throttleCommand = 'tc qdisc add dev lo root tbf rate 100mbit burst 64kb latency 50ms';
    for (const command of ['ip link set lo up mtu 1500', throttleCommand]) {
      if (!(await tryCommand([...prefix, ...command.split(' ')]))) return;
    }
    return await measureCodecs('100 Mbit/s, shared by both directions', {
      prefix,
      rows: rowCount,
      signal: interruptController.signal,
    });
  } finally {
    process.off('SIGINT', handleInterrupt).off('SIGTERM', handleInterrupt);
    await runCommand(['ip', 'netns', 'delete', namespace]);
  }
}

export async function compareCodecs(scale) {
  const loopback = await measureCodecs('loopback', { prefix: [], rows: Math.ceil(10_000_000 * scale) });
  const throttled = await measureThrottledLink(Math.ceil(2_000_000 * scale));
  return throttled ? [loopback, throttled] : [loopback];
}
