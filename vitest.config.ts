import { fileURLToPath } from 'node:url';
import { defineConfig } from 'vitest/config';
import { POLL_OPTIONS } from './test/support/poll-options.ts';

const source = (path: string) => fileURLToPath(new URL(path, import.meta.url));

export default defineConfig({
  resolve: {
    alias: {
      'millrace/nats': source('dsl/nats.ts'),
      'millrace/postgres': source('dsl/postgres.ts'),
      'millrace/testing': source('src/testing/index.ts'),
      millrace: source('dsl/index.ts'),
    },
  },
  test: {
    include: ['test/**/*.test.ts'],
    exclude: ['test/integration/**', 'test/browser/**'],
    testTimeout: 120_000,
    hookTimeout: 60_000,
    expect: { poll: POLL_OPTIONS },
    maxWorkers: 2,
  },
});
