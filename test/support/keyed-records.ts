/** Record generators, and helpers that run a flow on the generated records. */
import { inspect } from 'node:util';
import * as fc from 'fast-check';
import { from, type Key, type Summary } from 'millrace';
import { type CollectOptions, collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect } from 'vitest';

export const SEED = 20_240_229;
export const KB = 1024;

/** A small set of keys, so that duplicates occur, with similar values that an incorrect comparison would conflate. */
// biome-ignore format: one line per type
const edgeCaseKeys = fc.constantFrom<Key>(
  null, undefined, true, false,
  0, -0, 1, -1, 1.5, Number.NaN, Infinity, -Infinity,
  0n, 1n, -1n, 2n ** 64n, -(2n ** 64n),
  new Date(1), new Date(-1),
  '', '1', 'a', 'a\0', 'b', 'a,b', 'null', 'é', '😀', '\ud83d', '\uffff',
  [], [[]], [null], [undefined], [1], ['a,b'], ['a', 'b'], ['a', ['b']], ['a', null],
);
export const keys = fc.oneof(
  { weight: 4, arbitrary: edgeCaseKeys },
  { weight: 2, arbitrary: fc.nat(3) },
  { weight: 1, arbitrary: fc.array(edgeCaseKeys, { maxLength: 2 }) },
  { weight: 1, arbitrary: fc.oneof(fc.double(), fc.string({ unit: 'binary' }), fc.bigInt()) },
);

export interface Row {
  id: number;
  key: Key;
  value: Key;
}

export const rows: fc.Arbitrary<Row[]> = fc
  .array(fc.tuple(keys, keys), { maxLength: 80, size: 'max' })
  .map((pairs) => pairs.map(([key, value], id) => ({ id, key, value })));

export const getKey = <K>(row: { key: K }) => row.key;
export const getValue = <V>(row: { value: V }) => row.value;
export const createArray = <T>(length: number, createItem: (index: number) => T) =>
  Array.from({ length }, (_, i) => createItem(i));
/** A bijective hash on 32-bit integers: distinct inputs produce distinct outputs. */
export const hashIndex = (index: number) => Math.imul(index, 0x9e3779b1) >>> 0;

export const toMultiset = (records: readonly unknown[]) =>
  records.map((record) => inspect(record, { depth: null, maxArrayLength: null, breakLength: Infinity })).sort();

export const collectObservable = <T>(source: rx.Observable<T>) => rx.lastValueFrom(source.pipe(rx.toArray()));

export async function collectWithSummary<T>(flows: Parameters<typeof collect<T>>[0], options: CollectOptions = {}) {
  const summaries: Summary[] = [];
  const results = await collect(flows, { ...options, onSummary: (summary) => summaries.push(summary) });
  return { results, ...summaries[0] };
}

const runOptions = fc.record({
  partitions: fc.integer({ min: 1, max: 4 }),
  workers: fc.constantFrom(1, 1, 1, 2),
  splitSize: fc.constantFrom(undefined, 3, 17),
  stateBytes: fc.constantFrom(undefined, 1, 1, 4 * KB),
});

interface ModelSpec<I> {
  /** `createSource` returns either a Flow or a plain Observable. */
  buildPipeline(createSource: <T>(records: T[]) => rx.Observable<T>, input: I): rx.Observable<unknown>;
  computeExpected(input: I): unknown[];
  isOrdered?: boolean;
  numRuns?: number;
}

/** Asserts that a Flow, under any partitioning and spilling, and a plain Observable both match `computeExpected`. */
export async function expectMatchesModel<I>(inputs: fc.Arbitrary<I>, spec: ModelSpec<I>): Promise<void> {
  const normalizeOrder = (records: unknown[]) => (spec.isOrdered ? records : toMultiset(records));
  let spilledBytes = 0;
  const property = fc.property(inputs, runOptions, async (input, options) => {
    const expected = normalizeOrder(spec.computeExpected(input));
    const run = await collectWithSummary(spec.buildPipeline(from, input), options);
    spilledBytes += run.spilledBytes;
    expect(normalizeOrder(run.results)).toEqual(expected);
    expect(normalizeOrder(await collectObservable(spec.buildPipeline(rx.from, input)))).toEqual(expected);
  });
  await fc.assert(property, {
    seed: SEED,
    numRuns: spec.numRuns ?? 30,
    noDefaultPlugins: true,
    plugins: [fc.defaultReporter({ includeErrorInReport: true })],
  });
  expect(spilledBytes, 'spilled bytes').toBeGreaterThan(0);
}
