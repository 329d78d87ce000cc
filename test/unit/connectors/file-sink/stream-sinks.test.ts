import { appendFileSync, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import { range, readParquet, sink, writeCsv, writeLines, writeNdjson, writeParquet } from 'millrace';
import { collect } from 'millrace/testing';
import { afterEach, expect, test, vi } from 'vitest';
import { disk } from '../../../../src/files/disk.ts';
import { createProject } from '../../../support/cli.ts';
import { CrashInjector } from '../../../support/commits.ts';
import { createTempDirectory, listFileNames, readPartFiles, readText, splitLines } from '../../../support/files.ts';
import { createRange } from '../../../support/records.ts';
import {
  createCrashingJobSource,
  ManualCommitter,
  parseSortedNumbers,
  runAndResumeAfterKills,
  runAsStream,
} from '../../../support/stream-commits.ts';

afterEach(() => void vi.restoreAllMocks());

const formatPartName = (commitNumber: number, extension = 'txt') =>
  `part-${String(commitNumber).padStart(12, '0')}-00000.${extension}`;

test('a stream writes every record once to a directory, and leaves no staging files', async () => {
  const directory = createTempDirectory();
  await runAsStream(range(0, 20_000).pipe(writeNdjson(join(directory, 'out'))));
  const written = splitLines(readPartFiles(join(directory, 'out')).join('')).map(Number);
  expect(written.sort((a, b) => a - b)).toEqual(createRange(20_000));
  expect(listFileNames(directory)).toEqual(['out']);
});

test('each commit adds parts that sort after earlier parts, and none is visible before its commit', async () => {
  const outputPath = join(createTempDirectory(), 'out');
  const committer = new ManualCommitter(() => writeLines(outputPath));
  for (const n of createRange(11)) {
    const commit = await committer.prepare([`${n}`]);
    expect(existsSync(outputPath) ? listFileNames(outputPath) : []).toEqual(
      createRange(n).map((commitNumber) => formatPartName(commitNumber)),
    );
    await commit();
  }
  expect(readPartFiles(outputPath)).toEqual(createRange(11).map((n) => `${n}\n`));
});

test('existing output is rejected, or replaced at the first commit only', async () => {
  const outputPath = createTempDirectory({ 'part-00000.txt': 'old\n', [formatPartName(1)]: 'old\n' });
  await expect(new ManualCommitter(() => writeLines(outputPath)).commitRecords(['a'])).rejects.toThrow(
    'already exists',
  );
  const committer = new ManualCommitter(() => writeLines(outputPath, { overwrite: true }));
  const commit = await committer.prepare(['a']);
  expect(readPartFiles(outputPath)).toEqual(['old\n', 'old\n']);
  await commit();
  await commit();
  await committer.commitRecords(['b']);
  expect(readPartFiles(outputPath)).toEqual(['a\n', 'b\n']);
});

test('a commit interrupted at any step completes, even if a reader deletes published parts', async () => {
  const faultInjector = new CrashInjector();
  const { move, remove } = disk;
  vi.spyOn(disk, 'move').mockImplementation(async (...args) => {
    faultInjector.countStep();
    await move(...args);
  });
  vi.spyOn(disk, 'remove').mockImplementation(async (path) => {
    faultInjector.countStep();
    await remove(path);
  });
  let stepCount = 0;
  for (let wasInterrupted = true; wasInterrupted; stepCount++) {
    const outputPath = createTempDirectory();
    const committer = new ManualCommitter(() => writeLines(outputPath, { partitionBy: { k: (line: string) => line } }));
    const commit = await committer.prepare(['a', 'b', 'c']);
    const consumedParts: string[] = [];
    const consumeParts = () => {
      for (const name of listFileNames(outputPath)) {
        consumedParts.push(...readPartFiles(join(outputPath, name)));
        rmSync(join(outputPath, name), { recursive: true });
      }
    };
    wasInterrupted = await faultInjector.runUntilCrash(commit, stepCount);
    for (const _ of createRange(2)) {
      consumeParts();
      await commit();
    }
    consumeParts();
    expect(consumedParts.sort()).toEqual(['a\n', 'b\n', 'c\n']);
  }
  expect(stepCount).toBeGreaterThan(3);
});

test('later commits delete the files that a stale worker stages after an abort', async () => {
  const directory = createTempDirectory();
  const committer = new ManualCommitter(() => writeLines(join(directory, 'out')));
  const commit = await committer.prepare(['a']);
  const orphanDirectory = join(directory, listFileNames(directory)[0], 'orphan');
  mkdirSync(orphanDirectory);
  writeFileSync(join(orphanDirectory, '0-0-0'), 'x');
  await commit();
  await committer.commitRecords(['b']);
  await committer.commitRecords(['c']);
  expect(listFileNames(directory)).toEqual(['out']);
});

test('a file is appended to, and a retried commit truncates it first', async () => {
  const outputPath = join(createTempDirectory(), 'out.txt');
  const committer = new ManualCommitter(() => writeLines(outputPath));
  await committer.commitRecords(['one']);
  const commit = await committer.prepare(['two']);
  appendFileSync(outputPath, 'tw');
  await commit();
  await commit();
  expect(readText(outputPath)).toBe('one\ntwo\n');
  writeFileSync(outputPath, '');
  await expect(committer.commitRecords(['three'])).rejects.toThrow(
    'the file size has changed to 0 bytes, expected 8 bytes',
  );
  rmSync(outputPath);
  await expect(committer.commitRecords(['three'])).rejects.toThrow('the file is missing, expected 8 bytes');
});

test('a compressed CSV keeps one header, aligns later rows with it, and rejects a new column', async () => {
  const outputPath = join(createTempDirectory(), 'out.csv.gz');
  const committer = new ManualCommitter(() => writeCsv(outputPath));
  await committer.commitRecords([{ a: 1, b: 2 }]);
  await committer.commitRecords([{ b: 4, a: 3 }]);
  await committer.commitRecords([{ b: 6 }]);
  await expect(committer.commitRecords([{ a: 7, c: 8 }])).rejects.toThrow(/field .c., which the header/);
  expect(gunzipSync(readFileSync(outputPath)).toString()).toBe('a,b\n1,2\n3,4\n,6\n');
});

test('later parts in a directory keep the columns of earlier parts', async () => {
  const [csvDirectory, parquetDirectory] = [createTempDirectory(), createTempDirectory()];
  for (const committer of [
    new ManualCommitter(() => writeCsv(csvDirectory)),
    new ManualCommitter(() => writeParquet(parquetDirectory)),
  ]) {
    await committer.commitRecords([{ a: 1.5 }]);
    await committer.commitRecords([{ b: 2 }]);
  }
  expect(readPartFiles(csvDirectory)).toEqual(['a\n1.5\n', 'a,b\n,2\n']);
  expect(await collect(readParquet(join(parquetDirectory, formatPartName(1, 'parquet'))))).toEqual([{ a: null, b: 2 }]);
});

test('a single Parquet file is rejected with a hint', async () => {
  const flow = range(0, 1).pipe(writeParquet(join(createTempDirectory(), 'out.parquet')) as never);
  await expect(runAsStream(flow)).rejects.toMatchObject({
    code: 'BAD_JOB',
    hint: expect.stringContaining('directory'),
  });
});

test('a stream without records leaves an empty part, or an empty file', async () => {
  const directory = createTempDirectory();
  for (const name of ['out', 'out.ndjson']) await runAsStream(range(0, 0).pipe(writeNdjson(join(directory, name))));
  expect([...readPartFiles(join(directory, 'out')), readText(directory, 'out.ndjson')]).toEqual(['', '']);
});

test('kill -9 between a checkpoint and its commit, and again during recovery, writes every record once', async () => {
  const job = createProject({
    'job.ts': createCrashingJobSource(["m.writeNdjson('parts')", "m.writeNdjson('one.ndjson')"]),
  });
  await runAndResumeAfterKills(job);
  for (const name of ['parts', 'custom'])
    expect(parseSortedNumbers(readPartFiles(join(job.directory, name)).join(''))).toEqual(createRange(6000));
  expect(parseSortedNumbers(readText(job.directory, 'one.ndjson'))).toEqual(createRange(6000));
  const keys = splitLines(readText(job.directory, 'keys'));
  expect(keys.slice(1, 4)).toEqual([keys[1], keys[1], keys[1]]);
  expect(new Set(keys).size).toBe(keys.length - 2);
  expect(listFileNames(job.directory).filter((name) => name.includes('staging'))).toEqual([]);
}, 120_000);

test('a user sink that commits its writer receives each record, and no empty call', async () => {
  const committed: number[][] = [];
  const userSink = sink({
    open: (): number[] => [],
    write: (buffer, records: number[]) => void buffer.push(...records),
    commit: (buffer) => void committed.push(buffer),
  });
  await runAsStream(range(0, 0).pipe(userSink));
  expect(committed).toEqual([]);
  await runAsStream(range(0, 50_000).pipe(userSink));
  expect(committed.flat()).toEqual(createRange(50_000));
});
