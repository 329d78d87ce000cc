import { expect, test } from 'vitest';
import { resolveRepoPath } from '../../support/files.ts';
import { runCommand } from './cli.ts';

const compileFixture = (config: string) =>
  runCommand([resolveRepoPath('node_modules/.bin/tsc'), '-p', resolveRepoPath(`test/e2e/keyed/fixtures/${config}`)]);

test('types are inferred through the keyed, window and async operators with no annotation', async () => {
  expect(await compileFixture('tsconfig.json')).toMatchObject({ code: 0, stdout: '' });
});

test('a Flow keeps its record type where an Observable is expected', async () => {
  expect(await compileFixture('tsconfig.observable.json')).toMatchObject({ code: 0, stdout: '' });
});
