/** Finds and times the engines that Millrace is compared with. They run in the temporary directory, on loopback. */
import { existsSync, rmSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { summarizeTimings } from './measurements.mjs';
import { resolveProjectPath } from './paths.mjs';
import { runProcess } from './process.mjs';

export const PEERS = [
  { name: 'spark', label: 'Spark', module: 'pyspark', needsJava: true },
  { name: 'duckdb', label: 'DuckDB', module: 'duckdb' },
  { name: 'flink', label: 'Flink', module: 'pyflink.version', needsJava: true },
];

const INSTALL_HINT = `To install the peers: micromamba create -p DIR -c conda-forge pyspark=4.1.2 python-duckdb
Add openjdk=21 unless Java 17 or later is installed. Then pass --peers DIR, or put DIR/bin on PATH.
Flink needs a separate environment: pip install apache-flink there, and pass --flink DIR.`;

function createEnvironment(peersDir, tempDirectory) {
  const env = {
    ...process.env,
    SPARK_LOCAL_IP: '127.0.0.1',
    SPARK_LOCAL_DIRS: tempDirectory,
    PYTHONDONTWRITEBYTECODE: '1',
  };
  if (!peersDir) return env;
  env.PATH = `${join(peersDir, 'bin')}${delimiter}${env.PATH}`;
  // The conda environment is not activated, so JAVA_HOME is set here.
  const jvm = join(peersDir, 'lib/jvm');
  if (existsSync(jvm)) env.JAVA_HOME = jvm;
  return env;
}

/** Returns the available peers by name, and prints installation instructions for the missing peers. */
export async function findPeers({ peersDir, flinkDir, without }, tempDirectory) {
  const requestedPeers = PEERS.filter((peer) => !without.includes(peer));
  const availablePeers = {};
  for (const { name, label, module, needsJava } of requestedPeers) {
    const dir = (name === 'flink' && flinkDir) || peersDir;
    const options = { cwd: tempDirectory, env: createEnvironment(dir, tempDirectory) };
    const runPython = (...args) => runProcess(dir ? join(dir, 'bin/python3') : 'python3', args, options);
    const java = options.env.JAVA_HOME ? join(options.env.JAVA_HOME, 'bin/java') : 'java';
    try {
      const { stdout } = await runPython('-c', `import ${module}; print(${module}.__version__)`);
      if (needsJava) await runProcess(java, ['-version'], options);
      availablePeers[name] = { name, label, version: stdout.trim(), runPython };
    } catch (error) {
      console.error(`${label} is missing, so its columns are omitted (${error.message.split('\n').at(-1)}).`);
    }
  }
  if (requestedPeers.some(({ name }) => !availablePeers[name])) console.error(INSTALL_HINT);
  if (!availablePeers.duckdb) console.error('Without DuckDB the output is UNCHECKED.');
  return availablePeers;
}

/** Writes each workload's output to `out`, under the workload's name. */
export async function runPeer(peer, { data, out, runs, workloads }) {
  const names = workloads.map(({ name }) => name);
  const { stdout } = await peer.runPython(
    resolveProjectPath('bench/peers/run.py'),
    peer.name,
    data.dir,
    out,
    `${runs}`,
    ...names,
  );
  // Extracts the JSON measurements, since a peer may also print progress output.
  return (stdout.match(/\{"peer".*\}/g) ?? []).map((line) => JSON.parse(line));
}

/** Returns each workload's warm timing by name. The first run of each workload is discarded. */
export async function timePeer({ tempDirectory, runs, workloads }, peer, data) {
  console.error(`Timing ${peer.label}`);
  const out = join(tempDirectory, peer.name);
  const lines = await runPeer(peer, { data, out, runs: runs + 1, workloads });
  rmSync(out, { recursive: true, force: true });
  return Object.fromEntries(lines.map(({ workload, seconds }) => [workload, summarizeTimings(seconds.slice(1))]));
}
