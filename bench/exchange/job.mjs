// The shuffle job for codecs.mjs: every row crosses an exchange with all its fields.
import { agg, aggregate, job, map, range, repartition } from 'millrace';
import { createOrder } from './orders.mjs';

export default job({
  name: 'shuffle',
  params: { rows: Number },
  flow: ({ rows }) =>
    range(0, rows).pipe(
      map(createOrder),
      repartition(),
      aggregate({ rows: agg.count(), ids: agg.sum((order) => order.order_id) }),
    ),
});
