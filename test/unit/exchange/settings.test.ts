import { from, map, range, repartition, type SettingValues } from 'millrace';
import { describe, expect, test } from 'vitest';
import { createDeferred } from '../../../src/base/async/deferred.ts';
import { KB, MB } from '../../../src/base/settings/units.ts';
import { FrameKind } from '../../../src/page/frame.ts';
import { PageEncoder } from '../../../src/page/page-encoder.ts';
import {
  blockFetches,
  corruptFrames,
  createRange,
  createShuffleFlow,
  createWideRow,
  runObserved,
  sortAscending,
  TrafficMonitor,
  type TransportWrapper,
} from './observed-run.ts';
import { routeThroughExchange } from './routed-flows.ts';

/** Blocks fetches until the source has produced enough records, so that they accumulate in the output buffers. */
function createBufferedSource(count: number) {
  const allProduced = createDeferred();
  let remainingCount = count;
  const source = range(0, count).pipe(
    map((id) => {
      if (--remainingCount === 0) allProduced.resolve();
      return createWideRow(id);
    }),
  );
  return { source, wrapTransport: blockFetches(allProduced.promise) };
}

describe('buffer sizes', () => {
  test('sink.max-buffer-size bounds the size of an output buffer', async () => {
    const { records, traffic, summary } = await runObserved(createShuffleFlow(4000, 1), {
      settings: { 'sink.max-buffer-size': '64KB' },
    });
    expect(sortAscending(records)).toEqual(createRange(4000));
    for (const bytes of [traffic.maxRetainedBytes, summary.exchange.peakSinkBytes]) {
      expect(bytes).toBeGreaterThan(16 * KB);
      expect(bytes).toBeLessThanOrEqual(64 * KB);
    }
  });

  test('sink.max-broadcast-buffer-size bounds a broadcast, instead of sink.max-buffer-size', async () => {
    const flow = routeThroughExchange(range(0, 2000).pipe(map(createWideRow)), { route: 'broadcast' });
    const { records, traffic } = await runObserved(flow, {
      settings: { 'sink.max-broadcast-buffer-size': '128KB', 'sink.max-buffer-size': '16KB' },
    });
    expect(records).toHaveLength(4000);
    expect(traffic.maxRetainedBytes).toBeGreaterThan(16 * KB);
    expect(traffic.maxRetainedBytes).toBeLessThanOrEqual(128 * KB);
  });

  test('exchange.max-buffer-size bounds the requested and buffered bytes of a client', async () => {
    const { records, traffic, summary } = await runObserved(createShuffleFlow(4000, 1), {
      partitions: 4,
      settings: { 'exchange.max-buffer-size': '64KB' },
    });
    expect(sortAscending(records)).toEqual(createRange(4000));
    for (const bytes of [traffic.peakAllowedBytes, summary.exchange.peakClientBytes]) {
      expect(bytes).toBeGreaterThan(16 * KB);
      expect(bytes).toBeLessThanOrEqual(64 * KB);
    }
  });
});

describe('exchange.max-response-size', () => {
  test.each([1, 3])('responses grow to %iMB and no further', async (megabytes) => {
    const { source, wrapTransport } = createBufferedSource(16_000);
    const { records, traffic, summary } = await runObserved(source.pipe(repartition(1)), {
      wrapTransport,
      settings: { 'exchange.max-response-size': megabytes * MB },
    });
    expect(records).toHaveLength(16_000);
    expect(traffic.maxBodyBytes).toBeGreaterThan((megabytes - 0.5) * MB);
    expect(traffic.maxBodyBytes).toBeLessThanOrEqual(megabytes * MB);
    expect(summary.exchange.maxResponseBytes).toBe(traffic.maxBodyBytes);
  });

  test.each(['32MB', '256KB'])('records around and over the limit arrive intact, with %s buffers', async (size) => {
    const overheadBytes = new PageEncoder().encode(['x'.repeat(MB)])[0].length - MB;
    const lengths = [MB - 1, MB + 1, 3 * MB, MB - overheadBytes - 1, MB - overheadBytes, MB - overheadBytes + 1];
    const texts = lengths.map((length, index) => ''.padEnd(length, `${index}-abcdefghijk`));
    const { records, traffic } = await runObserved(from(texts), {
      splitSize: 1,
      settings: { 'exchange.max-response-size': '1MB', 'sink.max-buffer-size': size, 'exchange.max-buffer-size': size },
    });
    expect(records.map((text, index) => text === texts[index])).toEqual(texts.map(() => true));
    expect(traffic.bodyBytes).toBeGreaterThan(7 * MB);
    expect(traffic.maxBodyBytes).toBeLessThanOrEqual(MB);
  });

  test('a record over record.max-size is rejected with an error that names the setting', async () => {
    const flow = from(['x'.repeat(2 * MB), 'y']).pipe(repartition());
    await expect(runObserved(flow, { settings: { 'record.max-size': '1MB' } })).rejects.toThrow(/record\.max-size/);
  });
});

