import { existsSync, readdirSync, readlinkSync } from 'node:fs';
import { distinct, join, map, perKey, range, run, sortBy, take, tap } from 'millrace';
import { collect } from 'millrace/testing';
import type * as rx from 'rxjs';
import { afterEach, beforeEach, describe, expect, test, vi } from 'vitest';
import { hashIndex, KB } from '../../support/keyed-records.ts';
import { createSuiteTempDirectory, getFixturePath, MILLRACE_COMMAND, runCommand } from './cli.ts';

const tempDirectory = createSuiteTempDirectory();

function readDescriptorTarget(descriptor: string): string {
  try {
    return readlinkSync(`/proc/self/fd/${descriptor}`);
  } catch {
    // The descriptor that `readdirSync` used for the listing is already closed.
    return '';
  }
}

/** Spill files are unlinked, so only an open descriptor shows that a file still uses disk space. */
const listOpenSpillFiles = () =>
  readdirSync('/proc/self/fd')
    .map(readDescriptorTarget)
    .filter((path) => path.startsWith(tempDirectory));

async function expectNoSpills(): Promise<void> {
  await expect.poll(listOpenSpillFiles).toEqual([]);
  expect(readdirSync(tempDirectory)).toEqual([]);
}

describe.runIf(existsSync('/proc/self/fd'))('spill files are released', () => {
  beforeEach(() => void vi.stubEnv('TMPDIR', tempDirectory));
  afterEach(() => void vi.unstubAllEnvs());

  describe.each<[string, rx.OperatorFunction<number, unknown>]>([
    ['sortBy', sortBy(hashIndex)],
    ['distinct', distinct()],
    [
      'perKey',
      perKey(
        (number) => number % 3,
        (numbers$) => numbers$,
      ),
    ],
    ['join', join(range(0, 30_000), { on: [Number, Number] })],
  ])('from %s', (_name, operator) => {
    const throwError = () => {
      throw new Error('injected failure');
    };

    test.each(['success', 'failure', 'early termination'])('after %s', async (termination) => {
      let hasSpilled = false;
      let recordCount = 0;
      const flow = range(0, 30_000).pipe(
        operator,
        tap(() => {
          if (++recordCount % 1000 === 0) hasSpilled ||= listOpenSpillFiles().length > 0;
          if (termination === 'failure' && hasSpilled) throwError();
        }),
        take(termination === 'early termination' ? 20_000 : Infinity),
      );
      const results = collect(flow, { stateBytes: 64 * KB, splitSize: 2000 });
      if (termination === 'failure') await expect(results).rejects.toThrow('injected failure');
      else await results;
      expect(hasSpilled).toBe(true);
      await expectNoSpills();
    });
  });

  test('after cancellation', async () => {
    const controller = new AbortController();
    const flow = range(0, 1e12).pipe(
      map((id) => String(id).padEnd(200)),
      sortBy((text) => text),
    );
    const { results, summary } = run(flow, { signal: controller.signal, settings: { 'worker.memory': '16MB' } });
    const completion = Promise.allSettled([results[Symbol.asyncIterator]().next(), summary]);
    await expect.poll(listOpenSpillFiles).not.toEqual([]);
    controller.abort();
    expect((await completion)[1]).toMatchObject({ status: 'rejected', reason: { code: 'CANCELLED' } });
    await expectNoSpills();
  });
});

test.skipIf(process.platform === 'win32')(
  'a spill write that exceeds the file size limit fails the run with the directory and a hint',
  async () => {
    const limitedCommand = ['sh', '-c', 'ulimit -f 4096 && exec "$@"', 'sh', ...MILLRACE_COMMAND];
    const { code, stdout, stderr } = await runCommand(
      [...limitedCommand, 'run', getFixturePath('big-sort'), '--set', 'worker.memory=16MB'],
      { TMPDIR: tempDirectory },
    );
    expect(stderr).toContain(`Cannot spill to ${tempDirectory}`);
    expect(stderr).toContain('set TMPDIR to a directory on a larger disk');
    expect({ code, stdout }).toEqual({ code: 1, stdout: '' });
    expect(readdirSync(tempDirectory).filter((name) => name.startsWith('millrace-'))).toEqual([]);
  },
);

test.each([
  ['pipe', /toArray.*retains too many records: heap usage is near the limit of \d+MB.*sortBy or batch/s],
  ['perPartition', /perPartition retains too many records/],
  ['perKey', /perKey's pipeline for the key 'all' retains too many records: heap usage is near the limit of \d+MB/],
])(
  'an RxJS operator that buffers without bound within %s fails with an error that names it',
  async (scope, message) => {
    const args = ['run', getFixturePath('unbounded-buffer'), '-p', `scope=${scope}`, '--set', 'worker.memory=128MB'];
    const { code, stderr } = await runCommand([...MILLRACE_COMMAND, ...args]);
    expect(stderr).toMatch(message);
    expect(code).toBe(1);
  },
);
