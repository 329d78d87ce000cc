import { randomBytes } from 'node:crypto';
import * as fc from 'fast-check';
import { afterEach, describe, expect, test, vi } from 'vitest';
import { readSlice } from '../../src/files/file-system.ts';
import { getFileSystem, joinPath, readWholeFile, withOpenFile, writeWholeFile } from '../../src/files/file-systems.ts';
import { findFiles } from '../../src/files/find-files.ts';
import { createTempDirectory } from '../support/files.ts';
import { createS3Directory, startDisconnectingProxy } from './support.ts';

const MB = 2 ** 20;
const writeText = (path: string, text = 'x') => writeWholeFile(path, [Buffer.from(text)]);
const findFileNames = async (directory: string, pattern = '') =>
  (await findFiles(directory + pattern)).map(({ path }) => path.slice(directory.length + 1));

afterEach(() => vi.unstubAllEnvs());

describe.each([
  ['a disk', () => createTempDirectory()],
  ['S3', createS3Directory],
])('on %s', (_name, createDirectory) => {
  test('any sequence of reads returns the bytes that were written', async () => {
    const path = joinPath(createDirectory(), 'large');
    const content = randomBytes(20 * MB);
    await writeWholeFile(path, [content.subarray(0, 5), content.subarray(5)]);
    const file = await getFileSystem(path).stat(path);
    const step = fc.record({
      seekOffset: fc.oneof(fc.constant(0), fc.integer({ min: -5 * MB, max: 5 * MB })),
      length: fc.nat(6 * MB),
    });
    await fc.assert(
      fc.property(fc.array(step, { maxLength: 6 }), (steps) =>
        withOpenFile(file, async (openedFile) => {
          let position = 0;
          for (const { seekOffset, length } of steps) {
            position = Math.max(0, Math.min(content.length, position + seekOffset));
            const bytes = await readSlice(openedFile, position, length);
            expect(bytes.equals(content.subarray(position, position + length))).toBe(true);
            position += bytes.length;
          }
        }),
      ),
      { seed: 1, numRuns: 8 },
    );
  });

  test.each(['', 'text'])('a pending file of %j appears when published, idempotently', async (text) => {
    const path = joinPath(createDirectory(), 'pending');
    const fileSystem = getFileSystem(path);
    const writer = fileSystem.create(path);
    await writer.write(Buffer.from(text));
    const pending = await writer.prepare();
    expect(await fileSystem.stat(path)).toBeUndefined();
    await fileSystem.publish(pending);
    await fileSystem.publish(pending);
    expect(String(await readWholeFile(path))).toBe(text);
  });

  test('removing a directory deletes its pending files, but not a sibling with the same prefix', async () => {
    const directory = createDirectory();
    const fileSystem = getFileSystem(directory);
    await Promise.all(['a/1', 'a/b/2', 'ab/3'].map((name) => writeText(joinPath(directory, name))));
    const pending = await fileSystem.create(joinPath(directory, 'a/pending')).prepare();
    await fileSystem.remove(joinPath(directory, 'a'));
    await expect(fileSystem.publish(pending)).rejects.toThrow('Cannot write');
    expect(await findFileNames(directory)).toEqual(['ab/3']);
  });

  test('names with special characters survive a move and a listing', async () => {
    const directory = createDirectory();
    const fileSystem = getFileSystem(directory);
    const name = 'day=a b+c%2F&é<#>/part';
    await writeText(joinPath(directory, 'x y+%41'), 'text');
    await fileSystem.move(await fileSystem.stat(joinPath(directory, 'x y+%41')), joinPath(directory, name));
    expect(await findFileNames(directory)).toEqual([name]);
    expect(await fileSystem.stat(joinPath(directory, name.split('/')[0]))).toBeUndefined();
    expect(String(await readWholeFile(joinPath(directory, name)))).toBe('text');
  });

  test('directories and globs list in natural order, without marker files', async () => {
    const directory = createDirectory();
    await Promise.all(
      ['p10.csv', 'p2.csv', 'p2.txt', 'd/p1.csv', '_SUCCESS', '.s/p3.csv'].map((name) =>
        writeText(joinPath(directory, name)),
      ),
    );
    expect(await findFileNames(directory)).toEqual(['d/p1.csv', 'p2.csv', 'p2.txt', 'p10.csv']);
    expect(await findFileNames(directory, '/p*.csv')).toEqual(['p2.csv', 'p10.csv']);
    expect(await findFileNames(directory, '/**/*.csv')).toEqual(['d/p1.csv', 'p2.csv', 'p10.csv']);
    expect(await findFileNames(directory, '/p{2..10}.{csv,txt}')).toEqual(['p2.csv', 'p2.txt', 'p10.csv']);
    expect(await findFileNames(directory, '/p[!1].*')).toEqual(['p2.csv', 'p2.txt']);
    await writeText(joinPath(directory, '_x.csv'));
    expect(await findFileNames(directory, '/*')).toEqual(['_x.csv', 'p2.csv', 'p2.txt', 'p10.csv']);
    await expect(findFileNames(directory, '/*.json')).rejects.toThrow('No file matches');
  });
});

