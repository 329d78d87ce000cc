import { defineConfig } from 'vitest/config';
import base from './vitest.config.ts';

export default defineConfig({
  resolve: base.resolve,
  test: { ...base.test, include: ['test/browser/**/*.test.ts'], exclude: [] },
});
