/** Runs the subtasks that are assigned to one thread, and reports them in batches. */
import { createDeferred, type Deferred } from '../../base/async/deferred.ts';
import { inspectValue, MillraceError, packError } from '../../base/errors/errors.ts';
import { estimateBytes } from '../../base/memory.ts';
import { KB } from '../../base/settings/units.ts';
import { PageEncoder } from '../../page/page-encoder.ts';
import { assertPortable } from '../../page/portable.ts';
import {
  type Assignment,
  createStoppedError,
  type RunnerContext,
  type SubtaskInput,
  type SubtaskOutcome,
  type SubtaskRunner,
  type SubtaskUpdate,
} from '../../plan/subtask.ts';
import { Call, type CallSpec, Context } from './call.ts';

export interface SubtaskSpec extends CallSpec {
  apply(record: never, context: SubtaskContext<never>): unknown;
  createInput(record: unknown): SubtaskInput;
}

interface CallServices {
  getIdempotencyKey(): string;
  spawn(record: unknown): void;
  log(line: string): void;
}

/** The maximum length of one attempt's log, in characters. */
const MAX_LOG_LENGTH = 256 * KB;

export class SubtaskContext<T> extends Context {
  #call!: CallServices;

  constructor({ attempt, epoch }: Assignment, worker: number) {
    super(attempt, epoch, worker);
  }

  static attachServices(context: SubtaskContext<never>, services: CallServices): void {
    context.#call = services;
  }

  /** The same for every attempt at this subtask, and after a resume. */
  get idempotencyKey(): string {
    return this.#call.getIdempotencyKey();
  }

  /** Adds a subtask, which runs only if this one succeeds. */
  get spawn(): (record: T) => void {
    return (record) => this.#call.spawn(record);
  }

  protected override write(line: string): void {
    super.write(line);
    this.#call.log(line);
  }
}

/** Throws if the journal cannot store `value`. Checked early so that the error can identify the subtask. */
export function assertStorable(value: unknown, maxBytes: number): void {
  if (typeof value === 'number' || value === undefined) return;
  assertPortable(value);
  if (estimateBytes(value) > maxBytes / 4) new PageEncoder(maxBytes).encode([value]);
}

class SubtaskCall extends Call<SubtaskContext<never>> {
  private children: SubtaskInput[] | undefined = undefined;
  private logLength = 0;
  private isStopped = false;
  private isReported = false;

  constructor(
    private readonly runner: ThreadSubtaskRunner,
    assignment: Assignment,
  ) {
    const { host } = runner.context;
    super(runner.spec, host, assignment.id, assignment.input.record, new SubtaskContext(assignment, host.worker));
    SubtaskContext.attachServices(this.context, this);
  }

  getIdempotencyKey(): string {
    return `${this.runner.context.keyPrefix}-${this.id}`;
  }

  stop(): void {
    if (this.isStopped) return;
    this.isStopped = true;
    this.interruption = { error: createStoppedError() };
    if (this.hasStarted) this.startAbortTimeout();
    if (this.cancel()) this.onFailure(this.interruption.error, undefined);
  }

  protected invokeCallback(): void {
    this.runner.onStart(this);
    Promise.resolve(this.runner.spec.apply(this.record as never, this.context)).then(
      (value) => this.markSucceeded(value),
      (error) => this.markFailed(error),
    );
  }

  protected onSuccess(value: unknown): void {
    try {
      assertStorable(value, this.runner.context.maxRecordBytes);
    } catch (error) {
      this.onFailure(error, undefined);
      return;
    }
    const outcome: SubtaskOutcome = { id: this.id, epoch: this.context.epoch, value };
    this.reportOutcome(this.children ? { ...outcome, children: this.children } : outcome);
  }

  protected onFailure(error: unknown, retryInMs: number | undefined): void {
    const failure = { error: packError(error), retryInMs: this.isStopped ? undefined : retryInMs };
    this.reportOutcome({ id: this.id, epoch: this.context.epoch, failure });
  }

