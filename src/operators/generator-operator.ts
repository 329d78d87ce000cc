import type { Operator, PullResult } from '../plan/operator.ts';

/** Base class for operators whose output is a generator, which advances only when `pull` is called. */
export abstract class GeneratorOperator<I, O> implements Operator<I, O> {
  private output: Iterator<PullResult<O>> | undefined;

  abstract push(records: I[]): void;

  pull(): PullResult<O> {
    const next = this.output?.next();
    if (next && !next.done) return next.value;
    this.output = undefined;
    return 'ready';
  }

  /** Sets the output. The task loop calls an operator only when it is drained, so no earlier output is overwritten. */
  protected emit(output: Iterable<PullResult<O>>): void {
    this.output = output[Symbol.iterator]();
  }
}
