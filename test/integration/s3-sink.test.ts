import { map, range, tap, writeCsv, writeLines } from 'millrace';
import { collect } from 'millrace/testing';
import { afterEach, describe, expect, test, vi } from 'vitest';
import { readWholeFile, writeWholeFile } from '../../src/files/file-systems.ts';
import { findFiles } from '../../src/files/find-files.ts';
import { s3 } from '../../src/files/s3.ts';
import { callS3, parseS3Url } from '../../src/files/s3-client.ts';
import { createJobSource, createProject } from '../support/cli.ts';
import { CrashInjector, interceptCommit, type PreparedSink } from '../support/commits.ts';
import { createRange, createThrowingMapper } from '../support/records.ts';
import { createS3Directory, startDisconnectingProxy } from './support.ts';

const MB = 2 ** 20;
const PARALLEL_OPTIONS = { partitions: 2, splitSize: 7 };

const putObject = (path: string, text: string) => writeWholeFile(path, [Buffer.from(text)]);
const listKeys = async (directory: string) =>
  (await s3.list(directory)).map(({ path }) => path.slice(directory.length + 1)).sort();
const readOutputText = async (path: string) =>
  (await Promise.all((await findFiles(path)).map((file) => readWholeFile(file.path)))).join('');
const generateLines = (lineCount: number) => `${createRange(lineCount).join('\n')}\n`;

async function listUploads(directory: string) {
  const { Bucket, Key: Prefix } = parseS3Url(directory);
  return (await callS3('list uploads', (client) => client.listMultipartUploads({ Bucket, Prefix }))).Uploads ?? [];
}

/** Counts each change to the bucket as a step. A move is two steps: the copy, then the delete. */
function injectBucketFaults(): CrashInjector {
  const faultInjector = new CrashInjector();
  const originalS3 = { ...s3 };
  for (const name of ['create', 'publish', 'remove'] as const) {
    vi.spyOn(s3, name).mockImplementation((argument) => {
      faultInjector.countStep();
      return originalS3[name](argument);
    });
  }
  vi.spyOn(s3, 'move').mockImplementation(async (from, to) => {
    faultInjector.countStep();
    const content = await readWholeFile(from.path);
    await originalS3.move(from, to);
    try {
      faultInjector.countStep();
    } catch (error) {
      const writer = originalS3.create(from.path);
      await writer.write(content);
      await writer.finish();
      throw error;
    }
  });
  return faultInjector;
}

afterEach(() => {
  vi.unstubAllEnvs();
  vi.restoreAllMocks();
});

describe.each([
  ['out.txt', 'out.txt', ['out.txt']],
  ['out', 'out/part-00099.txt', ['out/_SUCCESS', 'out/part-00000.txt', 'out/part-00001.txt']],
])('a sink at %s', (name, oldKey, newKeys) => {
  async function overwriteOutput(onPrepared: (sink: PreparedSink, path: string) => Promise<void>) {
    const directory = createS3Directory();
    const path = `${directory}/${name}`;
    await putObject(`${directory}/${oldKey}`, 'old\n');
    const createSink = () => writeLines(path, { overwrite: true });
    await collect(
      interceptCommit((sink) => onPrepared(sink, path), range(0, 14), createSink),
      PARALLEL_OPTIONS,
    );
    expect(await listUploads(directory)).toEqual([]);
    return { keys: await listKeys(directory), text: await readOutputText(path) };
  }

  test('never exposes mixed output when a commit is interrupted, and a retry completes it', async () => {
    const faultInjector = injectBucketFaults();
    let stepCount = 0;
    for (let wasInterrupted = true; wasInterrupted; stepCount++) {
      const result = await overwriteOutput(async ({ commit }, path) => {
        wasInterrupted = await faultInjector.runUntilCrash(commit, stepCount);
        const visibleText = await readOutputText(path).catch(
          (error) => error.message.includes('is incomplete') && 'incomplete',
        );
        expect(['old\n', generateLines(14), 'incomplete']).toContain(visibleText);
        await commit();
        await commit();
      });
      expect(result).toEqual({ keys: newKeys, text: generateLines(14) });
    }
    expect(stepCount).toBeGreaterThan(name === 'out' ? 10 : 2);
  });

  test('leaves only the old output after an abort', async () => {
    expect(await overwriteOutput(({ abort }) => abort())).toEqual({ keys: [oldKey], text: 'old\n' });
  });

  test('publishes nothing after a failure', async () => {
    const directory = createS3Directory();
    const flow = range(0, 30).pipe(map(createThrowingMapper(29)), writeLines(`${directory}/${name}`));
    await expect(collect(flow, PARALLEL_OPTIONS)).rejects.toThrow('bad 29');
    expect(await listKeys(directory)).toEqual([]);
  });

  test('rejects existing output and a missing bucket before any work', async () => {
    const directory = createS3Directory();
    await putObject(`${directory}/${oldKey}`, 'old\n');
    const onRecord = vi.fn();
    const writeRange = (path: string) => collect(range(0, 9).pipe(tap(onRecord), writeLines(path)));
    await expect(writeRange(`${directory}/${name}`)).rejects.toMatchObject({ code: 'OUTPUT_EXISTS' });
    await expect(writeRange(`s3://no.such.bucket/${name}`)).rejects.toThrow(/no such bucket/);
    expect(onRecord).not.toHaveBeenCalled();
  });

  test('is complete despite connection resets during uploads', async () => {
    let disconnectCount = 0;
    const proxyUrl = await startDisconnectingProxy(
      process.env.AWS_ENDPOINT_URL,
      ({ up }) => up > 3 * MB && disconnectCount < 3 && ++disconnectCount > 0,
    );
    vi.stubEnv('AWS_ENDPOINT_URL', proxyUrl);
    const path = `${createS3Directory()}/${name}`;
    await collect(range(0, 3e6).pipe(writeLines(path)), { partitions: 2, splitSize: 1.5e6 });
    expect(disconnectCount).toBe(3);
    expect((await readOutputText(path)) === generateLines(3e6)).toBe(true);
  });
});

