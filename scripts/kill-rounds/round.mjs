/** One round: runs a job in a separate directory, supplies input, kills processes, and consumes the part files. */
import {
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { assertRecordsEqual } from '../seeded.mjs';
import { parseLines, toSetFlags, waitUntil } from '../server-client.mjs';
import { StreamRun, toNdjson } from '../stream-run.mjs';
import { EVENTS, EXPECTED_ROWS, sortRows } from './expected.mjs';
import { CHECKPOINT_INTERVAL_MS } from './plan.mjs';

const JOB = join(import.meta.dirname, 'job.ts');
const POLL_OPTIONS = { intervalMs: 10 };
const RECORDS_PER_FILE = 1500;
const RECORDS_PER_POST = 600;

const chunkEvents = (size) =>
  Array.from({ length: EVENTS.length / size }, (_, i) => EVENTS.slice(i * size, (i + 1) * size));

export class Round {
  deliveredKills = [];
  #runs = [];
  #killedPids = [];
  #consumedOutput = '';
  #lastPart = '';
  #isFinished = false;
  #directory = mkdtempSync(join(tmpdir(), 'millrace-kill-round-'));

  constructor(plan) {
    this.plan = plan;
    this.expected = sortRows(EXPECTED_ROWS[plan.pipeline](plan.source === 'files'));
  }

  get log() {
    return this.#runs.map(({ child, log }) => `$ ${child.spawnargs.slice(2).join(' ')}\n${log}`).join('\n');
  }

  get #currentRun() {
    return this.#runs.at(-1);
  }

  async run() {
    const removeDirectory = () => rmSync(this.#directory, { recursive: true, force: true, maxRetries: 3 });
    process.once('exit', removeDirectory);
    try {
      await this.#runPlan();
    } finally {
      this.#isFinished = true;
      await this.#killCommand();
      process.off('exit', removeDirectory);
      removeDirectory();
    }
  }

  async #runPlan() {
    const { source, kills, size } = this.plan;
    if (source === 'files') this.#writeInput();
    this.#startRun(size);
    const posting = source === 'http' && this.#postInput().catch((error) => error);
    for (const kill of kills) await this.#injectKill(kill);
    await this.#waitUntil('the complete output', () => source === 'http' && this.#isOutputComplete());
    if (source === 'http') {
      if (this.#currentRun.hasEnded)
        throw new Error(`The stream ended: ${this.#currentRun.log.trim().split('\n').slice(-3).join(' ')}`);
      const error = await posting;
      if (error) throw error;
      // Waits for any duplicate records to be committed.
      await sleep(3 * CHECKPOINT_INTERVAL_MS);
      await this.#killCommand();
    } else if (this.#currentRun.child.exitCode > 0 && !this.#hasNothingToResume())
      throw new Error(`The run failed: ${this.#currentRun.log.trim().split('\n').slice(-3).join(' ')}`);
    assertRecordsEqual(sortRows(parseLines(this.#readOutput())), this.expected);
  }

  #writeInput() {
    mkdirSync(join(this.#directory, 'input'));
    for (const [i, events] of chunkEvents(RECORDS_PER_FILE).entries())
      writeFileSync(join(this.#directory, 'input', `${i}.ndjson`), toNdjson(events));
  }

  /** Retries each request until it is acknowledged, and resends an acknowledged request after each resume. */
  async #postInput() {
    const chunks = chunkEvents(RECORDS_PER_POST);
    const postChunk = (i) =>
      waitUntil(
        `post ${i}`,
        () => this.#isFinished || this.#currentRun.postRecords('events', chunks[i], `${i}`),
        POLL_OPTIONS,
      );
    let runCount = 1;
    for (const i of chunks.keys()) {
      await postChunk(i);
      if (runCount < this.#runs.length) await postChunk(Math.floor(i / 2));
      runCount = this.#runs.length;
      await sleep(30);
    }
  }

  #startRun({ workers, threads }, extraArgs = []) {
    const { pipeline, source, output } = this.plan;
    const params = Object.entries({ pipeline, source, output }).flatMap(([name, value]) => ['-p', `${name}=${value}`]);
    const settings = {
      'checkpoint.interval': `${CHECKPOINT_INTERVAL_MS}ms`,
      'worker.threads': threads,
      'task.max-crashes': 10,
    };
    const portArgs = source === 'http' ? ['--port=0'] : [];
    const args = [JOB, ...params, ...toSetFlags(settings), `--workers=${workers}`, ...portArgs, ...extraArgs];
    this.#runs.push(new StreamRun(this.#directory, args));
  }

  /** Returns true if the kill occurred before the run was persisted or after it had succeeded. */
  #hasNothingToResume() {
    return this.#currentRun.log.includes('There is nothing to resume');
  }

  async #waitUntil(description, predicate) {
    await waitUntil(description, () => this.#currentRun.hasEnded || predicate(), POLL_OPTIONS);
    if (!this.#currentRun.hasEnded || !this.#hasNothingToResume() || this.#readOutput() !== '') return;
    this.#startRun(this.plan.size);
    await this.#waitUntil(description, predicate);
  }

  async #injectKill(kill) {
    const initialOutputLength = this.#readOutput().length;
    const getLivePids = () => this.#currentRun.workerPids.filter((pid) => !this.#killedPids.includes(pid));
    const hasCommitted = () => this.#readOutput().length > initialOutputLength || this.#isOutputComplete();
    // A new run is expected to fail if its worker is killed before any progress, so that case waits for a commit.
    const killsAfterLoad = kill.after === 'load' && (kill.target === 'command' || initialOutputLength > 0);
    await this.#waitUntil(`a ${kill.after}`, () => getLivePids().length > 0 && (killsAfterLoad || hasCommitted()));
    await sleep(kill.delayMs);
    if (this.#currentRun.hasEnded || this.#isOutputComplete()) return;
    this.deliveredKills.push(kill);
    if (kill.target === 'command') {
      await this.#killCommand();
      return this.#startRun(kill.size, ['--resume']);
    }
    const pid = getLivePids()[kill.workerIndex % getLivePids().length];
    this.#killedPids.push(pid);
    try {
      process.kill(pid, 'SIGKILL');
    } catch {
      // The run was already exiting, so the kill is not counted.
      this.deliveredKills.pop();
    }
  }

  async #killCommand() {
    this.#currentRun?.child.kill('SIGKILL');
    await waitUntil('the command to end', () => this.#currentRun?.hasEnded ?? true, POLL_OPTIONS);
  }

  #isOutputComplete() {
    return this.#readOutput().split('\n').length > this.expected.length;
  }

  /** Reads the output. A part name that repeats, or sorts before an earlier part's name, invalidates the output. */
  #readOutput() {
    const path = join(this.#directory, this.plan.output);
    if (!existsSync(path)) return '';
    if (statSync(path).isFile()) return readFileSync(path, 'utf8');
    for (const name of readdirSync(path).sort()) {
      if (name <= this.#lastPart) this.#consumedOutput += toNdjson([[-1, `${name} came after ${this.#lastPart}`]]);
      this.#lastPart = name;
      this.#consumedOutput += readFileSync(join(path, name), 'utf8');
      rmSync(join(path, name));
    }
    return this.#consumedOutput;
  }
}
