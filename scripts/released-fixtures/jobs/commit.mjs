// Posted records, and every sink that needs no service. The commit of the record with id 10 is left pending.
import * as m from 'millrace';
import { createBlockingSink, logCall, SETTINGS } from './common.mjs';

export default m.job({
  name: 'commit',
  settings: { ...SETTINGS, 'checkpoint.interval': '200ms' },
  flow() {
    const rows = m.fromHttp('rows').pipe(m.take(40));
    const ids = rows.pipe(m.map(({ id }) => id));
    const parallelSink = m.sink({
      parallel: true,
      open: () => [],
      write: (writer, records) => writer.push(...records),
      prepare: (writer) => writer,
      commit: (writers) => logCall({ name: 'parallel', records: writers.flat() }),
    });
    return [
      ids.pipe(createBlockingSink('serial', (records) => records.includes(10))),
      ids.pipe(parallelSink),
      ids.pipe(m.map(String), m.writeLines('output/ids.txt')),
      rows.pipe(m.writeNdjson('output/ndjson')),
      rows.pipe(m.writeCsv('output/rows.csv')),
      rows.pipe(m.writeCsv('output/rows.csv.gz')),
      rows.pipe(m.writeParquet('output/parquet', { partitionBy: { parity: ({ id }) => id % 2 } })),
    ];
  },
});