  log(line: string): void {
    const remainingLength = MAX_LOG_LENGTH - this.logLength;
    if (this.isReported || remainingLength < 0) return;
    this.logLength += line.length + 1;
    this.runner.onLog(
      this.id,
      line.length < remainingLength
        ? `${line}\n`
        : `${line.slice(0, remainingLength)}\n[Truncated at ${MAX_LOG_LENGTH} characters. The run's log has the full output.]\n`,
    );
  }

  private reportOutcome(outcome: SubtaskOutcome): void {
    this.isReported = true;
    this.runner.onEnd(this, outcome);
  }

  spawn(record: unknown): void {
    if (this.isReported) {
      throw new MillraceError(
        'BAD_VALUE',
        `ctx.spawn(${inspectValue(record)}) was called after the subtask for ${inspectValue(this.record)} had ended.`,
        { hint: 'Await every promise that calls ctx.spawn before the subtask returns.' },
      );
    }
    assertStorable(record, this.runner.context.maxRecordBytes);
    this.children ??= [];
    // Clone the record, because the parent subtask may mutate it later.
    this.children.push(this.runner.spec.createInput(typeof record === 'object' ? structuredClone(record) : record));
  }
}

/** After this delay, a report is sent synchronously, because the next call may block or crash the thread. */
const MAX_REPORT_DELAY_MS = 2;

export class ThreadSubtaskRunner implements SubtaskRunner {
  private readonly calls = new Set<SubtaskCall>();
  private outcomes: SubtaskOutcome[] = [];
  private startedCount = 0;
  /** The ids of the calls that have started since the last report, and have not ended. */
  private readonly unreportedStartIds: number[] = [];
  private logEntries: SubtaskUpdate[] = [];
  private reportedAtMs = 0;
  private pendingReport: NodeJS.Immediate | undefined;
  private stopCompletion: Deferred<void> | undefined;

  constructor(
    readonly spec: SubtaskSpec,
    readonly context: RunnerContext,
  ) {}

  assignSubtasks(assignments: Assignment[]): void {
    for (const assignment of this.stopCompletion ? [] : assignments) {
      const call = new SubtaskCall(this, assignment);
      this.calls.add(call);
      call.requestPermit();
    }
  }

  stopSubtask(id: number): void {
    for (const call of this.calls) if (call.id === id) call.stop();
  }

  dropQueuedSubtasks(): void {
    for (const call of [...this.calls].reverse()) if (!call.hasStarted && call.cancel()) this.calls.delete(call);
  }

  stop(): Promise<void> {
    this.stopCompletion ??= createDeferred();
    for (const call of [...this.calls].reverse()) if (call.cancel()) this.calls.delete(call);
    this.sendReport();
    return this.stopCompletion.promise;
  }

  onLog(id: number, log: string): void {
    this.logEntries.push({ id, log });
    this.pendingReport ??= setImmediate(this.sendReport);
  }

  onStart(call: SubtaskCall): void {
    this.unreportedStartIds.push(call.id);
    this.startedCount++;
    this.pendingReport ??= setImmediate(this.sendReport);
  }

  onEnd(call: SubtaskCall, outcome: SubtaskOutcome): void {
    this.calls.delete(call);
    if (!call.hasStarted) this.startedCount++;
    const index = this.unreportedStartIds.indexOf(call.id);
    if (index >= 0) {
      this.unreportedStartIds[index] = this.unreportedStartIds[this.unreportedStartIds.length - 1];
      this.unreportedStartIds.pop();
    }
    // Do not report failures that occur while the runner is stopping.
    if (!this.stopCompletion || !outcome.failure) this.outcomes.push(outcome);
    if (performance.now() - this.reportedAtMs > MAX_REPORT_DELAY_MS) this.sendReport();
    else this.pendingReport ??= setImmediate(this.sendReport);
  }

  private readonly sendReport = (): void => {
    clearImmediate(this.pendingReport);
    this.pendingReport = undefined;
    const { logEntries } = this;
    for (const id of this.unreportedStartIds.splice(0)) logEntries.push({ id, log: '' });
    this.context.sendReport({
      outcomes: this.outcomes,
      startedCount: this.startedCount,
      updates: logEntries.length > 0 ? logEntries : undefined,
    });
    this.logEntries = [];
    this.outcomes = [];
    this.reportedAtMs = performance.now();
    if (this.calls.size === 0) this.stopCompletion?.resolve();
  };
}
