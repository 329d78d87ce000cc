import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { KeyList } from '../../../src/page/key-list.ts';
import { ABSENT, KeyTable } from '../../../src/page/key-table.ts';
import { anyKey, anyNumber, anyText, formatKey, seed } from '../../support/arbitraries.ts';

function createKeyList(keys: unknown[]): KeyList {
  const list = new KeyList();
  for (const key of keys) list.add(key);
  return list;
}

function compareReference(a: unknown, b: unknown): number {
  if (a === null || b === null) return Number(a === null) - Number(b === null);
  if (!Array.isArray(a) || !Array.isArray(b))
    return Number((a as never) > (b as never)) - Number((a as never) < (b as never));
  const firstDifference = a
    .slice(0, b.length)
    .map((item, i) => compareReference(item, b[i]))
    .find(Boolean);
  return firstDifference ?? Math.sign(a.length - b.length);
}

test('a key round-trips to an equal value', () =>
  fc.assert(
    fc.property(fc.array(anyKey), (keys) => {
      const list = createKeyList(keys);
      expect(keys.map((_, i) => formatKey(list.getKey(i)))).toEqual(keys.map(formatKey));
    }),
    { seed, numRuns: 300 },
  ));

test('getKeys returns the same keys as getKey', () =>
  fc.assert(
    fc.property(
      fc.string(),
      fc.array(fc.oneof(anyKey, fc.string({ maxLength: 50 }))),
      fc.nat(),
      (first, rest, skip) => {
        const list = createKeyList([1, first, ...rest]);
        list.addPart(first, false);
        list.add(skip);
        const from = skip % 2;
        const count = list.count - from;
        expect(list.getKeys(from, count)).toEqual(Array.from({ length: count }, (_, i) => list.getKey(from + i)));
      },
    ),
    { seed, numRuns: 500 },
  ));

test.each<[string, fc.Arbitrary<unknown>]>([
  ['strings', anyText],
  ['numbers', anyNumber.filter((number) => !Number.isNaN(number))],
  ['bigints', fc.oneof(fc.bigInt(), fc.bigInt({ min: -(2n ** 33n), max: 2n ** 33n }))],
  ['booleans', fc.boolean()],
  ['Dates', fc.date({ noInvalidDate: true })],
  ['arrays', fc.array(fc.option(fc.constantFrom('', 'a', 'ab', 'a\u0000')), { maxLength: 3 })],
])('%s are ordered as JavaScript orders them, with null last', (_, key) =>
  fc.assert(
    fc.property(fc.option(key), fc.option(key), (a, b) => {
      const list = createKeyList([a, b]);
      expect(list.compare(0, list, 1)).toBe(compareReference(a, b));
    }),
    { seed, numRuns: 1000 },
  ),
);

test('a string of any length encodes to the same words on every code path', async () => {
  const lengths = fc.oneof(fc.nat(60), fc.integer({ min: 4090, max: 4100 }));
  const edgeCaseCodeUnit = fc.constantFrom('b', '\0', '~', '\x7f', '\x80', 'ÿ', '\u0100', '\uffff', '\ud800');
  await fc.assert(
    fc.property(lengths, fc.nat(), edgeCaseCodeUnit, (length, seedIndex, codeUnit) => {
      const codeUnits = Array.from({ length }, (_, i) => String.fromCharCode((i * 31 + seedIndex) % 127));
      const text = codeUnits.toSpliced(seedIndex % (length + 1), 0, codeUnit).join('');
      const generalList = new KeyList();
      generalList.writeAnyString(text);
      generalList.finishKey();
      expect(createKeyList([text]).getKeyText(0)).toBe(generalList.getKeyText(0));
      expect(createKeyList([text, 1]).getKey(0)).toBe(text);
    }),
    { seed, numRuns: 2000 },
  );
});

test('long keys with the same digest have distinct ids', () => {
  // Among 300,000 keys, about ten pairs have the same 32-bit digest.
  const keys = Array.from({ length: 300_000 }, (_, i) => `key ${Math.imul(i, 0x2545f491) >>> 0}`.padEnd(16));
  const table = new KeyTable();
  for (const method of ['internKeys', 'findIds'])
    expect(
      table[method](createKeyList(keys))
        .subarray(0, keys.length)
        .every((id, i) => id === i),
    ).toBe(true);
});

test('a key table assigns the same ids as a Map', () =>
  fc.assert(
    fc.property(fc.array(fc.array(anyKey, { maxLength: 80, size: 'max' }), { maxLength: 5 }), (batches) => {
      const table = new KeyTable();
      const ids = new Map<string, number>();
      for (const keys of [...batches, ...batches]) {
        const texts = keys.map(formatKey);
        const getExpectedIds = () => texts.map((text) => ids.get(text) ?? ABSENT);
        expect([...table.findIds(createKeyList(keys)).subarray(0, keys.length)]).toEqual(getExpectedIds());
        for (const text of texts) if (!ids.has(text)) ids.set(text, ids.size);
        expect([...table.internKeys(createKeyList(keys)).subarray(0, keys.length)]).toEqual(getExpectedIds());
      }
      expect(table.size).toBe(ids.size);
    }),
    { seed, numRuns: 100 },
  ));
