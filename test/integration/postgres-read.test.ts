import type { Socket } from 'node:net';
import { take, tap } from 'millrace';
import { readPostgres } from 'millrace/postgres';
import { collect } from 'millrace/testing';
import { expect, test, vi } from 'vitest';
import { findFreePorts } from '../../scripts/services.mjs';
import { Server } from '../../src/connectors/postgres/connection.ts';
import { RowReader } from '../../src/connectors/postgres/row-reader.ts';
import { createPostgresSource } from '../../src/connectors/postgres/source.ts';
import { createJobSource, createProject } from '../support/cli.ts';
import { readText } from '../support/files.ts';
import { toMultiset, waitUntilStable } from '../support/records.ts';
import { createDatabase, runSql, startDisconnectingProxy } from './support.ts';

const readRows = (url: string, query: string, extraOptions = {}) =>
  collect(readPostgres(url, { query, ...extraOptions }), { partitions: 4 });

const countConnections = async (url: string) =>
  (
    await runSql(
      url,
      "select 1 from pg_stat_activity where datname = current_database() and application_name = 'millrace'",
    )
  ).length;

test("values are exact, whatever the server's time zone and styles", async () => {
  const url = await createDatabase();
  const alterPrefix = `alter database ${new URL(url).pathname.slice(1)} set`;
  await runSql(
    url,
    `${alterPrefix} timezone = 'Asia/Kolkata'; ${alterPrefix} datestyle = 'German'; ${alterPrefix} bytea_output = 'escape'`,
  );
  const cases: [string, unknown][] = [
    ['9007199254740993::int8', 9007199254740993n],
    ['0.10000000000000000001::numeric', '0.10000000000000000001'],
    ['0.1::float8 + 0.2', 0.1 + 0.2],
    ["'-infinity'::float8", -Infinity],
    ["'2024-02-29'::date", new Date('2024-02-29Z')],
    ["'0044-03-15 BC'::date", new Date('-000043-03-15T00:00:00Z')],
    ["'2024-03-10 02:30:00.12'::timestamp", new Date('2024-03-10T02:30:00.120Z')],
    ["'2024-12-31 23:59:58'::timestamp", new Date('2024-12-31T23:59:58Z')],
    ["'1850-01-01 00:00Z'::timestamptz", new Date('1850-01-01T00:00:00Z')],
    ["'\\x00ff'::bytea", Buffer.from([0, 255])],
    [
      "'{{1,NULL},{3,4}}'::int8[]",
      [
        [1n, null],
        [3n, 4n],
      ],
    ],
    [`'{"a":["12345678901234567891",1e20]}'::jsonb`, { a: ['12345678901234567891', 1e20] }],
    ["'1 mon'::interval", '1 mon'],
    ['null::int', null],
  ];
  const [row] = await readRows(url, `select ${cases.map(([text], i) => `${text} as c${i}`)};`);
  expect(Object.values(row)).toEqual(cases.map(([, value]) => value));
});

test('a value that JavaScript cannot represent is never changed silently', async () => {
  const url = await createDatabase();
  await expect(readRows(url, "select 'infinity'::date as day")).rejects.toThrow(/column day.*infinity/);
  await expect(readRows(url, "select '[9007199254740993]'::json as ids")).rejects.toThrow(
    /column ids.*9007199254740993/,
  );
  await expect(readRows(url, 'select 1 as a, 2 as a')).rejects.toThrow('two columns named a');
  for (const numeral of ['0.12345678901234567891', '1e400', '-1E-400'])
    await expect(readRows(url, `select '[${numeral}]'::json as n`)).rejects.toMatchObject({
      message: expect.stringContaining(`${numeral} exceeds the precision or range of a number`),
      hint: expect.stringContaining('::text'),
    });
  expect(await readRows(url, "select '[0.50000000000000000000, 1e300, true]'::json as n")).toEqual([
    { n: [0.5, 1e300, true] },
  ]);
});

test.each(['timestamp', 'timestamptz'])(
  'microseconds in a %s are rejected, and the suggested cast works',
  async (type) => {
    const url = await createDatabase();
    const timestamp = `'2024-01-01 00:00:00.001001Z'::${type}`;
    await expect(readRows(url, `select ${timestamp} as at`)).rejects.toMatchObject({
      message: expect.stringMatching(/column at.*00\.001001/),
      hint: expect.stringContaining(`::${type}(3)`),
    });
    expect(await readRows(url, `select ${timestamp}::${type}(3) as at`)).toEqual([
      { at: new Date('2024-01-01T00:00:00.001Z') },
    ]);
  },
);

test('an oversized row is rejected before it is fully received', async () => {
  const server = new Server(await createDatabase(), 'readPostgres');
  const client = await server.connect();
  const socket = client.connection.stream as Socket;
  vi.spyOn(server, 'connect').mockResolvedValue(client);
  const text = "select repeat('x', 50000000)";
  const reader = new RowReader(server, { text, values: [], snapshot: undefined, maxRowBytes: 1000 });
  await expect(reader.read()).rejects.toMatchObject({ code: 'RECORD_TOO_LARGE' });
  reader.close();
  expect(socket.bytesRead).toBeLessThan(2_000_000);
});

