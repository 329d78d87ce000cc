import { expect, test, vi } from 'vitest';

const missing = vi.hoisted(() => ({ packageName: '' }));

vi.mock('node:module', async (importOriginal) => {
  const actual = await importOriginal<typeof import('node:module')>();
  const createRequire = (from: string) => {
    const require = actual.createRequire(from);
    const { resolve } = require;
    const resolveInstalled = (name: string, options: object) =>
      resolve(name === missing.packageName ? './no-such-package' : name, options);
    return Object.assign(require, { resolve: Object.assign(resolveInstalled, { paths: resolve.paths }) });
  };
  return { ...actual, createRequire };
});

test.each(['@nats-io/transport-node', '@nats-io/jetstream'])(
  'without %s, the hint names both packages',
  async (name) => {
    missing.packageName = name;
    vi.resetModules();
    const { Server } = await import('../../../../src/connectors/nats/connection.ts');
    // `runWithRetries` retries transient errors, so this also verifies that a missing package is not transient.
    await expect(
      new Server('nats://127.0.0.1:1', 'fromNats').runWithRetries('read', async () => {}),
    ).rejects.toMatchObject({
      code: 'BAD_JOB',
      message: `millrace/nats needs the package ${name}, which is not installed.`,
      hint: 'Run: npm install @nats-io/transport-node @nats-io/jetstream',
    });
  },
);
