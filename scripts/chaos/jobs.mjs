/** The params and independently computed expected output of each job in jobs/. Output is in a directory or on S3. */
import { deepStrictEqual, ok } from 'node:assert';
import { globSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { S3 } from '@aws-sdk/client-s3';
import { assertRecordsEqual } from '../seeded.mjs';
import { parseLines } from '../server-client.mjs';
import { startLimitedService } from './limited-service.mjs';

const RECORD_COUNT = 24_000;
const KEY_COUNT = 601;
const createRange = (count) => Array.from({ length: count }, (_, n) => n);

async function readParts(directory) {
  if (!directory.startsWith('s3://')) {
    const paths = globSync('part-*', { cwd: directory }).map((name) => join(directory, name));
    return paths.flatMap((path) => parseLines(readFileSync(path, 'utf8')));
  }
  const s3 = new S3({ forcePathStyle: true });
  const { host: Bucket, pathname } = new URL(directory);
  const { Contents = [] } = await s3.listObjectsV2({ Bucket, Prefix: `${pathname.slice(1)}/part-` });
  const readObject = async ({ Key }) =>
    parseLines(await (await s3.getObject({ Bucket, Key })).Body.transformToString());
  return (await Promise.all(Contents.map(readObject)).finally(() => s3.destroy())).flat();
}

export const JOBS = {
  shuffle(basePath) {
    const output = `${basePath}/output`;
    const expected = createRange(KEY_COUNT).map((key) => ({ key, count: 0, total: 0 }));
    for (const n of createRange(RECORD_COUNT)) {
      expected[n % KEY_COUNT].count++;
      expected[n % KEY_COUNT].total += n;
    }
    const readOutput = async () => (await readParts(output)).sort((a, b) => a.key - b.key);
    return {
      params: { count: RECORD_COUNT, keys: KEY_COUNT, output },
      checkResults: async () => assertRecordsEqual(await readOutput(), expected),
      checkFailure: async () => {
        const { length } = await readOutput();
        deepStrictEqual(length, 0, `The failed run committed ${length} records to ${output}, expected 0.`);
      },
    };
  },

  sort() {
    const expected = createRange(RECORD_COUNT).sort((a, b) => (a % KEY_COUNT) - (b % KEY_COUNT));
    return {
      params: { count: RECORD_COUNT, keys: KEY_COUNT },
      checkResults: (results) => assertRecordsEqual(results, expected),
    };
  },

  async limited() {
    const [count, limit] = [160, 4];
    const service = await startLimitedService({ responseDelayMs: 100 });
    const expected = createRange(count).map((n) => ({ n, double: 2 * n }));
    return {
      params: { count, limit, url: service.url },
      // The limit may be exceeded in only one case: a process that is frozen beyond its lease.
      onInject: ({ action, durationMs }, { host }) =>
        action === 'pause' && service.excludeHost(host.address, durationMs),
      checkInvariants: () =>
        ok(
          service.getPeakCount() <= limit,
          `${service.getPeakCount()} calls ran concurrently, expected at most ${limit}.`,
        ),
      checkResults: (results) =>
        assertRecordsEqual(
          results.sort((a, b) => a.n - b.n),
          expected,
        ),
      close: service.close,
    };
  },
};
