/** An in-memory tail of a local run's log. The complete log is written to the terminal. */
import { KB } from '../../base/settings/units.ts';
import type { LineChunk } from '../../client/api-types.ts';
import { countLines, sliceChunk } from '../../store/chunk-store.ts';
import { LIMITS } from '../limits.ts';
import { createLogGapNotice } from '../runs/run-reader.ts';
import { Watchers } from '../runs/watchers.ts';

/** Small writes are coalesced up to this size. An unterminated line is flushed when it reaches this size. */
const CHUNK_BYTES = 16 * KB;
const TOPIC = 'log';

export class LocalLog {
  private readonly chunks: LineChunk[] = [];
  private readonly watchers = new Watchers(new AbortController().signal);
  private retainedBytes = 0;
  private partialLine = '';
  private isClosed = false;

  write(text: string): void {
    const buffered = this.partialLine + text;
    const endIndex = buffered.lastIndexOf('\n') + 1;
    const isLineTooLong = buffered.length - endIndex >= CHUNK_BYTES;
    this.partialLine = isLineTooLong ? '' : buffered.slice(endIndex);
    if (isLineTooLong || endIndex > 0)
      this.appendChunk(Buffer.from(isLineTooLong ? `${buffered}\n` : buffered.slice(0, endIndex)));
  }

  close(): void {
    if (this.partialLine) this.write('\n');
    this.isClosed = true;
    this.watchers.notifyWatchers(TOPIC);
  }

  async *read(startOffset: number, follow: boolean, signal: AbortSignal): AsyncGenerator<LineChunk> {
    let offset = startOffset;
    const findNextChunk = () => this.chunks.find((chunk) => chunk.offset + chunk.count > offset);
    for await (const _ of this.watchers.watchChanges(TOPIC, signal)) {
      for (let chunk = findNextChunk(); chunk; chunk = findNextChunk()) {
        if (chunk.offset > offset) yield createLogGapNotice(offset, chunk.offset, LIMITS.logBytes);
        const { position, bytes } = sliceChunk({ position: chunk.offset, bytes: chunk.bytes }, offset);
        offset = chunk.offset + chunk.count;
        yield { offset: position, count: offset - position, bytes };
      }
      if (!follow || this.isClosed) return;
    }
  }

  private appendChunk(bytes: Buffer): void {
    const { chunks } = this;
    const lastChunk = chunks.at(-1);
    const lineCount = countLines(bytes);
    if (lastChunk && lastChunk.bytes.length < CHUNK_BYTES)
      chunks[chunks.length - 1] = {
        ...lastChunk,
        count: lastChunk.count + lineCount,
        bytes: Buffer.concat([lastChunk.bytes, bytes]),
      };
    else chunks.push({ offset: lastChunk ? lastChunk.offset + lastChunk.count : 0, count: lineCount, bytes });
    this.retainedBytes += bytes.length;
    while (this.retainedBytes - chunks[0].bytes.length >= LIMITS.logBytes)
      this.retainedBytes -= (chunks.shift() as LineChunk).bytes.length;
    this.watchers.notifyWatchers(TOPIC);
  }
}
