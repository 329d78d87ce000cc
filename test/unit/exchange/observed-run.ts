/** Runs flows with every exchange on real sockets, and measures the traffic at the transport layer. */
import { type Flow, map, range, repartition, type SettingValues } from 'millrace';
import { NODE } from '../../../dsl/flow.ts';
import { runInThread } from '../../../dsl/run-in-thread.ts';
import { createInThreadCluster } from '../../../src/cluster/in-thread.ts';
import type { Transport, TransportRequest } from '../../../src/exchange/transport.ts';
import { FrameKind, getFrameKind, getRawSize, HEADER_BYTES, readFrameNumber } from '../../../src/page/frame.ts';
import { FrameReader } from '../../../src/page/frame-reader.ts';

export type TransportWrapper = (transport: Transport) => Transport;

export const parseAllowance = ({ path }: TransportRequest) => Number(/allowance=(\d+)/.exec(path)?.[1] ?? 0);
export const createRange = (count: number) => Array.from({ length: count }, (_, index) => index);
export const sortAscending = (numbers: number[]) => numbers.toSorted((a, b) => a - b);

export const createWideRow = (id: number) => ({ id, text: `row ${id} `.padEnd(1000, 'abc') });
/** Records of about 1KB each, all sent through one round-robin exchange. */
export const createShuffleFlow = (count: number, taskCount?: number) =>
  range(0, count).pipe(
    map(createWideRow),
    repartition(taskCount),
    map(({ id }) => id),
  );

export class TrafficMonitor {
  requestCount = 0;
  /** The number of polls that reported a backlog. */
  nonEmptyPollCount = 0;
  bodyBytes = 0;
  maxBodyBytes = 0;
  /** The peak bytes that an output buffer reported for one client: a response plus its backlog. */
  maxRetainedBytes = 0;
  activeFetchCount = 0;
  peakFetchCount = 0;
  /** The peak bytes requested and not yet received. */
  peakAllowedBytes = 0;
  private allowedBytes = 0;

  readonly wrapTransport: TransportWrapper = (transport) => async (request, onChunk) => {
    const allowance = parseAllowance(request);
    let bodyBytes = 0;
    let retainedBytes = 0;
    let pendingBytes = allowance;
    const reader = new FrameReader((frame) => {
      const bytes = getFrameKind(frame) === FrameKind.endOfResponse ? 0 : getRawSize(frame);
      retainedBytes += bytes || readFrameNumber(frame, 1);
      pendingBytes -= bytes;
      this.allowedBytes -= bytes;
    });
    this.requestCount++;
    this.activeFetchCount += Math.sign(allowance);
    this.allowedBytes += allowance;
    this.peakFetchCount = Math.max(this.peakFetchCount, this.activeFetchCount);
    this.peakAllowedBytes = Math.max(this.peakAllowedBytes, this.allowedBytes);
    try {
      await transport(request, (chunk) => {
        bodyBytes += chunk.length;
        this.bodyBytes += chunk.length;
        reader.write(chunk);
        onChunk(chunk);
      });
      if (allowance === 0 && retainedBytes > 0) this.nonEmptyPollCount++;
    } finally {
      this.activeFetchCount -= Math.sign(allowance);
      this.allowedBytes -= pendingBytes;
      this.maxBodyBytes = Math.max(this.maxBodyBytes, bodyBytes);
      this.maxRetainedBytes = Math.max(this.maxRetainedBytes, retainedBytes);
    }
  };
}

/** Blocks fetches until the promise resolves. Polls are not blocked. */
export const blockFetches =
  (unblocked: Promise<unknown>): TransportWrapper =>
  (transport) =>
  async (request, onChunk) => {
    if (parseAllowance(request) > 0) await unblocked;
    return transport(request, onChunk);
  };

/** Calls `corrupt` to modify the first `frameCount` frames of `kind` in place. */
export function corruptFrames(kind: FrameKind, frameCount: number, corrupt: (frame: Buffer) => void): TransportWrapper {
  let remainingCount = frameCount;
  return (transport) => (request, onChunk) => {
    const reader = new FrameReader((frame) => {
      const copy = Buffer.from(frame);
      if (getFrameKind(frame) === kind && frame.length > HEADER_BYTES && remainingCount-- > 0) corrupt(copy);
      onChunk(copy);
    });
    return transport(request, (chunk) => reader.write(chunk));
  };
}

export interface ObservedOptions {
  settings?: SettingValues;
  workers?: number;
  partitions?: number;
  splitSize?: number;
  traffic?: TrafficMonitor;
  /** Wraps the transport between the traffic observer and the socket. */
  wrapTransport?: TransportWrapper;
}

export async function runObserved<T>(flows: Flow<T> | Flow<T>[], options: ObservedOptions = {}) {
  const {
    workers = 1,
    partitions = 2,
    splitSize,
    traffic = new TrafficMonitor(),
    wrapTransport = (transport) => transport,
  } = options;
  const { chunks, outcome } = runInThread(
    [flows].flat().map((flow) => flow[NODE]),
    {
      cluster: createInThreadCluster({
        size: workers,
        wrapTransport: (transport) => traffic.wrapTransport(wrapTransport(transport)),
      }),
      partitions,
      layers: { config: { 'exchange.bypass-loopback': false }, set: options.settings },
      tuning: { splitSize },
    },
  );
  const records: T[] = [];
  for await (const { content } of chunks) for (const record of content) records.push(record as T);
  return { records, traffic, summary: (await outcome).summary };
}
