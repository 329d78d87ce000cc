import * as fc from 'fast-check';
import { type CsvOptions, readCsv } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { seed } from '../../../support/arbitraries.ts';
import { createTempFile } from '../../../support/files.ts';

const columns = { name: 'string', amount: 'number', day: 'date', paid: 'boolean' } as const;
const EXPECTED_RECORDS = [
  { name: 'Zoë', amount: 1234.5, day: new Date('2026-03-04'), paid: true },
  { name: 'Lee', amount: 2000, day: new Date('2026-03-25'), paid: false },
];

test.each([
  ['in Germany', 'name;amount;day;paid\r\nZoë;1.234,50;04.03.2026;WAHR\r\nLee;2.000;25.03.2026;FALSCH\r\n;;;\r\n'],
  ['in the US', 'name,amount,day,paid\nZoë,"1,234.50",3/4/2026,Yes\nLee,"2,000",3/25/2026,No'],
  ['in France', 'name\tamount\tday\tpaid\rZoë\t1\u202f234,5\t04/03/2026\t1\rLee\t2 000\t25/03/2026\t0\r'],
  ['with a title', 'Sales, 2026\n\n NAME | Amount |Day|Paid\nZoë|1234.5|4 Mar 2026|y\n\nLee|2e3|March 25, 2026|n\n'],
  [
    'with a sep line',
    'sep=;\n"name";"amount";"day";"paid"\n"Zoë";"1234,5";"20260304";"t"\n"Lee";"2000";"2026/3/25";"f"',
  ],
])('a file saved %s yields the expected records at every split size', async (_, text) => {
  for (const splitSize of [undefined, 1])
    expect(await collect(readCsv(createTempFile(text), { columns }), { splitSize })).toEqual(EXPECTED_RECORDS);
});

async function readColumnValues(type: 'number' | 'bigint' | 'date', cells: string[], options: CsvOptions = {}) {
  const text = [['k', 'v'], ...cells.map((cell) => ['x', `"${cell}"`])].map((row) =>
    row.join(options.delimiter ?? ','),
  );
  const records = await collect(readCsv(createTempFile(text.join('\n')), { ...options, columns: { v: type } }));
  return records.map(({ v }) => v);
}

test.each<['number' | 'bigint' | 'date', string, CsvOptions, CsvOptions, unknown]>([
  ['number', '1,234', {}, { decimal: '.' }, 1234],
  ['number', '1,234', {}, { decimal: ',' }, 1.234],
  ['number', '1.234', { delimiter: ';' }, { decimal: ',' }, 1234],
  ['bigint', '1,234', {}, { decimal: '.' }, 1234n],
  ['date', '03/04/2026', {}, { dateFormat: 'DD/MM/YYYY' }, new Date('2026-04-03')],
  ['date', '03/04/2026', {}, { dateFormat: 'M/d/yyyy' }, new Date('2026-03-04')],
  ['date', '03-Apr-26', {}, { dateFormat: 'DD-MMM-YY' }, new Date('2026-04-03')],
])(
  'the %s %s is ambiguous, and the message names the option that resolves it',
  async (type, cell, baseOptions, option, value) => {
    await expect(readColumnValues(type, [cell], baseOptions)).rejects.toMatchObject({
      message: expect.stringMatching(/:2: .* is ambiguous/),
      hint: expect.stringContaining(Object.keys(option)[0]),
    });
    expect(await readColumnValues(type, [cell], { ...baseOptions, ...option })).toEqual([value]);
  },
);

test.each([[['1,23,4']], [['1.5', '2,5']], [['2,5', '1.234']], [['12 34']], [['$5']], [['NaN']], [['0x10']]])(
  'the numbers %j fail instead of being misparsed',
  (cells) => expect(readColumnValues('number', cells)).rejects.toMatchObject({ code: 'BAD_RECORD' }),
);

test.each([
  ['3/25/2026 1:05 PM', '2026-03-25T13:05:00Z'],
  ['25.03.2026 12:05:09 am', '2026-03-25T00:05:09Z'],
  ['Wed, 25 Mar 2026 10:00:00 GMT', '2026-03-25T10:00:00Z'],
  ['Mar 25th 2026', '2026-03-25T00:00:00Z'],
  ['2026-03-25 10:00:00.123456-0130', '2026-03-25T11:30:00.123Z'],
])('%s is a date', async (cell, iso) => expect(await readColumnValues('date', [cell])).toEqual([new Date(iso)]));

test('the format inferred from the head applies to the last split', async () => {
  const path = createTempFile(`n;d\n0,5;25/03/2026\n${'1.234;03/04/2026\n'.repeat(10_000)}`);
  const records = await collect(readCsv(path, { columns: { n: 'number', d: 'date' } }), { splitSize: 20_000 });
  expect(records.slice(1)).toEqual(Array(10_000).fill({ n: 1234, d: new Date('2026-04-03') }));
});

