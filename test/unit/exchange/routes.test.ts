import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import * as fc from 'fast-check';
import { agg, aggregateBy, from, map, range, repartition, take, tap, writeLines } from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { describe, expect, onTestFinished, test } from 'vitest';
import { KB, MB } from '../../../src/base/settings/units.ts';
import { createFaultInjector } from '../../../src/testing/faulty-transport.ts';
import { createRange, createWideRow, runObserved, sortAscending } from './observed-run.ts';
import { createPartitioner, getReceivedIds, routeThroughExchange } from './routed-flows.ts';

const createBufferSettings = (bytes: number) => ({
  'sink.max-buffer-size': bytes,
  'sink.max-broadcast-buffer-size': bytes,
  'exchange.max-buffer-size': bytes,
});

const faultRate = fc.constantFrom(0, 0.05, 0.15);
const bufferSize = fc.constantFrom(MB, 16 * KB, 3000, KB);
const conditions = fc.record({
  lengths: fc.array(fc.oneof({ weight: 9, arbitrary: fc.nat(200) }, fc.nat(5000)), { maxLength: 60, size: 'max' }),
  workers: fc.integer({ min: 1, max: 2 }),
  partitions: fc.integer({ min: 2, max: 3 }),
  splitSize: fc.constantFrom(undefined, 2, 7),
  faults: fc.record({
    seed: fc.nat(),
    resets: faultRate,
    delays: faultRate,
    repeats: faultRate,
    flippedBits: faultRate,
  }),
  sinkBytes: bufferSize,
  clientBytes: bufferSize,
  threads: fc.constantFrom(25, 1),
  multiplier: fc.constantFrom(3, 1),
  codec: fc.constantFrom('NONE', 'LZ4', 'ZSTD'),
  bypassesLoopback: fc.boolean(),
});

describe.each(['gather', 'hash', 'range', 'round-robin', 'broadcast'] as const)('the %s route', (route) => {
  test('delivers each record exactly once within the limits, for any sizes, codec and faults', () =>
    fc.assert(
      fc.property(conditions, async ({ lengths, workers, partitions, splitSize, faults, ...options }) => {
        const ids = createRange(lengths.length);
        const taskCount = route === 'gather' ? 1 : workers * partitions;
        const getTarget = (id: number) =>
          route === 'range' ? Math.floor((id * taskCount) / ids.length) : id % taskCount;
        const isKeyed = route === 'hash' || route === 'range';
        const createText = (id: number) => ''.padEnd(lengths[id], `${id},`);
        const flow = routeThroughExchange(from(ids.map((id) => ({ id, text: createText(id) }))), {
          route,
          needsOrder: isKeyed || route === 'gather',
          preShuffleOperator: isKeyed ? createPartitioner(getTarget) : undefined,
        });
        const arrivals = await collect(flow, {
          workers,
          partitions,
          splitSize,
          faults,
          settings: {
            ...createBufferSettings(options.sinkBytes),
            'exchange.max-buffer-size': options.clientBytes,
            'exchange.client-threads': options.threads,
            'exchange.concurrent-request-multiplier': options.multiplier,
            'exchange.compression-codec': options.codec,
            'exchange.bypass-loopback': options.bypassesLoopback,
            'exchange.data-integrity-verification': 'RETRY',
          },
          onSummary({ exchange }) {
            expect(exchange.peakSinkBytes).toBeLessThanOrEqual(options.sinkBytes);
            expect(exchange.peakClientBytes).toBeLessThanOrEqual(options.clientBytes);
          },
        });
        if (route === 'round-robin') expect(sortAscending(arrivals.map(({ id }) => id))).toEqual(ids);
        else {
          for (const task of createRange(taskCount)) {
            if (route === 'broadcast') expect(sortAscending(getReceivedIds(arrivals, task))).toEqual(ids);
            else expect(getReceivedIds(arrivals, task)).toEqual(ids.filter((id) => getTarget(id) === task));
          }
        }
      }),
      { seed: 1, numRuns: 15 },
    ));
});

test('any values arrive unchanged and in order through fragments, codecs and faults', () =>
  fc.assert(
    fc.property(
      fc.array(fc.anything({ withBigInt: true, withDate: true, withMap: true, withTypedArray: true }), {
        minLength: 4,
      }),
      fc.constantFrom('NONE', 'LZ4', 'ZSTD'),
      fc.nat(),
      async (values, codec, seed) => {
        const records = values.map((value, id) => structuredClone({ value, text: 'é😀'.repeat(100 * id) }));
        const received = await collect(from(records), {
          workers: 2,
          faults: { seed, resets: 0.1, repeats: 0.1, flippedBits: 0.1 },
          settings: {
            ...createBufferSettings(KB),
            'exchange.compression-codec': codec,
            'exchange.data-integrity-verification': 'RETRY',
          },
        });
        expect(received).toEqual(records);
      },
    ),
    { seed: 2, numRuns: 20 },
  ));

