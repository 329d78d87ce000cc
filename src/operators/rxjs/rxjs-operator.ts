/**
 * Runs RxJS operators that have no Millrace implementation. They receive the task's input as an Observable, which emits
 * in time slices and only while their output is being consumed. The task ends only when their output terminates.
 */
import {
  filter,
  map,
  Observable,
  type ObservableInput,
  type Subscriber,
  type Subscription,
  tap,
  from as toObservable,
} from 'rxjs';
import { BATCH_RECORDS } from '../../base/adaptive-batch-sizer.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import { createHeapGuard, getOldGenerationLimitBytes } from '../../base/heap-guard.ts';
import { formatBytes, formatCount } from '../../base/settings/units.ts';
import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import type { Operator, OperatorContext, PullResult } from '../../plan/operator.ts';
import { assertNotPromise, getSteps, type Step } from '../steps/steps.ts';
import { onSwallowedOverflow } from './swallowed-overflow.ts';

export interface RxjsOperatorSpec {
  apply(input: Observable<unknown>): ObservableInput<unknown>;
  /** Returns the operator's name and source location. Reads a file, so use it only for messages. */
  getDescription(): string;
  /** Returns the equivalent Millrace operator, if one exists. */
  getAlternative(): string | undefined;
  /** Reads the input again from the start. Defined only if the input is replayable. */
  replayInput?(): AsyncIterable<unknown>;
}

const SLICE_MS = 4;
type Termination = { error: unknown } | 'complete';

export class RxjsOperator implements Operator {
  private readonly subscribers = new Set<Subscriber<unknown>>();
  private readonly isHeapFull = createHeapGuard();
  private subscription: Subscription | undefined;
  private removeOverflowListener: (() => void) | undefined;
  private input: unknown[] = [];
  private inputIndex = 0;
  private consumedCount = 0;
  private inputTermination: Termination | undefined;
  private hasStarted = false;
  private output: unknown[] = [];
  private termination: Termination | undefined;
  private drainWaiters: (() => void)[] = [];

  constructor(
    private readonly spec: RxjsOperatorSpec,
    private readonly context: OperatorContext,
  ) {}

  push(records: unknown[]): void {
    this.input = records;
    this.inputIndex = 0;
  }

  advanceWatermark(time: number): void {
    if (time === Infinity) this.inputTermination = 'complete';
  }

  handleError(error: unknown): void {
    this.inputTermination = { error };
  }

  pull(): PullResult<unknown> {
    this.subscription ??= this.subscribe();
    if (this.output.length === 0 && !this.termination && this.subscribers.size > 0) this.emitInputSlice();
    if (this.output.length > 0) {
      for (const resume of this.drainWaiters.splice(0)) resume();
      return this.output.splice(0);
    }
    if (this.termination === 'complete') return 'done';
    if (this.termination) throw this.termination.error;
    if (this.subscribers.size === 0) return 'busy';
    // An empty batch returns control to the task loop between slices.
    return this.inputIndex < this.input.length || this.inputTermination ? [] : 'ready';
  }

  close(): void {
    this.removeOverflowListener?.();
    this.subscription?.unsubscribe();
    for (const resume of this.drainWaiters.splice(0)) resume();
  }

  private subscribe(): Subscription {
    this.removeOverflowListener = onSwallowedOverflow(() => this.onOverflow());
    const input = new Observable((subscriber) => {
      if (this.hasStarted) {
        this.replayToSubscriber(subscriber).catch((error) => subscriber.error(error));
        return undefined;
      }
      this.subscribers.add(subscriber);
      this.context.wake();
      return () => this.subscribers.delete(subscriber);
    });
    const results = new Observable((outputSubscriber) => {
      // Assigned before the operator runs, so that an unbounded synchronous emission can be unsubscribed.
      this.subscription = outputSubscriber;
      return toObservable(this.spec.apply(input)).subscribe(outputSubscriber);
    });
    return results.subscribe({
      next: (record) => {
        const outputLength = this.output.push(record);
        if (outputLength === 1) this.context.wake();
        else if (outputLength % BATCH_RECORDS === 0) this.checkHeap();
      },
      error: (error) => this.end({ error }),
      complete: () => this.end('complete'),
    });
  }

  private emitInputSlice(): void {
    const { input, inputTermination, output } = this;
    const subscribers = [...this.subscribers];
    const deadlineMs = performance.now() + SLICE_MS;
    this.hasStarted ||= this.inputIndex < input.length || inputTermination !== undefined;
    if (this.inputIndex === input.length) {
      if (inputTermination === 'complete') for (const subscriber of subscribers) subscriber.complete();
      else if (inputTermination) for (const subscriber of subscribers) subscriber.error(inputTermination.error);
      return;
    }
    const from = this.inputIndex;
    while (this.inputIndex < input.length && output.length < BATCH_RECORDS && this.subscribers.size > 0) {
      const record = input[this.inputIndex++];
      for (const subscriber of subscribers) subscriber.next(record);
      // Check the deadline after 1, 2, 4, … records.
      const emittedCount = this.inputIndex - from;
      if ((emittedCount & (emittedCount - 1)) === 0 && performance.now() > deadlineMs) break;
    }
    this.consumedCount += this.inputIndex - from;
    this.checkHeap();
  }

