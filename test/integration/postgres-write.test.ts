import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import * as fc from 'fast-check';
import { concatMap, from, map, range, sink, writeNdjson } from 'millrace';
import { readPostgres, writePostgres } from 'millrace/postgres';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { createJobSource, createProject } from '../support/cli.ts';
import { createTempDirectory, listFileNames } from '../support/files.ts';
import { createRange } from '../support/records.ts';
import { createDatabase, runSql, startDisconnectingProxy } from './support.ts';

async function createDatabaseWithSchema(statements: string): Promise<string> {
  const url = await createDatabase();
  await runSql(url, statements);
  return url;
}

const writeRecords = (url: string, records: object[], options = {}) =>
  collect(from(records).pipe(writePostgres(url, { table: 't', ...options })), { partitions: 3, splitSize: 7 });
const listStagingTables = (url: string) => runSql(url, "select relname from pg_class where relname like 'millrace%'");
const countRows = async (url: string, table = 't') =>
  (await runSql(url, `select count(*)::int from ${table}`))[0].count;
const IMPORTS = "import * as fs from 'node:fs'; import { writePostgres } from 'millrace/postgres';";

test('generated records round-trip in order', async () => {
  const url = await createDatabaseWithSchema(
    'create table t (id serial, s text, n float8, b int8, at timestamptz, raw bytea, list text[], j jsonb, flag bool)',
  );
  const text = fc.oneof(
    fc.string({ unit: 'grapheme' }),
    fc.constantFrom('\\N', '\\.', 'NULL', 'a\tb\r\n"\\', "'); --"),
  );
  const record = fc.record(
    {
      s: fc.option(text),
      n: fc.double(),
      b: fc.bigInt(-(2n ** 63n), 2n ** 63n - 1n),
      at: fc.date({ min: new Date('-004000-01-01'), max: new Date('+200000-01-01'), noInvalidDate: true }),
      raw: fc.uint8Array().map((bytes) => Buffer.from(bytes)),
      list: fc.array(fc.option(text)),
      j: fc.oneof(text, fc.array(fc.record({ text, n: fc.integer() }))),
      flag: fc.boolean(),
    },
    { noNullPrototype: true },
  );
  const records = await fc.sample(record, { seed: 1, numRuns: 500 });
  await writeRecords(url, records);
  const query = 'select s, n, b, at, raw, list, j, flag from t order by id';
  expect(await collect(readPostgres(url, { query }))).toEqual(records);
  const expectedRows = records.map(({ s, n, b, raw, list, j }) => ({ s, n, b: String(b), raw, list, j }));
  expect(await runSql(url, 'select s, n, b, raw, list, j from t order by id')).toEqual(expectedRows);
  expect(await listStagingTables(url)).toEqual([]);
});

test('identifiers are quoted, and an omitted field gets the column default', async () => {
  const url =
    await createDatabaseWithSchema(`create schema "My"; create domain code as varchar(2) not null default 'zz';
    create table "My"."a""; drop" (id int generated always as identity, "x'y" int default 7, constructor text, c code)`);
  await writeRecords(url, [{ "x'y": 1, c: 'ab' }, { "x'y": null }, {}], { table: 'My.a"; drop' });
  await writeRecords(url, [], { table: 'My.a"; drop' });
  expect((await runSql(url, 'select * from "My"."a""; drop" order by id')).map(Object.values)).toEqual([
    [1, 1, null, 'ab'],
    [2, null, null, 'zz'],
    [3, 7, null, 'zz'],
  ]);
});

test('upsertOn rejects records with different fields, and erases nothing', async () => {
  const url = await createDatabaseWithSchema(
    "create table t (k int primary key, v text); insert into t values (1, 'original')",
  );
  await expect(writeRecords(url, [{ k: 1 }, { k: 2, v: 'new' }], { upsertOn: 'k' })).rejects.toThrow(
    'only 1 of 2 records have the field v',
  );
  expect(await runSql(url, 'select * from t')).toEqual([{ k: 1, v: 'original' }]);
});

