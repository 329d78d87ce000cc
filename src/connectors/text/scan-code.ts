/** Code generators shared by the CSV scanner and the NDJSON matcher. */

/** With up to 15 digits, both the digits and the power of ten are exact, so one division rounds as `Number` does. */
const MAX_DIGITS = 15;

export const POWERS_OF_TEN = Float64Array.from({ length: MAX_DIGITS + 1 }, (_, power) => Number(`1e${power}`));

const generateDigitGroupsCode = (variable: string, group: string) => `
  if (byte === ${group} && digitCount > 0 && digitCount <= 3 && bytes[start] !== 48) {
    while (byte === ${group} && digitCount > 0) {
      const groupStart = ++offset;
      while ((byte = bytes[offset]) >= 48 && byte <= 57) { ${variable} = ${variable} * 10 + (byte - 48); offset++; }
      digitCount = offset - groupStart === 3 ? digitCount + 3 : 0;
    }
  }`;

/**
 * Generates code that parses the number at `offset` into `variable`. It sets `byte` to the next byte, `start` to the
 * first digit's offset, and `digitCount` to 0 if the general parser is needed. `decimal` and `group` are expressions
 * for the byte values of the decimal mark and the thousands separator.
 */
export const generateNumberCode = (variable: string, decimal = '46', group?: string): string => `
  isNegative = bytes[offset] === 45;
  if (isNegative) offset++;
  start = offset;
  ${variable} = 0;
  while ((byte = bytes[offset]) >= 48 && byte <= 57) { ${variable} = ${variable} * 10 + (byte - 48); offset++; }
  digitCount = offset - start;
  ${group ? generateDigitGroupsCode(variable, group) : ''}
  if (byte === ${decimal} && digitCount > 0) {
    const fractionStart = ++offset;
    while ((byte = bytes[offset]) >= 48 && byte <= 57) { ${variable} = ${variable} * 10 + (byte - 48); offset++; }
    digitCount = offset === fractionStart ? 0 : digitCount + offset - fractionStart;
    if (digitCount <= ${MAX_DIGITS}) ${variable} /= POWERS_OF_TEN[offset - fractionStart];
  }
  if (digitCount > ${MAX_DIGITS}) digitCount = 0;
  if (isNegative) ${variable} = -${variable};`;

export const NUMBER_VARIABLES_CODE = 'let byte = 0, start = 0, digitCount = 0, isNegative = false;';

/** Generates a word-wise scan that advances `offset` to `stopByte` or a byte with `(byte ^ xorMask) < lowerBound`. */
export function generateSkipCode(lowerBound: number, xorMask: number, stopByte: number): string {
  const broadcastByte = (byte: number) => byte * 0x01010101;
  return `for (;; offset += 4) {
    const word = view.getInt32(offset, true);
    const belowBits = ((word ^ ${broadcastByte(xorMask)}) - ${broadcastByte(lowerBound)}) | 0;
    const equalBits = ((word ^ ${broadcastByte(stopByte)}) - ${broadcastByte(1)}) | 0;
    const stopBits = (belowBits | equalBits) & ~word & 0x80808080;
    if (stopBits !== 0) { offset += (31 - Math.clz32(stopBits & -stopBits)) >> 3; break; }
  }`;
}
