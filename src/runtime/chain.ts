/**
 * Moves batches and signals through a chain of operators, one step at a time, always from the last operator that has
 * output. At most one batch is therefore pending between two operators, and signals stay in order with records.
 */
import { isInternalError } from '../base/errors/errors.ts';
import { type Batch, type Element, END, type Operator, type PullResult, type Signal } from '../plan/operator.ts';

export type StepResult =
  /** The output of the last operator. */
  | Element
  /** The operator at this index needs its side input. */
  | number
  | 'progressed'
  | 'input'
  | 'busy'
  | 'blocked';

export class Chain {
  /** Operators below this index are closed. Once it is above zero, the chain accepts no more input. */
  firstOpenIndex = 0;
  /** For each operator, the signal that it has received, to be forwarded once the operator is drained. */
  private readonly pendingSignals: (Signal | undefined)[];

  constructor(
    private readonly operators: readonly Operator[],
    /** Called when an operator is drained at a barrier or at the end of its input. */
    private readonly onSnapshotPoint: (operatorIndex: number) => void = () => {},
  ) {
    this.pendingSignals = operators.map(() => undefined);
  }

  runStep(): StepResult {
    for (let index = this.operators.length - 1; index >= this.firstOpenIndex; index--) {
      let result: PullResult<unknown>;
      try {
        result = this.operators[index].pull();
      } catch (error) {
        return this.propagateError(index, error);
      }
      if (Array.isArray(result)) return this.pushElement({ kind: 'batch', records: result }, index + 1);
      if (typeof result === 'object') return this.pushElement(result, index + 1);
      if (result === 'side') return index;
      if (result === 'busy' || result === 'blocked') return result;
      const signal = result === 'done' ? END : this.pendingSignals[index];
      if (!signal) continue;
      this.pendingSignals[index] = undefined;
      if (signal.kind === 'barrier') this.onSnapshotPoint(index);
      if (signal.kind === 'watermark' && signal.time === Infinity) {
        this.onSnapshotPoint(index);
        this.closeOperators(index + 1);
      }
      return this.pushElement(signal, index + 1);
    }
    return this.firstOpenIndex === 0 ? 'input' : 'busy';
  }

  /** Pushes `element` to the operator at `index`. The caller uses it after `runStep` returns `'input'`. */
  pushElement(element: Element, index = 0): StepResult {
    const operator = this.operators[index];
    if (!operator) return element;
    try {
      if (element.kind === 'batch') {
        if (element.columns && operator.pushColumns) operator.pushColumns(element.columns, element.page);
        else if (element.records.length > 0) operator.push(element.records, element.page);
        return 'progressed';
      }
      if (element.kind === 'error') {
        this.closeOperators(operator.handleError ? index : index + 1);
        if (!operator.handleError) return this.pushElement(element, index + 1);
        operator.handleError(element.error);
        return 'progressed';
      }
      if (element.kind === 'segment') operator.startSegment?.(element.index);
      else if (element.kind === 'barrier') operator.flush?.();
      else operator.advanceWatermark?.(element.time);
      if (element.kind === 'watermark' && element.time < Infinity && operator.defersWatermarks) return 'progressed';
      if (element.kind !== 'segment' || !operator.ownsOrder) this.pendingSignals[index] = element;
      return 'progressed';
    } catch (error) {
      return this.propagateError(index, error);
    }
  }

  /** Pushes a side input `element` to the operator whose `index` was returned by `runStep`. */
  pushSideElement(element: Element, index: number): StepResult {
    if (element.kind === 'error') return this.propagateError(index, element.error);
    const isEnd = element.kind === 'watermark' && element.time === Infinity;
    try {
      if (isEnd || element.kind === 'batch')
        this.operators[index].pushSideInput?.(isEnd ? undefined : (element as Batch));
      return 'progressed';
    } catch (error) {
      return this.propagateError(index, error);
    }
  }

  close(): void {
    this.closeOperators(this.operators.length);
  }

  private propagateError(index: number, error: unknown): StepResult {
    if (isInternalError(error)) throw error;
    this.closeOperators(index + 1);
    return this.pushElement({ kind: 'error', error }, index + 1);
  }

  private closeOperators(endIndex: number): void {
    while (this.firstOpenIndex < endIndex) this.operators[this.firstOpenIndex++].close?.();
  }
}
