import { map, range, tap, writeLines } from 'millrace';
import { writePostgres } from 'millrace/postgres';
import { expect, test } from 'vitest';
import { readWholeFile, writeWholeFile } from '../../src/files/file-systems.ts';
import { findFiles } from '../../src/files/find-files.ts';
import { s3 } from '../../src/files/s3.ts';
import { createProject } from '../support/cli.ts';
import { createRange } from '../support/records.ts';
import {
  createCrashingJobSource,
  ManualCommitter,
  parseSortedNumbers,
  runAndResumeAfterKills,
  runAsStream,
} from '../support/stream-commits.ts';
import { createDatabase, createS3Directory, runSql } from './support.ts';

const readOutputText = async (path: string) =>
  (await Promise.all((await findFiles(path)).map((file) => readWholeFile(file.path)))).join('');
const listStagingTables = (url: string) =>
  runSql(url, "select relpersistence from pg_class where relname like 'millrace%'");

test('kill -9 between a checkpoint and its commit, and again during recovery, writes every record once', async () => {
  const [url, directory] = [await createDatabase(), createS3Directory()];
  await runSql(url, 'create table a (n int); create table b (n int)');
  const sinks = [
    `writePostgres('${url}', { table: 'a' })`,
    `writePostgres('${url}', { table: 'b' })`,
    `m.writeNdjson('${directory}')`,
  ];
  await runAndResumeAfterKills(
    createProject({ 'job.ts': createCrashingJobSource(sinks, "import { writePostgres } from 'millrace/postgres';") }),
  );
  for (const table of ['a', 'b'])
    expect(await runSql(url, `select n from ${table} order by n`)).toEqual(createRange(6000).map((n) => ({ n })));
  expect(await listStagingTables(url)).toEqual([]);
  expect(parseSortedNumbers(await readOutputText(directory))).toEqual(createRange(6000));
  expect((await s3.list(directory)).filter(({ path }) => path.includes('staging'))).toEqual([]);
}, 120_000);

test('upserts follow the order of the stream, over many transactions, and leave no table or connection', async () => {
  const url = await createDatabase();
  await runSql(url, 'create table t (k int primary key, n int); create table audit_log (id serial, n int, tx bigint)');
  await runSql(
    url,
    `create function log_write() returns trigger language plpgsql as
      $$ begin insert into audit_log (n, tx) values (new.n, txid_current()); return new; end $$;
    create trigger audit after insert or update on t for each row execute function log_write()`,
  );
  const sleepBuffer = new Int32Array(new SharedArrayBuffer(4));
  const records = range(0, 100_000).pipe(
    tap((n) => n % 200 === 0 && Atomics.wait(sleepBuffer, 0, 0, 2)),
    map((n) => ({ k: 0, n })),
  );
  await runAsStream(records.pipe(writePostgres(url, { table: 't', upsertOn: 'k' })), { 'worker.threads': 3 });
  const writtenValues = (await runSql(url, 'select n from audit_log order by id')).map(({ n }) => n);
  expect(writtenValues.length).toBeGreaterThan(1);
  expect(writtenValues).toEqual(writtenValues.toSorted((a, b) => a - b));
  expect(writtenValues.at(-1)).toBe(99_999);
  expect(await listStagingTables(url)).toEqual([]);
  const connectionsSql =
    "select pid from pg_stat_activity where application_name = 'millrace' and datname = current_database()";
  await expect.poll(() => runSql(url, connectionsSql)).toEqual([]);
});

test("a stream's prepared rows are in a logged table, and their commit is idempotent", async () => {
  const url = await createDatabase();
  await runSql(url, 'create table t (n int)');
  const commit = await new ManualCommitter(() => writePostgres(url, { table: 't' })).prepare([{ n: 1 }]);
  expect(await listStagingTables(url)).toEqual([{ relpersistence: 'p' }]);
  await commit();
  await commit();
  expect(await runSql(url, 'select n from t')).toEqual([{ n: 1 }]);
});

test('an S3 directory is replaced at the first commit and then grows, and a single object is rejected', async () => {
  const directory = createS3Directory();
  for (const name of ['part-00000.txt', '_SUCCESS'])
    await writeWholeFile(`${directory}/${name}`, [Buffer.from('old\n')]);
  await expect(new ManualCommitter(() => writeLines(directory)).commitRecords(['a'])).rejects.toThrow('already exists');
  const committer = new ManualCommitter(() => writeLines(directory, { overwrite: true }));
  for (const line of ['a', 'b']) {
    const commit = await committer.prepare([line]);
    await commit();
    await commit();
  }
  expect(await readOutputText(directory)).toBe('a\nb\n');
  expect(await s3.list(directory)).toHaveLength(2);
  await expect(new ManualCommitter(() => writeLines(`${directory}.txt`)).commitRecords(['a'])).rejects.toThrow(
    'is not appendable',
  );
});
