/** The executor side of an exchange client. Decodes frames into batches, then releases their buffer capacity. */
import { deserialize } from 'node:v8';
import type { Codec } from '../base/codecs.ts';
import { getErrorMessage, unpackError } from '../base/errors/errors.ts';
import { Queue } from '../base/queue.ts';
import { IDLE_TIME } from '../base/signal-aligner.ts';
import {
  createCorruptPageError,
  decodeFrameBody,
  type Frame,
  FrameKind,
  getFrameKind,
  getRawSize,
  readFrameNumber,
} from '../page/frame.ts';
import { Page } from '../page/page.ts';
import { ColumnBatch } from '../plan/column-batch.ts';
import type { Barrier, Element, Watermark } from '../plan/operator.ts';
import { type Edge, getTotalWeight } from '../plan/planner.ts';
import type { TaskStats } from '../plan/stats.ts';
import type { Input } from './input.ts';

export type InputEvent = { kind: 'frame'; frame: Frame; producer: number } | Watermark | Barrier;

export interface ExchangeInputOptions {
  edge: Edge;
  codec: Codec;
  maxBodyBytes: number;
  stats: TaskStats;
  onProcessed(bytes: number): void;
  release(): void;
}

function decodeError(body: Uint8Array): unknown {
  try {
    return unpackError(deserialize(body));
  } catch (error) {
    throw createCorruptPageError(
      `the ${body.length}-byte body of an error frame cannot be deserialized (${getErrorMessage(error)})`,
    );
  }
}

export class ExchangeInput implements Input {
  private events = new Queue<InputEvent>();
  /** Pending fragments. They do not count toward the buffer limit, so a record larger than the buffer can arrive. */
  private readonly fragmentsByProducer = new Map<number, { fragments: Uint8Array[]; bytes: number }>();
  private isClosed = false;

  constructor(private readonly options: ExchangeInputOptions) {}

  receive(event: InputEvent): void {
    if (this.isClosed) return;
    // Watermarks do not count toward the buffer limit, so coalesce them to bound the queue of a blocked task.
    const lastEvent = this.events.at(this.events.length - 1);
    if (event.kind === 'watermark' && event.time !== IDLE_TIME && lastEvent?.kind === 'watermark')
      lastEvent.time = event.time;
    else this.events.push(event.kind === 'frame' ? event : { ...event });
  }

  poll(): Element | undefined {
    for (let event = this.events.shift(); event; event = this.events.shift()) {
      if (event.kind === 'watermark' && event.time === Infinity && this.fragmentsByProducer.size > 0)
        throw createCorruptPageError(
          `the stream ended with ${this.fragmentsByProducer.size} fragmented records incomplete`,
        );
      if (event.kind !== 'frame') return event;
      const element = this.decodeFrame(event.frame, event.producer);
      this.options.onProcessed(getRawSize(event.frame));
      if (element) return element;
    }
    return undefined;
  }

  close(): void {
    if (this.isClosed) return;
    this.isClosed = true;
    this.events = new Queue();
    this.fragmentsByProducer.clear();
    this.options.release();
  }

  private decodeFrame(frame: Frame, producer: number): Element | undefined {
    const kind = getFrameKind(frame);
    if (kind === FrameKind.segment) return { kind: 'segment', index: readFrameNumber(frame) };
    let body = decodeFrameBody(frame, this.options.codec);
    if (kind === FrameKind.fragment || this.fragmentsByProducer.has(producer)) {
      const pending = this.fragmentsByProducer.getOrInsertComputed(producer, () => ({ fragments: [], bytes: 0 }));
      pending.fragments.push(body);
      pending.bytes += body.length;
      if (pending.bytes > this.options.maxBodyBytes)
        throw createCorruptPageError(
          `fragments total ${pending.bytes} bytes, and record.max-size allows ${this.options.maxBodyBytes}`,
        );
      if (kind === FrameKind.fragment) return undefined;
      this.fragmentsByProducer.delete(producer);
      body = Buffer.concat(pending.fragments);
    }
    if (kind === FrameKind.error) return { kind: 'error', error: decodeError(body) };
    const page = new Page(body);
    const batch = new ColumnBatch(page, page);
    const { stats, edge } = this.options;
    stats.recordsIn += edge.weigh ? getTotalWeight(edge, batch.records) : page.count;
    return batch;
  }
}
