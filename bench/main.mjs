/** The benchmark. Fails on incorrect output or a failed run. Missed targets are only reported, as timings vary. */
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { ensureData } from './harness/data.mjs';
import { describeMachine } from './harness/machine.mjs';
import { parseOptions } from './harness/options.mjs';
import { createOutputChecker } from './harness/output-checker.mjs';
import { findPeers } from './harness/peers.mjs';
import { stopChildren } from './harness/process.mjs';
import { formatMarkdownTable } from './harness/table.mjs';
import { createPeerSection } from './sections/against-peers.mjs';
import { runBalanceSection } from './sections/balance.mjs';
import { runExchangeSection } from './sections/exchange.mjs';
import { runExtremesSection } from './sections/extremes.mjs';
import { runFailoverSection } from './sections/failover.mjs';
import { runFormatsSection } from './sections/formats.mjs';
import { runIngestSection } from './sections/ingest.mjs';
import { runMemorySection } from './sections/memory.mjs';
import { runNexmarkSection } from './sections/nexmark.mjs';
import { runSchedulesSection } from './sections/schedules.mjs';
import { runServerSection } from './sections/server.mjs';
import { runSimulationSection } from './sections/simulation.mjs';
import { runSoakSection } from './sections/soak.mjs';
import { runStartupSection } from './sections/startup.mjs';
import { runSubtasksSection } from './sections/subtasks.mjs';
import { runWatchedSection } from './sections/watched.mjs';
import { runWidthSection } from './sections/width.mjs';
import { runWindowsSection } from './sections/windows.mjs';
import { runWorkersSection } from './sections/workers.mjs';

/**
 * `run(bench)` returns `{ title, columns, rows }`. `rows` are the raw measurements. `columns` maps each heading to a
 * function from a row to its cell. A row `{ name, error }` fails the benchmark. `more` lists additional tables of the
 * same shape. A section with `isSelfChecking` requires neither DuckDB nor Spark.
 */
const SECTIONS = [
  { name: 'peers', run: createPeerSection({ scale: 1, seed: 1, hasTargets: true }) },
  { name: 'windows', run: runWindowsSection },
  { name: 'nexmark', run: runNexmarkSection, isSelfChecking: true },
  { name: 'workers', run: runWorkersSection },
  { name: 'seed', run: createPeerSection({ scale: 1, seed: 2, hasTargets: true }) },
  { name: 'small', run: createPeerSection({ scale: 0.01, seed: 1, hasTargets: false }) },
  { name: 'startup', run: runStartupSection },
  { name: 'subtasks', run: runSubtasksSection, isSelfChecking: true },
  { name: 'balance', run: runBalanceSection, isSelfChecking: true },
  { name: 'simulation', run: runSimulationSection, isSelfChecking: true },
  { name: 'exchange', run: runExchangeSection, isSelfChecking: true },
  { name: 'formats', run: runFormatsSection, isSelfChecking: true },
  { name: 'width', run: runWidthSection, isSelfChecking: true },
  { name: 'ingest', run: runIngestSection, isSelfChecking: true },
  { name: 'memory', run: runMemorySection, isOptional: true },
  { name: 'extremes', run: runExtremesSection, isOptional: true, isSelfChecking: true },
  { name: 'server', run: runServerSection, isOptional: true, isSelfChecking: true },
  { name: 'watched', run: runWatchedSection, isOptional: true },
  { name: 'failover', run: runFailoverSection, isOptional: true, isSelfChecking: true },
  { name: 'soak', run: runSoakSection, isOptional: true, isSelfChecking: true },
  { name: 'schedules', run: runSchedulesSection, isOptional: true, isSelfChecking: true },
];

const options = parseOptions(SECTIONS);
mkdirSync(options.workDirectory, { recursive: true });
mkdirSync(dirname(options.json), { recursive: true });
const tempDirectory = mkdtempSync(join(options.workDirectory, 'run-'));
process.on('exit', () => rmSync(tempDirectory, { recursive: true, force: true, maxRetries: 3 }));
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => stopChildren().then(() => process.exit(130)));

const needsPeers = options.sections.some(({ isSelfChecking }) => !isSelfChecking);
const peers = needsPeers ? await findPeers(options, tempDirectory) : {};
const bench = {
  runs: options.runs,
  scale: options.scale,
  workloads: options.workloads,
  kinds: options.kinds,
  interfaces: options.interfaces,
  workDirectory: options.workDirectory,
  tempDirectory,
  peers,
  ensureData: (scale, seed = 1) =>
    ensureData(options.workDirectory, Number((scale * options.scale).toPrecision(12)), seed),
  checkOutput: createOutputChecker(peers.duckdb, tempDirectory),
};

const machine = await describeMachine(peers);
const results = {
  date: new Date().toISOString(),
  ...machine,
  runs: options.runs,
  scale: options.scale,
  isChecked: !needsPeers || peers.duckdb !== undefined,
  sections: {},
};
const versions = Object.entries(machine.versions).map((entry) => entry.join(' '));
const { cpu, cores, memoryBytes, system } = machine.hardware;
console.log(`${cpu}, ${cores} cores, ${Math.round(memoryBytes / 2 ** 30)}GB, ${system}. ${versions.join(', ')}.`);
console.log(`Times are medians of ${options.runs}. Millrace's include start-up. The peers' are warm and exclude it.`);
if (options.scale !== 1)
  console.log(`Scales are multiplied by ${options.scale}. The targets assume that they are not.`);

const failures = [];
for (const { name, run } of options.sections) {
  const section = await run(bench).catch((error) => ({
    title: 'failed',
    columns: { Section: (row) => row.name },
    rows: [{ name, error: error.message }],
  }));
  console.log(`\n## ${name}: ${section.title}\n\n${formatMarkdownTable(section)}`);
  const { more: extraTables = [] } = section;
  for (const table of extraTables) console.log(`\n### ${table.title}\n\n${formatMarkdownTable(table)}`);
  for (const row of [section, ...extraTables].flatMap(({ rows }) => rows))
    if (row.error) failures.push(`${name}, ${row.name}: ${row.error}`);
  const pickMeasurements = ({ title, rows }) => ({ title, rows });
  results.sections[name] = { ...pickMeasurements(section), more: section.more?.map(pickMeasurements) };
  // Written after each section, so that an interrupted benchmark preserves its completed measurements.
  writeFileSync(options.json, `${JSON.stringify(results, null, 2)}\n`);
}

if (!results.isChecked) console.log('\n**The output is unchecked**, because DuckDB did not run.');
else if (needsPeers && failures.length === 0) console.log("\nEvery workload's output equals DuckDB's output.");
console.error(`\nThe raw measurements are in ${options.json}.`);
for (const failure of failures) console.error(`\nFailed: ${failure}`);
if (failures.length > 0) process.exitCode = 1;
