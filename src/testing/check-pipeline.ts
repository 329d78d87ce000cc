/** Property test: a pipeline's results at any parallelism equal its single-threaded results. */
import { deepStrictEqual } from 'node:assert';
import { inspect } from 'node:util';
import * as fc from 'fast-check';
import { lastValueFrom, type Observable, type OperatorFunction, toArray, from as toObservable } from 'rxjs';
import { NODE } from '../../dsl/flow.ts';
import { from } from '../../dsl/sources.ts';
import { getErrorMessage } from '../base/errors/errors.ts';
import { getInputs, type PlanNode } from '../plan/node.ts';
import { type CollectOptions, collect } from './collect.ts';

export interface CheckOptions<T, R> {
  numRuns?: number;
  seed?: number;
  /** The reference implementation. Defaults to the same operator on a plain Observable. */
  reference?(records: T[]): R[] | Promise<R[]>;
}

const faultProbability = fc.constantFrom(0, 0.05, 0.2);
const bufferSize = fc.constantFrom('32MB', '16KB', '1KB');

/** Each option shrinks toward its first value, which is the simplest configuration. */
const runOptions: fc.Arbitrary<CollectOptions> = fc.record({
  partitions: fc.integer({ min: 1, max: 4 }),
  workers: fc.constantFrom(1, 2),
  splitSize: fc.constantFrom(undefined, 1, 3, 17),
  stateBytes: fc.constantFrom(undefined, 1, 8192),
  faults: fc.record({
    seed: fc.nat(),
    resets: faultProbability,
    delays: faultProbability,
    repeats: faultProbability,
    flippedBits: faultProbability,
  }),
  settings: fc.record({
    'sink.max-buffer-size': bufferSize,
    'sink.max-broadcast-buffer-size': bufferSize,
    'exchange.max-buffer-size': bufferSize,
    'exchange.client-threads': fc.constantFrom(25, 1),
    'exchange.compression-codec': fc.constantFrom('NONE', 'LZ4', 'ZSTD'),
    'exchange.data-integrity-verification': fc.constant('RETRY'),
  }),
});

function hasOrder(node: PlanNode): boolean {
  if (node.kind !== 'operator') return node.kind === 'source';
  return node.order === 'sorted' || (node.order === 'preserved' && getInputs(node).every(hasOrder));
}

const INSPECT_OPTIONS = { depth: null, sorted: true, maxArrayLength: null, maxStringLength: null };

function sortRecords<R>(records: R[]): R[] {
  const keyed = records.map((record) => ({ record, text: inspect(record, INSPECT_OPTIONS) }));
  return keyed.sort((a, b) => (a.text < b.text ? -1 : Number(a.text > b.text))).map(({ record }) => record);
}

/**
 * `arbitrary` generates one record. Results are compared in order if the pipeline guarantees an order, otherwise as
 * multisets. A failure is shrunk to a minimal counterexample, and its message includes the seed.
 */
export async function checkPipeline<T, R>(
  arbitrary: fc.Arbitrary<T>,
  operator: OperatorFunction<T, R>,
  options: CheckOptions<T, R> = {},
): Promise<void> {
  if (typeof arbitrary?.generate !== 'function')
    throw new TypeError(
      `checkPipeline: arbitrary must be a fast-check arbitrary such as fc.integer(), not ${typeof arbitrary}.`,
    );
  const {
    numRuns = 50,
    seed,
    reference = (records) => lastValueFrom(toObservable(records).pipe(operator, toArray())),
  } = options;
  // `structuredClone` below also restores `Object.prototype` on fast-check's null-prototype objects.
  const inputs = fc.array(arbitrary, { maxLength: 120, size: 'max' });
  const property = fc.property(inputs, runOptions, async (records, collectOptions) => {
    const flow = from(structuredClone(records)).pipe(operator);
    const normalizeOrder = hasOrder(flow[NODE]) ? (results: R[]) => results : sortRecords;
    const captureOutcome = (getResults: () => R[] | Promise<R[]>) =>
      Promise.resolve()
        .then(getResults)
        .then(
          (values) => ({ results: normalizeOrder(values) }),
          (error) => ({ error: hasOrder(flow[NODE]) ? getErrorMessage(error) : 'fails', cause: error }),
        );
    const { cause: _, ...expected } = {
      cause: undefined,
      ...(await captureOutcome(() => reference(structuredClone(records)))),
    };
    const { cause, ...actual } = {
      cause: undefined,
      ...(await captureOutcome(() => collect(flow as Observable<R>, collectOptions))),
    };
    if ('error' in actual && !('error' in expected)) throw cause;
    deepStrictEqual(actual, expected);
  });
  await fc.assert(property, {
    numRuns,
    seed,
    noDefaultPlugins: true,
    plugins: [fc.defaultReporter({ includeErrorInReport: true })],
  });
}
