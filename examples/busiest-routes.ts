// The busiest US air routes of 2008, with their origin and destination cities.
// The flights are from the US Bureau of Transportation Statistics and the airports from the Federal Aviation
// Administration, via the vega-datasets package.
import { fileURLToPath } from 'node:url';
import { desc, job, join, map, readCsv, sortBy, take } from 'millrace';

const sampleDirectory = fileURLToPath(new URL('../node_modules/vega-datasets/data', import.meta.url));

export default job({
  name: 'busiest-routes',
  params: { data: sampleDirectory, routes: 10 },
  flow: ({ data, routes }) => {
    const airports = readCsv(`${data}/airports.csv`, { columns: { iata: 'string', city: 'string' } });
    return readCsv(`${data}/flights-airport.csv`, {
      columns: { origin: 'string', destination: 'string', count: 'number' },
    }).pipe(
      join(airports, { on: [(route) => route.origin, (airport) => airport.iata] }),
      join(airports, { on: [([route]) => route.destination, (airport) => airport.iata] }),
      map(([[route, origin], destination]) => ({ from: origin.city, to: destination.city, flights: route.count })),
      sortBy(
        desc((route) => route.flights),
        (route) => [route.from, route.to],
      ),
      take(routes),
    );
  },
});
