import * as fc from 'fast-check';
import type { Key } from 'millrace';

/** Fixed, so that failures are reproducible. Set TEST_SEED to generate other cases. */
export const seed = Number(process.env.TEST_SEED ?? 1);

export const createTextArbitrary = (units: string[], maxLength = 8): fc.Arbitrary<string> =>
  fc.string({ unit: fc.constantFrom(...units), maxLength });

export const wellFormedText = createTextArbitrary([...'ab 1,;"\\\n\r\t{}:é€😀\u0000\u007f\u2028']);
export const anyText = createTextArbitrary([...'ab1,"\u0000~\u007f\u0080ÿ\u0100\uffff😀', '\ud800', '\udfff'], 14);

export const SPECIAL_FIELD_NAMES = ['__proto__', 'constructor', '"]);x(', 'toString', '`\\', '*/'];
const fieldName = fc.constantFrom('a', 'b', 'id', 'é', '0', ...SPECIAL_FIELD_NAMES);

export const anyNumber = fc.oneof(
  fc.integer({ min: -3, max: 3 }),
  fc.maxSafeInteger(),
  fc.double(),
  fc.constantFrom(-0, Number.NaN, Infinity, -Infinity, 2 ** 31, -(2 ** 31)),
);

export const finiteNumber = fc.oneof(
  fc.integer(),
  fc.maxSafeInteger(),
  fc.integer().map((cents) => cents / 100),
  fc.double({ noNaN: true, noDefaultInfinity: true }).map((number) => number + 0),
);

export const anyKey = fc.letrec<{ key: Key }>((tie) => ({
  key: fc.oneof(
    { maxDepth: 2 },
    fc.oneof(
      anyText,
      anyNumber,
      fc.bigInt({ min: -2n, max: 2n }),
      fc.bigInt(),
      fc.constantFrom(true, false, null, undefined, '1', 1, new Date(1)),
      fc.date({ noInvalidDate: true }),
    ),
    fc.array(tie('key'), { maxLength: 3 }),
  ),
})).key;

/** Returns equal strings for keys that are equal by value. */
export function formatKey(key: unknown): string {
  if (Array.isArray(key)) return `[${key.map(formatKey).join()}]`;
  if (key instanceof Date) return `date ${key.getTime()}`;
  return typeof key === 'string' ? JSON.stringify(key) : `${typeof (key ?? null)} ${key ?? null}`;
}

/** Generates arrays of records with a common shape, to exercise the code generated for that shape. */
export function createRecordsArbitrary(leaves: fc.Arbitrary<unknown>[], maxLength = 20): fc.Arbitrary<unknown[]> {
  const { shape } = fc.letrec<{ shape: fc.Arbitrary<unknown>; object: fc.Arbitrary<unknown> }>((tie) => ({
    object: fc
      .uniqueArray(fc.tuple(fieldName, tie('shape')), { maxLength: 4, selector: ([name]) => name })
      .map((fields) =>
        fc
          .tuple(...fields.map(([, value]) => value))
          .map((values) => Object.fromEntries(values.map((value, i) => [fields[i][0], value]))),
      ),
    shape: fc.oneof(
      { maxDepth: 3 },
      fc.constantFrom(...leaves),
      { arbitrary: tie('object'), weight: 3 },
      tie('shape').map((item) => fc.array(item, { maxLength: 2 })),
      fc.tuple(tie('shape'), tie('shape')).map(([common, rare]) => fc.oneof({ arbitrary: common, weight: 4 }, rare)),
    ),
  }));
  return shape.chain((record) => fc.array(record, { maxLength, size: 'max' }));
}

export const jsonRecords = createRecordsArbitrary([
  wellFormedText,
  finiteNumber,
  fc.nat(99),
  fc.boolean(),
  fc.constant(null),
]);

/** Generates options that control how a file is split and distributed over tasks. */
export const splitOptions = fc.record({
  partitions: fc.integer({ min: 1, max: 3 }),
  splitSize: fc.option(fc.integer({ min: 1, max: 60 }), { nil: undefined }),
});
