// One source, much larger than the exchange buffers, feeds two consumers that read at different rates.
import { createHash } from 'node:crypto';
import { agg, aggregate, job, join, map, range, tap } from 'millrace';

export default job({
  name: 'fork',
  params: { operator: String, size: Number },
  flow: ({ operator, size }) => {
    const records = range(0, size).pipe(map((id) => ({ id, text: String(id).padEnd(200) })));
    if (operator === 'join') {
      return records.pipe(
        join(records, { on: [(left) => left.id + 1, (right) => right.id] }),
        aggregate({ pairs: agg.count(), sum: agg.sum(([, right]) => Number(right.text)) }),
      );
    }
    const slowed = records.pipe(tap(({ text }) => createHash('sha512').update(text).digest()));
    return [records, slowed].map((flow) =>
      flow.pipe(aggregate({ records: agg.count(), sum: agg.sum(({ id }) => id) })),
    );
  },
});
