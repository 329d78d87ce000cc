import { parse } from 'csv-parse/sync';
import * as fc from 'fast-check';
import { readCsv } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { createTextArbitrary, finiteNumber, seed, splitOptions } from '../../../support/arbitraries.ts';
import { createFileRewriter, createTempFile } from '../../../support/files.ts';
import { collectOutcome, createRange } from '../../../support/records.ts';

const cell = fc.record({ text: createTextArbitrary([...'a1 ,;\t""\n\n\ré😀'], 6), isQuoted: fc.boolean() });

const csvText = fc
  .record({
    rows: fc.array(fc.tuple(cell, cell, cell), { maxLength: 12 }),
    delimiter: fc.constantFrom(',', ';', '\t'),
    lineBreak: fc.constantFrom('\n', '\r\n', '\r'),
    byteOrderMark: fc.constantFrom('', '\ufeff'),
    endsWithLineBreak: fc.boolean(),
  })
  .map(({ rows, delimiter, lineBreak, byteOrderMark, endsWithLineBreak }) => {
    // A row of unquoted whitespace is skipped as blank, so quote one of its cells.
    const formatCell = ({ text, isQuoted }: { text: string; isQuoted: boolean }, index: number) =>
      isQuoted || /["\r\n]/.test(text) || text.includes(delimiter) || (index === 1 && text.trim() === '')
        ? `"${text.replaceAll('"', '""')}"`
        : text;
    const lines = [['a', 'b', 'c'], ...rows.map((row) => row.map(formatCell))].map((row) => row.join(delimiter));
    return { delimiter, text: byteOrderMark + lines.join(lineBreak) + (endsWithLineBreak ? lineBreak : '') };
  });

test('rows match csv-parse, wherever the file is split', async () => {
  const writeFile = createFileRewriter();
  await fc.assert(
    fc.property(csvText, splitOptions, fc.boolean(), async ({ text, delimiter }, options, isDelimiterExplicit) => {
      const flow = readCsv(writeFile(text), isDelimiterExplicit ? { delimiter } : {});
      expect(await collect(flow, options)).toEqual(parse(text, { columns: true, bom: true, delimiter }));
    }),
    { seed, numRuns: 200 },
  );
});

test('wide rows match csv-parse, whichever columns are typed', async () => {
  const writeFile = createFileRewriter();
  const cells = {
    string: cell.map(({ text, isQuoted }) =>
      isQuoted || /[,"\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text,
    ),
    number: finiteNumber.map((number) => (number % 5 === 0 ? `"${number}"` : `${number}`)),
    boolean: fc.constantFrom('true', 'false'),
  };
  const casts = { string: String, number: Number, boolean: (text) => text === 'true' };
  const column = fc.record({ type: fc.constantFrom(...Object.keys(cells)), isRead: fc.nat(9).map(Boolean) });
  const table = fc
    .constantFrom(17, 40, 200)
    .chain((width) => fc.array(column, { minLength: width, maxLength: width }))
    .chain((columns) =>
      fc.tuple(fc.constant(columns), fc.array(fc.tuple(...columns.map(({ type }) => cells[type])), { maxLength: 5 })),
    );
  await fc.assert(
    fc.property(table, async ([columns, rows]) => {
      const text = [columns.map((_, i) => `c${i}`), ...rows].join('\n');
      const selectedColumns = columns.flatMap(({ type, isRead }, i) => (isRead ? [[`c${i}`, type]] : [])).reverse();
      const expected = parse(text, { columns: true }).map((row) =>
        Object.fromEntries(selectedColumns.map(([name, type]) => [name, casts[type](row[name])])),
      );
      const actual = await collect(
        readCsv(writeFile(text), { columns: Object.fromEntries(selectedColumns), decimal: '.' }),
      );
      expect(actual).toStrictEqual(expected);
      expect(actual.map(Object.keys)).toEqual(expected.map(Object.keys));
    }),
    { seed, numRuns: 40 },
  );
});

test('a file that is mostly not ASCII yields the same cells as csv-parse', async () => {
  const writeFile = createFileRewriter();
  const rows = fc.array(fc.array(createTextArbitrary([...'aéЖ€\ufeff😀']), { minLength: 3, maxLength: 3 }), {
    minLength: 60,
    maxLength: 60,
  });
  await fc.assert(
    fc.property(rows, async (cells) => {
      const text = ['id,a,b,c', ...cells.map((row, id) => [id, ...row])].join('\n');
      expect(await collect(readCsv(writeFile(text)))).toEqual(parse(text, { columns: true }));
    }),
    { seed, numRuns: 40 },
  );
});

test('quoted cells that look like rows survive a split at every byte', async () => {
  const text = 'a,b\n"1,2\n3,4\n","""\n"\n5" disk,6\n"\n""7"",8\n",9\n';
  const path = createTempFile(text);
  for (const splitSize of createRange(text.length))
    expect(await collect(readCsv(path), { splitSize: splitSize + 1 })).toEqual(
      parse(text, { columns: true, relax_quotes: true }),
    );
});

test('a cell longer than a chunk is read completely', async () => {
  const longCell = 'é,\n'.repeat(100_000);
  expect(await collect(readCsv(createTempFile(`a,b\n"${longCell}",1\nx,2\n`)))).toEqual([
    { a: longCell, b: '1' },
    { a: 'x', b: '2' },
  ]);
});

test('parsed numbers match Number()', async () => {
  const writeFile = createFileRewriter();
  const numberText = fc.oneof(finiteNumber.map(String), fc.stringMatching(/^-?\d{1,9}(\.\d{1,12})?(e-?\d)?$/));
  await fc.assert(
    fc.property(fc.array(numberText, { maxLength: 100, size: 'max' }), async (cells) => {
      const flow = readCsv(writeFile(`n\n${cells.join('\n')}`), { columns: { n: 'number' } });
      expect(await collect(flow)).toEqual(cells.map((text) => ({ n: Number(text) })));
    }),
    { seed, numRuns: 40 },
  );
});

test('the columns option converts cell types and omits unlisted columns', async () => {
  const path = createTempFile('n,other,big,flag,day,s\n,x,9007199254740993,false,2026-03-04T10:00:00+02:00,\n');
  const columns = { n: 'number?', big: 'bigint', flag: 'boolean', day: 'date', s: 'string?' } as const;
  expect(await collect(readCsv(path, { columns }))).toEqual([
    { n: null, big: 9007199254740993n, flag: false, day: new Date('2026-03-04T08:00:00Z'), s: null },
  ]);
});

test.each([
  ['string', 'x', 'x'],
  ['number', '1.5', 1.5],
  ['bigint', '2', 2n],
  ['boolean', 'true', true],
  ['date', '2026-03-04', new Date('2026-03-04')],
] as const)('an empty %s is null only with a question mark', async (type, text, value) => {
  const path = createTempFile(`k,v\na,${text}\nb,\n`);
  expect(await collect(readCsv(path, { header: true, columns: { v: `${type}?` } }))).toEqual([
    { v: value },
    { v: null },
  ]);
  expect(await collectOutcome(readCsv(path, { columns: { v: type } }))).toMatchObject(
    type === 'string'
      ? { records: [{ v: value }, { v: '' }] }
      : { records: [{ v: value }], error: { code: 'BAD_RECORD' } },
  );
});

test('the delimiter option overrides delimiter detection', async () => {
  expect(await collect(readCsv(createTempFile('a,b,c;d\n1,2,3;4\n'), { delimiter: ';' }))).toEqual([
    { 'a,b,c': '1,2,3', d: '4' },
  ]);
});

test('the header option names the columns of a headerless file with decimal commas', async () => {
  const flow = readCsv(createTempFile('1,5;x\n2;y\n'), {
    header: ['n', 's'],
    delimiter: ';',
    decimal: ',',
    columns: { n: 'number' },
  });
  expect(await collect(flow)).toEqual([{ n: 1.5 }, { n: 2 }]);
});

test.each(['', 'a,b', 'a,b\n\n'])('%j has no records', async (text) => {
  expect(await collect(readCsv(createTempFile(text)))).toEqual([]);
});

test.each([
  ['1,2,3', /:4: this row has 3 cells/],
  ['x,2', /:4: 'x' in the column "a" is not a number/],
  [',2', /:4: the cell in the column "a" is empty, expected a number\./],
  [' ,2', /:4: the cell in the column "a" is empty, expected a number\./],
  ['9007199254740993,2', /:4: .* too many digits/],
  ['1,"2', /:4: a quoted cell is unterminated/],
])('the invalid row %s fails with its line number, after the rows before it', async (row, message) => {
  const flow = readCsv(createTempFile(`a,b\n1,"two\nlines"\n${row}\n5,6\n`), { columns: { a: 'number' } });
  expect(await collectOutcome(flow)).toMatchObject({ records: [{ a: 1 }], error: { code: 'BAD_RECORD' } });
  await expect(collect(flow, { splitSize: 3 })).rejects.toThrow(message);
});

test.each(['2026-02-30', '2026-03-04T10:00:00+99:99', '13/13/2026', '4 Foo 2026', '2026-03-04 13:00 PM'])(
  '%s is an invalid date',
  async (text) => {
    await expect(collect(readCsv(createTempFile(`d\n${text}\n`), { columns: { d: 'date' } }))).rejects.toThrow(
      /not a date/,
    );
  },
);

test('a space after every delimiter is dropped, and any other space is kept', async () => {
  const path = createTempFile('id, name\n1, "Smith, J"\n2, Zoë\n3,  Lee\n');
  expect(await collect(readCsv(path, { columns: { id: 'number', name: 'string' } }), { splitSize: 3 })).toEqual([
    { id: 1, name: 'Smith, J' },
    { id: 2, name: 'Zoë' },
    { id: 3, name: ' Lee' },
  ]);
  expect(await collect(readCsv(createTempFile('id,name\n1, Lee\n')))).toEqual([{ id: '1', name: ' Lee' }]);
});

test('a file whose header is longer than a chunk can be split', async () => {
  const names = Array.from({ length: 12_000 }, (_, i) => `c${i}`);
  const [record] = await collect(readCsv(createTempFile(`${names}\n${[...names.keys()]}\n`)), { splitSize: 100_000 });
  expect(Object.entries(record).join()).toBe(names.map((name, i) => [name, i]).join());
});