test('listing and removal cover more than one page of objects', async () => {
  const directory = createS3Directory();
  const names = Array.from({ length: 1100 }, (_, index) => `part-${index}`);
  for (let index = 0; index < names.length; index += 50)
    await Promise.all(names.slice(index, index + 50).map((name) => writeText(`${directory}/${name}`)));
  expect(await findFileNames(directory)).toEqual(names);
  await getFileSystem(directory).remove(directory);
  expect(await getFileSystem(directory).list(directory)).toEqual([]);
});

test('a connection reset during an upload or a download is retried', async () => {
  const disconnectCounts = { up: 0, down: 0 };
  const shouldDisconnect = (bytes) =>
    ['up', 'down'].some(
      (direction) => bytes[direction] > 3 * MB && disconnectCounts[direction] < 2 && ++disconnectCounts[direction] > 0,
    );
  vi.stubEnv('AWS_ENDPOINT_URL', await startDisconnectingProxy(process.env.AWS_ENDPOINT_URL, shouldDisconnect));
  const path = `${createS3Directory()}/large`;
  const content = randomBytes(20 * MB);
  await writeWholeFile(path, [content]);
  expect((await readWholeFile(path)).equals(content)).toBe(true);
  expect(disconnectCounts).toEqual({ up: 2, down: 2 });
});

test('an object that is replaced after it was listed is not read', async () => {
  const path = `${createS3Directory()}/file`;
  await writeText(path, 'old');
  const [file] = await findFiles(path);
  await writeText(path, 'new');
  await expect(withOpenFile(file, (openedFile) => readSlice(openedFile, 0, 3))).rejects.toThrow(`${path} changed`);
});

test('a directory with an incomplete commit is rejected', async () => {
  const directory = createS3Directory();
  await Promise.all(['out/part-0', 'out/_COMMITTING'].map((name) => writeText(`${directory}/${name}`)));
  for (const input of [directory, `${directory}/out`, `${directory}/out/part-*`])
    await expect(findFiles(input)).rejects.toThrow(`${directory}/out/ is incomplete`);
});

test('a missing bucket and a wrong key are named, and no key is shown', async () => {
  await expect(findFiles('s3://absent/data.csv')).rejects.toThrow(/s3:\/\/absent\/data.csv.*no such bucket/);
  await expect(findFiles('s3://key:hidden@bucket/a')).rejects.toThrow(/^An s3:\/\/ URL does not start with the name/);
  vi.stubEnv('AWS_SECRET_ACCESS_KEY', 'mistyped');
  const error = await findFiles('s3://millrace/ready').catch((thrown) => thrown);
  expect(error.message).toBe('Cannot read s3://millrace/ready: the secret key is wrong.');
  expect(error.cause).toBeUndefined();
});

test('a missing upload is not mistaken for the older object at its key', async () => {
  const path = `${createS3Directory()}/file`;
  const fileSystem = getFileSystem(path);
  await fileSystem.publish(await fileSystem.create(path).prepare());
  const pending = await fileSystem.create(path).prepare();
  await fileSystem.discard(pending);
  await expect(fileSystem.publish(pending)).rejects.toThrow(`Cannot write ${path}`);
});

test('an object that needs a multipart copy is moved intact', async () => {
  const directory = createS3Directory();
  const content = Buffer.alloc(130 * MB, randomBytes(1001));
  await writeWholeFile(`${directory}/from`, [content]);
  await getFileSystem(directory).move(await getFileSystem(directory).stat(`${directory}/from`), `${directory}/to`);
  const [moved, ...otherFiles] = await findFiles(directory);
  expect([moved.path, otherFiles]).toEqual([`${directory}/to`, []]);
  expect((await readWholeFile(moved.path)).equals(content)).toBe(true);
});
