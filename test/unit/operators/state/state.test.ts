import { readdirSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import * as fc from 'fast-check';
import { batch, distinct, flatMap, from, join, map, range, scanBy, source, tap } from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { afterEach, describe, expect, test, vi } from 'vitest';
import { KeyedState } from '../../../../src/operators/state/keyed-state.ts';
import { createBatchNode } from '../../../../src/operators/steps/batch.ts';
import { KeyList } from '../../../../src/page/key-list.ts';
import { getKeyGroup, getOwnerPartition } from '../../../../src/page/key-words.ts';
import { SpillFile } from '../../../../src/page/spill.ts';
import type { Element, OperatorContext } from '../../../../src/plan/operator.ts';
import { Chain } from '../../../../src/runtime/chain.ts';
import { createSuiteTempDirectory } from '../../../e2e/keyed/cli.ts';
import { createTempDirectory } from '../../../support/files.ts';
import { computeNestedLoopJoin, formatKey, groupRecords } from '../../../support/keyed-model.ts';
import {
  collectObservable,
  collectWithSummary,
  createArray,
  expectMatchesModel,
  getKey,
  hashIndex,
  KB,
  type Row,
  rows,
  SEED,
  toMultiset,
} from '../../../support/keyed-records.ts';

const directory = createSuiteTempDirectory();
const streamingSettings = { 'execution.mode': 'streaming', 'state.dir': directory } as const;

afterEach(() => void vi.useRealTimers());

describe('scanBy', () => {
  test("reduces each key's records in order, even with a mutating reducer", () =>
    expectMatchesModel(rows, {
      buildPipeline: (source, records) =>
        source(records).pipe(
          scanBy(
            (row: Row) => row.key,
            (state, { id }) => {
              state.ids.push(id);
              state.lastIdByParity.set(id % 2, id);
              return state;
            },
            { ids: [] as number[], lastIdByParity: new Map<number, number>() },
          ),
          map(({ key, state }) => [formatKey(key), state]),
        ),
      computeExpected: (records) =>
        groupRecords(records, getKey).flatMap((group) =>
          group.map(({ key }, i) => {
            const ids = group.slice(0, i + 1).map(({ id }) => id);
            return [formatKey(key), { ids, lastIdByParity: new Map(ids.map((id) => [id % 2, id])) }];
          }),
        ),
    }));

  test('isolates its state from downstream operators', async () => {
    const counts = rx.of('a', 'a').pipe(
      scanBy(String, ({ count }) => ({ count: count + 1 }), { count: 0 }),
      tap(({ state }) => (state.count *= 10)),
    );
    expect((await collectObservable(counts)).map(({ state }) => state.count)).toEqual([10, 20]);
  });

  test('rejects unserializable state and an invalid ttl', async () => {
    const urls = rx.of(1).pipe(scanBy(Number, () => [new URLSearchParams()], [] as unknown[]));
    await expect(collectObservable(urls)).rejects.toThrow(
      'The state of scanBy contains a value that cannot be serialized: an instance of URLSearchParams',
    );
    expect(() => distinct(undefined, { ttl: '0s' })).toThrow("distinct's ttl");
  });
});

test('a ttl starts at the last record for scanBy, and at the last emitted record for distinct', async () => {
  vi.useFakeTimers({ toFake: ['Date'] });
  const ticks = rx.of(0, 600, 1200, 1800, 2200, 3200).pipe(rx.tap((ms) => vi.setSystemTime(2e12 + ms)));
  vi.setSystemTime(2e12);
  expect(await collectObservable(ticks.pipe(distinct(() => 0, { ttl: '1s' })))).toEqual([0, 1200, 2200, 3200]);
  vi.setSystemTime(2e12);
  const counts = await collectObservable(
    ticks.pipe(
      scanBy(
        () => 0,
        (count) => count + 1,
        0,
        { ttl: '1s' },
      ),
    ),
  );
  expect(counts.map(({ state }) => state)).toEqual([1, 2, 3, 4, 5, 1]);
});

test('an expired key passes an exchange again', async () => {
  vi.useFakeTimers({ toFake: ['Date'] });
  const flow = range(0, 200_000).pipe(
    distinct(() => 0, { ttl: '1s' }),
    tap(() => vi.setSystemTime(Date.now() + 1000)),
  );
  expect((await collect(flow, { splitSize: 10_000 })).length).toBeGreaterThan(2);
});

describe('KeyedState', () => {
  const TTL_MS = 100;
  const createKeyList = (keys: unknown[]) => {
    const list = new KeyList();
    for (const key of keys) list.add(key);
    return list;
  };
  const createStores = (taskCount: number, memoryBytes: number, files: Set<SpillFile>) =>
    createArray(taskCount, (taskIndex) => {
      const createSpillFile = () => new SpillFile(() => {}, files);
      return new KeyedState({ taskIndex, taskCount, memoryBytes, createSpillFile } as OperatorContext, TTL_MS);
    });

  test('behaves like a Map with expiry across spills and restores into any number of tasks', async () => {
    vi.useFakeTimers({ toFake: ['Date'] });
    const step = fc.record({
      keys: fc.array(
        fc.oneof(
          fc.nat(200),
          fc.nat(200).map((n) => `é${n}`),
        ),
        { maxLength: 150, size: 'max' },
      ),
      waitMs: fc.nat(TTL_MS / 4),
      tasks: fc.option(fc.integer({ min: 1, max: 5 }), { freq: 2 }),
    });
    const steps = fc.array(step, { maxLength: 40, size: 'max' });
    const property = fc.property(steps, fc.constantFrom(1, 16 * KB, Infinity), (steps, memoryBytes) => {
      const files = new Set<SpillFile>();
      const model = new Map<unknown, { value: number; atMs: number }>();
      let stores = createStores(1, memoryBytes, files);
      let value = 0;
      for (const [index, { keys, waitMs, tasks: taskCount }] of steps.entries()) {
        vi.setSystemTime(Date.now() + waitMs);
        if (taskCount && index % 4 === 0) {
          const chunks = stores.flatMap((store) => [...store.snapshot()]);
          for (const store of stores) store.close();
          stores = createStores(taskCount, memoryBytes, files);
          for (const store of stores) for (const chunk of chunks) store.restore(chunk);
        }
        for (const [task, store] of stores.entries()) {
          const ownedKeys = keys.filter(
            (key) => getOwnerPartition(getKeyGroup(createKeyList([key]).hashKey(0)), stores.length) === task,
          );
          store.beginBatch(createKeyList(ownedKeys));
          for (const [i, key] of ownedKeys.entries()) {
            const entry = model.get(key);
            const expected = entry && Date.now() - entry.atMs < TTL_MS ? entry.value : 'absent';
            expect(store.has(i) ? store.get(i) : 'absent').toBe(expected);
            if (++value % 3 === 0) continue;
            store.set(i, value);
            model.set(key, { value, atMs: Date.now() });
          }
        }
      }
      for (const store of stores) store.close();
      expect(files.size).toBe(0);
    });
    await fc.assert(property, { seed: SEED, numRuns: 40 });
  });

  test.each([16 * KB, Infinity])('has a bounded size with unbounded key cardinality, in %d bytes', (memoryBytes) => {
    vi.useFakeTimers({ toFake: ['Date'] });
    const files = new Set<SpillFile>();
    const [store] = createStores(1, memoryBytes, files);
    const sizes = createArray(300, (round) => {
      vi.setSystemTime(Date.now() + TTL_MS / 10);
      store.beginBatch(createKeyList(createArray(200, (i) => 200 * round + i)));
      for (let i = 0; i < 200; i++) store.set(i, i);
      return [...store.snapshot()].flat().reduce((bytes, frame) => bytes + frame.length, 0);
    });
    expect(Math.max(...sizes.slice(200))).toBeLessThan(1.5 * Math.max(...sizes.slice(0, 50)));
    vi.setSystemTime(Date.now() + TTL_MS);
    expect([...store.snapshot()]).toEqual([]);
    expect(files.size).toBe(0);
  });
});

describe('in a stream', () => {
  const optionsArbitrary = fc.record({
    partitions: fc.integer({ min: 1, max: 3 }),
    splitSize: fc.constantFrom(3, 17),
    stateBytes: fc.constantFrom(1, 4 * KB),
  });

  test("distinct keeps each key's first record", () =>
    fc.assert(
      fc.property(rows, optionsArbitrary, async (records, options) => {
        const results = await collect(from(records).pipe(distinct(getKey)), {
          ...options,
          settings: streamingSettings,
        });
        expect(toMultiset(results)).toEqual(toMultiset(groupRecords(records, getKey).map(([first]) => first)));
      }),
      { seed: SEED, numRuns: 15 },
    ));

  test.each(['inner', 'left', 'semi', 'anti'] as const)('the %s join matches a nested-loop join', (type) =>
    fc.assert(
      fc.property(rows, rows, optionsArbitrary, async (leftRecords, rightRecords, options) => {
        const flow = from(leftRecords).pipe(join(from(rightRecords), { on: [getKey, getKey], type }));
        const results = await collect(flow, { ...options, settings: streamingSettings });
        expect(toMultiset(results)).toEqual(toMultiset(computeNestedLoopJoin(type, leftRecords, rightRecords)));
      }),
      { seed: SEED, numRuns: 10 },
    ),
  );

  test.each<[string, rx.OperatorFunction<number, unknown>]>([
    ['distinct', distinct()],
    ['scanBy', scanBy(Number, (count) => count + 1, 0)],
    ['join', join(range(0, 20_000), { on: [Number, Number] })],
  ])('%s emits before the input ends when its state exceeds memory', async (_name, operator) => {
    const outputs = new rx.Subject<void>();
    const allEmitted = rx.firstValueFrom(outputs.pipe(rx.skip(19_999)));
    async function* generateInput() {
      yield* createArray(20_000, Number);
      await allEmitted;
    }
    const flow = from(generateInput()).pipe(
      operator,
      tap(() => outputs.next()),
    );
    const { results, spilledBytes } = await collectWithSummary(flow, {
      stateBytes: 32 * KB,
      settings: streamingSettings,
    });
    expect(results).toHaveLength(20_000);
    expect(spilledBytes).toBeGreaterThan(0);
  });

  test.each(['right', 'full'] as const)('a %s join is rejected with checkpoints', async (type) => {
    const flow = range(0, 3).pipe(join(range(0, 3), { on: [Number, Number], type }));
    await expect(collect(flow, { settings: streamingSettings })).rejects.toThrow(`A ${type} join cannot be restored`);
  });

  test.each([1, 3])('state and open batches survive crashes in %i partitions', async (partitions) => {
    const RECORD_COUNT = 150_000;
    const KEY_COUNT = 20_000;
    const getKey = (n: number) => hashIndex(n >> 1) % KEY_COUNT;
    const crashRecords = new Set([70_000, 120_000]);
    let readCount = 0;
    const stateDirectory = createTempDirectory();
    const getLatestCheckpointId = () =>
      Math.max(
        0,
        ...readdirSync(stateDirectory, { recursive: true }).map((name) =>
          Number(/\/(\d+)-\w+$/.exec(`${name}`)?.[1] ?? 0),
        ),
      );
    let targetCheckpointId: number | undefined;
    // Barriers are inserted between splits, so empty splits wait until a checkpoint covers the preceding records.
    const splitStarts = createArray(RECORD_COUNT / 2000, (i) => i * 2000);
    const input = source({
      splits: () => splitStarts.toSpliced(30, 0, ...createArray(200, () => -1)),
      async read(splitStart) {
        if (splitStart >= 0) return createArray(2000, (i) => splitStart + i);
        targetCheckpointId ??= getLatestCheckpointId() + 3;
        if (getLatestCheckpointId() < targetCheckpointId) await sleep(100);
        return [];
      },
    });
    const flow = input.pipe(
      tap((n) => {
        readCount++;
        if (crashRecords.delete(n)) throw new Error('crash');
      }),
      distinct((n) => n >> 1),
      scanBy(getKey, (count) => count + 1, 0),
      batch(777, { maxWait: '1h' }),
      flatMap((records) => records),
    );
    const settings = {
      ...streamingSettings,
      'checkpoint.interval': '5ms',
      'task.retries': 2,
      'state.dir': stateDirectory,
    };
    const results = await collect(flow, { partitions, stateBytes: 256 * KB, settings });
    const counts = new Map<number, number>();
    const expected = createArray(RECORD_COUNT / 2, (i) => {
      const key = getKey(2 * i);
      return `${key} ${counts.set(key, (counts.get(key) ?? 0) + 1).get(key)}`;
    });
    expect(results.map(({ key, state }) => `${key} ${state}`).sort()).toEqual(expected.sort());
    expect(crashRecords.size).toBe(0);
    expect(readCount).toBeLessThan(RECORD_COUNT + 70_000 + 120_000);
  });

  test('a watermark is delayed by the open batch, and a barrier flushes the batch', () => {
    const chain = new Chain([createBatchNode(undefined as never, 3, undefined).createOperator({} as OperatorContext)]);
    const pushAndDrain = (element: Element) => {
      const output: unknown[] = [];
      for (let stepResult = chain.pushElement(element); stepResult !== 'input'; stepResult = chain.runStep())
        if (typeof stepResult === 'object') output.push(stepResult.kind === 'batch' ? stepResult.records : stepResult);
      return output;
    };
    const createWatermark = (time: number) => ({ kind: 'watermark', time }) as const;
    const barrier = { kind: 'barrier', id: 1 } as const;
    expect(pushAndDrain(createWatermark(0))).toEqual([createWatermark(0)]);
    expect(pushAndDrain({ kind: 'batch', records: [1, 2] })).toEqual([]);
    expect(pushAndDrain(createWatermark(2))).toEqual([]);
    expect(pushAndDrain({ kind: 'batch', records: [3, 4] })).toEqual([[[1, 2, 3]], createWatermark(2)]);
    expect(pushAndDrain(createWatermark(4))).toEqual([]);
    expect(pushAndDrain(barrier)).toEqual([[[4]], createWatermark(4), barrier]);
  });
});
