/**
 * Runs the real allocator, limiters and subtask scheduler in virtual time, as the coordinator does. During fault
 * injection, messages are delayed, reordered and duplicated, timers are late, and workers die. The run must finish.
 *
 * Connections are streams, so a single message is never lost. Message loss is a partition that drops all later messages
 * while the worker keeps running, until its lease expires and it is killed. Assignments are the only messages that are
 * never duplicated, since a runner relies on its stream for that.
 */
import { ok, strictEqual } from 'node:assert';
import type { Assignment } from '../../../src/plan/subtask.ts';
import { PermitAllocator } from '../../../src/scheduler/permit-allocator.ts';
import { type SubtaskFailure, SubtaskScheduler, type WorkerFailure } from '../../../src/scheduler/subtask-scheduler.ts';
import { assertNothingLeaked } from './leak-probe.ts';
import { LimitMonitor } from './limit-monitor.ts';
import { createSubtaskInput, ModelWorker } from './model-worker.ts';
import type { Scenario, SubtaskSpec } from './scenario.ts';
import { SeededRandom, VirtualClock } from './virtual-clock.ts';

const TICK_MS = 100;
const LEASE_MS = 300;
const MAX_DELAY_MS = 60;
/** After fault injection stops, some subtask must start or finish within each interval of this length. */
const PROGRESS_TIMEOUT_MS = 5000;

interface Link {
  worker: ModelWorker;
  drops: { up: boolean; down: boolean };
  isLost: boolean;
}

interface Subtask {
  spec: SubtaskSpec;
  isFinished: boolean;
  epoch: number;
  assignmentCount: number;
  /** The most recently started attempt and its start time. */
  attempt: number;
  startedAtMs: number;
}

class Simulation {
  private readonly time = new VirtualClock();
  private readonly random: SeededRandom;
  private readonly monitor: LimitMonitor;
  private readonly allocator: PermitAllocator;
  private readonly scheduler: SubtaskScheduler;
  private readonly links: Link[] = [];
  private readonly subtasks: Subtask[] = [];
  private readonly counts = {
    finished: 0,
    starts: 0,
    workerFailures: 0,
    duplicated: 0,
    dropped: 0,
    subtaskFailures: 0,
  };
  private epoch = 0;
  private progressAtMs = 0;
  private isFlushScheduled = false;
  private cancelDispatch: (() => void) | undefined;

  constructor(private readonly scenario: Scenario) {
    this.random = new SeededRandom(~scenario.seed);
    this.monitor = new LimitMonitor(scenario.policy);
    this.allocator = new PermitAllocator(scenario.policy);
    this.scheduler = new SubtaskScheduler(scenario.policy, scenario.settings, () => ++this.epoch);
  }

  run() {
    const { scenario, time, random, counts, subtasks } = this;
    for (let id = 0; id < scenario.workerCount; id++) this.startWorker(id);
    for (const spec of scenario.subtaskSpecs) this.addSubtask(spec);
    for (let i = 0; i < scenario.workerFailureCount; i++)
      time.setTimer(random.nextFloat(scenario.faultsEndAtMs), () => this.injectFault());
    this.handleTick();
    this.dispatchSubtasks();
    const isWithinTimeout = () =>
      time.getTimeMs() < Math.max(this.progressAtMs, scenario.faultsEndAtMs) + PROGRESS_TIMEOUT_MS;
    time.runWhile(() => counts.finished < subtasks.length && isWithinTimeout());
    strictEqual(
      counts.finished,
      subtasks.length,
      `${counts.finished} of ${subtasks.length} subtasks finished before the progress timeout of ${PROGRESS_TIMEOUT_MS} ms.`,
    );
    const virtualMs = time.getTimeMs();
    time.runWhile(isWithinTimeout);
    strictEqual(this.scheduler.size, 0);
    assertNothingLeaked(this.allocator, scenario);
    return { ...counts, virtualMs, steps: time.stepCount, reachedLimits: [...this.monitor.reachedLimits] };
  }

  private get isFaulty(): boolean {
    return this.time.getTimeMs() < this.scenario.faultsEndAtMs;
  }

