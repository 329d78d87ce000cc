import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, onTestFinished, test } from 'vitest';
import { KB, MB } from '../../../src/base/settings/units.ts';
import { FetchCredit } from '../../../src/exchange/fetch-credit.ts';
import { FetchSlots } from '../../../src/exchange/fetch-slots.ts';
import { createExchangeStats } from '../../../src/exchange/protocol.ts';
import { FrameKind } from '../../../src/page/frame.ts';
import { Producer, startEndpoint, startReader } from './fixture.ts';
import { createRange, parseAllowance, type TransportWrapper } from './observed-run.ts';

/** A TCP proxy for `origin`. The callback forwards the endpoint's bytes to the client, or injects a fault. */
async function startTcpProxy(origin: string, onUpstreamData: (chunk: Buffer, client: Socket) => void): Promise<string> {
  const sockets = new Set<Socket>();
  const server = createServer({ noDelay: true }, (client) => {
    const upstream = connect(Number(new URL(origin).port), '127.0.0.1');
    client.pipe(upstream).on('data', (chunk) => client.destroyed || onUpstreamData(chunk, client));
    for (const socket of [client, upstream]) {
      sockets.add(socket);
      socket.on('error', () => {}).on('close', () => [client.destroy(), upstream.destroy()]);
    }
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

describe('connection failures', () => {
  test.each([
    ['before the headers', () => 0],
    ['in the headers', () => 20],
    ['in the body', (length: number) => length >> 1],
    ['before the last byte', (length: number) => length - 1],
    ['after the body', (length: number) => length],
  ])('sockets reset %s leave no gap and no duplicate', async (_, getForwardedBytes) => {
    const endpoint = await startEndpoint([new Producer(16 * KB).sendPages(100).sendEnd()]);
    let chunkCount = 0;
    const origin = await startTcpProxy(endpoint.origin, (chunk, client) => {
      if (++chunkCount % 3 !== 0) client.write(chunk);
      else client.write(chunk.subarray(0, getForwardedBytes(chunk.length)), () => client.resetAndDestroy());
    });
    const reader = startReader(origin, { limitBytes: 8 * KB });
    await reader.ended;
    expect(chunkCount).toBeGreaterThan(9);
    expect(reader.getPageNumbers(0)).toEqual(createRange(100));
  });

  test('responses that arrive in small chunks, split inside their headers, need no retry', async () => {
    const endpoint = await startEndpoint(createRange(3).map(() => new Producer().sendPages(1, 64).sendEnd()));
    let pendingWrite = Promise.resolve();
    const origin = await startTcpProxy(endpoint.origin, (chunk, client) => {
      for (let offset = 0; offset < chunk.length; offset += 11)
        pendingWrite = pendingWrite
          .then(() => sleep(1))
          .then(() => void client.write(chunk.subarray(offset, offset + 11)));
    });
    const reader = startReader(origin, { producerCount: 3, maxErrorMs: 0 });
    await reader.ended;
    expect(reader.arrivals).toHaveLength(3);
  });

  test('a producer that fails while a poll is pending fails its consumer', async () => {
    const producer = new Producer().sendPages(2);
    const reader = startReader((await startEndpoint([producer])).origin);
    await expect.poll(() => reader.arrivals.length === 2 && producer.outputBuffer.retainedBytes === 0).toBe(true);
    producer.outputBuffer.close();
    await expect(reader.ended).rejects.toMatchObject({ code: 'EXCHANGE_FAILED' });
    expect(reader.signals).toEqual([]);
  });

  test('a worker that disconnects while a poll is pending fails its consumer', async () => {
    const producer = new Producer().sendPages(2);
    let isDisconnected = false;
    const sockets = new Set<Socket>();
    const origin = await startTcpProxy((await startEndpoint([producer])).origin, (chunk, client) => {
      sockets.add(client);
      if (isDisconnected) client.destroy();
      else client.write(chunk);
    });
    const reader = startReader(origin, { maxErrorMs: 50 });
    await expect.poll(() => reader.arrivals.length === 2 && producer.outputBuffer.retainedBytes === 0).toBe(true);
    isDisconnected = true;
    for (const socket of sockets) socket.destroy();
    await expect(reader.ended).rejects.toMatchObject({ code: 'EXCHANGE_FAILED' });
    expect(reader.signals).toEqual([]);
  });

  test('a producer restarted under the same address is rejected, and nothing is read twice', async () => {
    const producers = [new Producer().sendPages(20)];
    const reader = startReader((await startEndpoint(producers)).origin, { limitBytes: 4 * KB, isStalled: true });
    await expect.poll(() => reader.arrivals.length).toBe(4);
    // A new attempt uses new output buffer names, so the restarted endpoint does not have the old name.
    producers.pop();
    reader.resume();
    await expect(reader.ended).rejects.toThrow(/output buffer not found/);
    expect(reader.getPageNumbers(0)).toEqual(createRange(4));
  });
});

describe('stalls', () => {
  test('a consumer that stalls for longer than every timeout resumes', async () => {
    const { origin } = await startEndpoint([new Producer().sendPages(50).sendEnd()]);
    const reader = startReader(origin, { limitBytes: 4 * KB, isStalled: true, timeoutMs: 1000, maxErrorMs: 1000 });
    await expect.poll(() => reader.arrivals.length).toBe(4);
    await sleep(2200);
    expect(reader.traffic.activeFetchCount).toBe(0);
    reader.resume();
    await reader.ended;
    expect(reader.getPageNumbers(0)).toEqual(createRange(50));
  });

  test('a stall between two resets does not count as an outage', async () => {
    const { origin } = await startEndpoint([new Producer().sendPages(8).sendEnd()]);
    let fetchCount = 0;
    // The first fetch fills the buffer and is then reset. The second, after the stall, is reset immediately.
    const wrapTransport: TransportWrapper = (transport) => async (request, onChunk) => {
      const fetchNumber = parseAllowance(request) > 0 ? ++fetchCount : 0;
      if (fetchNumber !== 2) await transport(request, onChunk);
      if (fetchNumber === 1 || fetchNumber === 2) throw new Error('the connection was reset');
    };
    const reader = startReader(origin, { limitBytes: 4 * KB, isStalled: true, maxErrorMs: 700, wrapTransport });
    await expect.poll(() => reader.arrivals.length).toBe(4);
    await sleep(900);
    reader.resume();
    await reader.ended;
    expect(reader.getPageNumbers(0)).toEqual(createRange(8));
  });

  test.each([
    ['before its first response', 0],
    ['in the middle of a body', 2000],
  ])('a peer that stops responding %s is detected', async (_, bytes) => {
    const endpoint = await startEndpoint([new Producer().sendPages(8).sendEnd()]);
    let remainingBytes = bytes;
    const origin = await startTcpProxy(endpoint.origin, (chunk, client) => {
      client.write(chunk.subarray(0, remainingBytes));
      remainingBytes = Math.max(0, remainingBytes - chunk.length);
    });
    await expect(startReader(origin, { timeoutMs: 100, maxErrorMs: 0 }).ended).rejects.toThrow(/Timeout/);
  });
});

describe('many producers', () => {
  test('200 bursting producers stay within the buffer of one slow consumer, and are served fairly', async () => {
    const producers = createRange(200).map(() => new Producer());
    const limitBytes = 64 * KB;
    let peakBytes = 0;
    let pendingBytes = 0;
    const wrapTransport: TransportWrapper = (transport) => async (request, onChunk) => {
      let remainingBytes = parseAllowance(request);
      pendingBytes += remainingBytes;
      if (remainingBytes > 0) peakBytes = Math.max(peakBytes, pendingBytes + 4 * KB * reader.unprocessed.length);
      await transport(request, (chunk) => {
        const arrivedBytes = Math.min(remainingBytes, chunk.length);
        remainingBytes -= arrivedBytes;
        pendingBytes -= arrivedBytes;
        onChunk(chunk);
      });
      pendingBytes -= remainingBytes;
    };
    const reader = startReader((await startEndpoint(producers)).origin, {
      producerCount: 200,
      limitBytes,
      isStalled: true,
      wrapTransport,
    });
    await expect.poll(() => reader.traffic.requestCount).toBeGreaterThanOrEqual(200);
    for (const producer of producers) producer.sendPages(8, 4 * KB).sendEnd();
    await expect.poll(() => reader.traffic.nonEmptyPollCount).toBeGreaterThanOrEqual(200);
    await expect
      .poll(() => {
        for (const bytes of reader.unprocessed.splice(0, 8)) reader.client.markProcessed(bytes);
        return reader.arrivals.length === 1600;
      })
      .toBe(true);
    reader.resume();
    await reader.ended;
    for (const producer of createRange(200)) expect(reader.getPageNumbers(producer)).toEqual(createRange(8));
    expect(peakBytes).toBeGreaterThan(limitBytes / 2);
    expect(peakBytes).toBeLessThanOrEqual(limitBytes);
    expect(reader.traffic.peakFetchCount).toBeLessThanOrEqual(25);
    expect(new Set(reader.arrivals.slice(0, 1200).map(({ producer }) => producer)).size).toBe(200);
  });

  test('200 idle producers take no fetch slot or credit from a busy producer', async () => {
    const producers = createRange(201).map(() => new Producer(16 * MB));
    producers[200].sendPages(256, 64 * KB);
    const reader = startReader((await startEndpoint(producers)).origin, { producerCount: 201 });
    await expect.poll(() => reader.arrivals.length).toBe(256);
    expect(reader.getPageNumbers(200)).toEqual(createRange(256));
    expect(reader.traffic.peakFetchCount).toBe(1);
    // The same number of round trips as with no idle producers: 15 pages fit in a response.
    expect(reader.stats.responses).toBe(Math.ceil(256 / 15));
  });

  test('12MB free and 2MB responses allow 18 fetches', () => {
    const options = { limitBytes: 12 * MB, maxResponseBytes: 2 * MB, multiplier: 3 };
    const credit = new FetchCredit({ ...options, slots: new FetchSlots(25), stats: createExchangeStats() });
    const backlog = { bytes: 100 * KB, firstFrameBytes: 100 * KB };
    let grantCount = 0;
    for (const _ of createRange(40))
      credit.requestCredit({ backlog, isRemote: true, isEligible: () => true, onGranted: () => grantCount++ });
    expect(grantCount).toBe(18);
  });
});

describe('signals', () => {
  test('a barrier is delivered after all earlier frames and before all later frames', async () => {
    const producers = [3, 40].map((count) =>
      new Producer(4 * KB).sendPages(count).sendSignal(FrameKind.barrier, 1).sendPages(5).sendEnd(),
    );
    const reader = startReader((await startEndpoint(producers)).origin, { producerCount: 2 });
    await reader.ended;
    expect(reader.signals).toEqual([
      { signal: { kind: 'barrier', id: 1 }, precedingPageCount: 43 },
      { signal: { kind: 'watermark', time: Infinity }, precedingPageCount: 53 },
    ]);
  });

  test('an ended producer counts as having reached every barrier', async () => {
    const producers = [
      new Producer().sendEnd(),
      new Producer().sendSignal(FrameKind.barrier, 1).sendPages(1).sendEnd(),
    ];
    const reader = startReader((await startEndpoint(producers)).origin, { producerCount: 2 });
    await reader.ended;
    expect(reader.signals[0]).toEqual({ signal: { kind: 'barrier', id: 1 }, precedingPageCount: 0 });
  });
});

test('a consumer that is released early frees its frames, and the others finish', async () => {
  const producer = new Producer(8 * KB, 3).sendPages(100).sendEnd();
  const { origin } = await startEndpoint([producer]);
  const releasingReader = startReader(origin, { consumer: 0, limitBytes: KB, isStalled: true });
  const otherReaders = [1, 2].map((consumer) => startReader(origin, { consumer }));
  await expect.poll(() => releasingReader.arrivals.length).toBe(1);
  releasingReader.client.release();
  for (const reader of otherReaders) {
    await reader.ended;
    expect(reader.getPageNumbers(0)).toEqual(createRange(100));
    expect(reader.client.bufferedBytes).toBe(0);
  }
  await expect.poll(() => producer.isReleased).toBe(true);
  expect(producer.outputBuffer.retainedBytes).toBe(0);
  expect(releasingReader.arrivals).toHaveLength(1);
});

test('a frame for several consumers is stored once, until the last acknowledges it', async () => {
  const { outputBuffer } = new Producer(MB, 3).sendPages(1);
  await expect.poll(() => outputBuffer.retainedBytes).toBeGreaterThan(0);
  for (const consumer of createRange(3)) {
    expect(outputBuffer.retainedBytes).toBe(KB);
    await outputBuffer.handleRequest(consumer, { token: 1, allowance: 0, waitMs: 0 });
  }
  expect(outputBuffer.retainedBytes).toBe(0);
});
