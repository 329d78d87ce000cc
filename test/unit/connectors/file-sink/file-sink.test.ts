import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { from, map, range, readLines, run, tap, writeCsv, writeLines } from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { describe, expect, test } from 'vitest';
import { createTempDirectory, listFileNames, readPartFiles, readText, splitLines } from '../../../support/files.ts';
import { createRange, createThrowingMapper } from '../../../support/records.ts';

const PARALLEL_OPTIONS = { partitions: 3, splitSize: 7 };

test('a directory contains parts in source order, each with a CSV header', async () => {
  const outputPath = join(createTempDirectory(), 'new/out');
  expect(
    await collect(
      range(0, 100).pipe(
        map((n) => ({ n })),
        writeCsv(outputPath),
      ),
      PARALLEL_OPTIONS,
    ),
  ).toEqual([]);
  const parts = readPartFiles(outputPath).map(splitLines);
  expect(parts.length).toBeGreaterThan(1);
  expect(new Set(parts.map(([header]) => header))).toEqual(new Set(['n']));
  expect(parts.flatMap((lines) => lines.slice(1).map(Number))).toEqual(createRange(100));
});

describe.each(['out.txt', 'out'])('a sink at %s', (name) => {
  const existingFiles = { [name === 'out' ? 'out/part-00099.txt' : name]: 'old\n' };
  const readOutputLines = (directory: string) => collect(readLines(join(directory, name)));

  test('is written even without records', async () => {
    const directory = createTempDirectory();
    await collect(from([]).pipe(writeLines(join(directory, name))));
    expect(await readOutputLines(directory)).toEqual([]);
  });

  test('appears only at the end', async () => {
    const outputPath = join(createTempDirectory(), name);
    await collect(
      range(0, 100).pipe(
        tap(() => expect(existsSync(outputPath)).toBe(false)),
        writeLines(outputPath),
      ),
      PARALLEL_OPTIONS,
    );
    expect(existsSync(outputPath)).toBe(true);
  });

  test('leaves nothing after a failure, not even its parent directory', async () => {
    const directory = createTempDirectory();
    const flow = range(0, 100).pipe(map(createThrowingMapper(90)), writeLines(join(directory, 'new', name)));
    await expect(collect(flow, PARALLEL_OPTIONS)).rejects.toThrow('bad 90');
    expect(listFileNames(directory)).toEqual([]);
  });

  test('leaves nothing after a cancel', async () => {
    const directory = createTempDirectory();
    const controller = new AbortController();
    const flow = range(0, Infinity).pipe(
      tap((n) => n === 50_000 && controller.abort()),
      writeLines(join(directory, name)),
    );
    await expect(run(flow, { signal: controller.signal }).summary).rejects.toMatchObject({ code: 'CANCELLED' });
    expect(listFileNames(directory)).toEqual([]);
  });

  test('rejects existing output before any work', async () => {
    let callCount = 0;
    const flow = range(0, 9).pipe(
      tap(() => callCount++),
      writeLines(join(createTempDirectory(existingFiles), name)),
    );
    await expect(collect(flow)).rejects.toMatchObject({ code: 'OUTPUT_EXISTS' });
    expect(callCount).toBe(0);
  });

  test('overwrites only after success', async () => {
    const directory = createTempDirectory(existingFiles);
    const sink = writeLines(join(directory, name), { overwrite: true });
    await expect(collect(range(0, 9).pipe(map(createThrowingMapper(8)), sink))).rejects.toThrow('bad 8');
    expect(await readOutputLines(directory)).toEqual(['old']);
    await collect(range(0, 2).pipe(sink));
    expect(await readOutputLines(directory)).toEqual(['0', '1']);
    expect(listFileNames(directory)).toEqual([name]);
  });
});

test('overwrite never replaces a directory that Millrace did not write', async () => {
  const directory = createTempDirectory({ 'notes.md': 'unrelated' });
  await expect(collect(range(0, 1).pipe(writeLines(directory, { overwrite: true })))).rejects.toThrow(/notes\.md/);
  expect(readText(directory, 'notes.md')).toBe('unrelated');
});

test('no sink commits unless all can', async () => {
  const directory = createTempDirectory();
  const [firstPath, secondPath] = [join(directory, 'a.txt'), join(directory, 'b.txt')];
  const validFlow = range(0, 9).pipe(writeLines(firstPath));
  await expect(
    collect([validFlow, range(0, 99).pipe(map(createThrowingMapper(98)), writeLines(secondPath))]),
  ).rejects.toThrow('bad 98');
  expect(listFileNames(directory)).toEqual([]);
  const conflictingFlow = range(0, 1).pipe(
    tap(() => writeFileSync(secondPath, 'concurrent')),
    writeLines(secondPath),
  );
  await expect(collect([validFlow, conflictingFlow])).rejects.toMatchObject({ code: 'OUTPUT_EXISTS' });
  expect(readPartFiles(directory)).toEqual(['concurrent']);
});

test('a sink whose error is caught after it publishes no partial output', async () => {
  const directory = createTempDirectory();
  await collect(
    range(0, 99).pipe(
      map(createThrowingMapper(50)),
      writeLines(join(directory, 'out')),
      rx.catchError(() => rx.EMPTY),
    ),
  );
  expect(listFileNames(directory)).toEqual([]);
});

test('two sinks cannot share a path', async () => {
  const createFlow = () => range(0, 1).pipe(writeLines(outputPath));
  const outputPath = join(createTempDirectory(), 'out');
  await expect(collect([createFlow(), createFlow()])).rejects.toThrow(/Two sinks/);
});