describe('fetch scheduling', () => {
  const PRODUCER_COUNT = 12;

  /** Measures the fetches that one client opens while every producer has data and none responds. */
  async function countConcurrentFetches(settings: SettingValues) {
    const traffic = new TrafficMonitor();
    const unblocked = createDeferred();
    const wrapTransport = blockFetches(unblocked.promise);
    const runPromise = runObserved(createShuffleFlow(96, 1), {
      partitions: PRODUCER_COUNT,
      settings,
      traffic,
      wrapTransport,
    });
    await expect.poll(() => traffic.nonEmptyPollCount).toBe(PRODUCER_COUNT);
    const { activeFetchCount: fetchCount } = traffic;
    unblocked.resolve();
    expect(sortAscending((await runPromise).records)).toEqual(createRange(96));
    return { fetchCount, peakFetchCount: traffic.peakFetchCount };
  }

  test.each([1, 5])('exchange.client-threads=%i is the number of fetches in flight', async (threads) => {
    const settings = { 'exchange.client-threads': threads, 'exchange.concurrent-request-multiplier': 100 };
    expect(await countConcurrentFetches(settings)).toEqual({ fetchCount: threads, peakFetchCount: threads });
  });

  test("exchange.client-threads is shared by all of a worker's clients", async () => {
    const { traffic } = await runObserved(createShuffleFlow(2000), {
      partitions: 4,
      settings: { 'exchange.client-threads': 2 },
    });
    expect(traffic.peakFetchCount).toBeLessThanOrEqual(2);
  });

  test.each([1, 2, 5])('exchange.concurrent-request-multiplier=%i scales the open fetches', async (multiplier) => {
    const { fetchCount } = await countConcurrentFetches({
      'exchange.concurrent-request-multiplier': multiplier,
      'exchange.max-buffer-size': '2MB',
      'exchange.max-response-size': '1MB',
    });
    expect(fetchCount).toBe(2 * multiplier);
  });
});

test('exchange.compression-codec determines the bytes sent over the socket', async () => {
  const bytes = [];
  for (const codec of ['NONE', 'LZ4', 'ZSTD']) {
    const flow = range(0, 2000).pipe(map(createWideRow));
    const { records, traffic } = await runObserved(flow, { settings: { 'exchange.compression-codec': codec } });
    expect(records).toEqual(createRange(2000).map(createWideRow));
    bytes.push(traffic.bodyBytes);
  }
  const [none, lz4, zstd] = bytes;
  expect(none).toBeGreaterThan(2_000_000);
  expect(lz4).toBeLessThan(none / 5);
  expect(zstd).toBeLessThan(lz4);
});

describe('exchange.data-integrity-verification', () => {
  const words = createRange(8).map(() => 'intact');
  const corruptText = (frame: Buffer) => frame.write('I', frame.indexOf('intact'));
  const runWithVerification = (mode: string | undefined, corruptFrameCount = 1, settings: SettingValues = {}) =>
    runObserved(from(words), {
      wrapTransport: corruptFrames(FrameKind.page, corruptFrameCount, corruptText),
      settings: { 'exchange.data-integrity-verification': mode, ...settings },
    });

  test.each([undefined, 'ABORT'])('%s fails the run on a changed byte', async (mode) => {
    await expect(runWithVerification(mode)).rejects.toMatchObject({ code: 'CORRUPT_PAGE' });
  });

  test('RETRY fetches the page again, and counts it', async () => {
    const { records, summary } = await runWithVerification('RETRY');
    expect(records).toEqual(words);
    expect(summary.exchange.integrityRetries).toBe(1);
  });

  test('RETRY fails the run on a persistently corrupt page', async () => {
    await expect(runWithVerification('RETRY', Infinity, { 'exchange.max-error-duration': '50ms' })).rejects.toThrow(
      /checksum/,
    );
  });

  test('NONE does not detect the changed byte', async () => {
    expect((await runWithVerification('NONE')).records).toContain('Intact');
  });

  test.each([
    ['end of stream', FrameKind.watermark],
    ['end frame', FrameKind.endOfResponse],
  ])('NONE still rejects a corrupt %s, which would block the run', { timeout: 10_000 }, async (_, kind) => {
    const wrapTransport = corruptFrames(kind, Infinity, (frame) => {
      if (kind === FrameKind.watermark) frame.writeDoubleLE(1, 16);
      else for (const offset of [24, 32]) frame.writeDoubleLE(2 ** 40, offset);
    });
    const settings = { 'exchange.data-integrity-verification': 'NONE' };
    await expect(runObserved(from(words), { wrapTransport, settings })).rejects.toMatchObject({ code: 'CORRUPT_PAGE' });
  });
});

