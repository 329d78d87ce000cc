/** Resumes a released version's streaming run on new servers, seeded with the tables and messages from that run. */
import { jetstream, jetstreamManager } from '@nats-io/jetstream';
import { connect } from '@nats-io/transport-node';
import { expect, inject, onTestFinished, test } from 'vitest';
import { readFixtureJson, restoreFixture } from '../e2e/released/restore.ts';
import { createDatabase, runSql } from './support.ts';

test('a pending commit to PostgreSQL and NATS finishes, and fromNats resumes at its position', async () => {
  const stored = readFixtureJson('services', 'services.json');
  const [postgresUrl, natsUrl] = [new URL(await createDatabase()), new URL(inject('natsUrl'))];
  await runSql(postgresUrl.href, stored.sql);
  const connection = await connect({ servers: natsUrl.host, user: natsUrl.username, pass: natsUrl.password });
  onTestFinished(() => connection.close());
  const { streams } = await jetstreamManager(connection);
  const { created } = await streams.add({ name: 'released-input' });
  await streams.add({ name: 'released-output' });
  // The release read the ids up to 3, and committed those up to 2.
  const rows = [0, 1, 2, 3, 4].map((id) => ({ id, resumed: id === 4, detail: { id } }));
  for (const { id } of rows.slice(1)) await jetstream(connection).publish('released-input', JSON.stringify({ id }));
  for (const row of rows.slice(0, 3)) await jetstream(connection).publish('released-output', JSON.stringify(row));

  const { resumeRun } = restoreFixture('services', {
    [stored.postgresAddress]: postgresUrl.host + postgresUrl.pathname,
    [stored.natsAddress]: natsUrl.host,
    [stored.created]: created,
  });
  await resumeRun([], { FIXTURE_POSTGRES_URL: postgresUrl.href, FIXTURE_NATS_URL: natsUrl.href });

  expect(await runSql(postgresUrl.href, 'SELECT * FROM target ORDER BY id')).toEqual(
    rows.map((row) => ({ ...row, note: 'none' })),
  );
  expect(await runSql(postgresUrl.href, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")).toEqual([
    { tablename: 'target' },
  ]);
  expect((await streams.info('released-output')).state.messages).toBe(rows.length);
  const messages = await Promise.all(rows.map((_, index) => streams.getMessage('released-output', { seq: index + 1 })));
  expect(messages.map((message) => message?.json())).toEqual(rows);
});
