/** The files that the manual's examples read, and the values of their required params. */
import { parquetWriteBuffer } from 'hyparquet-writer';

const trips = parquetWriteBuffer({
  columnData: [
    { name: 'city', data: ['Oslo', 'Oslo'], type: 'STRING' },
    { name: 'riders', data: [1n, 2n], type: 'INT64' },
  ],
});

export const INPUTS = {
  'orders.csv': 'customer_id,cents\n1,1200\n1,800\n2,-5\n',
  // The last line closes the first minute's window.
  'app.log': [1000, 2000, 70_000].map((ts) => `{"ts":${ts},"url":"/"}\n`).join(''),
  'logs/a.ndjson': '{"ok":true}\n{invalid\n',
  'trips/a.parquet': new Uint8Array(trips),
};

/** Param values, keyed by job name. */
export const PARAMS: Record<string, string[]> = {
  totals: ['input=orders.csv', 'output=out.ndjson'],
  revenue: ['input=orders.csv'],
  traffic: ['input=app.log'],
};
