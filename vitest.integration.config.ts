import { defineConfig } from 'vitest/config';
import base from './vitest.config.ts';

export default defineConfig({
  resolve: base.resolve,
  test: {
    ...base.test,
    include: ['test/integration/**/*.test.ts'],
    exclude: [],
    globalSetup: 'test/integration/start-services.ts',
    setupFiles: 'test/integration/environment.ts',
  },
});
