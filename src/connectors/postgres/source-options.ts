/** Separate from source.ts, so that the public types do not depend on the optional `pg` package. */

export interface ReadPostgresOptions {
  query: string;
  /** The values of `$1`, `$2` and so on. */
  values?: readonly unknown[];
  /** A result column of any sortable type. Rows are read in parallel, and emitted in the order of this column. */
  splitBy?: string;
}
