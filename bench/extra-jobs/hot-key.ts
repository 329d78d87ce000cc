// Skewed input: 90% of the records have key 0, and each remaining record has a unique key.
import { agg, aggregate, job, join, map, perKey, range, sortBy } from 'millrace';
import * as rx from 'rxjs';

interface Row {
  id: number;
  key: number;
}

/** Counts all rows, and the rows that are out of order by key and then by id. */
const countOutOfOrderRows = rx.pipe(
  rx.reduce(
    ({ records, outOfOrder, last }, row: Row) => ({
      records: records + 1,
      outOfOrder: outOfOrder + Number((row.key - last.key || row.id - last.id) <= 0),
      last: row,
    }),
    { records: 0, outOfOrder: 0, last: { id: -1, key: -1 } },
  ),
  rx.map(({ records, outOfOrder }) => ({ records, outOfOrder })),
);

export default job({
  name: 'hot-key',
  params: { operator: String, size: Number },
  flow: ({ operator, size }) => {
    const rows = range(0, size).pipe(map((id) => ({ id, key: id % 10 === 9 ? id : 0, text: String(id).padEnd(40) })));
    if (operator === 'sortBy')
      return rows.pipe(
        sortBy((row) => row.key),
        countOutOfOrderRows,
      );
    if (operator === 'perKey') {
      return rows.pipe(
        perKey((row) => row.key, countOutOfOrderRows),
        aggregate({ records: agg.sum((group) => group.records), outOfOrder: agg.sum((group) => group.outOfOrder) }),
      );
    }
    // The hot key is on the join's build side.
    return range(0, size).pipe(
      join(rows, { on: [(key) => key, (row) => row.key], strategy: 'partitioned' }),
      aggregate({ pairs: agg.count(), sum: agg.sum(([, row]) => row.id) }),
    );
  },
});
