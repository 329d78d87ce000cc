import { spawnSync } from 'node:child_process';
import { expect, test } from 'vitest';
import { resolveRepoPath } from '../../support/files.ts';

test("the built package's types are inferred from source to sink", () => {
  const args = [resolveRepoPath('node_modules/typescript/bin/tsc'), '-p', resolveRepoPath('test/unit/dsl/fixtures')];
  const { status, stdout, stderr } = spawnSync(process.execPath, args, { encoding: 'utf8' });
  expect(stdout + stderr).toBe('');
  expect(status).toBe(0);
});
