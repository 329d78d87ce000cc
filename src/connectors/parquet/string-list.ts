/** A list of strings in Parquet's PLAIN encoding: a four-byte length followed by UTF-8 bytes. */
import { ensureCapacity } from '../../base/memory.ts';

/** For longer strings, `Buffer.write` is faster than a JavaScript loop. */
const MAX_LOOPED_LENGTH = 48;

export class StringList {
  bytes = Buffer.alloc(64);
  /** Offset of each string's length prefix, followed by the end offset of the last string. */
  starts = new Int32Array(8);
  count = 0;

  /** Returns false if `text` contains a lone surrogate, which UTF-8 cannot encode. */
  addString(text: string): boolean {
    const start = this.starts[this.count] + 4;
    let { length } = text;
    if (start + 3 * length > this.bytes.length) {
      const newBuffer = Buffer.allocUnsafeSlow(Math.max(start + 3 * length, 2 * this.bytes.length));
      this.bytes.copy(newBuffer, 0, 0, start - 4);
      this.bytes = newBuffer;
    }
    const { bytes } = this;
    let codeBits = length > MAX_LOOPED_LENGTH ? 0x80 : 0;
    if (codeBits === 0) {
      for (let i = 0; i < length; i++) {
        const code = text.charCodeAt(i);
        codeBits |= code;
        bytes[start + i] = code;
      }
    }
    if (codeBits >= 0x80) {
      if (!text.isWellFormed()) return false;
      length = bytes.write(text, start);
    }
    bytes[start - 4] = length;
    bytes[start - 3] = length >>> 8;
    bytes[start - 2] = length >>> 16;
    bytes[start - 1] = length >>> 24;
    if (++this.count === this.starts.length) this.starts = ensureCapacity(this.starts, this.count + 1);
    this.starts[this.count] = start + length;
    return true;
  }

  toArray(): string[] {
    const { bytes, starts } = this;
    return Array.from({ length: this.count }, (_, i) => bytes.toString('utf8', starts[i] + 4, starts[i + 1]));
  }
}
