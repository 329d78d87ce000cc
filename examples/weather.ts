// Four years of daily weather in Seattle and New York, aggregated by city and weather type.
// The data is from NOAA, via the vega-datasets package.
import { fileURLToPath } from 'node:url';
import { agg, aggregateBy, job, map, readCsv } from 'millrace';

const sampleFile = fileURLToPath(new URL('../node_modules/vega-datasets/data/weather.csv', import.meta.url));

export default job({
  name: 'weather',
  params: { input: sampleFile },
  flow: ({ input }) =>
    readCsv(input, { columns: { location: 'string', weather: 'string', temp_max: 'number' } }).pipe(
      aggregateBy((day) => [day.location, day.weather], { days: agg.count(), hottest: agg.max((day) => day.temp_max) }),
      map(({ key: [city, weather], days, hottest }) => ({ city, weather, days, hottest })),
    ),
});
