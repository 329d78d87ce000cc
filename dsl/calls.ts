/** The operators and sources that call a user's async function. */
import {
  defer,
  type Observable,
  type ObservableInput,
  type ObservedValueOf,
  type OperatorFunction,
  Subject,
  takeUntil,
} from 'rxjs';
import { MillraceError } from '../src/base/errors/errors.ts';
import { createIntegerType, parseValue } from '../src/base/settings/setting-types.ts';
import { formatDuration } from '../src/base/settings/units.ts';
import { createUserSource, type UserSource } from '../src/connectors/user/source.ts';
import { type AsyncMapSpec, createAsyncMapNode } from '../src/operators/calls/async-map.ts';
import { Context, encodeKeyAsText } from '../src/operators/calls/call.ts';
import type { SubtaskContext } from '../src/operators/calls/subtask-runner.ts';
import { createSubtasksNode } from '../src/operators/calls/subtasks.ts';
import type { Key } from '../src/page/key-words.ts';
import type { CallHost } from '../src/plan/limits.ts';
import type { ExchangeSpec } from '../src/plan/node.ts';
import { getDefaultSettings, runOnObservable } from '../src/runtime/observable-runner.ts';
import { createStandaloneLimiter } from '../src/scheduler/standalone-limiter.ts';
import { checkArgument, checkFunction, checkOptions } from './checks.ts';
import { Flow, isFlow, NODE } from './flow.ts';
import { createCallSpec, LIMIT_NAMES, type Limits } from './limits.ts';
import { NO_PLAN } from './operator-function.ts';
import { createSourceFlow, from } from './sources.ts';
import { preserveEventTime, toTimedNode, wrapRecord } from './timing.ts';

/** Limits apply per subscription. A call cannot be killed here, so an unresponsive call fails the stream. */
function runPlainAsyncMap<R>(spec: AsyncMapSpec, source: Observable<unknown>): Observable<R> {
  const settings = getDefaultSettings();
  const policy = spec.resolvePolicy({ settings, explicitSettingNames: [] });
  if (policy.rejectsFailures) return new Flow(createAsyncMapNode(from(source)[NODE], spec));
  return defer(() => {
    const unresponsive$ = new Subject<never>();
    const onUnresponsiveCall = (_callId: number, description: string) =>
      unresponsive$.error(
        new MillraceError(
          'TIMEOUT',
          `A call of ${spec.name} on ${description} timed out after ${formatDuration(policy.timeoutMs)}, and ignored its signal.`,
          {
            hint: 'Pass ctx.signal to the async operation.',
          },
        ),
      );
    const host: CallHost = {
      policy,
      limiter: createStandaloneLimiter(policy),
      worker: 0,
      gracePeriodMs: settings['worker.lease'] / 2,
      reportCallPhase() {},
      onUnresponsiveCall,
    };
    return runOnObservable<R>(createAsyncMapNode(NO_PLAN, spec), source, {
      run: { getCallHost: () => host, epoch: 0 },
    }).pipe(takeUntil(unresponsive$));
  });
}

function createAsyncMapOperator<T, R>(spec: AsyncMapSpec, exchange?: ExchangeSpec): OperatorFunction<T, R> {
  checkFunction(spec.apply, `The first argument of ${spec.name}`);
  return preserveEventTime(
    (source) =>
      isFlow(source) ? new Flow(createAsyncMapNode(source[NODE], spec, exchange)) : runPlainAsyncMap(spec, source),
    ({ node, ...timing }) =>
      toTimedNode(createAsyncMapNode(node, { ...spec, timing: { ...timing, wrapRecord } }, exchange)),
  );
}

/** Calls `apply` in the record's task and emits results unordered. A numeric `limits` is the global concurrency. */
export function mergeMap<T, O extends ObservableInput<unknown>>(
  apply: (record: T, ctx: Context) => O,
  limits: number | Limits<T> = {},
): OperatorFunction<T, ObservedValueOf<O>> {
  const options = typeof limits === 'number' ? { global: limits } : limits;
  checkOptions(options, LIMIT_NAMES, 'mergeMap');
  return createAsyncMapOperator({ ...createCallSpec('mergeMap', options), apply, resultMode: 'rxjs' });
}

/** Calls `apply` for one record at a time, in stream order. */
export function concatMap<T, O extends ObservableInput<unknown>>(
  apply: (record: T, ctx: Context) => O,
  limits: Limits<T> = {},
): OperatorFunction<T, ObservedValueOf<O>> {
  checkOptions(limits, LIMIT_NAMES, 'concatMap');
  const spec = { ...createCallSpec('concatMap', limits), apply, resultMode: 'rxjs', isSerial: true } as const;
  const resolvePolicy: AsyncMapSpec['resolvePolicy'] = (source) => ({ ...spec.resolvePolicy(source), global: 1 });
  return createAsyncMapOperator({ ...spec, resolvePolicy }, { route: 'gather', needsOrder: true });
}

