/** The input stream for the path '-', with bounded read-ahead. */
import { finished, type Readable } from 'node:stream';
import { MillraceError } from '../../base/errors/errors.ts';
import { KB } from '../../base/settings/units.ts';

/** Each read is an RPC round trip from a worker, so several chunks are buffered per read. */
const READ_AHEAD_BYTES = 512 * KB;

export class RunInput {
  private stream: Readable | undefined;
  private readonly chunks: Uint8Array[] = [];
  private bufferedBytes = 0;
  private completion: { error: unknown } | undefined;
  private notifyReader = () => {};
  /** Two reusable buffers. Node retains buffers sent over IPC until a full GC, so new allocations would accumulate. */
  private readonly buffers = [Buffer.allocUnsafe(0), Buffer.allocUnsafe(0)];

  constructor(private readonly openStream: () => Readable) {}

  get isOpened(): boolean {
    return this.stream !== undefined;
  }

  /** Returns all buffered bytes, or undefined at the end. The second call after this one overwrites the result. */
  async read(isFirst: boolean): Promise<Uint8Array | undefined> {
    // Two readers would each receive an arbitrary subset of the bytes.
    if (isFirst && this.isOpened) {
      throw new MillraceError('BAD_JOB', "The job reads '-' twice, but that input stream can be read only once.", {
        hint: "Read '-' into one Flow, and use that Flow twice.",
      });
    }
    this.stream ??= this.attachListeners(this.openStream());
    while (this.bufferedBytes === 0 && !this.completion)
      await new Promise<void>((resolve) => (this.notifyReader = resolve));
    if (this.bufferedBytes === 0) {
      if (this.completion?.error) throw this.completion.error;
      return undefined;
    }
    const buffers = this.buffers.reverse();
    if (buffers[0].length < this.bufferedBytes) buffers[0] = Buffer.allocUnsafeSlow(2 * this.bufferedBytes);
    let length = 0;
    for (const chunk of this.chunks.splice(0)) {
      buffers[0].set(chunk, length);
      length += chunk.length;
    }
    this.bufferedBytes = 0;
    this.stream.resume();
    return buffers[0].subarray(0, length);
  }

  /** Destroys the stream, which would keep the process alive if the job did not read it to the end. */
  close(): void {
    this.stream?.destroy();
  }

  private attachListeners(stream: Readable): Readable {
    finished(stream, { writable: false }, (error) => {
      this.completion = { error };
      this.notifyReader();
    });
    stream.on('data', (data: Uint8Array | string) => {
      const chunk = typeof data === 'string' ? Buffer.from(data) : data;
      this.chunks.push(chunk);
      this.bufferedBytes += chunk.length;
      if (this.bufferedBytes >= READ_AHEAD_BYTES) stream.pause();
      this.notifyReader();
    });
    return stream.resume();
  }
}
