import { PassThrough, Readable } from 'node:stream';
import { crc32, gzipSync, zstdCompressSync } from 'node:zlib';
import * as fc from 'fast-check';
import { strToU8, zipSync } from 'fflate';
import { readCsv, readLines, take } from 'millrace';
import { collect } from 'millrace/testing';
import { describe, expect, test } from 'vitest';
import { seed } from '../../../support/arbitraries.ts';
import { createTempDirectory, createTempFile } from '../../../support/files.ts';
import { createRange } from '../../../support/records.ts';

const lines = createRange(60_000).map((n) => `${n} é ${crc32(String(n))}`);
const text = `${lines.join('\n')}\n`;
const createZip = (entries: Record<string, string>, level: 0 | 6 = 6) =>
  Buffer.from(
    zipSync(Object.fromEntries(Object.entries(entries).map(([name, content]) => [name, strToU8(content)])), { level }),
  );

/** From `seq 1 20 | zstd --long=24`: a checksum, no content size and a window of 16MB. */
const ZSTD_FRAME = Buffer.from(
  'KLUv/QRwmQEAMQoyCjMKNAo1CjYKNwo4CjkKMTAKMTEKMTIKMTMKMTQKMTUKMTYKMTcKMTgKMTkKMjAK5Fi4NA==',
  'base64',
);
const SKIPPABLE_FRAME = Buffer.from('502a4d1802000000ffff', 'hex');
const ONE_TO_TWENTY = createRange(20).map((n) => String(n + 1));

/** A zstd frame with a window of 2^`windowLog` bytes, whose blocks each repeat a character 128K times. */
function createRleFrame(characters: string, windowLog: number): Buffer {
  const blocks = [...characters].map((character, i) => [
    i === characters.length - 1 ? 3 : 2,
    0,
    16,
    character.charCodeAt(0),
  ]);
  return Buffer.from([0x28, 0xb5, 0x2f, 0xfd, 0, (windowLog - 10) << 3, ...blocks.flat()]);
}

describe('gzip', () => {
  test('reads members in order, even if a member ends inside a multi-byte character', async () => {
    const bytes = Buffer.from(text);
    const members = [bytes.subarray(0, 3), bytes.subarray(3, 500_000), bytes.subarray(500_000)].map((member) =>
      gzipSync(member),
    );
    for (const name of ['a.gz', 'unnamed'])
      expect(await collect(readLines(createTempFile(Buffer.concat(members), name)), { splitSize: 1000 })).toEqual(
        lines,
      );
  });

  test('ignores trailing zero padding, but does not silently drop a member after the padding', async () => {
    const padded = Buffer.concat([gzipSync('a\n'), Buffer.alloc(200_000)]);
    expect(await collect(readLines(createTempFile(padded, 'a.gz')))).toEqual(['a']);
    const path = createTempFile(Buffer.concat([padded, gzipSync('b\n')]), 'a.gz');
    await expect(collect(readLines(path))).rejects.toThrow(/corrupt gzip/);
  });

  test('reads a directory in order, with a separate header for each file', async () => {
    const directory = createTempDirectory(
      Object.fromEntries(createRange(30).map((n) => [`${n}.csv.gz`, gzipSync(`n\n${n}\n`)])),
    );
    const records = await collect(readCsv(directory, { columns: { n: 'number' } }), { splitSize: 9000 });
    expect(records).toEqual(createRange(30).map((n) => ({ n })));
  });

  test('a reader that stops early ends cleanly', async () => {
    expect(await collect(readLines(createTempFile(gzipSync(text.repeat(4)), 'a.gz')).pipe(take(1)))).toEqual([
      lines[0],
    ]);
  });
});

describe('zstd', () => {
  test('reads all lines of multiple frames, and ignores skippable frames', async () => {
    const path = createTempFile(Buffer.concat([SKIPPABLE_FRAME, ZSTD_FRAME, SKIPPABLE_FRAME, ZSTD_FRAME]), 'a.zst');
    expect(await collect(readLines(path))).toEqual([...ONE_TO_TWENTY, ...ONE_TO_TWENTY]);
  });

  describe.each([
    ['a file', (bytes: Buffer) => createTempFile(bytes, 'a.zst')],
    ['a stream of single bytes', (bytes: Buffer) => Readable.from([...bytes].map((byte) => Buffer.of(byte)))],
  ])('in %s', (_, createInput) => {
    const readFrames = (...frames: Buffer[]) => collect(readLines(createInput(Buffer.concat(frames))));

    test.each([
      ['frame', ZSTD_FRAME],
      ['skippable frame', SKIPPABLE_FRAME],
    ])('a second %s that is truncated at any byte is an error', async (_, frame) => {
      for (let length = 1; length < frame.length; length++)
        await expect(readFrames(ZSTD_FRAME, frame.subarray(0, length)), `${length} bytes`).rejects.toThrow(
          'is a truncated or corrupt zstd file: unexpected end of input.',
        );
    });

    test.each(['0a', '00000000', '2800', '0a28', '6a756e6b'])(
      'the bytes %s after a frame are an error',
      async (hex) => {
        for (const suffix of [[], [ZSTD_FRAME]])
          await expect(readFrames(ZSTD_FRAME, Buffer.from(hex, 'hex'), ...suffix)).rejects.toThrow(
            'is a truncated or corrupt zstd file: unexpected data after the compressed stream.',
          );
      },
    );

    test.each(['(', 'P', '_*', 'P*M'])('a frame may end with %s, the prefix of a magic number', async (line) => {
      const frame = zstdCompressSync(line);
      expect(frame.toString('latin1').endsWith(line)).toBe(true);
      expect(await readFrames(frame)).toEqual([line]);
      await expect(readFrames(zstdCompressSync(`${line}x`).subarray(0, -1))).rejects.toThrow('unexpected end of input');
    });
  });

  test('a frame is read before its stream ends', async () => {
    const input = new PassThrough();
    input.write(ZSTD_FRAME);
    expect(await collect(readLines(input).pipe(take(20)))).toEqual(ONE_TO_TWENTY);
  });

  test('a window of 128MB is accepted', async () => {
    expect(await collect(readLines(createTempFile(createRleFrame('x', 27), 'a.zst')))).toEqual(['x'.repeat(2 ** 17)]);
  });

  test('content longer than a window of 16MB is read completely', async () => {
    const path = createTempFile(Buffer.concat([createRleFrame('x'.repeat(160), 24), ZSTD_FRAME]), 'a.zst');
    const [first, ...rest] = await collect(readLines(path));
    expect([first.length, rest]).toEqual([160 * 2 ** 17 + 1, ONE_TO_TWENTY.slice(1)]);
  });

  test('a window above the limit is an error', async () => {
    await expect(collect(readLines(createTempFile(createRleFrame('x', 30), 'a.zst')))).rejects.toThrow(
      /window of more than 128MB/,
    );
  });
});

