import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { sql } from 'kysely';
import { expect, test, vi } from 'vitest';
import { Database } from '../../../src/store/database.ts';
import { createTempDirectory } from '../../support/files.ts';
import { defineStoreSuite, openTestDatabase } from './suite.ts';

const createDatabasePath = () => join(createTempDirectory(), 'state.db');

defineStoreSuite(async () => createDatabasePath());

test.each([
  ['busy_timeout', 30_000],
  ['auto_vacuum', 1],
  ['journal_mode', 'wal'],
  ['synchronous', 1],
  ['temp_store', 2],
])('PRAGMA %s is %s', async (pragma, expected) => {
  const db = await openTestDatabase(createDatabasePath());
  const { rows } = await db.read((connection) => sql<object>`PRAGMA ${sql.raw(pragma)}`.execute(connection));
  expect(rows.flatMap(Object.values)).toEqual([expected]);
});

test('integers of any size are read as numbers, and BLOBs as Uint8Arrays', async () => {
  const db = await openTestDatabase(createDatabasePath());
  const job = { name: 'a', version: 1, is_paused: 0, due_at: 2 ** 60 };
  const bundles = [
    { digest: 'empty', zip: new Uint8Array() },
    { digest: 'view', zip: Uint8Array.of(1, 2, 3).subarray(1) },
  ];
  await db.write((connection) => connection.insertInto('jobs').values(job).execute());
  await db.write((connection) => connection.insertInto('bundles').values(bundles).execute());
  expect(await db.read((connection) => connection.selectFrom('jobs').selectAll().execute())).toStrictEqual([job]);
  expect(await db.read((connection) => connection.selectFrom('bundles').selectAll().execute())).toStrictEqual(bundles);
});

test('the leader survives a constraint or SQL error, and steps down when the database is full', async () => {
  const onFailure = vi.fn();
  const db = (await openTestDatabase(createDatabasePath())).withFence({
    epoch: 0,
    signal: new AbortController().signal,
    onFailure,
  });
  const insertBundle = (digest: string, byteCount: number) =>
    db.write((connection) =>
      connection
        .insertInto('bundles')
        .values({ digest, zip: new Uint8Array(byteCount) })
        .execute(),
    );
  await insertBundle('a', 1);
  await expect(insertBundle('a', 1)).rejects.toThrow('UNIQUE constraint failed: bundles.digest');
  await expect(db.read((connection) => sql`select * from absent`.execute(connection))).rejects.toThrow('no such table');
  expect(onFailure).not.toHaveBeenCalled();

  await db.read((connection) => sql`PRAGMA max_page_count = 1`.execute(connection));
  await expect(insertBundle('b', 1_000_000)).rejects.toThrow('database or disk is full');
  expect(onFailure).toHaveBeenCalledExactlyOnceWith(expect.stringContaining('database or disk is full'));
});

test('a file that is not a database is a FILE_ERROR', async () => {
  const path = createDatabasePath();
  writeFileSync(path, 'text'.repeat(100));
  await expect(Database.open(path)).rejects.toMatchObject({
    code: 'FILE_ERROR',
    message: `Cannot use the journal in ${path}: file is not a database.`,
  });
});
