/** An Observable that carries its plan node. Subscribing or iterating runs the plan in the calling thread. */
/// <reference types="node" preserve="true" />
import { isObservable, Observable, type OperatorFunction } from 'rxjs';
import { createRxjsNode } from '../src/operators/rxjs/rxjs-operator.ts';
import { collectNodes, type PlanNode } from '../src/plan/node.ts';
import { createOperatorNameResolver } from './operator-name.ts';
import { getParallelAlternative } from './parallel-alternatives.ts';
import { createRecordIterator, runInThread } from './run-in-thread.ts';

/** A registered symbol, so that flows are recognised between two copies of the package. */
export const NODE: unique symbol = Symbol.for('millrace.node');

export const isFlow = <T>(value: Observable<T> | unknown): value is Flow<T> => isObservable(value) && NODE in value;

export class Flow<T> extends Observable<T> implements AsyncIterable<T> {
  readonly [NODE]: PlanNode;
  declare pipe: Pipe<T>;

  constructor(node: PlanNode) {
    super((subscriber) => {
      const abortController = new AbortController();
      const emitRecords = async () => {
        for await (const { content } of runInThread([node], { signal: abortController.signal }).chunks) {
          for (let i = 0; i < content.length && !subscriber.closed; i++) subscriber.next(content[i] as T);
        }
      };
      emitRecords().then(
        () => subscriber.complete(),
        (error) => subscriber.error(error),
      );
      return () => abortController.abort();
    });
    this[NODE] = node;
  }

  [Symbol.asyncIterator](): AsyncIterableIterator<T> {
    return createRecordIterator((signal) => runInThread([this[NODE]], { signal }));
  }
}

function createRxjsFlow(
  input: Flow<unknown>,
  apply: OperatorFunction<unknown, unknown>,
  getOperatorName: ReturnType<typeof createOperatorNameResolver>,
): Flow<unknown> {
  const isReplayable = collectNodes([input[NODE]]).every((node) =>
    node.kind === 'source' ? node.source.isReplayable : !('sink' in node || 'createRunner' in node),
  );
  return new Flow(
    createRxjsNode(input[NODE], {
      apply,
      getDescription: () => getOperatorName().description,
      getAlternative: () => getParallelAlternative(getOperatorName().identifier),
      replayInput: isReplayable ? () => input : undefined,
    }),
  );
}

/** An operator that returns a plain Observable is wrapped in an RxJS plan node and applied again in its task. */
function pipe(this: Flow<unknown>, ...operators: OperatorFunction<unknown, unknown>[]): unknown {
  const callSite = new Error();
  let result: Observable<unknown> = this;
  for (const [index, operator] of operators.entries()) {
    const input = result;
    result = operator(input);
    if (isFlow(input) && isObservable(result) && !isFlow(result))
      result = createRxjsFlow(input, operator, createOperatorNameResolver(callSite, index));
  }
  return result;
}

Flow.prototype.pipe = pipe as Pipe<unknown>;

type Op<T, R> = OperatorFunction<T, R>;

/** `pipe` for up to 20 operators, where RxJS stops inferring at nine. */
// biome-ignore format: one overload per line
export interface Pipe<T> {
  <A, B, C, D, E, F, G, H, I, J, K>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>): Flow<K>;
  <A, B, C, D, E, F, G, H, I, J, K, L>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>, l: Op<K, L>): Flow<L>;
  <A, B, C, D, E, F, G, H, I, J, K, L, M>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>, l: Op<K, L>, m: Op<L, M>): Flow<M>;
  <A, B, C, D, E, F, G, H, I, J, K, L, M, N>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>, l: Op<K, L>, m: Op<L, M>, n: Op<M, N>): Flow<N>;
  <A, B, C, D, E, F, G, H, I, J, K, L, M, N, O>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>, l: Op<K, L>, m: Op<L, M>, n: Op<M, N>, o: Op<N, O>): Flow<O>;
  <A, B, C, D, E, F, G, H, I, J, K, L, M, N, O, P>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>, l: Op<K, L>, m: Op<L, M>, n: Op<M, N>, o: Op<N, O>, p: Op<O, P>): Flow<P>;
  <A, B, C, D, E, F, G, H, I, J, K, L, M, N, O, P, Q>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>, l: Op<K, L>, m: Op<L, M>, n: Op<M, N>, o: Op<N, O>, p: Op<O, P>, q: Op<P, Q>): Flow<Q>;
  <A, B, C, D, E, F, G, H, I, J, K, L, M, N, O, P, Q, R>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>, l: Op<K, L>, m: Op<L, M>, n: Op<M, N>, o: Op<N, O>, p: Op<O, P>, q: Op<P, Q>, r: Op<Q, R>): Flow<R>;
  <A, B, C, D, E, F, G, H, I, J, K, L, M, N, O, P, Q, R, S>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>, l: Op<K, L>, m: Op<L, M>, n: Op<M, N>, o: Op<N, O>, p: Op<O, P>, q: Op<P, Q>, r: Op<Q, R>, s: Op<R, S>): Flow<S>;
  <A, B, C, D, E, F, G, H, I, J, K, L, M, N, O, P, Q, R, S, U>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>, l: Op<K, L>, m: Op<L, M>, n: Op<M, N>, o: Op<N, O>, p: Op<O, P>, q: Op<P, Q>, r: Op<Q, R>, s: Op<R, S>, u: Op<S, U>): Flow<U>;
  // biome-ignore lint/suspicious/noExplicitAny: as in RxJS, the types of the rest parameters cannot be inferred
  <A, B, C, D, E, F, G, H, I, J, K, L, M, N, O, P, Q, R, S, U>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>, k: Op<J, K>, l: Op<K, L>, m: Op<L, M>, n: Op<M, N>, o: Op<N, O>, p: Op<O, P>, q: Op<P, Q>, r: Op<Q, R>, s: Op<R, S>, u: Op<S, U>, ...rest: Op<any, any>[]): Flow<unknown>;
  // These 11 overloads must be last: TypeScript matches them with RxJS's 11 overloads to infer T from a Flow<T>.
  (): Flow<T>;
  <A>(a: Op<T, A>): Flow<A>;
  <A, B>(a: Op<T, A>, b: Op<A, B>): Flow<B>;
  <A, B, C>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>): Flow<C>;
  <A, B, C, D>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>): Flow<D>;
  <A, B, C, D, E>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>): Flow<E>;
  <A, B, C, D, E, F>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>): Flow<F>;
  <A, B, C, D, E, F, G>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>): Flow<G>;
  <A, B, C, D, E, F, G, H>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>): Flow<H>;
  <A, B, C, D, E, F, G, H, I>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>): Flow<I>;
  <A, B, C, D, E, F, G, H, I, J>(a: Op<T, A>, b: Op<A, B>, c: Op<B, C>, d: Op<C, D>, e: Op<D, E>, f: Op<E, F>, g: Op<F, G>, h: Op<G, H>, i: Op<H, I>, j: Op<I, J>): Flow<J>;
}