  private addSubtask(spec: SubtaskSpec): void {
    this.scheduler.addSubtask(this.subtasks.length, createSubtaskInput(spec));
    this.subtasks.push({ spec, isFinished: false, epoch: 0, assignmentCount: 0, attempt: 1, startedAtMs: -Infinity });
  }

  private startWorker(id: number): void {
    const { scenario, time, random, monitor } = this;
    const sampleTimerDelayMs = () => (this.isFaulty && random.nextBoolean(0.02) ? random.nextFloat(MAX_DELAY_MS) : 0);
    // Like the system clock, this truncates fractional milliseconds, so a timer may also fire early.
    const roundDelayMs = (delayMs: number) => (delayMs >= 1 ? Math.floor(delayMs) : delayMs && Math.max(delayMs, 0.01));
    const worker = new ModelWorker(id, {
      scenario,
      monitor,
      clock: {
        getTimeMs: () => time.getTimeMs(),
        setTimer: (ms, callback) => time.setTimer(roundDelayMs(ms) + sampleTimerDelayMs(), callback),
      },
      onStart: (assignment) => this.onStart(assignment),
      onFault: (fault, subtaskId) =>
        fault === 'crash'
          ? this.crashWorker(link)
          : this.sendMessage(link, 'up', () => this.handleWorkerFailure(link, { unresponsiveSubtaskId: subtaskId })),
      sendPermits: (thread, message) =>
        this.sendAtLeastOnce(link, 'up', () => {
          this.allocator.receive({ worker: id, thread }, message);
          this.scheduleFlush();
        }),
      sendReport: (thread, report) =>
        this.sendAtLeastOnce(link, 'up', () => {
          for (const [subtask, outcome] of this.scheduler.handleReport(
            { worker: id, thread },
            report,
            time.getTimeMs(),
          )) {
            const { spec, epoch } = this.finishSubtask(subtask.id);
            strictEqual(
              outcome.epoch,
              epoch,
              `Subtask ${subtask.id} finished with epoch ${outcome.epoch}, expected ${epoch}.`,
            );
            strictEqual(outcome.failure !== undefined, spec.failureCount > scenario.policy.retries);
            for (const { record } of outcome.children ?? []) this.addSubtask(record as SubtaskSpec);
          }
          this.dispatchSubtasks();
        }),
    });
    const link: Link = { worker, drops: { up: false, down: false }, isLost: false };
    this.links[id] = link;
    this.scheduler.addWorker(id, scenario.threadCount);
  }

  private sendMessage(link: Link, direction: 'up' | 'down', onDeliver: () => void): void {
    const { random } = this;
    const delayMs = random.nextFloat(this.isFaulty && random.nextBoolean(0.15) ? MAX_DELAY_MS : 0.5);
    if (link.drops[direction]) this.counts.dropped++;
    else this.time.setTimer(delayMs, () => link.isLost || onDeliver());
  }

  private sendAtLeastOnce(link: Link, direction: 'up' | 'down', onDeliver: () => void): void {
    this.sendMessage(link, direction, onDeliver);
    for (; this.isFaulty && this.random.nextBoolean(0.1); this.counts.duplicated++)
      this.sendMessage(link, direction, onDeliver);
  }

  private injectFault(): void {
    const link = this.random.pickElement(this.links);
    const fault = this.random.pickElement(['crash', 'up', 'down', 'both']);
    if (fault === 'crash') this.crashWorker(link);
    else {
      link.drops.up ||= fault !== 'down';
      link.drops.down ||= fault !== 'up';
      this.time.setTimer(LEASE_MS, () => this.handleWorkerFailure(link, {}));
    }
  }

  private crashWorker(link: Link): void {
    link.worker.kill();
    this.time.setTimer(this.random.nextFloat(5), () => this.handleWorkerFailure(link, {}));
  }

  /** Partitions the worker. It runs until it is killed, and only then are its permits and subtasks reclaimed. */
  private handleWorkerFailure(link: Link, workerFailure: WorkerFailure): void {
    if (link.isLost) return;
    const { time, random } = this;
    const { id } = link.worker;
    link.isLost = true;
    this.counts.workerFailures++;
    time.setTimer(random.nextFloat(10), () => {
      link.worker.kill();
      this.allocator.removeWorker(id, time.getTimeMs());
      for (const failure of this.scheduler.removeWorker(id, workerFailure, time.getTimeMs()))
        this.verifyFailure(failure);
      this.scheduleFlush();
      this.dispatchSubtasks();
      time.setTimer(random.nextFloat(50), () => {
        this.startWorker(id);
        this.dispatchSubtasks();
      });
    });
  }