test('connection resets and duplicate requests do not require RETRY', async () => {
  const flow = range(0, 3000).pipe(aggregateBy((id) => id % 1000, { count: agg.count() }));
  const wrapTransport = createFaultInjector({ seed: 3, resets: 0.2, repeats: 0.2 });
  const { records } = await runObserved(flow, { workers: 2, settings: createBufferSettings(8 * KB), wrapTransport });
  expect(records.toSorted((a, b) => a.key - b.key)).toEqual(createRange(1000).map((key) => ({ key, count: 3 })));
});

test('round-robin distributes records evenly among consumers', async () => {
  const flow = routeThroughExchange(range(0, 4000).pipe(map(createWideRow)), { route: 'round-robin' });
  const { records } = await runObserved(flow, { partitions: 4 });
  for (const task of createRange(4))
    expect(Math.abs(getReceivedIds(records, task).length - 1000)).toBeLessThanOrEqual(4);
});

test('a broadcast far larger than its buffer reaches more tasks than threads, fetched once per worker', async () => {
  const flow = routeThroughExchange(range(0, 4000).pipe(map(createWideRow)), { route: 'broadcast', taskCount: 12 });
  const { records, traffic, summary } = await runObserved(flow, {
    workers: 2,
    settings: createBufferSettings(32 * KB),
  });
  for (const task of createRange(12)) expect(sortAscending(getReceivedIds(records, task))).toEqual(createRange(4000));
  expect(summary.exchange.peakSinkBytes).toBeLessThanOrEqual(32 * KB);
  expect(traffic.bodyBytes / (4000 * 1000)).toBeGreaterThan(2);
  expect(traffic.bodyBytes / (4000 * 1000)).toBeLessThan(2.5);
});

test('a branch that ends through take(1) does not block the other', async () => {
  const source = range(0, 3000).pipe(map(createWideRow));
  const first = source.pipe(
    take(1),
    map(() => -1),
  );
  const all = source.pipe(
    repartition(),
    map(({ id }) => id),
  );
  const { records } = await runObserved([first, all], { workers: 2, settings: createBufferSettings(16 * KB) });
  expect(sortAscending(records)).toEqual([-1, ...createRange(3000)]);
});

test('a source 100 times the buffers feeds two sinks of unequal speed, at the throughput of the slower', async () => {
  const directory = mkdtempSync(join(tmpdir(), 'millrace-exchange-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  const recordCount = 3300;
  let [fastCount, slowCount, maxLag] = [0, 0, 0];
  const source = range(0, recordCount).pipe(map(createWideRow));
  const fast = source.pipe(
    tap(() => {
      maxLag = Math.max(maxLag, ++fastCount - slowCount);
    }),
    map(({ id }) => `${id}`),
    writeLines(join(directory, 'fast.txt')),
  );
  const slow = source.pipe(
    tap(() => {
      if (++slowCount % 20 === 0) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1);
    }),
    map(({ id }) => `${id}`),
    writeLines(join(directory, 'slow.txt')),
  );
  const { summary } = await runObserved([fast, slow], { splitSize: 50, settings: createBufferSettings(32 * KB) });
  for (const name of ['fast.txt', 'slow.txt'])
    expect(readFileSync(join(directory, name), 'utf8')).toBe(`${createRange(recordCount).join('\n')}\n`);
  expect(maxLag).toBeLessThan(recordCount / 4);
  expect(summary.spilledBytes).toBe(0);
});

test("a producer's error reaches a waiting consumer after the records before it", async () => {
  async function* generateThenThrow() {
    yield 1;
    await new Promise((resolve) => setTimeout(resolve, 50));
    throw new Error('source failure');
  }
  await expect(runObserved(from(generateThenThrow()).pipe(repartition()))).rejects.toThrow('source failure');
  const throwOnSeventy = (id: number) => {
    if (id === 70) throw new Error('invalid record 70');
    return id;
  };
  const caught = range(0, 100).pipe(
    map(throwOnSeventy),
    rx.catchError(() => rx.of(-1)),
  );
  expect((await runObserved(from(caught), { workers: 2 })).records).toEqual([...createRange(70), -1]);
});

test('catchError never turns an exchange failure into a truncated successful result', async () => {
  const flow = from(range(0, 100).pipe(rx.catchError(() => rx.EMPTY)));
  const wrapTransport = createFaultInjector({ seed: 1, resets: 1 });
  await expect(
    runObserved(flow, { wrapTransport, settings: { 'exchange.max-error-duration': 0 } }),
  ).rejects.toMatchObject({
    code: 'EXCHANGE_FAILED',
  });
});
