import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from 'vitest';
import { parseNdjson, resolveRepoPath } from '../../support/files.ts';
import { groupRecords } from '../../support/keyed-model.ts';
import { toMultiset } from '../../support/keyed-records.ts';
import { createSuiteTempDirectory, parseCsvFile, runCommand, runMillrace } from '../keyed/cli.ts';

const directory = createSuiteTempDirectory();
const dataDirectory = join(directory, 'data');
const sumNumbers = (numbers: number[]) => numbers.reduce((sum, number) => sum + number, 0);
const readNdjson = (path: string) => parseNdjson(readFileSync(path, 'utf8'));

beforeAll(async () => {
  expect(
    await runCommand([process.execPath, resolveRepoPath('bench/make-data.mjs'), dataDirectory, '0.002']),
  ).toMatchObject({
    code: 0,
  });
});

describe.each(['1', '2'])('with %s workers', (workers) => {
  async function runAndListParts(name: string): Promise<string[]> {
    const outputDirectory = join(directory, `${name}-${workers}`);
    await runMillrace(
      'run',
      resolveRepoPath(`bench/jobs/${name}.ts`),
      '-p',
      `data=${dataDirectory}`,
      '-p',
      `out=${outputDirectory}`,
      '--workers',
      workers,
    );
    return readdirSync(outputDirectory)
      .filter((file) => file.startsWith('part-'))
      .sort()
      .map((file) => join(outputDirectory, file));
  }

  test('the join job equals a lookup in a Map', async () => {
    const customers = new Map(parseCsvFile(join(dataDirectory, 'customers.csv')).map((row) => [row.customer_id, row]));
    const sales = parseCsvFile(join(dataDirectory, 'orders.csv')).map((order) => ({
      ...order,
      ...customers.get(order.customer_id),
    }));
    const expected = groupRecords(sales, ({ country, segment }) => [country, segment]).map((group) => ({
      country: group[0].country,
      segment: group[0].segment,
      revenue: sumNumbers(group.map(({ quantity, cents }) => Number(quantity) * Number(cents))),
    }));
    expect(toMultiset((await runAndListParts('join')).flatMap(readNdjson))).toEqual(toMultiset(expected));
  });

  test('the sort job equals an array sort', async () => {
    const expected = parseCsvFile(join(dataDirectory, 'orders.csv')).sort(
      (a, b) => Number(b.cents) - Number(a.cents) || Number(a.order_id) - Number(b.order_id),
    );
    expect((await runAndListParts('sort')).flatMap(parseCsvFile)).toEqual(expected);
  });

  test("the sessions job equals a loop over each user's views", async () => {
    const views = readNdjson(join(dataDirectory, 'events.ndjson')).sort((a, b) => a.ts - b.ts);
    const expected = groupRecords(views, ({ user }) => user).map((group) => ({
      user: group[0].user,
      sessions: group.filter((view, i) => i === 0 || view.ts - group[i - 1].ts > 30 * 60_000).length,
      bytes: sumNumbers(group.map(({ bytes }) => bytes)),
    }));
    expect(toMultiset((await runAndListParts('sessions')).flatMap(readNdjson))).toEqual(toMultiset(expected));
  });
});