test.each([
  'i',
  'case when i % 3 > 0 then i end',
  'null::int',
  'case when i > 50 then 7 else i * i end',
  "md5(i::text) || '''\"'",
  'md5(i::text)::uuid',
  "timestamptz '2024-01-01' + i * interval '1 hour'",
  "case when i % 9 = 0 then 'NaN' else i / 7::float4 end",
  'i % 2 = 0',
  'array[i % 10, i]',
])('splitBy over %s returns every row once, in column order', async (expression) => {
  const url = await createDatabase();
  await runSql(url, `create table t as select i, ${expression} as "the ""key" from generate_series(1, 3000) i`);
  const query = 'select * from t where i > $1 -- a comment';
  const splitRows = await readRows(url, query, { values: [10], splitBy: 'the "key' });
  const unsplitRows = await readRows(url, `${query}\norder by 2`, { values: [10] });
  expect(splitRows).toHaveLength(2990);
  expect(toMultiset(splitRows)).toEqual(toMultiset(unsplitRows));
  expect(splitRows.map((row) => row['the "key'])).toEqual(unsplitRows.map((row) => row['the "key']));
  expect(await readRows(url, query, { values: [1e6], splitBy: 'the "key' })).toEqual([]);
});

test('splits are even despite skew, and none sees a concurrent writer', async () => {
  const url = await createDatabase();
  await runSql(url, 'create table t as select i::int8 * i * i as id from generate_series(1, 4000) i');
  const source = createPostgresSource(new Server(url, 'readPostgres'), { query: 'select * from t', splitBy: 'id' });
  const { splits, details } = await source.listSplits({ parallelism: 4 } as never);
  const rowCounts = [];
  for (let split = 0; split < splits; split++) {
    await runSql(url, 'update t set id = -id; insert into t values (5)');
    const reader = source.open(details, split, { settings: { 'record.max-size': 1000 } } as never);
    rowCounts.push(0);
    for (let rows = await reader.read(); rows !== 'end'; rows = await reader.read()) rowCounts[split] += rows.length;
    reader.close?.();
  }
  await source.close?.(details);
  expect(rowCounts).toEqual([1000, 1000, 1000, 1000]);
});

test('a slow consumer slows the server, and ending early leaves no connection', async () => {
  const url = await createDatabase();
  let seenCount = 0;
  const query = "select generate_series(1, 1000000000), repeat('x', 100)";
  for await (const _ of readPostgres(url, { query }).pipe(tap(() => seenCount++))) {
    expect(await waitUntilStable(() => seenCount)).toBeLessThan(200_000);
    break;
  }
  const splitFlow = readPostgres(url, { query: 'select generate_series(1, 9000) as i', splitBy: 'i' });
  expect(await collect(splitFlow.pipe(take(1)))).toEqual([{ i: 1 }]);
  await expect.poll(() => countConnections(url)).toBe(0);
});

test('a connection reset, a second statement and an oversized row each fail the run', async () => {
  const url = await createDatabase();
  const proxyUrl = await startDisconnectingProxy(url, ({ down }) => down > 200_000);
  await expect(readRows(proxyUrl, 'select generate_series(1, 1000000)')).rejects.toThrow('readPostgres cannot read');
  await expect(readRows(url, 'select 1) a; create table t(); select * from (select 1')).rejects.toThrow(
    'multiple commands',
  );
  const largeRowFlow = readPostgres(url, { query: "select repeat('x', 3000000)" });
  await expect(collect(largeRowFlow, { settings: { 'record.max-size': '1MB' } })).rejects.toThrow(
    'exceeds 1MB (record.max-size)',
  );
});

test('a job in any directory reads and writes, and no output contains the password', async () => {
  const url = await createDatabase();
  const { password, port } = new URL(url);
  await runSql(url, 'create table t (i int)');
  const flow = `readPostgres(params.url, { query: 'select generate_series(1, 5000) as i', splitBy: params.by })
    .pipe(writePostgres(params.url, { table: params.table }))`;
  const imports = "import { readPostgres, writePostgres } from 'millrace/postgres';";
  const { directory, runCli } = createProject({
    'job.ts': createJobSource(flow, "params: { url: String, by: 'i', table: 't' },", imports),
  });
  const cases: [params: string[], code: number, text: string][] = [
    [[`url=${url}`], 0, ''],
    [[`url=${url.replace(password, `${password}x`)}`], 1, 'password authentication failed'],
    [[`url=${url.replace(`:${port}/`, `:${(await findFreePorts(1))[0]}/`)}`], 1, 'ECONNREFUSED'],
    [[`url=${url.replace(password, `1/${password}`)}`], 2, 'not a PostgreSQL URL'],
    [[`url=${url}`, 'by=I'], 1, 'no column I for splitBy'],
    [[`url=${url}`, 'table=u'], 1, 'no such table'],
  ];
  for (const [params, code, text] of cases) {
    const args = ['job.ts', ...params.flatMap((param) => ['-p', param])];
    const runResult = await runCli(['run', ...args, '--summary', 'summary.json']);
    expect(runResult).toMatchObject({ code, stderr: expect.stringContaining(text) });
    const explainResult = await runCli(['explain', ...args, '--format', 'json']);
    expect(JSON.stringify([runResult, explainResult, readText(directory, 'summary.json')])).not.toContain(password);
  }
  expect(await runSql(url, 'select count(distinct i)::int as n, count(*)::int from t')).toEqual([
    { n: 5000, count: 5000 },
  ]);
});
