/** Writes integers four digits at a time. Each function returns the end offset and may overrun it by 3 bytes. */

const ZEROS = 0x30303030;
/** The digits of 0000 to 9999, each as one little-endian word. */
const FOUR_DIGIT_WORDS = new Int32Array(10_000);
FOUR_DIGIT_WORDS[0] = ZEROS;
for (let n = 1; n < FOUR_DIGIT_WORDS.length; n++)
  FOUR_DIGIT_WORDS[n] = (FOUR_DIGIT_WORDS[(n / 10) | 0] >>> 8) | ((0x30 + (n % 10)) << 24);

function writeLeadingDigits(view: DataView, offset: number, value: number): number {
  const nonZero = (FOUR_DIGIT_WORDS[value] ^ ZEROS) | 0x01000000;
  const skippedBits = (31 - Math.clz32(nonZero & -nonZero)) & 24;
  view.setInt32(offset, FOUR_DIGIT_WORDS[value] >>> skippedBits, true);
  return offset + 4 - (skippedBits >> 3);
}

/** Writes `value` as exactly eight digits, with leading zeros. */
export function writeEightDigits(view: DataView, offset: number, value: number): number {
  const high = (value / 1e4) | 0;
  view.setInt32(offset, FOUR_DIGIT_WORDS[high], true);
  view.setInt32(offset + 4, FOUR_DIGIT_WORDS[value - high * 1e4], true);
  return offset + 8;
}

/** `value` must be a non-negative 32-bit integer. */
export function writeDigits(view: DataView, offset: number, value: number): number {
  if (value < 1e4) return writeLeadingDigits(view, offset, value);
  if (value >= 1e8) return writeEightDigits(view, writeLeadingDigits(view, offset, (value / 1e8) | 0), value % 1e8);
  const high = (value / 1e4) | 0;
  const end = writeLeadingDigits(view, offset, high);
  view.setInt32(end, FOUR_DIGIT_WORDS[value - high * 1e4], true);
  return end + 4;
}

/** Writes a decimal point and up to four digits. `tenThousandths` must be from 1 to 9999. */
export function writeFraction(view: DataView, offset: number, tenThousandths: number): number {
  view.setUint8(offset, 46);
  view.setInt32(offset + 1, FOUR_DIGIT_WORDS[tenThousandths], true);
  return offset + 5 - (Math.clz32(FOUR_DIGIT_WORDS[tenThousandths] ^ ZEROS) >> 3);
}
