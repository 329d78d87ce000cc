import { deepStrictEqual } from 'node:assert';
import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { createRowStore } from '../../../src/operators/spill/row-store.ts';
import { decodeFrameBody } from '../../../src/page/frame.ts';
import { Page } from '../../../src/page/page.ts';
import { PageEncoder } from '../../../src/page/page-encoder.ts';
import { anyNumber, anyText, createRecordsArbitrary, seed } from '../../support/arbitraries.ts';

const records = createRecordsArbitrary([
  fc.integer(),
  anyNumber,
  anyText,
  fc.boolean(),
  fc.date({ noInvalidDate: true }),
  fc.constantFrom(null, undefined),
  fc.oneof(fc.bigInt(), fc.uint8Array(), fc.float64Array(), fc.sparseArray(fc.nat(), { maxLength: 3 })),
  fc.array(anyText).map((texts) => new Map(texts.map((text) => [text, new Set(text)]))),
]);

test('decoded records equal their structuredClone, also when their shape changes', () =>
  fc.assert(
    fc.property(fc.array(records, { maxLength: 3 }), fc.constantFrom(64, 1024, 262_144), (batches, targetBytes) => {
      const encoder = new PageEncoder(Infinity, targetBytes);
      for (const batch of batches) {
        const pages = encoder.encode(batch).map((frame) => new Page(decodeFrameBody(frame)));
        deepStrictEqual(
          pages.flatMap((page) => page.decodeRows()),
          structuredClone(batch),
        );
      }
    }),
    { seed, numRuns: 500 },
  ));

test('irregular records decode to their structuredClone, whether or not they are JSON-safe', async () => {
  const edgeCaseValue = fc.constantFrom(
    -0,
    Number.NaN,
    undefined,
    new Date(1),
    'a'.match(/a/),
    new Array(2),
    'x'.repeat(70_000),
  );
  const record = fc.oneof(
    { arbitrary: fc.jsonValue({ maxDepth: 3, stringUnit: 'binary' }), weight: 12 },
    fc.dictionary(
      fc.constantFrom('a', 'toJSON', '__proto__'),
      fc.oneof(edgeCaseValue, anyText, fc.array(edgeCaseValue, { maxLength: 1 })),
    ),
  );
  const shapes = new Set();
  await fc.assert(
    fc.property(fc.array(fc.array(record, { maxLength: 6 }), { maxLength: 3 }), (batches) => {
      const encoder = new PageEncoder();
      for (const batch of batches) {
        const pages = encoder.encode(batch).map((frame) => new Page(decodeFrameBody(frame)));
        for (const { code } of pages) shapes.add(code.json);
        deepStrictEqual(
          pages.flatMap((page) => page.decodeRows()),
          structuredClone(batch),
        );
      }
    }),
    { seed, numRuns: 500 },
  );
  expect([...shapes]).toEqual(expect.arrayContaining(['"json"', '"any"']));
});

class Point {
  x = 1;
}

test.each([
  [() => 1, 'a function'],
  [Promise.resolve(), 'a promise'],
  [new Point(), 'an instance of Point'],
  [Symbol('s'), 'a symbol'],
])('%o is rejected with its field name, even after records of a similar shape', (value, description) => {
  const encoder = new PageEncoder();
  encoder.encode([{ items: [{ x: 1 }] }]);
  expect(() => encoder.encode([{ items: [value] }])).toThrow(`the field items[0] is ${description}`);
});

test('a record over the size limit is rejected', () => {
  expect(() => new PageEncoder(1024).encode(['x'.repeat(5000)])).toThrow(/record\.max-size/);
});

test('a row store returns any of its records, of any mix of shapes, in any order', () =>
  fc.assert(
    fc.property(
      fc.array(records, { maxLength: 4 }),
      fc.array(fc.nat(), { minLength: 1, maxLength: 60 }),
      (batches, randomIndexes) => {
        const store = createRowStore(false);
        const allRecords = structuredClone(batches.flat());
        const refs = new Int32Array(allRecords.length);
        fc.pre(allRecords.length > 0);
        let offset = 0;
        for (const batch of batches) {
          store.add(batch, undefined, refs, offset);
          offset += batch.length;
        }
        const indexes = randomIndexes.map((randomIndex) => randomIndex % allRecords.length);
        deepStrictEqual(
          store.gatherRecords(
            Int32Array.from(indexes, (index) => refs[index]),
            indexes.length,
          ),
          indexes.map((index) => allRecords[index]),
        );
      },
    ),
    { seed, numRuns: 500 },
  ));