test('upsertOn keeps the last record per key, and preserves other columns', async () => {
  const url = await createDatabaseWithSchema(
    "create table t (k int primary key, v int, note text); insert into t values (0, -1, 'original')",
  );
  await writeRecords(
    url,
    createRange(1000).map((v) => ({ k: v % 10, v })),
    { upsertOn: 'k' },
  );
  const expected = createRange(10).map((k) => ({ k, v: 990 + k, note: k === 0 ? 'original' : null }));
  expect(await runSql(url, 'select * from t order by k')).toEqual(expected);
});

test.each([
  [{ k: 1 }, {}, 'Key (k)=(1) already exists'],
  [{ k: 500, u: 1 }, {}, 'Key (u)=(1) already exists'],
  [{ k: 'text' }, {}, 'column k: invalid input syntax for type integer: "text"'],
  [{ k: 500, s: 'long' }, {}, 'too long'],
  [
    { k: 500, s: new Map() },
    {},
    'column s is character varying(3): an instance of Map cannot be converted to that type',
  ],
  [{ k: 500, s: 'a\0' }, {}, 'column s is character varying(3): the value contains a NUL character'],
  [{ k: 500, other: 1 }, {}, 'no writable column other'],
  [{ k: null }, { upsertOn: ['k'] }, 'the upsertOn column k is null'],
  [{ k: 500 }, { upsertOn: 's' }, 'no unique or exclusion constraint'],
])('%o with %o fails before any sink commits', async (invalidRecord, options, message) => {
  const url = await createDatabaseWithSchema(
    'create table t (k int primary key, u int unique deferrable initially deferred, s varchar(3))',
  );
  const directory = createTempDirectory();
  const records = from<object>([...createRange(100).map((k) => ({ k, u: k })), invalidRecord]);
  const flows = [
    range(3).pipe(writeNdjson(join(directory, 'out.ndjson'))),
    records.pipe(writePostgres(url, { table: 't', ...options })),
  ];
  await expect(collect(flows)).rejects.toThrow(message);
  expect([listFileNames(directory), await countRows(url), await listStagingTables(url)]).toEqual([[], 0, []]);
});

test("a foreign key sees an earlier sink's rows", async () => {
  const url = await createDatabaseWithSchema(
    'create table t (k int primary key); create table child (k int references t)',
  );
  const rows = range(100).pipe(map((k) => ({ k })));
  await collect(['t', 'child'].map((table) => rows.pipe(writePostgres(url, { table }))));
  expect([await countRows(url), await countRows(url, 'child'), await listStagingTables(url)]).toEqual([100, 100, []]);
});

test('a connection reset mid-write commits nothing, and a retry writes each row once', async () => {
  const url = await createDatabaseWithSchema('create table t (k int)');
  let remainingDisconnects = 0;
  const tableSink = writePostgres(
    await startDisconnectingProxy(url, ({ up }) => up > 600_000 && remainingDisconnects-- > 0),
    { table: 't' },
  );
  const flow = range(200_000).pipe(
    map((k) => ({ k })),
    tableSink,
  );
  remainingDisconnects = 1;
  await expect(collect(flow)).rejects.toThrow('writePostgres cannot write to public.t');
  expect([await countRows(url), await listStagingTables(url)]).toEqual([0, []]);
  remainingDisconnects = 1;
  await collect(flow, { settings: { 'job.retries': 1, 'job.retry-interval': '1ms' } });
  expect([await countRows(url), await listStagingTables(url)]).toEqual([200_000, []]);
});

test('a commit whose transaction was lost moves the rows again', async () => {
  const url = await createDatabaseWithSchema('create table t (k int)');
  const terminateSql =
    "select pg_terminate_backend(pid, 5000) from pg_stat_activity where datname = current_database() and state = 'idle in transaction'";
  const terminatingSink = sink({
    open() {},
    write() {},
    commit: async () => expect(await runSql(url, terminateSql)).toHaveLength(1),
  });
  await collect([range(1).pipe(terminatingSink), from([{ k: 1 }]).pipe(writePostgres(url, { table: 't' }))]);
  expect([await countRows(url), await listStagingTables(url)]).toEqual([1, []]);
});

