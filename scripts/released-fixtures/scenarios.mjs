// One function per fixture. Each writes the input of jobs/NAME.mjs, and runs the release up to the state to save.
import { rejects } from 'node:assert/strict';
import { appendFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { gzipSync } from 'node:zlib';
import { jetstream, jetstreamManager } from '@nats-io/jetstream';
import { connect } from '@nats-io/transport-node';
import { zipSync } from 'fflate';
import { parquetWriteBuffer } from 'hyparquet-writer';
import pg from 'pg';
import { startNats, startPostgres } from '../services.mjs';
import { MODIFIED_AT } from './project.mjs';

const RUN_ARGS = ['run', 'job.mjs'];
const FAILURE_TEXT = 'The first run fails here.';
const TABLE = [0, 1, 2, 3].map((group) => ({ group, label: `label ${group}` }));

const createIntegers = (start, end) => Array.from({ length: end - start }, (_, index) => start + index);
const toLines = (lines) => lines.map((line) => `${line}\n`).join('');
const toNdjson = (records) => toLines(records.map((record) => JSON.stringify(record)));

/** Amounts are distinct, times are slightly out of order, and each group has gaps that end a session. */
const createEvents = () =>
  createIntegers(0, 120).map((id) => ({
    id,
    time: Date.UTC(2020, 0, 1) + id * 4100 - (id % 3) * 4500,
    group: (id % 2) + (Math.floor((id + 5) / 13) % 2) * 2 + (id > 100 ? 1 : 0),
    amount: (id * 37) % 127,
  }));

async function sendRequest(url, token, { headers, ...init } = {}) {
  const response = await fetch(url, { ...init, headers: { authorization: `Bearer ${token.trim()}`, ...headers } });
  const text = await response.text();
  if (!response.ok) throw new Error(`${url} responded with status ${response.status}, expected 2xx: ${text}`);
  return text;
}

async function writeOperators(project) {
  const events = createEvents();
  // One late record precedes the checkpoint. The first record after it is late only if the watermark is restored.
  for (const id of [50, 60]) Object.assign(events[id], { time: Date.UTC(2019, 11, 31), isLate: true });
  project.writeFile('table.ndjson', `${toNdjson(TABLE)}not JSON\n`);
  project.writeFile('events.ndjson', '');
  project.writeFile('remaining-events.ndjson', toNdjson(events.slice(60)));
  const run = project.startCommand(RUN_ARGS);
  for (const start of [0, 30]) {
    appendFileSync(project.getPath('events.ndjson'), toNdjson(events.slice(start, start + 30)));
    await project.waitUntil(() => project.readText('output.ndjson')?.includes(`{"id":${start + 29},"label"`));
  }
  await run.stop('SIGINT');
}

async function writeSources(project) {
  const padding = 'x'.repeat(100);
  const formatRows = (start, end) => toNdjson(createIntegers(start, end).map((value) => ({ value, padding })));
  const formatLines = (start, end) => toLines(createIntegers(start, end).map((value) => `${value},${padding}`));
  const encodeParquet = (start, end, rowGroupSize, extraColumns = []) => {
    const columnData = [{ name: 'value', data: createIntegers(start, end), type: 'INT32' }, ...extraColumns];
    return new Uint8Array(parquetWriteBuffer({ columnData, rowGroupSize, codec: 'UNCOMPRESSED' }));
  };
  project.writeFile('input/large.csv', `value,padding\n${formatLines(0, 8000)}`);
  project.writeFile('input/ndjson/1.ndjson', formatRows(0, 100));
  project.writeFile('input/ndjson/2.ndjson.gz', gzipSync(formatRows(100, 3000)));
  const entries = { '1.txt': Buffer.from(formatLines(0, 100)), '2.txt': Buffer.from(formatLines(100, 3000)) };
  project.writeFile('input/lines.zip', zipSync(entries, { mtime: MODIFIED_AT }));
  project.writeFile('input/parquet/1.parquet', encodeParquet(0, 100, 100));
  project.writeFile('input/parquet/2.parquet', encodeParquet(100, 6000, [100, 5800]));
  const paddings = createIntegers(0, 8000).map((value) => padding + value);
  project.writeFile(
    'input/large.parquet',
    encodeParquet(0, 8000, 2000, [{ name: 'padding', data: paddings, type: 'STRING' }]),
  );
  const run = project.startCommand(RUN_ARGS);
  await project.waitForFile('sink.blocked');
  await run.stop('SIGKILL');
}

async function writeCommit(project) {
  // Later records omit columns, so their part files can obtain those columns only from the stored layouts.
  const createRow = (id) =>
    id < 20 ? { id, text: `text ${id}`, ratio: id + 0.5, isEven: id % 2 === 0 } : { text: `text ${id}`, id };
  const bodies = [0, 10, 20, 30].map((start) => toNdjson(createIntegers(start, start + 10).map(createRow)));
  project.writeFile('posts.json', JSON.stringify(bodies));
  const run = project.startCommand([...RUN_ARGS, '--port', '0']);
  const [url] = await project.waitUntil(() => /http:\S+\/rows/.exec(run.output));
  const postBody = (index) =>
    sendRequest(url, project.readText('.millrace/tokens/ingest'), {
      method: 'POST',
      body: bodies[index],
      headers: { 'idempotency-key': `post-${index}` },
    });
  await postBody(0);
  await project.waitForFile('output/parquet');
  await postBody(1);
  await project.waitForFile('serial.blocked');
  await postBody(2);
  await run.stop('SIGKILL');
}

async function writeJournal(project) {
  project.writeFile('lines.txt', toLines(['one', 'bad', 'three']));
  await project.runCommand([...RUN_ARGS, '-p', 'label=first', '-p', 'since=2020-01-01'], FAILURE_TEXT);
}

async function writeSpool(project) {
  const events = createEvents().map((event) => ({ ...event, padding: 'x'.repeat(4600) }));
  project.writeFile('events/1.ndjson', toNdjson(events.slice(0, 60)));
  project.writeFile('events/2.ndjson', `${toNdjson(events.slice(60))}not JSON\n`);
  project.writeFile('table.ndjson', toNdjson(TABLE));
  await project.runCommand(RUN_ARGS, FAILURE_TEXT);
}

async function writeServer(project) {
  const server = project.startCommand(['server', '--port', '0'], { MILLRACE_WORKER_THREADS: '1' });
  const [, url] = await project.waitUntil(() => /"url":"([^"]+)".*"listening"/.exec(server.output));
  const sendAdminRequest = (path, init) => sendRequest(url + path, project.readText('.millrace/tokens/admin'), init);
  const getJson = async (path) => JSON.parse(await sendAdminRequest(path));
  const postJson = async (path, body = {}) =>
    JSON.parse(
      await sendAdminRequest(path, {
        method: 'POST',
        body: JSON.stringify(body),
        headers: { 'content-type': 'application/json' },
      }),
    );
  const runClient = (args, expectedText) => project.runCommand(args, expectedText, { MILLRACE_SERVER: url });
  const deployJob = (name, ...args) => {
    project.writeFile(`${name}.mjs`, `export { ${name} as default } from './job.mjs';\n`);
    return runClient(['deploy', `${name}.mjs`, ...args], 'Deployed');
  };
  const startRun = async (name, overrides) => (await postJson(`/v1/jobs/${name}/runs`, overrides)).id;
  const waitForEnd = async (id) => {
    await project.waitUntil(async () => (await getJson(`/v1/runs/${id}`)).finishedAt);
    return id;
  };
  const runIds = {};

  await deployJob('report', '-p', 'prefix=first', '-p', 'since=2020-06-01', '--set', 'task.retry-interval=1ms');
  runIds.succeeded = await waitForEnd(
    await startRun('report', { params: { count: 3 }, settings: { 'task.retries': 1 } }),
  );
  await deployJob('report', '-p', 'prefix=second', '--set', 'job.schedule=2999-01-01T00:00:00Z');
  runIds.failed = await waitForEnd(await startRun('report', { params: { failAt: 1 } }));
  await deployJob('scheduled', '--set', 'job.schedule=2020-01-01T00:00:00Z');
  runIds.scheduled = await waitForEnd(
    await project.waitUntil(async () => (await getJson('/v1/runs?job=scheduled'))[0]?.id),
  );
  await sendAdminRequest('/v1/jobs/scheduled/pipe', { method: 'POST', body: '' });
  await runClient(['pause', 'scheduled'], 'scheduled');

  for (const name of ['rerun', 'failing', 'decided', 'stream', 'idle', 'retried']) await deployJob(name);
  runIds.firstRerun = await waitForEnd(await startRun('rerun'));
  project.writeFile('repaired', '');
  runIds.secondRerun = await waitForEnd((await postJson(`/v1/runs/${runIds.firstRerun}/subtasks/rerun-failed`)).run);
  runIds.failing = await waitForEnd(await startRun('failing'));
  // Delivered results cannot be retracted, so the resumed run must match their checksum.
  // The server ends a failed run's response by closing the connection, which fetch reports as a TypeError.
  await rejects(sendAdminRequest(`/v1/runs/${runIds.failing}/results`), TypeError);

  const responses = {};
  for (const id of [runIds.succeeded, runIds.failed]) {
    const { settings, ...detail } = await getJson(`/v1/runs/${id}`);
    responses[`/v1/runs/${id}`] = detail;
    responses[`/v1/runs/${id}/charts`] = await getJson(`/v1/runs/${id}/charts`);
  }

  await sendAdminRequest('/v1/streams/backlog', { method: 'POST', body: toLines([1, 2]) });
  runIds.stream = await startRun('stream');
  await sendAdminRequest('/v1/streams/amounts', { method: 'POST', body: toLines([1, 2, 3]) });
  const getProgress = async () => (await getJson(`/v1/runs/${runIds.stream}`)).progress;
  await project.waitUntil(async () => (await getProgress())?.checkpoint?.id >= 5);

  const startRetried = async (label, settings, failsOnce) => {
    runIds[label] = await startRun('retried', { params: { label, failsOnce }, settings });
  };
  await startRetried('retries', { 'job.retries': 1, 'job.retry-interval': '0s' }, true);
  await startRetried('retryAt', { 'job.retries': 1, 'job.retry-interval': '36500d' }, true);
  // A release and the current build word this notice differently.
  await project.waitUntil(async () =>
    /tried again|Retrying in/.test(await sendAdminRequest(`/v1/runs/${runIds.retryAt}/logs`)),
  );
  await project.waitForFile('retries.blocked');
  runIds.decided = await startRun('decided');
  await project.waitForFile('decided.blocked');
  await startRetried('timeout', { 'job.timeout': '20s' }, false);
  const deadlinePassed = sleep(20_000);
  await project.waitForFile('timeout.blocked');
  await server.stop('SIGTERM');
  project.writeFile('server.json', JSON.stringify({ runIds, responses }));
  await deadlinePassed;
}

