/** Store tests that run on every database engine. */
import { setTimeout as sleep } from 'node:timers/promises';
import { crc32 } from 'node:zlib';
import { expect, onTestFinished, test, vi } from 'vitest';
import { ChunkStore, EMPTY_TAIL } from '../../../src/store/chunk-store.ts';
import { Database, type DatabaseLocation } from '../../../src/store/database.ts';
import { HistoryStore } from '../../../src/store/history-store.ts';
import { JobStore } from '../../../src/store/job-store.ts';
import { Lease } from '../../../src/store/lease.ts';
import { RunStore } from '../../../src/store/run-store.ts';
import { MIGRATIONS } from '../../../src/store/schema.ts';

const RUN_RECORD = { id: 'r', job: 'j', params: 'p', plan: '', inputs: '', scheduled_at: Date.now(), generation: 0 };

export async function openTestDatabase(location: DatabaseLocation): Promise<Database> {
  const db = await Database.open(location);
  onTestFinished(() => db.close());
  return db;
}

export function createFencedDatabase(db: Database, epoch: number): Database {
  const fenceController = new AbortController();
  return db.withFence({
    epoch,
    signal: fenceController.signal,
    onFailure: (reason) => fenceController.abort(new Error(reason)),
  });
}

export function defineStoreSuite(createLocation: () => Promise<DatabaseLocation>): void {
  test('two processes can migrate concurrently, and a newer format is rejected', async () => {
    const location = await createLocation();
    const db = await (typeof location === 'string'
      ? openTestDatabase(location)
      : Promise.all([openTestDatabase(location), openTestDatabase(location)]).then(([first]) => first));
    await db.read((sql) => sql.updateTable('format').set({ version: 99 }).execute());
    await expect(Database.open(location)).rejects.toThrow(
      'newer Millrace version, in format 99. Expected format 3 or earlier.',
    );
  });

  test('an older Millrace version can neither write nor acquire the lease after a newer one migrates', async () => {
    const location = await createLocation();
    const db = await openTestDatabase(location);
    const lease = new Lease(db, 60_000);
    expect(await lease.acquire()).toBe(1);
    await openTestDatabase(location);
    expect(await lease.renew(1)).toBe(true);
    MIGRATIONS.push(async () => {});
    await openTestDatabase(location).finally(() => MIGRATIONS.pop());
    await expect(new RunStore(createFencedDatabase(db, 1)).createRun(RUN_RECORD)).rejects.toThrow('taken over');
    await expect(new RunStore(db).createRun(RUN_RECORD)).rejects.toThrow('newer Millrace version');
    expect(await lease.renew(1)).toBe(false);
    await expect(lease.acquire()).rejects.toThrow('newer Millrace version');
    expect(await db.read((sql) => sql.selectFrom('runs').selectAll().execute())).toEqual([]);
  });

  test.each([1, 2])('a database of the unreleased format %i is rejected and left unchanged', async (version) => {
    const location = await createLocation();
    const db = await openTestDatabase(location);
    await db.read((sql) => sql.updateTable('format').set({ version }).execute());
    await expect(Database.open(location)).rejects.toMatchObject({
      code: 'BAD_INPUT',
      message: `The database is in format ${version}, which was never released. Expected format 3 or later.`,
    });
    expect(await db.read((sql) => sql.selectFrom('format').select('version').execute())).toEqual([{ version }]);
  });

  test('the index entries of many small pages are read in order, in one row', async () => {
    const db = await openTestDatabase(await createLocation());
    const journal = new RunStore(db).createJournal('r', 1);
    const labels = Array.from({ length: 200 }, (_, i) => `],["\0${i}`);
    for (const label of labels)
      await journal.append({ inputs: [{ record: 0, label, unique: undefined, isChild: false }] });
    const readSpy = vi.spyOn(db, 'read');
    const visitedLabels: unknown[] = [];
    await journal.forEachIndexEntry('inputs', 0, labels.length, (label) => visitedLabels.push(label));
    expect(visitedLabels).toEqual(labels);
    expect(readSpy.mock.settledResults.flatMap(({ value }) => value)).toHaveLength(1);
  });

  test('a journal persists its lists, and accepts each unique key once, regardless of its characters', async () => {
    const store = new RunStore(await openTestDatabase(await createLocation()));
    const keys = ['a', 'nul\0', '\ud800', '\ud801', Array.from({ length: 2000 }, (_, i) => i * 7919).join(), '#'];
    const inputs = keys.map((unique, record) => ({ record, unique, label: undefined, isChild: false }));
    const journal = store.createJournal('r', 1);
    await journal.append({ inputs });
    await journal.append({ inputs, sealed: [true] });
    const reopened = store.createJournal('r', 1);
    await reopened.open();
    expect(reopened.lengths).toMatchObject({ inputs: keys.length, sealed: 1, results: 0 });
    expect((await reopened.read('inputs', 0)).decodeRows()).toEqual(inputs);
  });

  test('a leader can claim any server run, and server runs are invisible to `millrace run`', async () => {
    const db = await openTestDatabase(await createLocation());
    const serverStore = new RunStore(createFencedDatabase(db, 0));
    const run = await serverStore.createRun(RUN_RECORD);
    await serverStore.saveRecovery('r', Uint8Array.of(0, 1, 255));
    expect(await serverStore.claimRun(run)).toMatchObject({ generation: 1, recovery: Uint8Array.of(0, 1, 255) });
    await serverStore.releaseRun(run);
    await serverStore.saveRecovery('r', null);
    const localStore = new RunStore(db);
    expect(await localStore.findLastUnfinishedRun({ job: 'j', params: 'p' })).toBeUndefined();
    await localStore.finishRun('other', { job: 'j', params: 'p' });
    expect(await serverStore.findRun('r')).toMatchObject({
      owner_pid: 0,
      recovery: null,
      scheduled_at: RUN_RECORD.scheduled_at,
    });
    await serverStore.removeRuns(['r']);
    expect(await serverStore.findRun('r')).toBeUndefined();
  });

  test('only one server holds the lease, and another acquires it after a release', async () => {
    const location = await createLocation();
    const leases = [
      new Lease(await openTestDatabase(location), 60_000),
      new Lease(await openTestDatabase(location), 60_000),
    ];
    const epochs = await Promise.all(leases.map((lease) => lease.acquire()));
    expect(epochs.toSorted()).toEqual([1, undefined]);
    const [leader, standby] = epochs[0] ? leases : leases.reverse();
    expect(await leader.renew(1)).toBe(true);
    await leader.release(1);
    expect(await standby.acquire()).toBe(2);
    expect(await leader.renew(1)).toBe(false);
  });

  test('a dead leader on the same host is replaced before its lease expires', async () => {
    const db = await openTestDatabase(await createLocation());
    await new Lease(db, 60_000).acquire();
    await db.write((sql) =>
      sql
        .updateTable('leader')
        .set({ pid: 2 ** 30 })
        .execute(),
    );
    expect(await new Lease(db, 60_000).acquire()).toBe(2);
  });

  test('a leader with a stale epoch cannot write', async () => {
    const db = await openTestDatabase(await createLocation());
    await new Lease(db, 1).acquire();
    const run = await new RunStore(createFencedDatabase(db, 1)).createRun(RUN_RECORD);
    await sleep(20);
    expect(await new Lease(db, 60_000).acquire()).toBe(2);
    const writes: ((staleDb: Database) => Promise<unknown>)[] = [
      (staleDb) => new RunStore(staleDb).createJournal('r', 1).append({ sealed: [true] }),
      (staleDb) => new RunStore(staleDb).claimRun(run),
      (staleDb) => new RunStore(staleDb).releaseRun(run),
      (staleDb) => new RunStore(staleDb).saveRecovery('r', Uint8Array.of(1)),
      (staleDb) => new RunStore(staleDb).removeRuns(['r']),
      (staleDb) => new HistoryStore(staleDb).updateRun('r', { state: 'failed' }),
      (staleDb) => new JobStore(staleDb).removeJob('j'),
      (staleDb) => new ChunkStore(staleDb, 'r', 'results').append(EMPTY_TAIL, Buffer.from('1\n'), 100),
    ];
    for (const executeWrite of writes)
      await expect(executeWrite(createFencedDatabase(db, 1))).rejects.toThrow('Another server has taken over');
    expect(await new RunStore(createFencedDatabase(db, 2)).findRun('r')).toEqual(run);
  });

  test('chunks are read from any line, and only the oldest are trimmed', async () => {
    const store = new ChunkStore(await openTestDatabase(await createLocation()), 'r', 'log');
    let tail = EMPTY_TAIL;
    for (const text of ['0\n1\n', '2\né\n', '4\n5\n']) tail = await store.append(tail, Buffer.from(text), 9);
    expect(await store.readTail()).toEqual({ end_position: 6, end_byte: 13, crc: crc32('0\n1\n2\né\n4\n5\n') });
    const readChunks = async (offset: number) =>
      (await store.read(offset)).map(({ position, bytes }) => `${position}:${bytes}`);
    expect(await readChunks(3)).toEqual(['3:é\n', '4:4\n5\n']);
    expect(await readChunks(0)).toEqual(['2:2\né\n', '4:4\n5\n']);
    expect(await readChunks(6)).toEqual([]);
  });
}