describe('zip', () => {
  test.each([0, 6] as const)('entries at level %i are read in order, excluding metadata files', async (level) => {
    const entries = {
      'z.txt': text,
      'in/': '',
      '__MACOSX/._z.txt': 'skipped',
      'in/.DS_Store': 'skipped',
      'in/a.txt': 'last',
    };
    expect(await collect(readLines(createTempFile(createZip(entries, level), 'a.zip')))).toEqual([...lines, 'last']);
  });

  test('the error for an invalid record names its entry', async () => {
    const path = createTempFile(createZip({ 'a.csv': 'a,b\n1,2\n', 'b.csv': 'a,b\n1,2\n3\n4,5\n' }), 'all.zip');
    await expect(collect(readCsv(path))).rejects.toThrow(`${path}/b.csv:3: this row has 1 cell`);
  });

  test('a changed byte fails the checksum', async () => {
    const bytes = createZip({ 'a.txt': 'hello' }, 0);
    bytes.write('j', bytes.indexOf('hello'));
    await expect(collect(readLines(createTempFile(bytes, 'a.zip')))).rejects.toThrow(
      /a.txt .* checksum or size mismatch/,
    );
  });

  test('a spreadsheet fails with an error that identifies the format', async () => {
    const path = createTempFile(createZip({ '[Content_Types].xml': '<a/>', 'xl/workbook.xml': '<a/>' }), 'book.xlsx');
    await expect(collect(readCsv(path))).rejects.toThrow(/is a spreadsheet/);
  });
});

const SMALL_TEXT = `${ONE_TO_TWENTY.join('\n')}\n`;
describe.each([
  ['a.gz', gzipSync(SMALL_TEXT)],
  ['a.zst', ZSTD_FRAME],
  ['a.zip', createZip({ a: SMALL_TEXT })],
])('%s', (name, bytes) => {
  test('truncation at any byte is an error that names the file', async () => {
    for (const length of createRange(bytes.length)) {
      const path = createTempFile(bytes.subarray(0, length), name);
      await expect(collect(readLines(path)), `${length} bytes`).rejects.toThrow(`${path} is a truncated or corrupt`);
    }
  });

  test('corrupting any byte yields either the complete content or an error', () =>
    fc.assert(
      fc.property(fc.nat(bytes.length - 1), fc.integer({ min: 1, max: 255 }), async (offset, xorMask) => {
        const path = createTempFile(
          bytes.map((byte, i) => (i === offset ? byte ^ xorMask : byte)),
          name,
        );
        const result = await collect(readLines(path)).catch((error) => error.name);
        expect([ONE_TO_TWENTY, 'MillraceError']).toContainEqual(result);
      }),
      { seed, numRuns: 60 },
    ));
});

test.each([
  ['a.gz', Buffer.concat([gzipSync('ok\n'), ...Array(4000).fill(gzipSync('x'.repeat(2 ** 20)))])],
  ['a.zst', Buffer.concat([ZSTD_FRAME, createRleFrame('x'.repeat(80_000), 17)])],
])('a multi-gigabyte record inside %s fails at the record size limit', async (name, bytes) => {
  const promise = collect(readLines(createTempFile(bytes, name)), { settings: { 'record.max-size': '1MB' } });
  await expect(promise).rejects.toThrow(/:(2|21): this record exceeds 1MB/);
});

test.each([
  ['a Parquet file', '504152311504150e1512'],
  ['an Office file', 'd0cf11e0a1b11ae10000'],
  ['compressed with bzip2', '425a6839314159265359'],
  ['compressed with xz', 'fd377a585a000004e6d6'],
  ['compressed with LZ4', '04224d186440a7020000'],
  ['a 7z archive', '377abcaf271c00048d9b'],
])('input that is %s fails with an error that names the format, for any encoding', async (description, headHex) => {
  const path = createTempFile(Buffer.from(headHex, 'hex'));
  for (const options of [{}, { encoding: 'windows-1252' }, { onError: 'reject' }] as const)
    await expect(collect(readLines(path, options))).rejects.toThrow(`is ${description}`);
});

test.each(['PAR1,PAR2', 'BZh9'])('text that starts with %s is read as text', async (line) => {
  expect(await collect(readLines(createTempFile(`${line}\n`)))).toEqual([line]);
});
