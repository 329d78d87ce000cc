// The five US airports with the most destinations in 2008, with median flights per route and the top three routes.
// The data is from the US Bureau of Transportation Statistics, via the vega-datasets package.
import { fileURLToPath } from 'node:url';
import { agg, aggregateBy, desc, job, map, readCsv, sortBy, take } from 'millrace';

const sampleFile = fileURLToPath(new URL('../node_modules/vega-datasets/data/flights-airport.csv', import.meta.url));

export default job({
  name: 'hubs',
  params: { input: sampleFile },
  flow: ({ input }) =>
    readCsv(input, { columns: { origin: 'string', destination: 'string', count: 'number' } }).pipe(
      aggregateBy((route) => route.origin, {
        destinations: agg.countDistinct((route) => route.destination),
        medianFlights: agg.quantile(0.5, (route) => route.count),
        busiest: agg.top(3, (route) => route.count),
      }),
      sortBy(
        desc((hub) => hub.destinations),
        (hub) => hub.key,
      ),
      take(5),
      map(({ key, busiest, ...metrics }) => ({
        airport: key,
        ...metrics,
        busiest: busiest.map((route) => route.destination),
      })),
    ),
});