  private verifyFailure({ subtask: { id, attempt }, cause }: SubtaskFailure): void {
    const { settings, policy } = this.scenario;
    const { spec, assignmentCount } = this.finishSubtask(id);
    const isExpectedByCause = {
      crashes: assignmentCount >= settings['task.max-crashes'],
      lost: !settings['task.failover'] && attempt > policy.retries,
      unresponsive: spec.fault === 'unresponsive' && attempt > policy.retries,
    };
    ok(
      isExpectedByCause[cause],
      `Subtask ${id} failed with cause=${cause}, which is unexpected at attempt=${attempt}, assignmentCount=${assignmentCount}.`,
    );
    this.counts.subtaskFailures++;
  }

  private onStart({ id, attempt }: Assignment): void {
    const { retries, retryDelayMs } = this.scenario.policy;
    const subtask = this.subtasks[id];
    const nowMs = this.time.getTimeMs();
    ok(!subtask.isFinished, `Subtask ${id} runs again after it has finished.`);
    ok(attempt <= retries + 1, `Subtask ${id} started attempt ${attempt}, expected at most ${retries + 1}.`);
    ok(
      attempt === subtask.attempt || nowMs >= subtask.startedAtMs + retryDelayMs,
      `Subtask ${id} was retried after ${nowMs - subtask.startedAtMs} ms, expected at least retryDelayMs=${retryDelayMs}.`,
    );
    Object.assign(subtask, { attempt, startedAtMs: nowMs });
    this.counts.starts++;
    // Starts that never lead to a finished subtask must not count as progress.
    if (subtask.assignmentCount < 50) this.progressAtMs = nowMs;
  }

  private finishSubtask(id: number): Subtask {
    const subtask = this.subtasks[id];
    ok(!subtask.isFinished, `Subtask ${id} finishes twice.`);
    subtask.isFinished = true;
    this.counts.finished++;
    this.progressAtMs = this.time.getTimeMs();
    return subtask;
  }

  private dispatchSubtasks(): void {
    const { time, scheduler } = this;
    const { settings } = this.scenario;
    const capacity = settings['task.distribution'] === 'pull' ? settings['task.queue-capacity'] : Infinity;
    for (const [{ worker, thread }, assignments] of scheduler.dispatchSubtasks(time.getTimeMs())) {
      const link = this.links[worker];
      for (const { id, epoch } of assignments) {
        this.subtasks[id].epoch = epoch;
        this.subtasks[id].assignmentCount++;
      }
      this.sendMessage(link, 'down', () => {
        link.worker.assignSubtasks(thread, assignments);
        ok(
          link.worker.waitingCount <= capacity,
          `${link.worker.waitingCount} pulled subtasks are queued on worker ${worker}, expected at most ${capacity}.`,
        );
      });
    }
    this.cancelDispatch?.();
    const dueMs = scheduler.nextDueMs;
    if (dueMs !== undefined)
      this.cancelDispatch = time.setTimer(dueMs - time.getTimeMs(), () => this.dispatchSubtasks());
  }

  private handleTick(): void {
    this.allocator.handleTick(this.time.getTimeMs());
    this.scheduleFlush();
    this.time.setTimer(TICK_MS, () => this.handleTick());
  }

  private scheduleFlush(): void {
    if (this.isFlushScheduled) return;
    this.isFlushScheduled = true;
    this.time.setTimer(0, () => {
      this.isFlushScheduled = false;
      for (const [{ worker, thread }, message] of this.allocator.flushMessages()) {
        const link = this.links[worker];
        this.sendAtLeastOnce(link, 'down', () => link.worker.receive(thread, message));
      }
    });
  }
}

/** Runs the simulation and returns event counts. Throws at the first violated invariant. */
export const runSimulation = (scenario: Scenario) => new Simulation(scenario).run();
