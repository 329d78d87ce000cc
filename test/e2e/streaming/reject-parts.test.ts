import { existsSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { serialize } from 'node:v8';
import { crc32 } from 'node:zlib';
import { expect, test } from 'vitest';
import type { Settings } from '../../../src/base/settings/settings.ts';
import { MB } from '../../../src/base/settings/units.ts';
import { NO_ROLLED_REJECTS, RejectStore, type RolledRejects } from '../../../src/coordinator/commit/reject-store.ts';
import { NO_CHECKPOINT, readManifest } from '../../../src/coordinator/recovery/checkpoint-files.ts';
import { TempDirectory } from '../../../src/files/temp-directory.ts';
import type { RunSpec } from '../../../src/protocol/rpc.ts';
import { readRejectFiles } from '../../../src/server/runs/run-reader.ts';
import { createLoggingProject, sortNumbers, toClusterArgs, toSettingArgs } from '../../support/call-jobs.ts';
import { createTempDirectory, listFileNames, parseNdjson } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';

const createSettings = (directory: string) => ({ 'state.dir': directory }) as Settings;

test("a stream's rejects roll into parts, and each appears once after a recovery", async () => {
  const flow = `m.source({
    splits: () => Array.from({ length: 200 }, (_, i) => i),
    async read(split) {
      await sleep(10);
      if (fs.readdirSync('.millrace', { recursive: true }).some((name) => name.endsWith('0001.ndjson')) && isFirstCall('fault-injected')) killWorker();
      return [split];
    },
  }).pipe(m.mergeMap(async () => { throw new Error('x'.repeat(100_000)); }, { onFailure: 'reject' }))`;
  const job = createLoggingProject(flow);
  const { stderr } = await job.runJob([
    ...toClusterArgs(1),
    ...toSettingArgs('execution.mode=streaming', 'checkpoint.interval=20ms'),
  ]);
  expect(stderr).toContain('200 rejected');
  expect(listFileNames(job.directory)).toContain('fault-injected');
  const stateDirectory = join(job.directory, '.millrace');
  const [runId] = listFileNames(join(stateDirectory, 'rejects')).sort();
  expect(
    statSync(join(stateDirectory, 'rejects', `${runId}.ndjson`), { throwIfNoEntry: false })?.size ?? 0,
  ).toBeLessThan(8 * MB);
  let text = '';
  for await (const bytes of readRejectFiles(createSettings(stateDirectory), runId)) text += bytes;
  expect(sortNumbers(parseNdjson<{ record: number }>(text).map(({ record }) => record))).toEqual(createRange(200));
});

test('an interrupted rollover is rolled back or completed, and a deleted part is still counted', async () => {
  const spec = { settings: createSettings(createTempDirectory()), run: { id: 'r' } } as RunSpec;
  const restoreRejectStore = async (rolled: RolledRejects, lineCount: number) => {
    const rejects = new RejectStore(new TempDirectory(createTempDirectory()));
    await rejects.open(spec);
    await rejects.restoreCheckpoint(rolled, lineCount);
    return rejects;
  };
  const initialStore = await restoreRejectStore(NO_ROLLED_REJECTS, 0);
  const lines = createRange(9).map((line) => ({
    operator: 'read',
    file: 'f',
    line,
    cause: 'bad',
    text: 'x'.repeat(MB),
  }));
  initialStore.directWriter.addLines(0, lines, Infinity);
  await initialStore.copyToPartIfFull();
  const rolledBackStore = await restoreRejectStore(NO_ROLLED_REJECTS, 9);
  expect([rolledBackStore.rejectCount, listFileNames(rolledBackStore.partsDirectory)]).toEqual([9, []]);

  const rolled = (await rolledBackStore.copyToPartIfFull()) as RolledRejects;
  rmSync(join(rolledBackStore.partsDirectory, '0000000001.ndjson'));
  const completedStore = await restoreRejectStore(rolled, 0);
  expect([
    completedStore.getSummary().rejects,
    completedStore.getLineCount(0),
    existsSync(completedStore.path),
  ]).toEqual([9, 9, false]);
});

test.each([
  [1, 'is in format 1, which was never released. Expected format 2.'],
  [3, 'was written by a newer Millrace version, in format 3. Expected format 2.'],
])('a checkpoint of format %i is rejected', async (version, message) => {
  const [path, bytes] = [join(createTempDirectory(), 'manifest'), serialize({ version, content: NO_CHECKPOINT })];
  writeFileSync(path, bytes);
  await expect(readManifest({ path, checksum: crc32(bytes) })).rejects.toMatchObject({
    code: 'CANNOT_RECOVER',
    message: expect.stringContaining(`${path} ${message}`),
  });
});
