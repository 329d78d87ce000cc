/** Checks that a stateful stream's memory and disk usage stay constant under a steady load. Verifies every row. */
import { existsSync, globSync, mkdirSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { parseLines, waitUntil } from '../../scripts/server-client.mjs';
import { StreamRun } from '../../scripts/stream-run.mjs';
import { formatBytes, formatCount } from '../harness/measurements.mjs';
import { resolveProjectPath } from '../harness/paths.mjs';
import { readRssBytes } from '../harness/peak-memory.mjs';

const DURATION_SECONDS = 20 * 60;
const POSTS_PER_SECOND = 10;
const RECORDS_PER_POST = 200;
/** Ranges as fractions of the run's duration. The first 10% is excluded, as state and heaps are still growing. */
const PHASES = { start: [0.1, 0.2], middle: [0.5, 0.6], end: [0.9, 1] };
const FIRST_TS = 1_700_000_000_000;

const sumNumbers = (numbers) => numbers.reduce((total, value) => total + value, 0);
// `**` skips names that start with a dot, such as those of staging directories.
const getDirectoryBytes = (cwd) =>
  sumNumbers(
    globSync(['**', '**/.*', '**/.*/**'], { cwd })
      .map((name) => statSync(join(cwd, name), { throwIfNoEntry: false }))
      .map((stats) => (stats?.isFile() ? stats.size : 0)),
  );
const formatKb = (bytes) => `${formatCount(bytes / 1024)}KB`;

/** Consumes committed part files, and checks that each branch emits exactly one row per group. */
class OutputChecker {
  /** Per branch, all groups below `next` and those in `outOfOrder` have been received. */
  #branches = Object.fromEntries(
    ['window', 'scanBy', 'distinct'].map((name) => [name, { next: 0, outOfOrder: new Set() }]),
  );

  constructor(directory) {
    this.directory = directory;
  }

  /** Returns the number of complete groups. */
  consumeParts() {
    for (const name of existsSync(this.directory) ? readdirSync(this.directory) : []) {
      for (const row of parseLines(readFileSync(join(this.directory, name), 'utf8'))) this.#addRow(row);
      rmSync(join(this.directory, name));
    }
    return Math.min(...Object.values(this.#branches).map(({ next }) => next));
  }

  #addRow(row) {
    const branch = this.#branches[row.branch];
    if (row.count !== 2 || row.group < branch.next || branch.outOfOrder.has(row.group))
      throw new Error(
        `Row ${JSON.stringify(row)} is incorrect or a duplicate: expected count 2 and a new group of at least ${branch.next}.`,
      );
    branch.outOfOrder.add(row.group);
    while (branch.outOfOrder.delete(branch.next)) branch.next++;
  }
}

async function runLoad(run, directory, seconds) {
  const output = new OutputChecker(join(directory, 'out'));
  const groupsPerPost = RECORDS_PER_POST / 2;
  const sendPost = (postIndex) => {
    const ts = FIRST_TS + (postIndex * 1000) / POSTS_PER_SECOND;
    const createEvent = (_, i) => ({ group: postIndex * groupsPerPost + (i % groupsPerPost), ts });
    return run.postRecords('events', Array.from({ length: RECORDS_PER_POST }, createEvent), `${postIndex}`);
  };
  const samples = [];
  const postCount = seconds * POSTS_PER_SECOND;
  await waitUntil('the run to listen', () => run.hasEnded || run.url);
  const startedMs = performance.now();
  for (let postIndex = 0; postIndex < postCount; postIndex++) {
    await sleep(Math.max(0, startedMs + (postIndex * 1000) / POSTS_PER_SECOND - performance.now()));
    await sendPost(postIndex);
    if (postIndex % POSTS_PER_SECOND !== 0) continue;
    output.consumeParts();
    samples.push({
      commandBytes: readRssBytes(run.child.pid),
      workerBytes: sumNumbers(run.workerPids.map(readRssBytes)),
      stateBytes: getDirectoryBytes(join(directory, '.millrace')),
      temporaryBytes: getDirectoryBytes(join(directory, 'tmp')),
    });
  }
  // Advances the watermark to close the last windows.
  await sendPost(postCount + 3 * POSTS_PER_SECOND);
  for (
    const deadlineMs = performance.now() + 30_000;
    output.consumeParts() < postCount * groupsPerPost;
    await sleep(100)
  )
    if (performance.now() > deadlineMs)
      throw new Error(`Timed out waiting for the rows of group ${output.consumeParts()}.`);
  return samples;
}

export async function runSoakSection({ scale, tempDirectory }) {
  const seconds = Math.max(10, Math.round(DURATION_SECONDS * scale));
  const directory = join(tempDirectory, 'soak');
  mkdirSync(directory);
  const run = new StreamRun(directory, [resolveProjectPath('bench/extra-jobs/soak.ts'), '--port=0']);
  const samples = await runLoad(run, directory, seconds)
    .catch((error) => Promise.reject(new Error(`${error.message}\n${run.log.slice(-2000)}`)))
    .finally(() => run.child.kill() && waitUntil('the run to end', () => run.hasEnded));
  const rows = Object.entries(PHASES).map(([name, fractions]) => {
    const [from, to] = fractions.map((fraction) => Math.round(fraction * seconds));
    const getPeakEntry = (metric) => [metric, Math.max(...samples.slice(from, to).map((sample) => sample[metric]))];
    return { name, from, to, ...Object.fromEntries(Object.keys(samples[0]).map(getPeakEntry)) };
  });
  const columns = {
    'Peak at the': (row) => row.name,
    Seconds: (row) => `${row.from} to ${row.to}`,
    "Command's memory": (row) => formatBytes(row.commandBytes),
    "Worker's memory": (row) => formatBytes(row.workerBytes),
    'state.dir': (row) => formatKb(row.stateBytes),
    'Temporary directory': (row) => formatKb(row.temporaryBytes),
  };
  const title = `${formatCount(POSTS_PER_SECOND * RECORDS_PER_POST)} ingested records a second for ${seconds} s, each counted once`;
  return { title, columns, rows };
}
