// The longest sequence of dry days in Seattle and in New York, computed by one RxJS pipeline per city.
// The data is from NOAA, via the vega-datasets package.
import { fileURLToPath } from 'node:url';
import { job, perKey, readCsv, sortBy } from 'millrace';
import * as rx from 'rxjs';

const sampleFile = fileURLToPath(new URL('../node_modules/vega-datasets/data/weather.csv', import.meta.url));

export default job({
  name: 'dry-spells',
  params: { input: sampleFile },
  flow: ({ input }) =>
    readCsv(input, { columns: { location: 'string', date: 'string', precipitation: 'number' } }).pipe(
      perKey(
        (day) => day.location,
        (days$, city) =>
          days$.pipe(
            rx.scan((spell, day) => ({ city, days: day.precipitation > 0 ? 0 : spell.days + 1, until: day.date }), {
              city,
              days: 0,
              until: '',
            }),
            rx.reduce((longest, spell) => (spell.days > longest.days ? spell : longest)),
          ),
        { orderBy: (day) => day.date },
      ),
      sortBy((spell) => spell.city),
    ),
});
