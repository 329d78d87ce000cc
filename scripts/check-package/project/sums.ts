import { agg, aggregateBy, job, map, range, sortBy } from 'millrace';

export default job({
  name: 'sums',
  flow: () =>
    range(0, 100_000).pipe(
      // Distinct keys prevent partial aggregation, so every record crosses the exchange. The key text is compressible.
      aggregateBy((n) => `a number that is called ${n}`, { n: agg.sum((n) => n) }),
      map(({ n }) => n),
      aggregateBy((n) => n % 2, { total: agg.sum((n) => n) }),
      sortBy((sum) => sum.key),
    ),
});
