/**
 * Buffers a task's output on one edge until each consumer acknowledges it. A frame for several consumers is stored
 * once. The producer sends only as many bytes as `onFreed` has released, so the buffer never exceeds its limit.
 */
import { Queue } from '../base/queue.ts';
import { type Frame, FrameKind, getFrameKind, getRawSize, HEADER_BYTES } from '../page/frame.ts';
import type { Backlog, ExchangeStats, FetchRequest } from './protocol.ts';

export const ALL_CONSUMERS = -1;
const END_FRAME_BYTES = HEADER_BYTES + 24;

export interface Entry {
  frame: Frame;
  rawBytes: number;
  isShared: boolean;
  referenceCount: number;
}

interface Consumer {
  entries: Queue<Entry>;
  /** The token of the first entry. */
  token: number;
  bytes: number;
  pollWaiters: Set<() => void>;
  isReleased: boolean;
}

/** A request error that is not retryable. */
export class InvalidRequestError extends Error {}

export interface OutputBufferOptions {
  consumerCount: number;
  maxResponseBytes: number;
  stats: ExchangeStats;
  onFreed(bytes: number): void;
  /** Called when every consumer has been released. */
  onAllReleased(): void;
}

export class OutputBuffer {
  retainedBytes = 0;
  private readonly consumers: Consumer[];

  constructor(private readonly options: OutputBufferOptions) {
    this.consumers = Array.from({ length: options.consumerCount }, () => ({
      entries: new Queue(),
      token: 0,
      bytes: 0,
      pollWaiters: new Set(),
      isReleased: false,
    }));
  }

  add(frame: Frame, target: number): void {
    const targetConsumers = target === ALL_CONSUMERS ? this.consumers : [this.consumers[target]];
    const activeConsumers = targetConsumers.filter((consumer) => !consumer.isReleased);
    const entry = {
      frame,
      rawBytes: getRawSize(frame),
      isShared: activeConsumers.length > 1,
      referenceCount: activeConsumers.length,
    };
    if (activeConsumers.length === 0) {
      this.options.onFreed(entry.rawBytes);
      return;
    }
    this.retainedBytes += entry.rawBytes;
    this.options.stats.peakSinkBytes = Math.max(this.options.stats.peakSinkBytes, this.retainedBytes);
    for (const consumer of activeConsumers) {
      consumer.entries.push(entry);
      consumer.bytes += entry.rawBytes;
      for (const resolvePoll of consumer.pollWaiters) resolvePoll();
    }
  }

  async handleRequest(
    index: number,
    { token, allowance, waitMs }: FetchRequest,
  ): Promise<{ entries: Entry[]; backlog: Backlog }> {
    const consumer = this.acknowledgeFrames(index, token);
    if (consumer.entries.length === 0 && waitMs > 0) {
      await this.waitForFrame(consumer, waitMs);
      this.acknowledgeFrames(index, token);
    }
    const entries: Entry[] = [];
    let rawBytes = 0;
    let wireBytes = END_FRAME_BYTES;
    for (let entry = consumer.entries.at(0); entry; entry = consumer.entries.at(entries.length)) {
      wireBytes += entry.frame.length;
      if (rawBytes + entry.rawBytes > allowance || wireBytes > this.options.maxResponseBytes) break;
      entries.push(entry);
      rawBytes += entry.rawBytes;
      // End the response at a segment marker or barrier: the client may have to read other producers first.
      if (getFrameKind(entry.frame) === FrameKind.segment || getFrameKind(entry.frame) === FrameKind.barrier) break;
    }
    const firstFrameBytes = consumer.entries.at(entries.length)?.rawBytes ?? 0;
    return { entries, backlog: { bytes: consumer.bytes - rawBytes, firstFrameBytes } };
  }

  release(index: number): void {
    const consumer = this.getConsumer(index);
    if (consumer.isReleased) return;
    consumer.isReleased = true;
    this.dropFrames(consumer, consumer.entries.length);
    for (const resolvePoll of consumer.pollWaiters) resolvePoll();
    if (this.consumers.every(({ isReleased }) => isReleased)) this.options.onAllReleased();
  }

  /** Pending polls are rejected, so that no consumer mistakes the close for the end of the stream. */
  close(): void {
    for (const index of this.consumers.keys()) this.release(index);
  }

  private getConsumer(index: number): Consumer {
    const consumer = this.consumers[index];
    if (!consumer)
      throw new InvalidRequestError(`the consumer index is ${index}, expected 0 to ${this.consumers.length - 1}`);
    return consumer;
  }

  private acknowledgeFrames(index: number, token: number): Consumer {
    const consumer = this.getConsumer(index);
    if (consumer.isReleased) throw new InvalidRequestError(`the output buffer is closed for consumer ${index}`);
    const frameCount = token - consumer.token;
    if (frameCount < 0 || frameCount > consumer.entries.length)
      throw new InvalidRequestError(
        `the frame token is ${token}, expected ${consumer.token} to ${consumer.token + consumer.entries.length}`,
      );
    this.dropFrames(consumer, frameCount);
    return consumer;
  }

  private dropFrames(consumer: Consumer, frameCount: number): void {
    let freedBytes = 0;
    for (let i = 0; i < frameCount; i++) {
      const entry = consumer.entries.shift() as Entry;
      consumer.bytes -= entry.rawBytes;
      if (--entry.referenceCount === 0) freedBytes += entry.rawBytes;
    }
    consumer.token += frameCount;
    this.retainedBytes -= freedBytes;
    if (freedBytes > 0) this.options.onFreed(freedBytes);
  }

  private waitForFrame(consumer: Consumer, waitMs: number): Promise<void> {
    return new Promise((resolve) => {
      const resolvePoll = () => {
        clearTimeout(timer);
        consumer.pollWaiters.delete(resolvePoll);
        resolve();
      };
      const timer = setTimeout(resolvePoll, waitMs);
      consumer.pollWaiters.add(resolvePoll);
    });
  }
}
