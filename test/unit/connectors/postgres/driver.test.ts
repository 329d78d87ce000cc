import { readPostgres } from 'millrace/postgres';
import { collect } from 'millrace/testing';
import { expect, test, vi } from 'vitest';

vi.mock('node:module', async (importOriginal) => {
  const actual = await importOriginal<typeof import('node:module')>();
  const createRequire = (from: string) => {
    const require = actual.createRequire(from);
    const { resolve } = require;
    const resolveWithoutPg = (name: string, options: object) =>
      resolve(name === 'pg' ? './no-such-package' : name, options);
    return Object.assign(require, { resolve: Object.assign(resolveWithoutPg, { paths: resolve.paths }) });
  };
  return { ...actual, createRequire };
});

test('without pg, the message says how to install it', async () => {
  const rows = readPostgres('postgres://user:secret@/shop?host=/no/such/directory', { query: 'select 1' });
  await expect(collect(rows)).rejects.toMatchObject({
    code: 'BAD_JOB',
    message: 'millrace/postgres needs the package pg, which is not installed.',
    hint: 'Run: npm install pg',
  });
});
