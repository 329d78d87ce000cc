/** A simulated worker: a real `LocalLimiter` on each thread, and a mock runner that calls no user code. */
import type { Clock } from '../../../src/base/async/clock.ts';
import { packError } from '../../../src/base/errors/errors.ts';
import type { AllocatorMessage, LimiterMessage, PermitRequest } from '../../../src/plan/limits.ts';
import type { Assignment, RunnerReport, SubtaskOutcome } from '../../../src/plan/subtask.ts';
import { LocalLimiter } from '../../../src/scheduler/local-limiter.ts';
import type { LimitMonitor, MonitoredCall } from './limit-monitor.ts';
import type { Scenario, SubtaskSpec } from './scenario.ts';

export interface SimulationContext {
  scenario: Scenario;
  clock: Clock;
  monitor: LimitMonitor;
  onStart(assignment: Assignment): void;
  onFault(fault: NonNullable<SubtaskSpec['fault']>, subtask: number): void;
  sendPermits(thread: number, message: LimiterMessage): void;
  sendReport(thread: number, report: RunnerReport): void;
}

const ERROR = packError(new Error('Injected failure.'));

export const createSubtaskInput = (record: SubtaskSpec) => ({ record, label: undefined, unique: undefined });

export class ModelWorker {
  /** Assignments that have not started. */
  waitingCount = 0;
  isAlive = true;
  private readonly clock: Clock;
  private readonly running = new Set<MonitoredCall>();
  private readonly threads: { limiter: LocalLimiter; startedCount: number; outcomes: SubtaskOutcome[] | undefined }[];

  constructor(
    readonly id: number,
    private readonly context: SimulationContext,
  ) {
    const { clock, scenario } = context;
    this.clock = {
      getTimeMs: () => clock.getTimeMs(),
      setTimer: (delayMs, callback) => clock.setTimer(delayMs, () => this.isAlive && callback()),
    };
    this.threads = Array.from({ length: scenario.threadCount }, (_, thread) => ({
      limiter: new LocalLimiter(scenario.policy, { clock: this.clock }, (message) =>
        context.sendPermits(thread, message),
      ),
      startedCount: 0,
      outcomes: undefined,
    }));
  }

  receive(thread: number, message: AllocatorMessage): void {
    if (this.isAlive) this.threads[thread].limiter.receive(message);
  }

  assignSubtasks(thread: number, assignments: Assignment[]): void {
    for (const assignment of this.isAlive ? assignments : []) {
      const request: PermitRequest = {
        key: (assignment.input.record as SubtaskSpec).key,
        start: () => this.startSubtask(thread, assignment, request),
      };
      this.waitingCount++;
      this.threads[thread].limiter.acquire(request);
    }
  }

  kill(): void {
    this.isAlive = false;
    for (const call of this.running) this.context.monitor.recordEnd(call);
    this.running.clear();
  }

  private startSubtask(thread: number, assignment: Assignment, request: PermitRequest): void {
    const { monitor, scenario } = this.context;
    const { id, epoch, attempt, input } = assignment;
    const { key, durationMs, failureCount, fault, children } = input.record as SubtaskSpec;
    const call = { id, key, worker: this.id };
    this.context.onStart(assignment);
    monitor.recordStart(call, this.clock.getTimeMs());
    this.running.add(call);
    this.waitingCount--;
    this.threads[thread].startedCount++;
    this.getPendingOutcomes(thread);
    this.clock.setTimer(fault === 'unresponsive' ? scenario.policy.timeoutMs : durationMs, () => {
      if (fault) return this.context.onFault(fault, id);
      const retryInMs = attempt > scenario.policy.retries ? undefined : scenario.policy.retryDelayMs;
      monitor.recordEnd(call);
      this.running.delete(call);
      this.getPendingOutcomes(thread).push(
        attempt > failureCount
          ? { id, epoch, children: children.map(createSubtaskInput) }
          : { id, epoch, failure: { error: ERROR, retryInMs } },
      );
      this.threads[thread].limiter.release(request);
    });
  }

  private getPendingOutcomes(thread: number): SubtaskOutcome[] {
    const threadState = this.threads[thread];
    if (threadState.outcomes) return threadState.outcomes;
    const outcomes: SubtaskOutcome[] = [];
    threadState.outcomes = outcomes;
    this.clock.setTimer(0, () => {
      threadState.outcomes = undefined;
      this.context.sendReport(thread, { outcomes, startedCount: threadState.startedCount });
    });
    return outcomes;
  }
}
