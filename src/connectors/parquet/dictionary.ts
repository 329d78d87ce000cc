/** Dictionary encoding of a column. Values are compared by their bytes, which preserves -0 and NaN. */
import { MB } from '../../base/settings/units.ts';
import { createDataReader } from './data-page.ts';

const MAX_ENTRIES = 2 ** 15;
const MAX_BYTES = MB;
/** Maximum ratio of distinct values to total values at which dictionary encoding is used. */
const MAX_DISTINCT_RATIO = 0.5;
/** A column whose first `SAMPLE_SIZE` values are almost all distinct is assumed to have high cardinality. */
const SAMPLE_SIZE = 2048;
const MAX_SAMPLE_ENTRIES = 0.99 * SAMPLE_SIZE;

/** PLAIN-encoded values. Each value occupies at least four bytes. */
export interface PlainValues {
  bytes: Uint8Array;
  count: number;
  /** Start offset of each value, followed by the end offset. If undefined, each value has `width` bytes. */
  starts?: Int32Array;
  width: number;
}

export const getValueOffset = ({ starts, width }: PlainValues, valueIndex: number): number =>
  starts ? starts[valueIndex] : valueIndex * width;

function hashBytes(view: DataView, start: number, end: number): number {
  let hash = view.getInt32(end - 4, true);
  for (let offset = start; offset < end - 4; offset += 4) {
    hash = Math.imul(hash ^ (hash >>> 15), 0x85ebca6b);
    hash = (hash + view.getInt32(offset, true)) | 0;
  }
  return Math.imul(hash ^ (hash >>> 15), 0x9e3779b1);
}

/** Strings have a length prefix, so strings of different lengths differ in the first word. */
function areBytesEqual(view: DataView, start: number, end: number, otherView: DataView, otherStart: number): boolean {
  for (let offset = start; offset < end - 4; offset += 4)
    if (view.getInt32(offset, true) !== otherView.getInt32(otherStart + offset - start, true)) return false;
  return view.getInt32(end - 4, true) === otherView.getInt32(otherStart + end - start - 4, true);
}

/** Returns the distinct entries and each value's entry index, or `undefined` if PLAIN encoding is preferable. */
export function buildDictionary(plainValues: PlainValues): { entries: PlainValues; indexes: Int32Array } | undefined {
  const { count, width } = plainValues;
  const maxEntries = Math.min(MAX_ENTRIES, Math.floor(MAX_DISTINCT_RATIO * count));
  const shift = Math.clz32(2 * maxEntries + 1);
  const slots = new Uint16Array(2 ** (32 - shift));
  const bytes = Buffer.allocUnsafeSlow(
    Math.min(MAX_BYTES, plainValues.starts ? plainValues.starts[count] : maxEntries * width),
  );
  const starts = new Int32Array(maxEntries + 1);
  const indexes = new Int32Array(count);
  const { view } = createDataReader(plainValues.bytes);
  const { view: entryView } = createDataReader(bytes);
  let entryCount = 0;
  // Too many hash collisions cause a fallback to PLAIN encoding, which keeps the running time linear.
  let remainingProbes = 8 * count;
  for (let i = 0, start = 0; i < count; i++) {
    const end = getValueOffset(plainValues, i + 1);
    let slot = hashBytes(view, start, end) >>> shift;
    let entryIndex = slots[slot] - 1;
    while (entryIndex >= 0 && !areBytesEqual(view, start, end, entryView, starts[entryIndex])) {
      if (--remainingProbes < 0) return undefined;
      slot = (slot + 1) & (slots.length - 1);
      entryIndex = slots[slot] - 1;
    }
    if (entryIndex < 0) {
      const offset = starts[entryCount];
      const isHighCardinality = i <= SAMPLE_SIZE && entryCount > MAX_SAMPLE_ENTRIES;
      if (entryCount === maxEntries || isHighCardinality || offset + end - start > bytes.length) return undefined;
      for (let k = start; k < end; k++) bytes[offset + k - start] = plainValues.bytes[k];
      entryIndex = entryCount++;
      starts[entryCount] = offset + end - start;
      slots[slot] = entryCount;
    }
    indexes[i] = entryIndex;
    start = end;
  }
  return { entries: { bytes, count: entryCount, starts, width }, indexes };
}
