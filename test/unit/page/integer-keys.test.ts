import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { KeyList } from '../../../src/page/key-list.ts';
import { KeyTable } from '../../../src/page/key-table.ts';
import { createSeededRandom } from '../../../src/testing/faulty-transport.ts';

const outlierKey = fc.constantFrom(
  -1,
  0.5,
  4097.25,
  2 ** 21 + 0.5,
  2 ** 29 + 1,
  2 ** 30,
  2 ** 40,
  Number.NaN,
  'ab',
  null,
);
const step = fc.record({
  shouldInsert: fc.boolean(),
  range: fc.constantFrom(10_000, 60_000, 3_000_000),
  outlierKeys: fc.oneof(
    { weight: 4, arbitrary: fc.constant([]) },
    { weight: 1, arbitrary: fc.array(outlierKey, { maxLength: 2 }) },
  ),
});

test('a table of integer keys assigns the same ids as a Map, also when other keys are added', async () => {
  await fc.assert(
    fc.property(fc.nat(), fc.array(step, { maxLength: 8 }), (seed, steps) => {
      const random = createSeededRandom(seed);
      const table = new KeyTable();
      const model = new Map();
      const denseStep = { shouldInsert: true, range: 30_000, outlierKeys: [] };
      for (const { shouldInsert, range, outlierKeys } of [denseStep, denseStep, denseStep, denseStep, ...steps]) {
        const keys = [0, ...Array.from({ length: 3000 }, () => Math.floor(random() * range)), ...outlierKeys];
        const list = new KeyList();
        for (const key of keys) list.add(key);
        const ids = (shouldInsert ? table.internKeys(list) : table.findIds(list)).subarray(0, keys.length);
        for (const key of shouldInsert ? keys : []) if (!model.has(key)) model.set(key, model.size);
        expect(ids.join()).toBe(keys.map((key) => model.get(key) ?? -1).join());
      }
      expect(table.size).toBe(model.size);
    }),
    { seed: 1, numRuns: 60 },
  );
});

test('dense integer keys use less memory than other keys', () => {
  const measureRetainedBytes = (getKey) => {
    const table = new KeyTable();
    for (let from = 0; from < 100_000; from += 1000) {
      const list = new KeyList();
      for (let i = from; i < from + 1000; i++) list.add(getKey(i));
      table.internKeys(list);
    }
    return table.retainedBytes;
  };
  expect(measureRetainedBytes((i) => i)).toBeLessThan(measureRetainedBytes((i) => i + 0.5) / 2);
});
