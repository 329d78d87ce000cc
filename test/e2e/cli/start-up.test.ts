import { execFileSync } from 'node:child_process';
import { chmodSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { crc32 } from 'node:zlib';
import { buildSync } from 'esbuild';
import { expect, test } from 'vitest';
import { createJobSource, createProject } from '../../support/cli.ts';
import { createTempDirectory, resolveRepoPath } from '../../support/files.ts';

/** Creates a bundle that prints `old` and cached bytecode that prints `hit`, so the output identifies a cache hit. */
function createPatchedCache() {
  const cacheHome = createTempDirectory({ 'bundle.cjs': "process.stdout.write('output-old');" });
  const [bundle, directory, outfile] = ['bundle.cjs', 'millrace', 'code-cache.cjs'].map((name) =>
    join(cacheHome, name),
  );
  buildSync({ entryPoints: [resolveRepoPath('src/base/code-cache.ts')], format: 'cjs', outfile });
  // Use a new process, because V8 caches compiled scripts within a process.
  const callExport = (name: string) =>
    execFileSync(process.execPath, ['-e', `require(process.argv[1]).${name}(process.argv[2])`, outfile, bundle], {
      env: { XDG_CACHE_HOME: cacheHome },
      encoding: 'utf8',
    });
  callExport('cacheBytecode');
  const file = join(directory, readdirSync(directory)[0]);
  const patched = Buffer.from(readFileSync(file, 'latin1').replace('output-old', 'output-hit'), 'latin1');
  patched.writeUInt32LE(crc32(patched.subarray(0, -4)), patched.length - 4);
  writeFileSync(file, patched);
  return {
    bundle,
    directory,
    file,
    cacheBytecode: () => callExport('cacheBytecode'),
    runBundle: () => callExport('runBundle'),
  };
}

test('cached bytecode is invalidated when its bundle changes, even at the same length', () => {
  const { bundle, directory, cacheBytecode, runBundle } = createPatchedCache();
  expect(runBundle()).toBe('output-hit');
  writeFileSync(bundle, readFileSync(bundle, 'utf8').replace('old', 'new'));
  expect(runBundle()).toBe('output-new');
  cacheBytecode();
  expect(readdirSync(directory)).toHaveLength(1);
});

test.each(['directory', 'file'] as const)('bytecode is not read if other users can write its %s', (pathKind) => {
  const cache = createPatchedCache();
  chmodSync(cache[pathKind], 0o777);
  expect(cache.runBundle()).toBe('output-old');
});

test.each<[string, (bytes: Buffer) => Buffer]>([
  ['truncated', (bytes) => bytes.subarray(0, 100)],
  ['empty', () => Buffer.alloc(0)],
  ['corrupt', (bytes) => bytes.fill(0, 64, 160)],
])('bytecode that is %s is ignored and regenerated', (_, corruptBytes) => {
  const { file, cacheBytecode, runBundle } = createPatchedCache();
  writeFileSync(file, corruptBytes(readFileSync(file)));
  expect(runBundle()).toBe('output-old');
  cacheBytecode();
  expect(readFileSync(file, 'latin1')).toContain('output-old');
});

test('temporary files from interrupted compilations are evicted', () => {
  const { bundle, directory, file, cacheBytecode } = createPatchedCache();
  for (let pid = 0; pid < 40; pid++) writeFileSync(`${file}.${pid}`, '');
  writeFileSync(bundle, 'this does not compile');
  cacheBytecode();
  expect(readdirSync(directory).length).toBeLessThanOrEqual(16);
});

test('a run has the same output with a disabled, cold, warm or unwritable cache', async () => {
  const { runJob, directory } = createProject({ 'job.ts': createJobSource('m.range(0, 1).pipe(m.map((n) => n + 1))') });
  const enabledEnv = { XDG_CACHE_HOME: directory, NODE_DISABLE_COMPILE_CACHE: '' };
  const disabledEnv = { ...enabledEnv, NODE_DISABLE_COMPILE_CACHE: '1' };
  for (const env of [
    disabledEnv,
    enabledEnv,
    enabledEnv,
    { ...enabledEnv, XDG_CACHE_HOME: join(directory, 'job.ts') },
  ]) {
    expect(await runJob([], { env })).toMatchObject({ code: 0, stdout: '1\n' });
    if (env === disabledEnv) expect(readdirSync(directory)).not.toContain('millrace');
  }
  expect(readdirSync(join(directory, 'millrace'))).toHaveLength(2);
});

test.each([
  [['run', '--help'], 0, 'Usage: millrace run'],
  [['run'], 2, "missing required argument 'job'"],
  [['run', 'job.ts', '--workers', 'none'], 2, "--workers cannot be 'none'"],
])('the prestarted worker does not block the exit of %j', async (args, expectedCode, expectedText) => {
  const { code, stdout, stderr } = await createProject({}).runCli(args);
  expect([code, stdout + stderr]).toEqual([expectedCode, expect.stringContaining(expectedText)]);
});
