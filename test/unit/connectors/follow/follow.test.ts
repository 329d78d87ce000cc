import * as fs from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { gzipSync } from 'node:zlib';
import * as fc from 'fast-check';
import { readCsv, readLines, readNdjson } from 'millrace';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { NODE } from '../../../../dsl/flow.ts';
import { seed } from '../../../support/arbitraries.ts';
import { createTempDirectory, createTempFile, listFileNames, parseNdjson, readText } from '../../../support/files.ts';
import { startStream } from '../../../support/streams.ts';

const follow = true;

/** Rotates like logrotate: the numeric suffix of each older file is incremented. */
function rotateLog(path: string, method: 'rename' | 'copy'): void {
  let freeIndex = 1;
  while (fs.existsSync(`${path}.${freeIndex}`)) freeIndex++;
  for (let n = freeIndex; n > 1; n--) fs.renameSync(`${path}.${n - 1}`, `${path}.${n}`);
  (method === 'rename' ? fs.renameSync : fs.copyFileSync)(path, `${path}.1`);
  fs.writeFileSync(path, '');
}

/** Opens a reader outside a run, so that the test controls where reading stops. */
function openReader(input: string, position?: unknown, onError?: 'reject') {
  const rejected: unknown[] = [];
  const run = { rejectLines: async (lines: unknown[]) => void rejected.push(...lines) };
  const context = {
    settings: { 'record.max-size': 1024 },
    position: structuredClone(position),
    run,
    getRequiredFields: () => 'all',
  };
  const reader = readLines(input, { follow, onError })[NODE].source.open(undefined, 0, context);
  onTestFinished(() => reader.close());
  async function readRecords(lineCount: number): Promise<string[]> {
    const lines: string[] = [];
    while (lines.length < lineCount) lines.push(...(await reader.read()));
    return lines;
  }
  const stopReader = () => {
    const finalPosition = reader.getPosition();
    reader.close();
    return finalPosition;
  };
  return { reader, readRecords, stopReader, rejected };
}

test('a line is emitted only when it is complete', async () => {
  const path = createTempFile('\ufeffa\nb');
  const { waitForRecords } = startStream(readLines(path, { follow }));
  await waitForRecords(['a']);
  for (const byte of Buffer.from('é\r\nc\nd')) {
    fs.appendFileSync(path, Buffer.of(byte));
    await sleep(20);
  }
  await waitForRecords(['a', 'bé', 'c']);
});

test('new matching files are read, starting from an empty directory', async () => {
  const directory = createTempDirectory();
  const { waitForRecords } = startStream(readNdjson(directory, { follow }));
  fs.writeFileSync(join(directory, 'a.json'), '1\n');
  await waitForRecords([1]);
  fs.mkdirSync(join(directory, 'day'));
  fs.writeFileSync(join(directory, 'day/b.json'), '2\n');
  await waitForRecords([1, 2]);
});

describe.each([
  ['rename', ''],
  ['rename', '*'],
  ['copy', ''],
  ['copy', '*'],
] as const)('rotation by %s, following app.log%s', (method, glob) => {
  test('emits each line once, wherever the reader stops and resumes', async () => {
    const steps = fc.array(fc.constantFrom('write', 'write', 'rotate', 'read', 'stop'), {
      minLength: 8,
      maxLength: 14,
    });
    const property = fc.property(steps, async (plan) => {
      const path = createTempFile('first\n', 'app.log');
      const [writtenLines, receivedLines] = [['first'], [] as string[]];
      let reader: ReturnType<typeof openReader> | undefined = openReader(path + glob);
      let position: unknown;
      for (const step of [...plan, 'write', 'read', 'write', 'read']) {
        await sleep(8);
        if (step === 'rotate') rotateLog(path, method);
        else if (step === 'write')
          fs.appendFileSync(path, `${writtenLines[writtenLines.push(`line ${writtenLines.length}.`) - 1]}\n`);
        else if (step === 'stop') [position, reader] = [reader?.stopReader() ?? position, undefined];
        else {
          reader ??= openReader(path + glob, position);
          receivedLines.push(...(await reader.readRecords(writtenLines.length - receivedLines.length)));
        }
      }
      expect(reader?.reader.getLag()).toEqual({ bytes: 0 });
      reader?.stopReader();
      expect(receivedLines).toEqual(writtenLines);
    });
    await fc.assert(property, { seed, numRuns: 15, timeout: 5000, endOnFailure: true });
  });
});

