import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { range, readLines, writeLines } from 'millrace';
import { collect } from 'millrace/testing';
import { describe, expect, test, vi } from 'vitest';
import { CrashInjector, interceptCommit, type PreparedSink } from '../../../support/commits.ts';
import { createTempDirectory, listFileNames } from '../../../support/files.ts';
import { createRange } from '../../../support/records.ts';

const hook = vi.hoisted(() => ({ onStep: () => {} }));
vi.mock('node:fs', async (importOriginal) => {
  const fs = await importOriginal<typeof import('node:fs')>();
  const addStepHook =
    (operation) =>
    (...args) => {
      hook.onStep();
      return operation(...args);
    };
  return {
    ...fs,
    renameSync: addStepHook(fs.renameSync),
    rmSync: addStepHook(fs.rmSync),
    mkdirSync: addStepHook(fs.mkdirSync),
  };
});
const faultInjector = new CrashInjector();
hook.onStep = faultInjector.countStep;

describe.each(['out.txt', 'out'])('a commit over %s', (name) => {
  /** Returns the lines in the output afterwards. */
  async function overwriteOutput(onPrepared: (sink: PreparedSink, directory: string) => Promise<void>) {
    const directory = createTempDirectory({ [name === 'out' ? 'out/part-00099.txt' : name]: 'old\n' });
    const createSink = () => writeLines(join(directory, name), { overwrite: true });
    const finishAndVerify = async (sink: PreparedSink) => {
      await onPrepared(sink, directory);
      expect(listFileNames(directory)).toEqual([name]);
    };
    await collect(interceptCommit(finishAndVerify, range(0, 20), createSink), { partitions: 2, splitSize: 7 });
    return collect(readLines(join(directory, name)));
  }

  test('can be interrupted at any step and retried', async () => {
    let stepCount = 0;
    for (let wasInterrupted = true; wasInterrupted; stepCount++) {
      const lines = await overwriteOutput(async ({ commit }) => {
        wasInterrupted = await faultInjector.runUntilCrash(commit, stepCount);
        await commit();
        await commit();
      });
      expect(lines).toEqual(createRange(20).map(String));
    }
    expect(stepCount).toBeGreaterThan(3);
  });

  test.each([0, 1, 2])('leaves one complete output if aborted after %d steps', async (stepCount) => {
    const lines = await overwriteOutput(async ({ commit, abort }) => {
      await faultInjector.runUntilCrash(commit, stepCount);
      await abort();
    });
    expect([['old'], createRange(20).map(String)]).toContainEqual(lines);
  });

  test('fails, and keeps the old output, if its staging directory was deleted', async () => {
    const lines = await overwriteOutput(async ({ commit }, directory) => {
      await faultInjector.runUntilCrash(commit, name === 'out' ? 2 : 1);
      rmSync(join(directory, listFileNames(directory)[0]), { recursive: true });
      await expect(commit()).rejects.toThrow(/staged files are missing/);
    });
    expect(lines).toEqual(['old']);
  });
});
