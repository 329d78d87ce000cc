import { PassThrough, Readable } from 'node:stream';
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { MB } from '../../../src/base/settings/units.ts';
import { RunInput } from '../../../src/coordinator/run/run-input.ts';
import { seed } from '../../support/arbitraries.ts';

test('a reader that prefetches one chunk receives all bytes, for any chunk sizes and timing', () =>
  fc.assert(
    fc.property(fc.array(fc.tuple(fc.oneof(fc.nat(9), fc.nat(MB)), fc.boolean())), async (sizes) => {
      const chunks = sizes.map(([size], i) => Buffer.alloc(size, `${i},`));
      async function* generateChunks() {
        for (const [i, chunk] of chunks.entries()) yield sizes[i][1] ? await yieldToEventLoop(chunk) : chunk;
      }
      const input = new RunInput(() => Readable.from(generateChunks()));
      const receivedChunks: Buffer[] = [];
      for (let currentChunk = await input.read(true); currentChunk;) {
        const nextChunk = await input.read(false);
        receivedChunks.push(Buffer.from(currentChunk));
        currentChunk = nextChunk;
      }
      expect(Buffer.concat(receivedChunks).equals(Buffer.concat(chunks))).toBe(true);
    }),
    { seed, numRuns: 50 },
  ));

test('read-ahead on an unbounded stream is limited', async () => {
  let producedBytes = 0;
  const unboundedStream = new Readable({
    read(size) {
      producedBytes += size;
      this.push(Buffer.alloc(size));
    },
  });
  const input = new RunInput(() => unboundedStream);
  await input.read(true);
  for (let tick = 0; tick < 100; tick++) await yieldToEventLoop();
  expect(producedBytes).toBeLessThan(2 * MB);
  input.close();
});

test.each([new Error('reset'), undefined])('a stream destroyed with %s rejects the pending read', async (error) => {
  const stream = new PassThrough();
  const input = new RunInput(() => stream);
  const readPromise = input.read(true);
  stream.destroy(error);
  await expect(readPromise).rejects.toThrow(error?.message ?? 'Premature close');
});