test('another process completes the commits of a crashed worker without duplicates', async () => {
  const [firstUrl, secondUrl] = [
    await createDatabaseWithSchema('create table t (k int); create table u (k int)'),
    await createDatabaseWithSchema('create table t (k int)'),
  ];
  const formatWriteFlow = (url: string, table: string) =>
    `m.from([{ k: 1 }]).pipe(writePostgres('${url}', { table: '${table}' }))`;
  const crashingFlow = `m.range(1).pipe(m.sink({ open() {}, write() {}, prepare: () => 1, commit() {
    if (!fs.existsSync('crashed')) { fs.writeFileSync('crashed', ''); process.kill(process.pid, 'SIGKILL'); }
  } }))`;
  const { runJob } = createProject({
    'job.ts': createJobSource(
      `[${formatWriteFlow(firstUrl, 't')}, ${crashingFlow}, ${formatWriteFlow(firstUrl, 'u')}, ${formatWriteFlow(secondUrl, 't')}]`,
      '',
      IMPORTS,
    ),
  });
  expect(await runJob()).toMatchObject({ code: 0 });
  expect([await countRows(firstUrl), await countRows(firstUrl, 'u'), await countRows(secondUrl)]).toEqual([1, 1, 1]);
  expect([await listStagingTables(firstUrl), await listStagingTables(secondUrl)]).toEqual([[], []]);
});

test.each(['SIGINT', 'SIGKILL'] as const)(
  "a live run's staging table is preserved, and is dropped after %s and another run",
  async (signal) => {
    const url = await createDatabaseWithSchema('create table t (k int)');
    const flow = `m.from(rx.interval(10)).pipe(m.map((k) => (console.log('writing'), { k })), writePostgres('${url}', { table: 't' }))`;
    const { child, waitForLog, exitResult } = createProject({ 'job.ts': createJobSource(flow, '', IMPORTS) }).startCli([
      'run',
      'job.ts',
    ]);
    await waitForLog('writing');
    await writeRecords(url, [{ k: 1 }]);
    expect(await listStagingTables(url)).toHaveLength(1);
    child.kill(signal);
    await exitResult;
    expect(await listStagingTables(url)).toHaveLength(signal === 'SIGKILL' ? 1 : 0);
    await expect.poll(() => writeRecords(url, []).then(() => listStagingTables(url))).toEqual([]);
    expect(await countRows(url)).toBe(1);
  },
);

test("a write overrides the server's idle timeout and default isolation level", async () => {
  const url = await createDatabaseWithSchema(
    "create table t (k int, level text default current_setting('transaction_isolation'))",
  );
  const strictUrl = `${url}?options=-c idle_session_timeout=200 -c default_transaction_isolation=serializable`;
  const slowFlow = range(2).pipe(concatMap((k) => sleep(500, { k })));
  await collect(slowFlow.pipe(writePostgres(strictUrl, { table: 't' })));
  expect(await runSql(url, 'select level from t')).toEqual(Array(2).fill({ level: 'read committed' }));
});

test('a TLS mismatch, a statement timeout and too many values each have a hint', async () => {
  const url = await createDatabaseWithSchema('create table t (k int)');
  await expect(writeRecords(`${url}?sslmode=verify-full`, [{ k: 1 }])).rejects.toMatchObject({
    hint: expect.stringContaining('remove sslmode from the URL'),
  });
  await runSql(url, `alter database ${new URL(url).pathname.slice(1)} set statement_timeout = 500`);
  const runSlowQuery = (databaseUrl: string) =>
    collect(readPostgres(databaseUrl, { query: 'select pg_sleep(0.7)::text as result' }));
  await expect(runSlowQuery(url)).rejects.toMatchObject({ hint: expect.stringContaining('statement_timeout=0') });
  expect(await runSlowQuery(`${url}?statement_timeout=0`)).toEqual([{ result: '' }]);
  expect(() => readPostgres(url, { query: 'select 1', values: createRange(65_536) })).toThrow(
    'received 65536 values, expected at most 65533',
  );
});
