/** Parquet's RLE/bit-packing hybrid encoding. Replaces the library's version, which makes a function call per byte. */

type Values = Uint8Array | Int32Array;

/** A wider value may not fit in a 32-bit word after a bit offset of up to 7. */
const MAX_WORD_BITS = 25;

function readBits(bytes: Uint8Array, bitOffset: number, bitWidth: number): number {
  let value = 0;
  for (let i = 0; i < bitWidth; i++) value |= ((bytes[(bitOffset + i) >>> 3] >>> ((bitOffset + i) & 7)) & 1) << i;
  return value;
}

function unpackBits(
  bytes: Uint8Array,
  view: DataView,
  offset: number,
  bitWidth: number,
  output: Values,
  outputIndex: number,
  count: number,
): void {
  const mask = (1 << bitWidth) - 1;
  const wordReadCount =
    bitWidth > MAX_WORD_BITS ? 0 : Math.min(count, Math.floor((8 * (bytes.length - offset - 4)) / bitWidth));
  let bitOffset = 8 * offset;
  let i = 0;
  for (; i < wordReadCount; i++, bitOffset += bitWidth)
    output[outputIndex + i] = (view.getInt32(bitOffset >>> 3, true) >> (bitOffset & 7)) & mask;
  for (; i < count; i++, bitOffset += bitWidth) output[outputIndex + i] = readBits(bytes, bitOffset, bitWidth);
}

/** Fills `output` with decoded values. `bitWidth` is 1 to 32. */
export function readRuns(bytes: Uint8Array, bitWidth: number, output: Values): void {
  if (bitWidth > 32) throw new Error(`a page has a bit width of ${bitWidth}, expected at most 32`);
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  for (let offset = 0, decodedCount = 0; decodedCount < output.length;) {
    let header = 0;
    for (let shift = 0, byte = 0x80; byte >= 0x80; shift += 7) {
      byte = bytes[offset++];
      header |= (byte & 0x7f) << shift;
    }
    const isPacked = header & 1;
    const count = Math.min(output.length - decodedCount, (header >>> 1) * (isPacked ? 8 : 1));
    const length = Math.ceil(((isPacked ? count : 1) * bitWidth) / 8);
    if (offset + length > bytes.length)
      throw new Error(`a run ends at byte ${offset + length}, past the data length of ${bytes.length}`);
    if (isPacked) unpackBits(bytes, view, offset, bitWidth, output, decodedCount, count);
    else output.fill(readBits(bytes, 8 * offset, 8 * length), decodedCount, decodedCount + count);
    offset += length;
    decodedCount += count;
  }
}

/** The encoder chooses between RLE and bit-packing for each block of this many values. */
const BLOCK_VALUES = 256;

function writeVarint(bytes: Uint8Array, offset: number, value: number): number {
  let [end, remainder] = [offset, value];
  for (; remainder >= 0x80; remainder >>>= 7) bytes[end++] = remainder | 0x80;
  bytes[end] = remainder;
  return end + 1;
}

function packBits(values: Values, from: number, to: number, bitWidth: number, bytes: Uint8Array, offset: number): void {
  let end = offset;
  let word = 0;
  let filledBits = 0;
  for (let i = from; i < to; i++) {
    word |= values[i] << filledBits;
    for (filledBits += bitWidth; filledBits >= 8; filledBits -= 8, word >>>= 8) bytes[end++] = word;
  }
  if (filledBits > 0) bytes[end] = word;
}

function findRunEnd(values: Values, from: number): number {
  const first = values[from];
  let end = from + 1;
  while (end < values.length && values[end] === first) end++;
  return end;
}

/** Encodes `values` with a `bitWidth` of 1 to 24. The first `prefixBytes` bytes are reserved for the caller. */
export function writeRuns(values: Values, bitWidth: number, prefixBytes = 0): Uint8Array {
  const blockCount = Math.ceil(values.length / BLOCK_VALUES);
  const bytes = new Uint8Array(prefixBytes + Math.ceil(values.length / 8) * bitWidth + 8 * blockCount);
  let offset = prefixBytes;
  for (let from = 0, to = 0; from < values.length; from = to) {
    const blockEnd = Math.min(values.length, from + BLOCK_VALUES);
    to = findRunEnd(values, from);
    if (to >= blockEnd) {
      offset = writeVarint(bytes, offset, 2 * (to - from));
      packBits(values, from, from + 1, bitWidth, bytes, offset);
      offset += Math.ceil(bitWidth / 8);
    } else {
      to = blockEnd;
      const groupCount = Math.ceil((to - from) / 8);
      offset = writeVarint(bytes, offset, 2 * groupCount + 1);
      packBits(values, from, to, bitWidth, bytes, offset);
      offset += groupCount * bitWidth;
    }
  }
  return bytes.subarray(0, offset);
}
