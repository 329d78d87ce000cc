// Reads every field of every order and emits totals for comparison with DuckDB.
import { agg, aggregate, job, readCsv, readLines, readNdjson, readParquet } from 'millrace';

type Order = { id: number; customer: number; price: number; city: string; note: string };

const columns = { id: 'number', customer: 'number', price: 'number', city: 'string', note: 'string' } as const;
const readers = {
  csv: (input: string) => readCsv(input, { columns }),
  ndjson: readNdjson<Order>,
  parquet: readParquet<Order>,
};

export default job({
  name: 'read-format',
  params: { format: String, input: String },
  flow: ({ format, input }) => {
    if (format === 'lines')
      return readLines(input).pipe(aggregate({ rows: agg.count(), letters: agg.sum((line) => line.length) }));
    return readers[format as keyof typeof readers](input).pipe(
      aggregate({
        rows: agg.count(),
        letters: agg.sum((order) => order.city.length + order.note.length),
        total: agg.sum((order) => order.id + order.customer + order.price),
      }),
    );
  },
});
