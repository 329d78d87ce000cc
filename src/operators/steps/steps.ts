/** `map`, `filter`, `tap` and `flatMap`, fused into one generated loop. Records before an error are still emitted. */

import { AdaptiveBatchSizer, BATCH_RECORDS } from '../../base/adaptive-batch-sizer.ts';
import { evaluateCode } from '../../base/codegen.ts';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { type Fields, mergeFields } from '../../base/fields.ts';
import { getAccessedFields } from '../../plan/field-analysis.ts';
import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import type { Operator, PullResult } from '../../plan/operator.ts';

export interface Step {
  kind: 'map' | 'filter' | 'tap' | 'flatMap';
  apply(record: never): unknown;
  /** Marks an internal step, which `explain` omits. */
  isHidden?: boolean;
}

export const getSteps = (node: OperatorNode): Step[] | undefined =>
  (node.traits as { steps?: Step[] } | undefined)?.steps;

interface LoopState {
  input: unknown[];
  inputIndex: number;
  /** The remaining items of a `flatMap` result that is not an array or is longer than `BATCH_RECORDS`. */
  pendingItems: Iterator<unknown> | undefined;
  failure: { error: unknown } | undefined;
}

type FusedLoop = (state: LoopState, limit: number) => unknown[];

export const isIterable = (items: unknown): items is Iterable<unknown> =>
  typeof (items as Iterable<unknown> | undefined)?.[Symbol.iterator] === 'function';

function getIterator(items: unknown): Iterator<unknown> {
  if (isIterable(items)) return items[Symbol.iterator]();
  throw new MillraceError('BAD_VALUE', `flatMap's function returned ${inspectValue(items)}, expected an iterable.`, {
    hint: 'Return an array or another iterable. For a promise or an Observable, use mergeMap.',
  });
}

/** A run does not await such a promise, so its work and error would be lost. In a filter, it would always be truthy. */
export function assertNotPromise<T>(result: T, kind: string): T {
  if (typeof result !== 'object' || !(result instanceof Promise)) return result;
  result.catch(() => {});
  throw new MillraceError('BAD_VALUE', `${kind}'s function returned a promise, and ${kind} does not await.`, {
    hint: 'Use mergeMap or concatMap for async work.',
  });
}

/** `steps` must contain at most one `flatMap`. */
function compileSteps(steps: Step[], isShared: boolean): FusedLoop {
  const statements = steps.map(({ kind }, i) => {
    const call = isShared ? `f${i}(record)` : `assertNotPromise(f${i}(record), '${kind}')`;
    if (kind === 'filter') return `if (!${call}) continue;`;
    return kind === 'tap' ? `${call};` : `record = f${i}(record);`;
  });
  const flatMapEnd = steps.findIndex(({ kind }) => kind === 'flatMap') + 1;
  const tailCode = `${statements.slice(flatMapEnd).join(' ')} output[count++] = record;`;
  const expandCode = `${statements.slice(0, flatMapEnd).join(' ')}
    const items = record;
    if (!Array.isArray(items) || items.length > ${BATCH_RECORDS}) { state.pendingItems = getIterator(items); break; }
    for (let i = 0; i < items.length; i++) { let record = items[i]; ${tailCode} }`;
  const resumeCode = `for (let taken = 0; state.pendingItems !== undefined && taken < limit; taken++) {
      const next = state.pendingItems.next();
      if (next.done) { state.pendingItems = undefined; break; }
      let record = next.value; ${tailCode}
    }`;
  return evaluateCode<FusedLoop>(
    { getIterator, assertNotPromise, ...Object.fromEntries(steps.map(({ apply }, i) => [`f${i}`, apply])) },
    `return function runSteps(state, limit) {
      const { input } = state;
      let { inputIndex } = state;
      const end = Math.min(input.length, inputIndex + limit);
      const output = new Array(${flatMapEnd ? 'limit' : 'end - inputIndex'});
      let count = 0;
      try {
        ${flatMapEnd ? `while (count < limit) { ${resumeCode} if (state.pendingItems !== undefined || inputIndex >= end) break;` : ''}
        while (inputIndex < end ${flatMapEnd ? '&& count < limit' : ''}) { let record = input[inputIndex++]; ${flatMapEnd ? expandCode : tailCode} }
        ${flatMapEnd ? '}' : ''}
      } catch (error) {
        state.failure = { error };
      }
      state.inputIndex = inputIndex;
      output.length = count;
      return output;
    }`,
    isShared,
  );
}

class StepsOperator implements Operator, LoopState {
  input: unknown[] = [];
  inputIndex = 0;
  pendingItems: Iterator<unknown> | undefined = undefined;
  failure: { error: unknown } | undefined = undefined;

  /** Without a `batchSizer`, records are processed one at a time, as in RxJS. */
  constructor(
    private readonly runLoop: FusedLoop,
    private readonly batchSizer?: AdaptiveBatchSizer,
  ) {}

  push(records: unknown[]): void {
    this.input = records;
    this.inputIndex = 0;
  }

  pull(): PullResult<unknown> {
    if (this.failure) throw this.failure.error;
    if (this.inputIndex === this.input.length && !this.pendingItems) return 'ready';
    if (!this.batchSizer) return this.runLoop(this, 1);
    const startedMs = performance.now();
    const output = this.runLoop(this, this.batchSizer.size);
    this.batchSizer.adjustSize(output, startedMs);
    return output;
  }

  close(): void {
    this.pendingItems?.return?.();
  }
}

const getInputFields = (requiredFields: Fields, { kind, apply }: Step): Fields =>
  mergeFields(getAccessedFields(apply), kind === 'filter' || kind === 'tap' ? requiredFields : undefined);

export function createStepsNode(input: PlanNode, steps: Step[]): OperatorNode {
  return {
    kind: 'operator',
    name: steps.flatMap(({ kind, isHidden }) => (isHidden ? [] : [kind])).join(' → '),
    input,
    order: 'preserved',
    traits: { steps },
    getRequiredInputFields: (requiredFields) => steps.reduceRight(getInputFields, requiredFields),
    createOperator: ({ isPlain }) =>
      new StepsOperator(compileSteps(steps, isPlain), isPlain ? undefined : new AdaptiveBatchSizer()),
    fuseOperator(next) {
      const nextSteps = getSteps(next);
      const fusedSteps = nextSteps && [...steps, ...nextSteps];
      return fusedSteps && fusedSteps.filter(({ kind }) => kind === 'flatMap').length <= 1
        ? createStepsNode(input, fusedSteps)
        : undefined;
    },
  };
}
