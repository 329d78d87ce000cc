import { expect, test } from 'vitest';
import { type ParamDeclarations, parseParams } from '../../../src/connectors/params.ts';

type Declaration = ParamDeclarations[string];

test.each<[Declaration, unknown, unknown]>([
  [String, '', ''],
  [Number, '-1.5e3', -1500],
  [0, 7, 7],
  [true, 'false', false],
  [BigInt, '9007199254740993', 9007199254740993n],
  [Date, '2026-03-04', new Date('2026-03-04T00:00:00Z')],
  [5, undefined, 5],
])('a param declared as %o parses %o', (declaration, provided, expected) => {
  expect(parseParams({ p: declaration }, { p: provided })).toEqual({ p: expected });
});

test.each<[Declaration, unknown]>([
  [String, undefined],
  [Number, ''],
  [Number, '12abc'],
  [Number, [1]],
  [Boolean, 'maybe'],
  [BigInt, '1.5'],
  [Date, '2026-02-30'],
  [Date, new Date(Number.NaN)],
])('a param declared as %o rejects %o', (declaration, provided) => {
  expect(() => parseParams({ p: declaration }, { p: provided })).toThrow(/param p/);
});
