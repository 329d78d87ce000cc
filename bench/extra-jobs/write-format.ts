// Writes the orders that harness/format-data.mjs describes in SQL.
import { job, map, range, writeCsv, writeLines, writeNdjson, writeParquet } from 'millrace';

const CITIES = ['Lisbon', 'Oslo', 'Nairobi', 'Montevideo', 'Osaka'];
const writers = { csv: writeCsv, ndjson: writeNdjson, parquet: writeParquet };

const createNote = (id: number) => `parcel ${(id * 7919) % 1000003} left at the door`;
const createOrder = (id: number) => ({
  id,
  customer: (id * 7919) % 100003,
  price: ((id * 31) % 40000) / 4,
  city: CITIES[id % CITIES.length],
  note: createNote(id),
});

export default job({
  name: 'write-format',
  params: { format: String, rows: Number, output: String },
  flow: ({ format, rows, output }) =>
    format === 'lines'
      ? range(0, rows).pipe(map(createNote), writeLines(output))
      : range(0, rows).pipe(map(createOrder), writers[format as keyof typeof writers](output)),
});
