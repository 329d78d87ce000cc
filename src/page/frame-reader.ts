/** Splits a byte stream into frames. Each frame gets its own buffer, so it can be transferred to another thread. */
import { type Frame, HEADER_BYTES, parseWireSize } from './frame.ts';

export class FrameReader {
  private readonly header = new Uint8Array(HEADER_BYTES);
  private target: Uint8Array = this.header;
  private filledBytes = 0;

  constructor(private readonly onFrame: (frame: Frame) => void) {}

  write(chunk: Uint8Array): void {
    for (let offset = 0; offset < chunk.length;) {
      const byteCount = Math.min(chunk.length - offset, this.target.length - this.filledBytes);
      this.target.set(
        byteCount === chunk.length ? chunk : chunk.subarray(offset, offset + byteCount),
        this.filledBytes,
      );
      this.filledBytes += byteCount;
      offset += byteCount;
      if (this.target === this.header && this.filledBytes === HEADER_BYTES) {
        this.target = Buffer.allocUnsafeSlow(parseWireSize(this.header));
        this.target.set(this.header);
      }
      if (this.target !== this.header && this.filledBytes === this.target.length) {
        const frame = this.target;
        this.target = this.header;
        this.filledBytes = 0;
        this.onFrame(frame);
      }
    }
  }
}
