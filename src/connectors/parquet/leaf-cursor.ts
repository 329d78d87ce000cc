/** A cursor over the values of one leaf column, and over their definition and repetition levels. */
import { MillraceError } from '../../base/errors/errors.ts';
import type { DataPage } from './data-page.ts';
import type { PageReader } from './page-reader.ts';

const MAX_ROW_VALUES = 2 ** 24;

export class LeafCursor {
  page: DataPage = {
    valueCount: 0,
    definitions: new Uint8Array(0),
    repetitions: new Uint8Array(0),
    stored: [],
    estimatedBytes: 0,
  };
  /** Indexes in `page` of the next level and the next value. */
  level = 0;
  value = 0;
  /** Number of complete, unread rows in `page`. */
  remainingRows = 0;
  rowBytes = 0;

  constructor(private readonly pageReader: PageReader) {}

  async loadRows(): Promise<void> {
    while (this.remainingRows === 0) {
      const nextPage = await this.pageReader.readPage();
      this.page = this.level < this.page.valueCount ? this.prependPartialRow(nextPage) : nextPage;
      this.level = 0;
      this.value = 0;
      const { valueCount, repetitions, estimatedBytes } = this.page;
      let rowCount = valueCount;
      for (let i = 0; i < repetitions.length; i++) if (repetitions[i] > 0) rowCount--;
      this.rowBytes = (estimatedBytes + 8 * valueCount) / (rowCount || 1);
      // The last row's list may continue in the next page.
      this.remainingRows = repetitions.length > 0 && !this.pageReader.isDone ? Math.max(0, rowCount - 1) : rowCount;
    }
  }

  /** Returns the next non-null value. */
  readValue(): unknown {
    return this.getValue(this.page, this.value++);
  }

  private getValue({ stored, dictionary, decode }: DataPage, index: number): unknown {
    const value = dictionary ? dictionary[stored[index] as number] : stored[index];
    if (value === undefined) throwMissingValue();
    return decode ? decode(value as never) : value;
  }

  /** Prepends the incomplete row to `nextPage`. The encodings may differ, so values are decoded into a dictionary. */
  private prependPartialRow(nextPage: DataPage): DataPage {
    const { page, level } = this;
    const valueCount = page.valueCount - level + nextPage.valueCount;
    if (page.valueCount - level > MAX_ROW_VALUES) {
      throw new MillraceError(
        'RECORD_TOO_LARGE',
        `a row has at least ${page.valueCount - level} values, expected at most ${MAX_ROW_VALUES}.`,
        {
          hint: 'Exclude this column with the columns option.',
        },
      );
    }
    const values: unknown[] = [];
    for (let i = this.value; i < page.stored.length; i++) values.push(this.getValue(page, i));
    for (let i = 0; i < nextPage.stored.length; i++) values.push(this.getValue(nextPage, i));
    return {
      valueCount,
      definitions: Buffer.concat([page.definitions.subarray(level), nextPage.definitions]),
      repetitions: Buffer.concat([page.repetitions.subarray(level), nextPage.repetitions]),
      stored: new Int32Array(values.length).map((_, i) => i),
      dictionary: values,
      estimatedBytes: (nextPage.estimatedBytes * valueCount) / (nextPage.valueCount || 1),
    };
  }
}

export function throwMissingValue(): never {
  throw new Error('a value index in a page is out of range');
}