async function writeServices(project) {
  await using cleanup = new AsyncDisposableStack();
  const postgres = cleanup.adopt(await startPostgres(), (server) => server.stop());
  const nats = cleanup.adopt(await startNats(), (server) => server.stop());
  const client = cleanup.adopt(new pg.Client(postgres.url), (value) => value.end());
  await client.connect();
  const { host: servers, username: user, password: pass } = new URL(nats.url);
  const connection = cleanup.adopt(await connect({ servers, user, pass }), (value) => value.close());
  const { streams } = await jetstreamManager(connection);
  const { created } = await streams.add({ name: 'released-input' });
  await streams.add({ name: 'released-output' });
  const publishId = (id) => jetstream(connection).publish('released-input', JSON.stringify({ id }));
  const createTarget =
    "CREATE TABLE target (id int PRIMARY KEY, resumed boolean, detail jsonb, note text DEFAULT 'none')";
  await client.query(createTarget);

  const run = project.startCommand(RUN_ARGS, { FIXTURE_POSTGRES_URL: postgres.url, FIXTURE_NATS_URL: nats.url });
  for (const id of [1, 2]) await publishId(id);
  await project.waitUntil(async () => (await streams.info('released-output')).state.messages === 3);
  await publishId(3);
  await project.waitForFile('sink.blocked');
  await run.stop('SIGKILL');

  const statements = [createTarget];
  const { rows: tables } = await client.query(`
    SELECT relname, string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum) AS columns
    FROM pg_class JOIN pg_attribute ON attrelid = oid AND attnum > 0
    WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace GROUP BY relname`);
  for (const { relname, columns } of tables) {
    const { rows } = await client.query(`SELECT coalesce(json_agg(t), '[]')::text AS json FROM ${relname} t`);
    if (relname !== 'target') statements.push(`CREATE TABLE ${relname} (${columns})`);
    const literal = client.escapeLiteral(rows[0].json);
    statements.push(`INSERT INTO ${relname} SELECT * FROM json_populate_recordset(NULL::${relname}, ${literal})`);
  }
  const { host, pathname } = new URL(postgres.url);
  const services = { sql: statements.join(';\n'), postgresAddress: host + pathname, natsAddress: servers, created };
  project.writeFile('services.json', JSON.stringify(services));
}

export const SCENARIOS = {
  operators: writeOperators,
  sources: writeSources,
  commit: writeCommit,
  journal: writeJournal,
  spool: writeSpool,
  server: writeServer,
  services: writeServices,
};
