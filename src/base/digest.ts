/** A 64-bit hash of a record's content. Equal records have equal hashes on every thread. */

const floatBuffer = new Float64Array(1);
const floatWords = new Int32Array(floatBuffer.buffer);
/** Limits the recursion depth for cyclic or deeply nested values. */
const MAX_DEPTH = 32;

let low = 0;
let high = 0;

function mixWord(word: number): void {
  low = Math.imul(low ^ word, 0x9e3779b1);
  low ^= low >>> 15;
  high = Math.imul(high + word + low, 0x85ebca6b);
  high ^= high >>> 13;
}

/** Inlines `mixWord` for each code unit, using local variables so that the state stays in registers. */
function mixText(text: string): void {
  mixWord(text.length);
  let localLow = low | 0;
  let localHigh = high | 0;
  for (let i = 0; i < text.length; i++) {
    localLow = Math.imul(localLow ^ text.charCodeAt(i), 0x9e3779b1);
    localLow ^= localLow >>> 15;
    localHigh = Math.imul((localHigh + text.charCodeAt(i) + localLow) | 0, 0x85ebca6b);
    localHigh ^= localHigh >>> 13;
  }
  low = localLow;
  high = localHigh;
}

function mixValue(value: unknown, ancestors: unknown[]): void {
  mixWord((typeof value).charCodeAt(0) + 256 * (typeof value).charCodeAt(1));
  if (typeof value === 'number' && !Number.isNaN(value)) {
    floatBuffer[0] = value;
    mixWord(floatWords[0]);
    mixWord(floatWords[1]);
  } else if (typeof value !== 'object' || value === null) mixText(String(value));
  else if (value instanceof Date) mixValue(value.getTime(), ancestors);
  else if (value instanceof RegExp || value instanceof Error) mixText(String(value));
  else if (ancestors.length < MAX_DEPTH && !ancestors.includes(value)) {
    ancestors.push(value);
    const items =
      value instanceof ArrayBuffer
        ? new Uint8Array(value)
        : Array.isArray(value) ||
            value instanceof Map ||
            value instanceof Set ||
            (ArrayBuffer.isView(value) && 'length' in value)
          ? value
          : Object.entries(value);
    for (const item of items as Iterable<unknown>) mixValue(item, ancestors);
    ancestors.pop();
    mixWord(-1);
  }
}

export function computeDigest(value: unknown): [number, number] {
  low = 1;
  high = 2;
  mixValue(value, []);
  mixWord(0);
  return [low, high];
}
