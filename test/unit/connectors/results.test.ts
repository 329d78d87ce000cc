/** Tests the coalescing of encoded results while the consumer applies backpressure. */
import { setImmediate as waitForImmediate } from 'node:timers/promises';
import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { NODE } from '../../../dsl/flow.ts';
import { map, range } from '../../../dsl/index.ts';
import { runInThread } from '../../../dsl/run-in-thread.ts';
import { seed } from '../../support/arbitraries.ts';
import { parseNdjson } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';

test.each(['pages', 'ndjson'] as const)('as %s, every result before the end or an error arrives in order', (format) =>
  fc.assert(
    fc.property(
      fc.nat(20_000),
      fc.nat(300),
      fc.nat(3),
      fc.boolean(),
      async (recordCount, width, tickCount, shouldFail) => {
        const createRecord = (n: number) => {
          if (n === recordCount) throw new Error('injected failure');
          return { n, text: 'é'.repeat(n % (width + 1)) };
        };
        const flow = map(createRecord)(range(0, recordCount + Number(shouldFail))) as ReturnType<typeof range>;
        const { chunks, outcome } = runInThread([flow[NODE]], { format });
        const results: unknown[][] = [];
        let receivedCount = 0;
        const readResults = async () => {
          for await (const { content, count } of chunks) {
            results.push(Array.isArray(content) ? content : parseNdjson(Buffer.from(content).toString()));
            receivedCount += count;
            for (let tick = 0; tick < tickCount; tick++) await waitForImmediate();
          }
        };
        await (shouldFail ? expect(readResults()).rejects.toThrow('injected failure') : readResults());
        await outcome;
        expect(JSON.stringify(results.flat()) === JSON.stringify(createRange(recordCount).map(createRecord))).toBe(
          true,
        );
        expect(receivedCount).toBe(recordCount);
      },
    ),
    { seed, numRuns: 20 },
  ),
);
