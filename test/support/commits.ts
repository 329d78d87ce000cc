import { type OperatorFunction, range } from 'rxjs';
import { expect } from 'vitest';
import { Flow, NODE } from '../../dsl/flow.ts';
import type { OperatorNode, Sink } from '../../src/plan/node.ts';

const getNode = (flow: unknown) => (flow as Flow<never>)[NODE] as OperatorNode;
const cloneJson = <T>(value: T): T => JSON.parse(JSON.stringify(value));

export interface PreparedSink {
  commit(): Promise<void>;
  abort(): Promise<void>;
}

/** Returns a flow that delegates its commit to `onCommit`. Each call simulates a new process: new sink, cloned data. */
export function interceptCommit(
  onCommit: (sink: PreparedSink) => Promise<void>,
  input: Flow<unknown>,
  createSinkOperator: () => OperatorFunction<unknown, never>,
): Flow<never> {
  const node = getNode(input.pipe(createSinkOperator()));
  const createSink = () => getNode(range(0).pipe(createSinkOperator())).sink as Sink;
  const commit = (writeHandle: unknown, committable: unknown) =>
    onCommit({
      commit: async () => createSink().commit(cloneJson(writeHandle), cloneJson(committable)),
      abort: async () => createSink().abort?.(cloneJson(writeHandle), []),
    });
  return new Flow({ ...node, sink: { ...(node.sink as Sink), commit } });
}

/** Simulates a crash: after a given number of steps, every `countStep` call throws. */
export class CrashInjector {
  private remainingSteps = Infinity;

  readonly countStep = (): void => {
    if (this.remainingSteps-- <= 0) throw new Error('crashed');
  };

  /** Runs `operation` with a crash after `stepCount` steps. Returns whether the crash occurred. */
  async runUntilCrash(operation: () => Promise<void>, stepCount: number): Promise<boolean> {
    this.remainingSteps = stepCount;
    try {
      await operation();
      return false;
    } catch (error) {
      expect((error as Error).message).toContain('crashed');
      return true;
    } finally {
      this.remainingSteps = Infinity;
    }
  }
}
