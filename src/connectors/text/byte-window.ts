/** A sliding buffer of received but unconsumed input bytes. It buffers no more than `fill` requests. */
import { KB } from '../../base/settings/units.ts';
import type { OpenFile } from '../../files/file-system.ts';
import { CR, countLineBreaks, PADDING_BYTES } from './chunk.ts';

/** An ordered byte stream. Each buffer is non-empty, and may be overwritten by the following `next` call. */
export type ByteSource = AsyncIterableIterator<Buffer>;

/** Small enough that a chunk and its records stay in the processor's cache. */
export const CHUNK_BYTES = 64 * KB;

export async function* readFileBytes(file: OpenFile, from = 0, to = file.size): ByteSource {
  const buffer = Buffer.allocUnsafe(Math.max(0, Math.min(CHUNK_BYTES, to - from)));
  for (let position = from; position < to; position += CHUNK_BYTES) {
    const length = Math.min(CHUNK_BYTES, to - position);
    await file.read(buffer, 0, length, position);
    yield buffer.subarray(0, length);
  }
}

function raceWithTimeout<T>(timeoutMs: number, promise: Promise<T>): Promise<T | undefined> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => resolve(undefined), timeoutMs);
    promise.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

export class ByteWindow {
  length = 0;
  /** Whether the source is exhausted, so that no bytes follow the window. */
  hasEnded = false;
  private buffer = Buffer.allocUnsafe(PADDING_BYTES);
  private start = 0;
  private remainder: Buffer = Buffer.allocUnsafe(0);
  private pendingRead: Promise<IteratorResult<Buffer>> | undefined;

  constructor(
    private readonly source: ByteSource,
    /** Offset of the window's first byte in the input. */
    public offset = 0,
  ) {}

  /** The buffered data. At least `PADDING_BYTES` of padding follow the first `length` bytes. */
  get bytes(): Buffer {
    return this.buffer.subarray(this.start);
  }

  /** Waits for `length` buffered bytes or end of input. After new bytes, also returns if idle for `idleTimeoutMs`. */
  async fill(length: number, idleTimeoutMs = Infinity): Promise<void> {
    for (const initialLength = this.length; this.length < length && !this.hasEnded;) {
      if (this.remainder.length === 0) {
        const canTimeOut = this.length > initialLength && idleTimeoutMs < Infinity;
        if (canTimeOut && idleTimeoutMs === 0) return;
        this.pendingRead ??= this.source.next();
        const next = await (canTimeOut ? raceWithTimeout(idleTimeoutMs, this.pendingRead) : this.pendingRead);
        if (!next) return;
        this.pendingRead = undefined;
        if (next.done) this.hasEnded = true;
        else this.remainder = next.value;
      }
      this.appendRemainder(length);
    }
  }

  consume(length: number): void {
    this.start += length;
    this.offset += length;
    this.length -= length;
  }

  /** Advances to `offset`, which must be a line start. Returns the number of line breaks skipped. */
  async skipToOffset(offset: number): Promise<number> {
    let lineBreakCount = 0;
    while (this.offset < offset && (this.length > 0 || !this.hasEnded)) {
      await this.fill(Math.min(CHUNK_BYTES, offset - this.offset));
      let length = Math.min(this.length, offset - this.offset);
      // Leave a trailing CR for the next iteration, because it may be the first byte of a CRLF.
      if (length > 1 && this.bytes[length - 1] === CR) length--;
      lineBreakCount += countLineBreaks(this.bytes.toString('latin1', 0, length));
      this.consume(length);
    }
    return lineBreakCount;
  }

  private appendRemainder(limitBytes: number): void {
    const byteCount = Math.min(this.remainder.length, limitBytes - this.length);
    const requiredBytes = this.length + byteCount + PADDING_BYTES;
    if (this.start + requiredBytes > this.buffer.length) {
      const previousBuffer = this.buffer;
      if (requiredBytes > previousBuffer.length)
        this.buffer = Buffer.allocUnsafe(this.length >= CHUNK_BYTES ? limitBytes + PADDING_BYTES : requiredBytes * 2);
      previousBuffer.copy(this.buffer, 0, this.start, this.start + this.length);
      this.start = 0;
    }
    this.length += this.remainder.copy(this.buffer, this.start + this.length, 0, byteCount);
    this.remainder = this.remainder.subarray(byteCount);
  }
}
