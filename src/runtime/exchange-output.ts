/**
 * The executor side of an output buffer. Encodes records into frames, and sends a frame only when the buffer has
 * capacity for it. Pending frames block the task, or are written to disk on a spilling edge.
 */
import { serialize } from 'node:v8';
import type { Codec } from '../base/codecs.ts';
import { packError } from '../base/errors/errors.ts';
import { Queue } from '../base/queue.ts';
import { ALL_CONSUMERS } from '../exchange/output-buffer.ts';
import {
  createFrame,
  createNumbersFrame,
  type Frame,
  FrameKind,
  getRawSize,
  sealFrame,
  splitFrame,
} from '../page/frame.ts';
import { PAGE_BYTES, PageEncoder } from '../page/page-encoder.ts';
import type { Extent, SpillFile } from '../page/spill.ts';
import type { Batch, Element } from '../plan/operator.ts';
import { type Edge, getTotalWeight } from '../plan/planner.ts';
import type { EdgeWiring } from '../protocol/wiring.ts';

export interface ExchangeOutputOptions {
  edge: Edge;
  wiring: EdgeWiring;
  /** For each consumer, whether its frames cross a socket. */
  isRemote: boolean[];
  /** The initial round-robin target, so that producers with few records do not all select the same consumer. */
  firstTarget: number;
  codec: Codec;
  maxRecordBytes: number;
  createSpillFile(): SpillFile;
  send(frame: Frame, target: number): void;
}

/** With many consumers, pages are encoded earlier to limit the unencoded records to this many full pages. */
const MAX_BUFFERED_PAGES = 8;

export class ExchangeOutput {
  /** Set when all consumers have closed. */
  isAborted = false;
  private readonly encoder: PageEncoder;
  /** Records not yet encoded into a page, indexed by consumer. A broadcast edge has a single array. */
  private readonly bufferedRecords: unknown[][];
  private pendingFrames = new Queue<{ target: number; rawBytes: number; frame: Frame | Extent }>();
  private availableBytes: number;
  private nextTarget: number;
  private spillFile: SpillFile | undefined;

  constructor(private readonly options: ExchangeOutputOptions) {
    const { wiring, isRemote, maxRecordBytes, firstTarget } = options;
    this.encoder = new PageEncoder(maxRecordBytes, Math.min(PAGE_BYTES, wiring.frameBytes / 2));
    this.bufferedRecords = wiring.edge.route === 'broadcast' ? [[]] : isRemote.map(() => []);
    this.availableBytes = wiring.outputBufferBytes;
    this.nextTarget = firstTarget;
  }

  get isDrained(): boolean {
    return this.pendingFrames.length === 0;
  }

  get isFull(): boolean {
    return !this.isDrained && !this.options.edge.spills;
  }

  get hasBufferedRecords(): boolean {
    return this.bufferedRecords.some((records) => records.length > 0);
  }

  getTotalWeight(records: unknown[]): number {
    return getTotalWeight(this.options.edge, records);
  }

  write(element: Element): void {
    if (this.isAborted) return;
    if (element.kind === 'batch') {
      this.routeBatch(element);
      return;
    }
    if (element.kind === 'segment' && !this.options.edge.isOrdered) return;
    this.flush();
    if (element.kind === 'error')
      this.enqueueFrame(createFrame(FrameKind.error, serialize(packError(element.error))), ALL_CONSUMERS);
    else {
      const value = element.kind === 'segment' ? element.index : element.kind === 'barrier' ? element.id : element.time;
      this.enqueueFrame(createNumbersFrame(FrameKind[element.kind], value), ALL_CONSUMERS);
    }
  }

  /** Encodes and sends all partially filled pages. */
  flush(): void {
    for (const target of this.bufferedRecords.keys()) this.encodePages(target);
  }

  onBytesFreed(bytes: number): void {
    this.availableBytes += bytes;
    for (
      let next = this.pendingFrames.at(0);
      next && next.rawBytes <= this.availableBytes;
      next = this.pendingFrames.at(0)
    ) {
      this.pendingFrames.shift();
      this.availableBytes -= next.rawBytes;
      this.options.send(
        next.frame instanceof Uint8Array ? next.frame : (this.spillFile as SpillFile).read(next.frame),
        next.target,
      );
    }
    if (this.isDrained) this.spillFile?.close();
  }

  abort(): void {
    this.isAborted = true;
    this.pendingFrames = new Queue();
    for (const records of this.bufferedRecords) records.length = 0;
  }

  private routeBatch({ records, target }: Batch): void {
    const { bufferedRecords } = this;
    if (target === undefined && bufferedRecords.length > 1) {
      for (const record of records) bufferedRecords[this.nextTarget++ % bufferedRecords.length].push(record);
      for (const consumer of bufferedRecords.keys()) this.encodePagesIfFull(consumer);
      return;
    }
    const index = target ?? 0;
    bufferedRecords[index] = bufferedRecords[index].concat(records);
    this.encodePagesIfFull(index);
  }

  private encodePagesIfFull(target: number): void {
    const rowThreshold = this.encoder.rowsPerPage * Math.min(0.7, MAX_BUFFERED_PAGES / this.bufferedRecords.length);
    if (this.bufferedRecords[target].length >= rowThreshold) this.encodePages(target);
  }

  private encodePages(target: number): void {
    const records = this.bufferedRecords[target];
    if (records.length === 0) return;
    this.bufferedRecords[target] = [];
    const destination = this.options.edge.route === 'broadcast' ? ALL_CONSUMERS : target;
    for (const frame of this.encoder.encode(records)) this.enqueueFrame(frame, destination);
  }

  private enqueueFrame(sourceFrame: Frame, target: number): void {
    const { wiring, isRemote, codec } = this.options;
    const crossesSocket = target === ALL_CONSUMERS ? isRemote.includes(true) : isRemote[target];
    for (const fragment of splitFrame(sourceFrame, wiring.frameBytes)) {
      const rawBytes = getRawSize(fragment);
      const shouldSpill = wiring.edge.spills && (!this.isDrained || rawBytes > this.availableBytes);
      const frame = crossesSocket || shouldSpill ? sealFrame(fragment, codec) : fragment;
      if (shouldSpill) this.spillFile ??= this.options.createSpillFile();
      this.pendingFrames.push({
        target,
        rawBytes,
        frame: shouldSpill ? (this.spillFile as SpillFile).append(frame) : frame,
      });
      this.onBytesFreed(0);
    }
  }
}
