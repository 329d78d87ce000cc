/** Test fixture: output buffers behind a real endpoint, and clients that read them, without tasks. */
import { onTestFinished } from 'vitest';
import { createDeferred } from '../../../src/base/async/deferred.ts';
import { NO_CODEC } from '../../../src/base/codecs.ts';
import { Queue } from '../../../src/base/queue.ts';
import { MB } from '../../../src/base/settings/units.ts';
import { type ClientOptions, ExchangeClient } from '../../../src/exchange/client.ts';
import { openEndpoint } from '../../../src/exchange/endpoint.ts';
import { FetchSlots } from '../../../src/exchange/fetch-slots.ts';
import { createHttpConnection } from '../../../src/exchange/http-connection.ts';
import { ALL_CONSUMERS, OutputBuffer } from '../../../src/exchange/output-buffer.ts';
import { createExchangeStats } from '../../../src/exchange/protocol.ts';
import { createHttpTransport } from '../../../src/exchange/transport.ts';
import {
  createFrame,
  createNumbersFrame,
  type Frame,
  FrameKind,
  HEADER_BYTES,
  readFrameNumber,
  sealFrame,
} from '../../../src/page/frame.ts';
import { createRange, TrafficMonitor, type TransportWrapper } from './observed-run.ts';

export const TOKEN = 'the-test-token';

export class Producer {
  readonly outputBuffer: OutputBuffer;
  isReleased = false;
  private readonly unsent = new Queue<{ frame: Frame; target: number }>();
  private pageCount = 0;

  constructor(
    private availableBytes = MB,
    consumerCount = 1,
  ) {
    this.outputBuffer = new OutputBuffer({
      consumerCount,
      maxResponseBytes: MB,
      stats: createExchangeStats(),
      onFreed: (bytes) => this.onFreed(bytes),
      onAllReleased: () => {
        this.isReleased = true;
      },
    });
  }

  /** Each page's body starts with its sequence number. */
  sendPages(count: number, frameBytes = 1024, target = ALL_CONSUMERS): this {
    for (let i = 0; i < count; i++) {
      const body = Buffer.alloc(frameBytes - HEADER_BYTES);
      body.writeDoubleLE(this.pageCount++);
      this.enqueueFrame(createFrame(FrameKind.page, body), target);
    }
    return this;
  }

  sendSignal(kind: FrameKind, value: number): this {
    this.enqueueFrame(createNumbersFrame(kind, value), ALL_CONSUMERS);
    return this;
  }

  sendEnd(): this {
    return this.sendSignal(FrameKind.watermark, Infinity);
  }

  private enqueueFrame(frame: Frame, target: number): void {
    this.unsent.push({ frame: sealFrame(frame, NO_CODEC), target });
    queueMicrotask(() => this.onFreed(0));
  }

  private onFreed(bytes: number): void {
    this.availableBytes += bytes;
    for (let next = this.unsent.at(0); next && next.frame.length <= this.availableBytes; next = this.unsent.at(0)) {
      const { frame, target } = next;
      this.unsent.shift();
      this.availableBytes -= frame.length;
      queueMicrotask(() => this.outputBuffer.add(frame, target));
    }
  }
}

/** Serves `producers[i]` as the output buffer named `i`. */
export async function startEndpoint(producers: Producer[]) {
  const endpoint = await openEndpoint(TOKEN, (name) => producers[Number(name)]?.outputBuffer);
  onTestFinished(() => {
    endpoint.close();
    for (const { outputBuffer } of producers) outputBuffer.close();
  });
  return endpoint;
}

export interface ReadOptions extends Partial<ClientOptions> {
  producerCount?: number;
  consumer?: number;
  token?: string;
  timeoutMs?: number;
  isStalled?: boolean;
  wrapTransport?: TransportWrapper;
}

export function startReader(origin: string, options: ReadOptions = {}) {
  const {
    producerCount = 1,
    consumer = 0,
    token = TOKEN,
    timeoutMs = 30_000,
    wrapTransport = (transport) => transport,
  } = options;
  const http = createHttpTransport(token, timeoutMs);
  const traffic = new TrafficMonitor();
  const transport = traffic.wrapTransport(wrapTransport(http.transport));
  const stats = createExchangeStats();
  const ended = createDeferred();
  const arrivals: { producer: number; page: number }[] = [];
  const signals: { signal: object; precedingPageCount: number }[] = [];
  const unprocessed: number[] = [];
  let { isStalled = false } = options;
  const client: ExchangeClient = new ExchangeClient({
    connections: createRange(producerCount).map((index) =>
      createHttpConnection({ transport, origin, bufferName: `${index}`, consumer, verifiesChecksums: true, stats }),
    ),
    slots: new FetchSlots(25),
    stats,
    limitBytes: MB,
    maxResponseBytes: MB,
    multiplier: 3,
    mergesSegments: false,
    retriesCorruption: false,
    maxErrorMs: 60_000,
    onFrame(frame, producer) {
      arrivals.push({ producer, page: readFrameNumber(frame) });
      if (isStalled) unprocessed.push(frame.length);
      else client.markProcessed(frame.length);
    },
    onSignal(signal) {
      signals.push({ signal, precedingPageCount: arrivals.length });
      if (signal.kind === 'watermark' && signal.time === Infinity) ended.resolve();
    },
    onError: ended.reject,
    ...options,
  });
  onTestFinished(() => {
    client.abort();
    return http.close();
  });
  return {
    client,
    traffic,
    stats,
    arrivals,
    signals,
    /** The sizes of the frames that a stalled reader has not processed. */
    unprocessed,
    ended: ended.promise,
    getPageNumbers: (producer: number) =>
      arrivals.filter((arrival) => arrival.producer === producer).map(({ page }) => page),
    resume() {
      isStalled = false;
      for (const bytes of unprocessed.splice(0)) client.markProcessed(bytes);
    },
  };
}