describe.each(['exchange.bypass-loopback', 'cedrusdata.exchange.bypass-loopback'])('%s', (name) => {
  test('true opens no socket inside a worker', async () => {
    const { records, traffic, summary } = await runObserved(createShuffleFlow(500), { settings: { [name]: true } });
    expect(sortAscending(records)).toEqual(createRange(500));
    expect(traffic.requestCount).toBe(0);
    expect(summary.exchange).toMatchObject({ wireBytes: 0, bypassedBytes: summary.exchange.rawBytes });
  });

  test('false sends every page through HTTP', async () => {
    const { records, traffic, summary } = await runObserved(createShuffleFlow(500), { settings: { [name]: false } });
    expect(sortAscending(records)).toEqual(createRange(500));
    expect(traffic.bodyBytes).toBeGreaterThan(500_000);
    expect(summary.exchange.bypassedBytes).toBe(0);
  });
});

describe('exchange.max-error-duration', () => {
  function simulateOutage(): TransportWrapper {
    let endsAtMs: number | undefined;
    let requestCount = 0;
    return (transport) => async (request, onChunk) => {
      endsAtMs ??= performance.now() + 200;
      // The outage also lasts a minimum number of requests, so that a stalled test process cannot miss it.
      if (++requestCount <= 12 || performance.now() < endsAtMs) throw new Error('network unreachable');
      return transport(request, onChunk);
    };
  }

  test('a shorter outage is tolerated, with few requests', async () => {
    const { records, traffic } = await runObserved(createShuffleFlow(100, 1), { wrapTransport: simulateOutage() });
    expect(sortAscending(records)).toEqual(createRange(100));
    expect(traffic.requestCount).toBeLessThan(60);
  });

  test('a longer outage fails the run, naming the setting and the cause', async () => {
    const settings = { 'exchange.max-error-duration': '20ms' };
    await expect(
      runObserved(createShuffleFlow(100, 1), { wrapTransport: simulateOutage(), settings }),
    ).rejects.toMatchObject({
      code: 'EXCHANGE_FAILED',
      message: expect.stringContaining('network unreachable'),
      hint: expect.stringContaining('exchange.max-error-duration'),
    });
  });
});

test.each<[SettingValues, RegExp]>([
  [{ 'exchange.max-response-size': '1023KB' }, /exchange\.max-response-size.*1MB/],
  [{ 'exchange.max-buffer-size': '10B' }, /exchange\.max-buffer-size.*1KB/],
  [{ 'sink.max-buffer-size': 0 }, /sink\.max-buffer-size.*1KB/],
  [{ 'sink.max-broadcast-buffer-size': '-1MB' }, /sink\.max-broadcast-buffer-size.*1KB/],
  [{ 'exchange.client-threads': 0 }, /exchange\.client-threads.*1/],
  [{ 'exchange.concurrent-request-multiplier': 0 }, /exchange\.concurrent-request-multiplier.*1/],
  [{ 'exchange.compression-codec': 'GZIP' }, /exchange\.compression-codec.*LZ4/],
  [{ 'exchange.data-integrity-verification': 'MAYBE' }, /exchange\.data-integrity-verification.*RETRY/],
  [{ 'exchange.max-error-duration': 'soon' }, /exchange\.max-error-duration/],
  [{ 'exchange.max-buffer-size': '1GB', 'worker.memory': '256MB' }, /exchange\.max-buffer-size.*worker\.memory.*256MB/],
])('%j is rejected before the run starts, with the limit named', async (settings, message) => {
  let callCount = 0;
  const error = await runObserved(range(0, 10).pipe(map(() => callCount++)), { settings }).catch((thrown) => thrown);
  expect(error.code).toBe('BAD_SETTING');
  expect(`${error.message} ${error.hint}`).toMatch(message);
  expect(callCount).toBe(0);
});