test('a later run supersedes an interrupted commit, which then cannot resume', async () => {
  const faultInjector = injectBucketFaults();
  const outputDirectory = createS3Directory();
  const createSink = () => writeLines(outputDirectory, { overwrite: true });
  const commitAfterTakeover = async ({ commit }: PreparedSink) => {
    await faultInjector.runUntilCrash(commit, 5);
    await collect(range(0, 1).pipe(createSink()));
    await expect(commit()).rejects.toThrow(/staged files are missing/);
  };
  await collect(interceptCommit(commitAfterTakeover, range(0, 21), createSink), PARALLEL_OPTIONS);
  expect(await listKeys(outputDirectory)).toEqual(['_SUCCESS', 'part-00000.txt']);
  expect(await readOutputText(outputDirectory)).toBe('0\n');
});

test('overwrite replaces partitions, but never a directory with other objects', async () => {
  const outputDirectory = createS3Directory();
  const writePartition = (key: string) =>
    collect(
      range(0, 20).pipe(
        map((n) => ({ n })),
        writeCsv(outputDirectory, { overwrite: true, partitionBy: { key: () => key } }),
      ),
      PARALLEL_OPTIONS,
    );
  await writePartition('old');
  await writePartition('a/é +');
  expect(await listKeys(outputDirectory)).toEqual(['_SUCCESS', 'key=a%2Fé%20%2B/part-00000.csv']);
  expect(await readOutputText(outputDirectory)).toBe(`n\n${generateLines(20)}`);
  await putObject(`${outputDirectory}/notes.md`, 'unrelated');
  await expect(writePartition('new')).rejects.toThrow('notes.md');
});

test('two worker processes write one directory', async () => {
  const outputDirectory = createS3Directory();
  const { runJob } = createProject({
    'job.ts': createJobSource(`m.range(0, 200000).pipe(m.writeLines('${outputDirectory}'))`),
  });
  expect(await runJob(['--workers', '2'])).toMatchObject({ code: 0 });
  expect((await readOutputText(outputDirectory)) === generateLines(200_000)).toBe(true);
});

test('without overwrite, an object that appears just before the commit is kept', async () => {
  const path = `${createS3Directory()}/out.txt`;
  const commitAfterConflict = async ({ commit }: PreparedSink) => {
    await putObject(path, 'concurrent');
    await commit();
  };
  await expect(
    collect(interceptCommit(commitAfterConflict, range(3).pipe(map(String)), () => writeLines(path))),
  ).rejects.toThrow('Another writer created');
  expect(await readOutputText(path)).toBe('concurrent');
});
