import { expect, test } from 'vitest';
import { EXTREMES, runExtreme } from '../../../bench/sections/extremes.mjs';
import { createSuiteTempDirectory } from './cli.ts';

const tempDirectory = createSuiteTempDirectory();

test.each(EXTREMES)(
  '$job through $operator produces the expected result under a low memory limit',
  async (extremeCase) => {
    const settings = ['sink.max-buffer-size=256KB', 'exchange.max-buffer-size=256KB'];
    const scaledCase = { ...extremeCase, size: extremeCase.job === 'fork' ? 140_000 : 300_000, settings };
    const { spilledBytes } = await runExtreme(scaledCase, tempDirectory, 'worker.memory=16MB');
    // The 'two consumers' case has no state to spill: backpressure blocks the faster branch.
    if (extremeCase.operator !== 'two consumers') expect(spilledBytes).toBeGreaterThan(0);
  },
);