  /** Replays the input from the start for a resubscription, such as one by `retry` or `repeat`. */
  private async replayToSubscriber(subscriber: Subscriber<unknown>): Promise<void> {
    if (!this.spec.replayInput) {
      const message = `${this.spec.getDescription()} resubscribed to input that is not replayable.`;
      const hint =
        'Read the input from a file or an array, or retry the single call that may fail instead of the whole stream.';
      return this.abort(new MillraceError('FOREIGN_OPERATOR', message, { hint }));
    }
    for await (const record of this.spec.replayInput()) {
      subscriber.next(record);
      if (this.output.length >= BATCH_RECORDS && !subscriber.closed)
        await new Promise<void>((resume) => this.drainWaiters.push(resume));
      if (subscriber.closed) return;
    }
    subscriber.complete();
  }

  private checkHeap(): void {
    if (!this.isHeapFull()) return;
    const message = `${this.spec.getDescription()} retains too many records: heap usage is near the limit of ${formatBytes(getOldGenerationLimitBytes())} after ${formatCount(this.consumedCount)} input records.`;
    const alternative = this.spec.getAlternative() ?? "one of Millrace's operators";
    this.abort(
      new MillraceError('FOREIGN_OPERATOR', message, {
        hint: `Use ${alternative}, which runs in bounded memory, or increase worker.memory.`,
      }),
    );
  }

  private onOverflow(): void {
    this.abort(
      new MillraceError('FOREIGN_OPERATOR', `RxJS overflowed its stack in ${this.spec.getDescription()}.`, {
        hint: "Use Millrace's concatMap or mergeMap, which process queued records without recursion.",
      }),
    );
  }

  private abort(error: MillraceError): void {
    this.output.length = 0;
    this.end({ error });
    this.subscription?.unsubscribe();
  }

  private end(termination: Termination): void {
    this.termination ??= termination;
    this.removeOverflowListener?.();
    this.context.wake();
  }
}

const getRxjsSpec = (node: OperatorNode) => (node.traits as { rxjsSpec?: RxjsOperatorSpec } | undefined)?.rxjsSpec;

function toRxjsOperator({ kind, apply }: Step) {
  const applyStep = (record: unknown) =>
    kind === 'map' ? apply(record as never) : assertNotPromise(apply(record as never), kind);
  return kind === 'map'
    ? map(applyStep)
    : kind === 'tap'
      ? tap(applyStep)
      : filter((record) => Boolean(applyStep(record)));
}

/** If `isPerTask` is true, every task runs the operator on its own partition. */
export function createRxjsNode(input: PlanNode, spec: RxjsOperatorSpec, isPerTask = false): OperatorNode {
  const createOperator = (context: OperatorContext) => new RxjsOperator(spec, context);
  const getCheckpointBlocker = () => ({
    subject: isPerTask ? 'perPartition' : spec.getDescription(),
    hint: `Use ${spec.getAlternative() ?? "Millrace's own operators, such as scanBy for state"}.`,
  });
  const common = { kind: 'operator', input, createOperator, getCheckpointBlocker, mayEnd: true } as const;
  if (isPerTask) return { ...common, name: 'perPartition', order: 'unspecified' };
  const appendOperator = (apply: RxjsOperatorSpec['apply'], next?: RxjsOperatorSpec) =>
    createRxjsNode(input, {
      ...spec,
      apply: (source) => apply(toObservable(spec.apply(source))),
      getDescription: () => (next ? `${spec.getDescription()} with ${next.getDescription()}` : spec.getDescription()),
      getAlternative: () => spec.getAlternative() ?? next?.getAlternative(),
    });
  return {
    ...common,
    name: 'rxjs',
    order: 'preserved',
    exchange: { route: 'gather', needsOrder: true },
    traits: { rxjsSpec: spec },
    getAdvice() {
      const alternative = spec.getAlternative();
      return `${spec.getDescription()} runs as a single task. Its parallel form is ${alternative ?? 'perPartition or perKey'}.`;
    },
    // Fused operators share the subscription, so they process each record as it is emitted. This is required after a
    // `scan` that mutates and re-emits the same object.
    fuseOperator(next) {
      const nextSpec = getRxjsSpec(next);
      const [step] = getSteps(next) ?? [];
      if (nextSpec) return appendOperator(nextSpec.apply, nextSpec);
      return step && step.kind !== 'flatMap' ? appendOperator(toRxjsOperator(step)) : undefined;
    },
  };
}
