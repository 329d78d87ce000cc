import * as fc from 'fast-check';
import { agg, aggregateBy, distinct, filter, join, map, merge, range, readCsv, readNdjson, sortBy } from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { NODE } from '../../../dsl/flow.ts';
import { getAccessedFields } from '../../../src/plan/field-analysis.ts';
import { computeRequiredFields } from '../../../src/plan/node.ts';
import { seed } from '../../support/arbitraries.ts';
import { createFileRewriter, createTempFile } from '../../support/files.ts';
import { collectObservable, toMultiset } from '../../support/keyed-records.ts';

const toPlainObject = (fields) =>
  fields === 'all'
    ? 'all'
    : Object.fromEntries([...fields].map(([name, nestedFields]) => [name, toPlainObject(nestedFields)]));

/** Compiles a function from a string, so that neither the formatter nor the test runner rewrites its source. */
const compileFunction = (source) => new Function(`return ${source}`)();

const EXPECTED_FIELDS = {
  '() => 1': {},
  'r => r.a': { a: 'all' },
  'r => [r.c?.x, r?.c?.y, r["b"]]': { c: { x: 'all', y: 'all' }, b: 'all' },
  'r => r.c && r.c.x': { c: 'all' },
  'r => r.b?.split("")': { b: 'all' },
  'r => ({ r: r.a, b: r.c?.r })': { a: 'all', c: { r: 'all' } },
  '(r, a = r.a) => a': { a: 'all' },
  '({ a, c: { x } = {} }) => [a, x]': { a: 'all', c: { x: 'all' } },
  '({ c }) => c?.y': { c: { y: 'all' } },
  '({ c }) => ({ c })': { c: 'all' },
  'function (r) { return [1].map(() => r.b); }': { b: 'all' },
  '\\u0072 => r.a': { a: 'all' },
  'r => r.c?.hasOwnProperty("x")': { c: 'all' },
  'r => (r.hasOwnProperty)("b")': 'all',
  'r => r': 'all',
  'r => ({ r })': 'all',
  'r => ({ ...r })': 'all',
  'r => "b" in r': 'all',
  'r => r["ab"[1]]': 'all',
  'r => JSON.stringify(r)': 'all',
  'r => { const { b } = r; return b; }': 'all',
  'r => eval("r.b")': 'all',
  'function () { return arguments[0].b; }': 'all',
  '(...all) => all[0].b': 'all',
  '({ a, ...rest }) => rest': 'all',
  '({ ["ab"[1]]: b }) => b': 'all',
  '(r => r.b).bind()': 'all',
  '({ method(r) { return r.b; } }).method': 'all',
};

test.each(Object.entries(EXPECTED_FIELDS))('%s reads %j', (source, fields) => {
  expect(toPlainObject(getAccessedFields(compileFunction(source)))).toEqual(fields);
});

test("a source's required fields are the union of its consumers' fields, through joins, sorts and filters", () => {
  const [orders, customers] = [range(0, 1), range(0, 1)];
  const totals = orders.pipe(
    filter((order) => order.isPaid),
    sortBy((order) => order.day),
    join(customers, { on: [(order) => order.customer, (customer) => customer.id] }),
    aggregateBy(([, customer]) => customer.address.city, { cents: agg.sum(([order]) => order.cents) }),
  );
  const requiredFields = computeRequiredFields([totals[NODE], orders.pipe(map((order) => order.id))[NODE]]);
  expect(Object.keys(toPlainObject(requiredFields.get(orders[NODE]))).sort()).toEqual([
    'cents',
    'customer',
    'day',
    'id',
    'isPaid',
  ]);
  expect(toPlainObject(requiredFields.get(customers[NODE]))).toEqual({ id: 'all', address: { city: 'all' } });
});

const text = fc.constantFrom('', 'p', 'q,"é', 'a longer piece of text');
const nested = fc.record({ x: fc.option(fc.nat(3)), y: text, z: fc.array(fc.nat(2)) }, { requiredKeys: [] });
const records = fc.array(
  fc.record({ a: fc.nat(3), b: text, c: nested, d: text }, { requiredKeys: ['a'], noNullPrototype: true }),
  { maxLength: 80, size: 'max' },
);
const selectors = fc.constantFrom(...Object.keys(EXPECTED_FIELDS)).map(compileFunction);
const getFieldA = (record) => record.a;

