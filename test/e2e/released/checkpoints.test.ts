/** Resumes the streams that a release checkpointed. restore.ts describes how a fixture is relocated. */
import { appendFileSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import { expect, test } from 'vitest';
import { queryDuckDb, quoteSqlString } from '../../support/duckdb.ts';
import { parseNdjson, readText } from '../../support/files.ts';
import { toMultiset } from '../../support/records.ts';
import {
  aggregateEvents,
  aggregateWindows,
  createIntegers,
  type FixtureEvent,
  groupEvents,
  KEY_ENCODERS,
  sumNumbers,
  untagTypes,
  WINDOW_FINDERS,
} from './model.ts';
import { restoreFixture } from './restore.ts';

function computeBranches(events: FixtureEvent[]): Record<string, unknown[]> {
  const groups = groupEvents(events);
  const branches: Record<string, unknown[]> = {
    aggregate: [aggregateEvents(events)],
    ended: [{ count: 10 }],
    panes: aggregateWindows(events, 'sliding', Number, (groupedEvents) => ({ count: groupedEvents.length })),
    large: [{ count: 7000 }],
    join: events.filter(({ group }) => group < 4).map(({ id, group }) => ({ id, label: `label ${group}` })),
  };
  for (const [type, encodeKey] of Object.entries(KEY_ENCODERS)) {
    branches[`aggregateBy ${type}`] = groups.map(([group, groupedEvents]) => ({
      key: encodeKey(group),
      ...aggregateEvents(groupedEvents),
    }));
    branches[`distinct ${type}`] = groups.map(([, groupedEvents]) => groupedEvents[0]);
    branches[`scanBy ${type}`] = groups.flatMap(([group, groupedEvents]) =>
      groupedEvents.map((_, index) => {
        const { count, sum } = aggregateEvents(groupedEvents.slice(0, index + 1));
        return { key: encodeKey(group), state: { count, sum: BigInt(sum) } };
      }),
    );
    for (const name of Object.keys(WINDOW_FINDERS))
      branches[`${name} ${type}`] = aggregateWindows(events, name, encodeKey, aggregateEvents);
  }
  return branches;
}

test('every stateful operator and aggregator resumes, with a different thread count', async () => {
  const { directory, readRecords, resumeRun } = restoreFixture('operators');
  appendFileSync(join(directory, 'events.ndjson'), readText(directory, 'remaining-events.ndjson'));
  const { summary } = await resumeRun(['--set', 'worker.threads=3']);

  expect(readRecords('calls.ndjson').map(({ id }) => id)).toEqual(createIntegers(60, 120));
  const { registers, ...actual } = Object.groupBy(readRecords('output.ndjson'), ({ branch }) => branch);
  const expected = computeBranches(readRecords('events.ndjson'));
  expect(Object.keys(actual).sort()).toEqual(Object.keys(expected).sort());
  for (const [branch, results] of Object.entries(expected))
    expect(toMultiset(actual[branch]?.map(({ result }) => untagTypes(result)) ?? []), branch).toEqual(
      toMultiset(results),
    );
  // The standard error is 0.8%. The events after the checkpoint have only 6,000 of the 7,000 distinct values.
  expect(registers).toHaveLength(1);
  expect(Math.abs(registers?.[0].result.estimate / 7000 - 1)).toBeLessThan(0.03);
  // Nine failed calls, one line of the table, and two late events in each of 16 windowed operators.
  expect(summary.rejects).toBe(9 + 1 + 2 * 16);
});

test('every bounded source resumes inside its splits', async () => {
  const { readRecords, resumeRun } = restoreFixture('sources');
  await resumeRun();

  const counts = {
    range: 20_000,
    array: 20_000,
    source: 2000,
    csv: 8000,
    ndjson: 3000,
    zip: 3000,
    parquet: 6000,
    largeParquet: 8000,
  };
  const totals = readRecords('output.ndjson');
  expect(toMultiset(totals.map(({ restoredCount, ...total }) => total))).toEqual(
    toMultiset(
      Object.entries(counts).map(([name, count]) => ({ name, count, sum: sumNumbers(createIntegers(0, count)) })),
    ),
  );
  for (const { name, count, restoredCount } of totals) {
    expect(restoredCount, name).toBeGreaterThan(250);
    expect(restoredCount, name).toBeLessThan(count);
  }
});

test('a pending commit finishes in every sink, and the ingest log delivers each POST request once', async () => {
  const { project, directory, readRecords } = restoreFixture('commit');
  const bodies: string[] = JSON.parse(readText(directory, 'posts.json'));
  const run = project.startCli(['run', 'job.mjs', '--resume', '--port', '0']);
  const url = /http:\S+\/rows/.exec(await run.waitForLog('/v1/streams/rows'))?.[0] as string;
  const authorization = `Bearer ${readText(directory, '.millrace/tokens/ingest').trim()}`;
  for (const index of [2, 3]) {
    const headers = { authorization, 'idempotency-key': `post-${index}` };
    const response = await fetch(url, { method: 'POST', headers, body: bodies[index] });
    expect(await response.json()).toEqual({ records: 10, isRepeat: index === 2 });
  }
  const { code, stderr } = await run.exitResult;
  expect(code, stderr).toBe(0);

  const rows = parseNdjson<{ id: number; text: string; ratio?: number; isEven?: boolean }>(bodies.join(''));
  const ids = createIntegers(0, 40);
  const { serial = [], parallel = [] } = Object.groupBy(readRecords('calls.ndjson'), ({ name }) => name);
  for (const commits of [serial, parallel])
    expect(toMultiset(commits.flatMap(({ records }) => records))).toEqual(toMultiset(ids));
  expect(serial[1]).toMatchObject({ records: createIntegers(10, 20), isResumed: true, atCommit: serial[1].atPrepare });

  const output = join(directory, 'output');
  expect(readdirSync(output).sort()).toEqual(['ids.txt', 'ndjson', 'parquet', 'rows.csv', 'rows.csv.gz']);
  expect(readText(output, 'ids.txt')).toBe(`${ids.join('\n')}\n`);
  const parts = readdirSync(join(output, 'ndjson')).sort();
  expect(parts.flatMap((name) => readRecords(`output/ndjson/${name}`))).toEqual(rows);
  const csv = `id,text,ratio,isEven\n${rows.map(({ id, text, ratio, isEven }) => `${[id, text, ratio, isEven]}\n`).join('')}`;
  expect(readText(output, 'rows.csv')).toBe(csv);
  expect(gunzipSync(readFileSync(join(output, 'rows.csv.gz'))).toString()).toBe(csv);
  // DuckDB rejects files whose schemas differ.
  const files = quoteSqlString(join(output, 'parquet/*/*.parquet'));
  expect(await queryDuckDb(`SELECT id, text, ratio, isEven, parity::int AS parity FROM ${files} ORDER BY id`)).toEqual(
    rows.map((row) => ({ ratio: null, isEven: null, ...row, parity: row.id % 2 })),
  );
});