test('a copy in progress is not read as a new file', async () => {
  const directory = createTempDirectory({ 'app.log': 'a\nb\n' });
  const { waitForRecords } = startStream(readLines(directory, { follow }));
  await waitForRecords(['a', 'b']);
  for (const chunk of ['', 'a\n', 'b\n']) {
    fs.appendFileSync(join(directory, 'app.old'), chunk);
    await sleep(100);
  }
  fs.writeFileSync(join(directory, 'app.log'), 'longer than before\n');
  await waitForRecords(['a', 'b', 'longer than before']);
});

test('a renamed file is read while it grows, and its unterminated last line once it is idle', async () => {
  const path = createTempFile('a\n');
  const { readRecords } = openReader(path);
  await readRecords(1);
  fs.renameSync(path, `${path}.old`);
  fs.writeFileSync(path, 'b\n');
  expect(await readRecords(1)).toEqual(['b']);
  fs.appendFileSync(`${path}.old`, 'c\nd');
  expect(await readRecords(1)).toEqual(['c']);
  vi.useFakeTimers({ toFake: ['Date'], now: Date.now() + 60_000 });
  onTestFinished(() => void vi.useRealTimers());
  expect(await readRecords(1)).toEqual(['d']);
});

test('a file that was rotated and compressed while the run was down is reported as lost', async () => {
  const path = createTempFile('a\n', 'app.log');
  const firstReader = openReader(`${path}*`);
  await firstReader.readRecords(1);
  const position = firstReader.stopReader();
  fs.writeFileSync(`${path}.1.gz`, gzipSync('a\nb\n'));
  fs.writeFileSync(path, 'c\n');
  await expect(openReader(`${path}*`, position).readRecords(1)).rejects.toThrow(/app.log: .* since byte 2 was read/);
  const resumedReader = openReader(`${path}*`, position, 'reject');
  expect(await resumedReader.readRecords(1)).toEqual(['c']);
  expect(resumedReader.rejected).toMatchObject([{ file: path }]);
});

test('lag counts the unread bytes', () => {
  expect(openReader(createTempFile('a\nbc')).reader.getLag()).toEqual({ bytes: 4 });
});

test('rejects have line numbers, which restart with a new file', async () => {
  const path = createTempFile('1\nx\n');
  const { waitForRecords, directory } = startStream(readNdjson(path, { follow, onError: 'reject' }));
  await waitForRecords([1]);
  fs.appendFileSync(path, '\ny\n2\n');
  await waitForRecords([1, 2]);
  rotateLog(path, 'copy');
  fs.appendFileSync(path, 'z\n3\n');
  await waitForRecords([1, 2, 3]);
  const readRejects = () => parseNdjson(readText(directory, 'rejects', listFileNames(join(directory, 'rejects'))[0]));
  await expect.poll(readRejects).toMatchObject([2, 4, 1].map((line, index) => ({ line, text: 'xyz'[index] })));
});

test.each([
  ['an invalid record', () => createTempFile('1\n{\n'), /:2: this line is not valid JSON/],
  ['an oversized unterminated line', () => createTempFile(`1\n${'1'.repeat(5000)}`), /:2: this record exceeds/],
  ['gzip by name', () => createTempFile(gzipSync('1\n'), 'a.gz'), /cannot be followed/],
  ['gzip by content', () => createTempFile(Buffer.concat([gzipSync('1\n'), Buffer.from('\n')])), /cannot be followed/],
  ['a missing file', () => join(createTempDirectory(), 'none'), /Cannot follow .*none: the path does not exist/],
])('%s fails the run', async (_, createInput, message) => {
  const { failure } = startStream(readNdjson(createInput(), { follow }), { 'record.max-size': '1KB' });
  expect((await failure).message).toMatch(message);
});

test('the hint for an invalid line recommends rejecting it, not editing it', async () => {
  const { failure } = startStream(readNdjson(createTempFile('1\n{x\n'), { follow }));
  expect(await failure).toMatchObject({
    hint: expect.stringMatching(/^Do not edit the line.*onError: 'reject', and resume/),
  });
});

test('an input that cannot be followed is rejected immediately', () => {
  expect(() => readLines('s3://bucket/a', { follow })).toThrow(/S3 objects are immutable/);
  for (const input of ['-', Readable.from([])]) expect(() => readLines(input, { follow })).toThrow(/follow a stream/);
  expect(() => readLines('a', { follow, encoding: 'utf-16le' })).toThrow(/encoding/);
  expect(() => readCsv('a', { follow } as never)).toThrow(/no option named follow/);
});