const createPipelines = (select) => [
  (source) => source.pipe(map(select)),
  (source) => source.pipe(filter(select), map(getFieldA)),
  (source) => source.pipe(filter(getFieldA)),
  (source) =>
    source.pipe(
      sortBy((record) => record.d),
      distinct(getFieldA),
      map(select),
    ),
  (source) => source.pipe(aggregateBy(getFieldA, { top: agg.top(1, (record) => record.b) })),
  (source) => source.pipe(aggregateBy((record) => record.b, { last: agg.max((record) => record.c?.x) })),
  (source) =>
    source.pipe(
      join(source, { on: [getFieldA, (record) => record.c?.x], type: 'left' }),
      map(([left, right]) => [select(left), right?.d]),
    ),
  (source) => source.pipe(join(source, { on: [getFieldA, (record) => record.c?.x], type: 'semi' }), map(select)),
  (source) => merge(source.pipe(filter(getFieldA)), source).pipe(map(select)),
];

const formatCsvLine = ({ a, b = '', d = '' }) => [a, ...[b, d].map((cell) => `"${cell.replaceAll('"', '""')}"`)].join();
const FORMATS = {
  NDJSON: {
    read: readNdjson,
    serialize: (inputRecords) => inputRecords.map((record) => JSON.stringify(record)).join('\n'),
    toExpectedRecord: (record) => JSON.parse(JSON.stringify(record)),
  },
  CSV: {
    read: (path) => readCsv(path, { columns: { a: 'number', b: 'string', d: 'string' } }),
    serialize: (inputRecords) => ['a,b,d', ...inputRecords.map(formatCsvLine)].join('\n'),
    toExpectedRecord: ({ a, b = '', d = '' }) => ({ a, b, d }),
  },
};

test.each(Object.entries(FORMATS))('projection pushdown into %s does not change the results', async (_, format) => {
  const writeFile = createFileRewriter();
  await fc.assert(
    fc.property(
      records,
      selectors,
      fc.nat(),
      fc.integer({ min: 200, max: 9000 }),
      async (inputRecords, select, n, splitSize) => {
        const pipeline = createPipelines(select).at(n % createPipelines(select).length);
        const expected = await collectObservable(pipeline(rx.from(inputRecords.map(format.toExpectedRecord))));
        const actual = await collect(pipeline(format.read(writeFile(format.serialize(inputRecords)))), { splitSize });
        expect(toMultiset(actual)).toEqual(toMultiset(expected));
      },
    ),
    { seed, numRuns: 150 },
  );
});

test('an invalid value is rejected even if its field is not required', async () => {
  const csv = readCsv(createTempFile('a,b\n1,2\n3,x\n'), { columns: { a: 'number', b: 'number' } });
  await expect(collect(csv.pipe(map(getFieldA)), { splitSize: 99 })).rejects.toThrow(/:3: .*"b"/);
  const ndjson = readNdjson(createTempFile('{"a":1,"b":"x"}\n{"a":1,"b":"\\x"}\n'));
  await expect(collect(ndjson.pipe(map(getFieldA)), { splitSize: 99 })).rejects.toThrow(/:2: .*not valid JSON/);
});

test('a sort that decodes only the keys of its pages still emits complete records', async () => {
  const createRecord = (i) => ({ id: i, at: { rank: (i * 7919) % 1000, name: `n${i}` }, pair: [i % 3, `p${i}`] });
  const sorted = range(0, 60_000).pipe(
    map(createRecord),
    sortBy(
      (record) => record.at.rank,
      ({ pair: [first] }) => first,
    ),
  );
  const expected = Array.from({ length: 60_000 }, (_, i) => createRecord(i));
  expected.sort((a, b) => a.at.rank - b.at.rank || a.pair[0] - b.pair[0]);
  expect(JSON.stringify(await collect(sorted))).toBe(JSON.stringify(expected));
});

test('a function that is nested too deeply to analyse requires all fields', () => {
  expect(getAccessedFields(compileFunction(`r => r${'.a'.repeat(100_000)}`))).toBe('all');
});
