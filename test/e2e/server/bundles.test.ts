import { spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { strFromU8, strToU8, unzipSync, zipSync } from 'fflate';
import { expect, test } from 'vitest';
import {
  computeBundleDigest,
  MAX_BUNDLE_BYTES,
  MAX_UNPACKED_BYTES,
  packJob,
  unpackJob,
} from '../../../src/cluster/deployment.ts';
import { createJobSource } from '../../support/cli.ts';
import { createTempDirectory, listFileNames, resolveRepoPath } from '../../support/files.ts';

const PRELUDE = "import { readPostgres } from 'millrace/postgres'; import { fromFetch } from 'rxjs/fetch';";
const FILES = { 'job.ts': createJobSource('m.from([typeof readPostgres, typeof fromFetch])', '', PRELUDE) };
const packFiles = (files: Record<string, string> = FILES, onNotice?: (line: string) => void) =>
  packJob(join(createTempDirectory(files), 'job.ts'), onNotice);

test('the same source produces an identical bundle from any directory, without local paths', async () => {
  const [first, second] = await Promise.all([packFiles(), packFiles()]);
  expect(computeBundleDigest(first)).toBe(computeBundleDigest(second));
  const [code, sourceMap] = strFromU8(unzipSync(first)['job.mjs']).split('base64,');
  const text = code + Buffer.from(sourceMap, 'base64');
  expect(text).not.toContain(resolveRepoPath('').slice(0, -1));
  expect(text).not.toContain('../');
});

test("a package with a native addon is excluded with a notice, and loaded from the worker's directory", async () => {
  const createAddonFiles = (origin: string) => ({
    'node_modules/native-package/index.js': `exports.origin = '${origin}';`,
    'node_modules/native-package/build/addon.node': '',
  });
  const notices: string[] = [];
  const job = "import { origin } from 'native-package'; console.log(origin);";
  const zip = await packFiles({ 'job.ts': job, ...createAddonFiles('deployer') }, (line) => notices.push(line));
  expect(notices).toEqual([expect.stringContaining('native-package has a native addon')]);
  const unpackDirectory = createTempDirectory();
  unpackJob(zip, unpackDirectory);
  const { stdout } = spawnSync(process.execPath, [join(unpackDirectory, 'job.mjs')], {
    cwd: createTempDirectory(createAddonFiles('worker')),
  });
  expect(String(stdout)).toBe('worker\n');
});

test('a modified bundle is rejected, and nothing is written', async () => {
  const validFiles = unzipSync(await packFiles());
  const root = createTempDirectory();
  const cases: [Uint8Array, string][] = [
    [zipSync({ ...validFiles, '../outside.txt': strToU8('x') }), 'unexpected file'],
    [zipSync({ ...validFiles, [join(root, 'outside.txt')]: strToU8('x') }), 'unexpected file'],
    [zipSync({ ...validFiles, 'job.mjs': strToU8('x') }), 'sha256 does not match job.mjs'],
    [zipSync({ ...validFiles, 'manifest.json': strToU8('{"format":2}') }), 'the manifest format is 2'],
    [zipSync({ 'job.mjs': validFiles['job.mjs'] }), 'is missing manifest.json'],
    [zipSync({ ...validFiles, 'job.mjs': new Uint8Array(MAX_UNPACKED_BYTES + 1) }, { level: 1 }), '64MB when unpacked'],
    [new Uint8Array(MAX_BUNDLE_BYTES + 1), '16MB when packed'],
    [strToU8('not a zip'), 'cannot be read'],
  ];
  for (const [zip, message] of cases) expect(() => unpackJob(zip, join(root, 'job'))).toThrow(message);
  expect(listFileNames(root)).toEqual([]);
});
