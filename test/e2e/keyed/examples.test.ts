import { expect, test } from 'vitest';
import { parseNdjson, resolveRepoPath } from '../../support/files.ts';
import { compareKeys, groupRecords } from '../../support/keyed-model.ts';
import { parseCsvFile, runMillrace } from './cli.ts';

const loadDataset = (name: string) => parseCsvFile(resolveRepoPath(`node_modules/vega-datasets/data/${name}.csv`));
const runExample = async (name: string) =>
  parseNdjson(await runMillrace('run', resolveRepoPath(`examples/${name}.ts`)));
const loadSortedRoutes = () => loadDataset('flights-airport').sort((a, b) => Number(b.count) - Number(a.count));

test('busiest-routes names the cities of the ten busiest routes', async () => {
  const cities = new Map(loadDataset('airports').map(({ iata, city }) => [iata, city]));
  const expected = loadSortedRoutes()
    .map(({ origin, destination, count }) => ({
      from: cities.get(origin),
      to: cities.get(destination),
      flights: Number(count),
    }))
    .sort((a, b) => b.flights - a.flights || compareKeys([a.from, a.to], [b.from, b.to]));
  expect(await runExample('busiest-routes')).toEqual(expected.slice(0, 10));
});

test('dry-spells finds the longest run of dry days in each city', async () => {
  const expected = groupRecords(loadDataset('weather'), (day) => day.location).map((group) => {
    const dayFlags = group.map((day) => (Number(day.precipitation) > 0 ? ' ' : 'd')).join('');
    const days = Math.max(...dayFlags.split(' ').map(({ length }) => length));
    return { city: group[0].location, days, until: group[dayFlags.indexOf('d'.repeat(days)) + days - 1].date };
  });
  expect(await runExample('dry-spells')).toEqual(expected.sort((a, b) => compareKeys(a.city, b.city)));
});

test('hubs describes the five airports with the most destinations', async () => {
  const expected = groupRecords(loadSortedRoutes(), (route) => route.origin)
    .map((routes) => ({
      airport: routes[0].origin,
      destinations: routes.length,
      medianFlights: Number(routes[Math.floor(routes.length / 2)].count),
      busiest: routes.slice(0, 3).map((route) => route.destination),
    }))
    .sort((a, b) => b.destinations - a.destinations || compareKeys(a.airport, b.airport));
  expect(await runExample('hubs')).toEqual(expected.slice(0, 5));
});
