import { join } from 'node:path';
import { readNdjson, writeNdjson } from 'millrace';
import { collect } from 'millrace/testing';
import { expect, test } from 'vitest';
// @ts-expect-error The benchmark is plain JavaScript.
import { openOracle } from '../../../../bench/nexmark/oracle.mjs';
import { type Bid, QUERIES } from '../../../../bench/nexmark/queries.ts';
import { createTempDirectory } from '../../../support/files.ts';

test.each(Object.keys(QUERIES))("Nexmark's %s equals SQL", async (query) => {
  const directory = createTempDirectory();
  const [bidsPath, outputDirectory] = [join(directory, 'bids.ndjson'), join(directory, 'out')];
  const auctions = await openOracle(bidsPath, 20_000, 100);
  const settings = { 'execution.mode': 'streaming', 'checkpoint.interval': '20ms', 'state.dir': directory };
  await collect(QUERIES[query](readNdjson<Bid>(bidsPath)).pipe(writeNdjson(outputDirectory)), {
    settings,
    splitSize: 200_000,
  });
  expect(await auctions.checkOutput(query, outputDirectory)).toBeGreaterThan(10);
  auctions.close();
});
