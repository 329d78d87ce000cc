import * as fc from 'fast-check';
import { map } from 'millrace';
import { checkPipeline } from 'millrace/testing';
import { expect, test } from 'vitest';

test('a mismatch is shrunk to a minimal counterexample, and reported with its seed', async () => {
  const clampOperator = map((n: number) => Math.min(n, 10));
  const result = checkPipeline(fc.nat(20), clampOperator, { seed: 5, reference: (records) => records });
  await expect(result).rejects.toThrow(/seed: 5[\s\S]*Counterexample: \[\[11\]/);
  await expect(result).rejects.toThrow(/Expected values to be strictly deep-equal/);
});

test('a stateful callback is detected', async () => {
  let callCount = 0;
  await expect(
    checkPipeline(
      fc.constant(0),
      map(() => callCount++),
      { seed: 5 },
    ),
  ).rejects.toThrow(/Counterexample[\s\S]*Expected values to be strictly deep-equal/);
});

test('an arbitrary factory that was not called is reported by parameter name', async () => {
  await expect(checkPipeline(fc.integer as never, map(String))).rejects.toThrow(/arbitrary must be .* not function/);
});
