import type { Page } from '../page/page.ts';
import type { ShapedColumns } from '../page/shape-code.ts';
import type { Batch } from './operator.ts';

/** A columnar batch that materializes its records as objects on the first access to `records`. */
export class ColumnBatch implements Batch {
  readonly kind = 'batch';
  private rows: unknown[] | undefined;

  constructor(
    readonly columns: ShapedColumns,
    readonly page?: Page,
  ) {}

  get records(): unknown[] {
    this.rows ??= this.columns.code.decodeRows(this.columns);
    return this.rows;
  }
}
