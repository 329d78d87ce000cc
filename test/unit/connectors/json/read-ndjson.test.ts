import { deepStrictEqual } from 'node:assert';
import * as fc from 'fast-check';
import { readNdjson } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
import { compileMatcher, type Matcher } from '../../../../src/connectors/json/ndjson-matcher.ts';
import { cursor, readValue } from '../../../../src/connectors/json/parser.ts';
import { CacheBudget, JsonPathNode } from '../../../../src/connectors/json/path-nodes.ts';
import { Chunk, PADDING_BYTES } from '../../../../src/connectors/text/chunk.ts';
import { finiteNumber, jsonRecords, seed, splitOptions, wellFormedText } from '../../../support/arbitraries.ts';
import { createFileRewriter, createTempFile } from '../../../support/files.ts';
import { createRange } from '../../../support/records.ts';

/** Adapts the general parser to the `Matcher` interface. */
function createGeneralMatcher(requiredFields = 'all') {
  const pathNode = new JsonPathNode(requiredFields, new CacheBudget());
  return (chunk, offset, records) =>
    readValue(chunk, offset, pathNode, 0, 0) === chunk.end - 1 && records.push(cursor.value);
}

function matchLine(matcher: Matcher | undefined, line: string): unknown[] {
  const bytes = Buffer.from(`${line}\n`);
  const records: unknown[] = [];
  matcher?.(new Chunk(Buffer.concat([bytes, Buffer.alloc(PADDING_BYTES)]), bytes.length, true), 0, records);
  return records;
}

const stringifyWithSpaces = (record: unknown) => JSON.stringify(record, null, 1).replaceAll(/\n */g, ' ');

test('parsed lines match JSON.parse, wherever the file is split', async () => {
  const writeFile = createFileRewriter();
  const style = fc.constantFrom(JSON.stringify, stringifyWithSpaces);
  await fc.assert(
    fc.property(
      jsonRecords,
      style,
      fc.constantFrom('\n', '\r\n', '\n\n'),
      splitOptions,
      async (records, stringify, lineBreak, options) => {
        const lines = records.map((record) => stringify(record));
        deepStrictEqual(
          await collect(readNdjson(writeFile(lines.join(lineBreak))), options),
          lines.map((line) => JSON.parse(line)),
        );
      },
    ),
    { seed, numRuns: 150 },
  );
});

test('a matcher accepts the line that it was compiled from', () =>
  fc.assert(
    fc.property(jsonRecords, (records) => {
      const line = JSON.stringify({ records: records[0], last: records.at(-1) });
      // Inside an array, the key `__proto__` falls back to `JSON.parse`.
      fc.pre(!line.includes('__proto__'));
      deepStrictEqual(matchLine(compileMatcher(line, 'all'), line), [JSON.parse(line)]);
    }),
    { seed, numRuns: 200 },
  ));

test('a matcher either agrees with JSON.parse on a mutated line or does not consume it', async () => {
  const mutation = fc.tuple(fc.nat(), fc.nat(2), fc.constantFrom('', ...'"\\{}[],:.-+eE01 \t\u0001\u00a0é', 'null'));
  await fc.assert(
    fc.property(jsonRecords, fc.array(mutation, { minLength: 30, maxLength: 30 }), (records, mutations) => {
      const sample = JSON.stringify({ n: 10.5, record: records[0], s: 'text' });
      const checkers = [compileMatcher(sample, new Map()), createGeneralMatcher(new Map())];
      const matchers = [compileMatcher(sample, 'all'), createGeneralMatcher()];
      for (const [index, deleteCount, inserted] of mutations) {
        const characters = [...sample];
        characters.splice(index % characters.length, deleteCount, inserted);
        const line = characters.join('');
        for (const record of matchers.flatMap((matcher) => matchLine(matcher, line)))
          deepStrictEqual(record, JSON.parse(line));
        if (checkers.some((checker) => matchLine(checker, line).length > 0))
          expect(() => JSON.parse(line)).not.toThrow();
      }
    }),
    { seed, numRuns: 200 },
  );
});

test('a duplicate key keeps its last value, and -0 its sign', async () => {
  const line = '{"a":1,"__proto__":1,"b":-0,"a":2,"__proto__":2}';
  deepStrictEqual(await collect(readNdjson(createTempFile(`${line}\n${line}\n`))), [
    JSON.parse(line),
    JSON.parse(line),
  ]);
});

test('the line number of an invalid line is relative to the file, not the split', async () => {
  const path = createTempFile(`${'{"a":1}\n'.repeat(99)}{"a":01}\n`);
  await expect(collect(readNdjson(path), { splitSize: 50 })).rejects.toThrow(
    `${path}:100: this line is not valid JSON`,
  );
});

test('the general parser accepts any JSON, with a cold or warm key cache', async () => {
  const parser = createGeneralMatcher();
  const name = fc.constantFrom('a', 'id', 'four', 'fifth', 'a long name', 'é', '"\n', '', '7', 'constructor');
  const { json } = fc.letrec((tie) => ({
    json: fc.oneof(
      { maxDepth: 3 },
      fc.oneof(wellFormedText, finiteNumber, fc.constantFrom(true, false, null)),
      fc.array(tie('json'), { maxLength: 3 }),
      fc.dictionary(name, tie('json'), { maxKeys: 3 }),
    ),
  }));
  await fc.assert(
    fc.property(json, fc.constantFrom(JSON.stringify, stringifyWithSpaces), (value, stringify) => {
      const line = stringify(value);
      const [parsed] = matchLine(parser, line);
      deepStrictEqual(parsed, JSON.parse(line));
      expect(JSON.stringify(parsed)).toBe(JSON.stringify(value));
    }),
    { seed, numRuns: 5000 },
  );
});

test('lines that exceed the parser cache limits are still parsed', async () => {
  const createWideRecord = (i) => Object.fromEntries(createRange(200).map((field) => [`f${field}`, field + i]));
  const deepRecord = createRange(100).reduce((inner) => [inner], 1);
  const records = [
    ...createRange(6000).map((i) => ({ [`user ${i}`]: i })),
    ...createRange(600).map(createWideRecord),
    deepRecord,
  ];
  const text = records.map((record) => JSON.stringify(record)).join('\n');
  deepStrictEqual(await collect(readNdjson(createTempFile(text))), records);
});