test.each([
  ['a,b\n1,2\n', /there is no column "c" among a, b/],
  ['a,"c\n1,2\n3,4\n', /:1: a quoted cell is unterminated/],
])('the header of %j fails with an error that states the cause', (text, message) =>
  expect(collect(readCsv(createTempFile(text), { columns: { c: 'string' } }))).rejects.toThrow(message),
);

test('an unclosed quote in a long file fails at the record size limit', async () => {
  const flow = readCsv(createTempFile(`a,b\n1,2\n3,"${'4,5\n'.repeat(100_000)}`));
  await expect(collect(flow, { settings: { 'record.max-size': '100KB' } })).rejects.toThrow(/:3: this record exceeds/);
});

test.each([
  ['a space after each comma', 'a, b, c\n1, "x,y", 2\n'],
  ['a space before all but a quoted cell', 'a, b, c\n1,"x,y", 2\n'],
  ['a delimiter that ends each row', 'a,b,c,\n1,"x,y",2,\n'],
  ['a title with a comma', 'Sales, 2026\n\na,b,c\n1,"x,y",2\n'],
])('%s does not affect the records when the columns option is omitted', async (_, text) => {
  expect(await collect(readCsv(createTempFile(text)))).toEqual([{ a: '1', b: 'x,y', c: '2' }]);
});

test.each([
  [`a,b,\n${'1,2,\n'.repeat(40)}1,2,note\n`, /:42: 'note' is in a column without a name \(column 3\)/],
  ['Who,,What\nid,name,amount\n1,x,2\n', /could be a title or the header/],
])('a cell that maps to no column is an error (%#)', (text, message) =>
  expect(collect(readCsv(createTempFile(text)))).rejects.toThrow(message),
);

test.each([
  ['en-US', ','],
  ['en-IN', ','],
  ['de-DE', ';'],
  ['de-DE', ','],
  ['de-CH', ';'],
  ['fr-FR', ';'],
  ['sv-SE', ';'],
])('numbers formatted by Intl for %s round-trip with the delimiter %j', (locale, delimiter) => {
  const { format } = new Intl.NumberFormat(locale);
  const decimal = format(0.5)[1] as '.' | ',';
  const amounts = fc.array(
    fc.tuple(fc.integer(), fc.nat(3)).map(([digits, decimalPlaces]) => digits / 10 ** decimalPlaces),
  );
  return fc.assert(
    fc.property(amounts, async (values) => {
      expect(await readColumnValues('number', values.map(format), { delimiter, decimal })).toEqual(values);
    }),
    { seed, numRuns: 15 },
  );
});

test('the error for a single column with decimal commas names the required option', async () => {
  const path = createTempFile('amount\r\n1,5\r\n2,25\r\n');
  const columns = { amount: 'number' } as const;
  await expect(collect(readCsv(path, { columns }))).rejects.toMatchObject({
    hint: expect.stringContaining("delimiter: ';'"),
  });
  expect(await collect(readCsv(path, { columns, delimiter: ';' }))).toEqual([{ amount: 1.5 }, { amount: 2.25 }]);
});

test.each(['name\nLee,2,3\nZoë,5,6\n', 'name,,\nLee,2,3\nZoë,5,6\n'])(
  'the short header of %j is not skipped as a title',
  async (text) => {
    await expect(collect(readCsv(createTempFile(text)))).rejects.toThrow("'name' could be a title or the header");
  },
);

const readNumberColumns = (text: string, ...names: string[]) =>
  collect(
    readCsv(createTempFile(text), { columns: Object.fromEntries(names.map((name) => [name, 'number' as const])) }),
  );

test.each(['Customer ID', ' CUSTOMER  ID ', 'customer-id', 'CustomerId', 'Customer\u00a0ID', '"Customer\nID"'])(
  'customer_id and customerId match the header %j, below a title',
  async (header) => {
    for (const name of ['customer_id', 'customerId'])
      expect(await readNumberColumns(`Export;2026\n${header};n\n7;1\n`, name)).toEqual([{ [name]: 7 }]);
  },
);

test('the closest spelling of a header wins, and different names stay different', async () => {
  expect(await readNumberColumns('A B,a_b\n1,2\n', 'a_b')).toEqual([{ a_b: 2 }]);
  expect(await readNumberColumns('A B,a_b\n1,2\n', 'a_b', 'aB')).toEqual([{ a_b: 2, aB: 1 }]);
  await expect(readNumberColumns('A B,a-b\n1,2\n', 'a_b')).rejects.toThrow('2 columns named "a_b"');
  await expect(readNumberColumns('ab,c\n1,2\n', 'ab', 'a_b')).rejects.toThrow('no column "a_b"');
  await expect(readNumberColumns('q1_1,c\n1,2\n', 'q11')).rejects.toThrow('no column "q11"');
  await expect(readNumberColumns('_id,c\n1,2\n', 'id')).rejects.toThrow('no column "id"');
  await expect(readNumberColumns('a,b\n1,2\n', 'a', 'amount')).rejects.toMatchObject({
    hint: expect.not.stringContaining('no header'),
  });
});
