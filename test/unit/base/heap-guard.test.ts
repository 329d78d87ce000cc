import { execFileSync } from 'node:child_process';
import { pathToFileURL } from 'node:url';
import { getHeapStatistics } from 'node:v8';
import { expect, test } from 'vitest';
import { getOldGenerationLimitBytes } from '../../../src/base/heap-guard.ts';
import { resolveRepoPath } from '../../support/files.ts';

const GUARD_URL = pathToFileURL(resolveRepoPath('src/base/heap-guard.ts')).href;

/** Prints the limit, whether garbage alone triggers the guard, and whether retained arrays do before the heap is full. */
const PROBE = `import('${GUARD_URL}').then(({ getOldGenerationLimitBytes, createHeapGuard }) => {
  const limitMb = getOldGenerationLimitBytes() / 2 ** 20;
  const isHeapFull = createHeapGuard();
  const allocateBatch = () => Array.from({ length: 256 }, () => new Array(100).fill(0));
  const retainedBatches = [];
  let isTriggeredByGarbage = false;
  for (let i = 0; i < 2000; i++) {
    retainedBatches[i % 8] = allocateBatch();
    isTriggeredByGarbage ||= isHeapFull();
  }
  while (!isHeapFull()) retainedBatches.push(allocateBatch());
  console.log(JSON.stringify({ limitMb, isTriggeredByGarbage }));
})`;

const createWorkerProbe = (limitMb: number) =>
  `new worker_threads.Worker(${JSON.stringify(PROBE)}, { eval: true, resourceLimits: { maxOldGenerationSizeMb: ${limitMb} } })`;

test.each([
  { thread: 'a worker thread', args: ['-e', createWorkerProbe(128)], limitMb: 128 },
  { thread: 'a worker thread under NODE_OPTIONS', args: ['-e', createWorkerProbe(128)], flagMb: 200, limitMb: 200 },
  { thread: 'the main thread', args: ['--max-old-space-size=96', '-e', PROBE], flagMb: 200, limitMb: 96 },
  { thread: 'a main thread that V8 sizes', args: ['--max-heap-size=128', '-e', PROBE], limitMb: 112 },
])('in $thread, the guard ignores garbage and fires before $limitMb MB are full', ({ args, flagMb, limitMb }) => {
  const env = { ...process.env, NODE_OPTIONS: flagMb ? `--max-old-space-size=${flagMb}` : '' };
  const stdout = execFileSync(process.execPath, args, { env, encoding: 'utf8' });
  expect(JSON.parse(stdout)).toEqual({ limitMb, isTriggeredByGarbage: false });
});

test("a main thread's default limit excludes a young generation of 96MB", () => {
  expect(getHeapStatistics().heap_size_limit - getOldGenerationLimitBytes()).toBe(96 * 2 ** 20);
});