/** Calls `apply` once on every worker for each record, and emits each result. */
export function eachWorker<T, R>(apply: (record: T, ctx: Context) => R): OperatorFunction<T, Awaited<R>> {
  return createAsyncMapOperator(
    { ...createCallSpec('eachWorker', {}), apply, resultMode: 'value' },
    { route: 'broadcast', taskCount: 'workers' },
  );
}

/** Emits the single record that triggers `once`. The planner treats the output as bounded, with unknown size. */
const TRIGGER_SOURCE = createUserSource({ splits: () => [0], read: () => ({ records: [undefined], abort() {} }) });

type Flattened<R> = R extends string
  ? R
  : R extends Observable<infer T> | Iterable<infer T> | AsyncIterable<infer T>
    ? T
    : R;

/** Calls `produce` on one worker and emits the awaited result, flattened if it is an iterable or an Observable. */
export function once<R>(produce: (ctx: Context) => R): Flow<Flattened<Awaited<R>>> {
  checkFunction(produce, 'The argument of once');
  const spec = {
    ...createCallSpec('once', {}),
    apply: (_: never, ctx: Context) => produce(ctx),
    resultMode: 'awaited',
  } as const;
  return new Flow(createAsyncMapNode(createSourceFlow('', TRIGGER_SOURCE)[NODE], spec));
}

export interface SubtaskOptions<T> extends Limits<T> {
  /** Returns the subtask's label for error messages and the rejects file. */
  label?(record: T): string;
  /** Returns a deduplication key: only the first subtask per key runs. Subtasks with a nullish key always run. */
  unique?(record: T): Key;
}

/** Returns `undefined` for a nullish `key`, so that records without a key are not deduplicated. */
const encodeUniqueKey = (key: Key) =>
  key === null || key === undefined ? undefined : encodeKeyAsText(key, "subtasks' unique");

/** Runs each record as a journalled, retryable subtask on any worker. An `undefined` result emits no record. */
export function subtasks<T, R>(
  apply: (record: T, ctx: SubtaskContext<T>) => R,
  options: SubtaskOptions<T> = {},
): OperatorFunction<T, Exclude<Awaited<R>, void>> {
  checkOptions(options, [...LIMIT_NAMES, 'label', 'unique'], 'subtasks');
  checkFunction(apply, 'The first argument of subtasks');
  const { label, unique } = options;
  for (const [name, value] of Object.entries({ label, unique }))
    if (value !== undefined) checkFunction(value, `The ${name} of subtasks`);
  const createInput = (record: unknown) => ({
    record,
    label: label && String(label(record as T)),
    unique: encodeUniqueKey(unique?.(record as T)),
  });
  const spec = { ...createCallSpec('subtasks', options), apply: apply as never, createInput };
  // The journal requires a run, so a plain Observable is converted to a Flow.
  return (input) => new Flow(createSubtasksNode(from(input)[NODE], spec));
}

export interface Shard {
  id: number;
  param: string | undefined;
  total: number;
}

/** Emits one record per shard. `list` is a shard count (ids start at 0) or a list such as `0=eu,1=us`. */
export function shards(list: number | string): Flow<Shard> {
  const entries =
    typeof list === 'number'
      ? Array.from({ length: parseValue(createIntegerType(1, 1_000_000), list, 'The count of shards') }, (_, id) => ({
          id,
          param: undefined,
        }))
      : String(list)
          .trim()
          .split(/\s*[,\n]\s*/)
          .map((entry) => {
            const [, id, param] = /^(\d{1,15})\s*=\s*(.*)$/.exec(entry) ?? [];
            checkArgument(
              id !== undefined,
              'An entry in the list of shards',
              entry,
              'an integer id, "=" and a param, as in "0=eu,1=us"',
            );
            return { id: Number(id), param };
          });
  const seenIds = new Set<number>();
  for (const { id } of entries) {
    if (seenIds.size === seenIds.add(id).size)
      throw new MillraceError('BAD_JOB', `The shard id ${id} is repeated in the list of shards.`, {
        hint: 'Use a unique id for each shard.',
      });
  }
  return from(entries.map((entry) => ({ ...entry, total: entries.length })));
}

type Records<T> = Iterable<T> | AsyncIterable<T> | Observable<T>;

export interface SourceDefinition<S, T> {
  /** Returns the splits. Called once per run. Each split must be serializable. */
  splits: UserSource<S>['splits'];
  /** Returns the records of `split`. May be called again for the same split after a failure. */
  read(split: S, ctx: Context): Records<T> | PromiseLike<Records<T>>;
}

/** Creates a user-defined source. Splits are read in parallel, and the split order defines the stream order. */
export function source<S, T>(definition: SourceDefinition<S, T>): Flow<T> {
  checkOptions(definition, ['splits', 'read'], 'source');
  for (const methodName of ['splits', 'read'] as const)
    checkFunction(definition[methodName], `The ${methodName} of source`);
  const read: UserSource<S>['read'] = (split, { attempt, epoch, worker }) => {
    const ctx = new Context(attempt, epoch, worker);
    return { records: definition.read(split, ctx), abort: () => Context.abort(ctx) };
  };
  return createSourceFlow('source', createUserSource<S, T>({ splits: () => definition.splits(), read }));
}
