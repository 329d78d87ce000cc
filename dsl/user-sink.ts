import type { OperatorFunction } from 'rxjs';
import { MillraceError } from '../src/base/errors/errors.ts';
import { type CallerInfo, createUserSinkNode, type UserSink } from '../src/connectors/user/sink.ts';
import { Context } from '../src/operators/calls/call.ts';
import { checkArgument, checkFunction, checkOptions } from './checks.ts';
import { Flow, NODE } from './flow.ts';
import { from } from './sources.ts';

export interface SinkContext extends Context {
  /** Uniquely identifies this writer's output. A retried `commit` receives the same key. */
  readonly idempotencyKey: string;
}

interface WriterCallbacks<T, Writer, Prepared> {
  open(ctx: SinkContext): Writer | PromiseLike<Writer>;
  /** Calls are sequential: the result is awaited before the next call. */
  write(writer: Writer, records: T[], ctx: SinkContext): unknown;
  /** Called after the last `write` to do all fallible work. May return serializable data that replaces `writer`. */
  prepare?(writer: Writer, ctx: SinkContext): Prepared | PromiseLike<Prepared>;
}

// biome-ignore lint/suspicious/noConfusingVoidType: `void` is the inferred type of a function with no return value
type Staged<Writer, Prepared> = [Prepared] extends [void] ? Writer : Prepared;

export interface SinkDefinition<T, Writer, Prepared, IsParallel extends boolean>
  extends WriterCallbacks<T, Writer, Prepared> {
  /** Opens one writer per task, instead of a single writer that receives the entire stream in order. */
  parallel?: IsParallel;
  /** Called after every sink of the run is prepared. Retried if its worker crashes. */
  commit?(staged: IsParallel extends true ? Prepared[] : Staged<Writer, Prepared>, ctx: SinkContext): unknown;
  /** Called for each writer that will not commit, with the result of `prepare` or else the writer. */
  abort?(staged: Writer | Staged<Writer, Prepared>, ctx: SinkContext): unknown;
}

function createSinkContext({ attempt, epoch, worker, idempotencyKey }: CallerInfo) {
  const ctx: SinkContext = Object.assign(new Context(attempt, epoch, worker), { idempotencyKey });
  return { ctx, abort: () => Context.abort(ctx) };
}

/** Creates a user-defined sink that takes part in the run's two-phase commit. */
export function sink<T, Writer, Prepared = void, IsParallel extends boolean = false>(
  definition: SinkDefinition<T, Writer, Prepared, IsParallel>,
): OperatorFunction<T, never> {
  checkOptions(definition, ['open', 'write', 'prepare', 'commit', 'abort', 'parallel'], 'sink');
  for (const methodName of ['open', 'write'] as const)
    checkFunction(definition[methodName], `The ${methodName} of sink`);
  for (const methodName of ['prepare', 'commit', 'abort'] as const)
    if (definition[methodName] !== undefined) checkFunction(definition[methodName], `The ${methodName} of sink`);
  const { parallel = false, prepare, commit } = definition;
  checkArgument(typeof parallel === 'boolean', "sink's parallel", parallel, 'true or false');
  if (parallel && commit && !prepare) {
    throw new MillraceError('BAD_JOB', 'A sink with parallel: true and commit requires prepare, which is undefined.', {
      hint: 'The writers run on different threads. Define prepare to return the serializable data that commit needs from each writer.',
    });
  }
  return (source) =>
    new Flow(createUserSinkNode(from(source)[NODE], definition as UserSink<SinkContext>, createSinkContext));
}
