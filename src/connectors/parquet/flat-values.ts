/** Off-heap storage for a column of numbers, dates, bigints or strings, in a layout close to Parquet's encoding. */
import { ensureCapacity } from '../../base/memory.ts';
import type { Kind } from './shape.ts';
import { StringList } from './string-list.ts';

const FLAT_KINDS = ['integer', 'number', 'Date', 'bigint', 'string'] as const;
export type FlatKind = (typeof FLAT_KINDS)[number];

export const isFlatKind = (kind: Kind): kind is FlatKind => FLAT_KINDS.includes(kind as FlatKind);

export const isInt32 = (value: number): boolean => (value | 0) === value && (value !== 0 || 1 / value > 0);

export class FlatValues {
  /** Number of non-null values. Nulls are not stored. */
  count = 0;
  /** 1 for each row with a value. */
  present = new Uint8Array(8);
  numbers = new Float64Array(8);
  /** A view of `numbers`. */
  bigints: BigInt64Array | undefined;
  readonly strings: StringList | undefined;

  constructor(public kind: FlatKind) {
    this.bigints = kind === 'bigint' ? new BigInt64Array(this.numbers.buffer) : undefined;
    this.strings = kind === 'string' ? new StringList() : undefined;
  }

  /** Returns false and stores nothing if `value` is not valid for `kind`. */
  addValue(row: number, value: unknown): boolean {
    const { kind, count, strings } = this;
    if (strings) {
      if (typeof value !== 'string' || !strings.addString(value)) return false;
    } else {
      if (count === this.numbers.length) this.growBuffer();
      if (typeof value === 'number') {
        if (kind !== 'number' && !(kind === 'integer' && isInt32(value))) return false;
        this.numbers[count] = value;
      } else if (typeof value === 'bigint') {
        if (!this.bigints || BigInt.asIntN(64, value) !== value) return false;
        this.bigints[count] = value;
      } else {
        const ms = kind === 'Date' && value instanceof Date ? value.getTime() : Number.NaN;
        if (Number.isNaN(ms)) return false;
        this.numbers[count] = ms;
      }
    }
    if (row >= this.present.length) this.present = ensureCapacity(this.present, row + 1);
    this.present[row] = 1;
    this.count++;
    return true;
  }

  /** Returns one value per row, with `null` for missing values and dates as epoch milliseconds. */
  toArray(rowCount: number): unknown[] {
    const stored = this.strings?.toArray() ?? this.bigints ?? this.numbers;
    let valueIndex = 0;
    return Array.from({ length: rowCount }, (_, row) => (this.present[row] ? stored[valueIndex++] : null));
  }

  private growBuffer(): void {
    this.numbers = ensureCapacity(this.numbers, this.count + 1);
    this.bigints &&= new BigInt64Array(this.numbers.buffer);
  }
}
