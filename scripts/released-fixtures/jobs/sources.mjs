// Every bounded source, checkpointed inside a split. Each record is a distinct integer.
import { setTimeout as sleep } from 'node:timers/promises';
import * as m from 'millrace';
import { createBlockingSink, isResumed, SETTINGS } from './common.mjs';

const createIntegers = (start, count) => Array.from({ length: count }, (_, index) => start + index);

/** Holds each task inside the batch that has 250 or above, until the first barrier has been requested. */
const barrierRequested = isResumed() ? undefined : sleep(5000);

export default m.job({
  name: 'sources',
  settings: { ...SETTINGS, 'execution.mode': 'streaming', 'checkpoint.interval': '2s' },
  flow() {
    const selectValue = m.map((row) => Number(row.value));
    const sources = {
      range: m.range(0, 20_000),
      array: m.from(createIntegers(0, 20_000)),
      source: m.source({
        splits: () => createIntegers(0, 20).map((index) => ({ start: index * 100 })),
        read: ({ start }) => createIntegers(start, 100),
      }),
      csv: m.readCsv('input/large.csv').pipe(selectValue),
      ndjson: m.readNdjson('input/ndjson').pipe(selectValue),
      zip: m.readLines('input/lines.zip').pipe(m.map((line) => Number.parseInt(line, 10))),
      parquet: m.readParquet('input/parquet').pipe(selectValue),
      largeParquet: m.readParquet('input/large.parquet').pipe(selectValue),
    };
    const totals = Object.entries(sources).map(([name, flow]) =>
      flow.pipe(
        m.mergeMap(
          async (value) => {
            if (value >= 250) await barrierRequested;
            return value;
          },
          { global: 2 },
        ),
        m.aggregate({
          count: m.agg.count(),
          sum: m.agg.sum((value) => value),
          restoredCount: m.agg.sum(() => Number(!isResumed())),
        }),
        m.map((total) => ({ name, ...total })),
      ),
    );
    // The blocked commit makes the first checkpoint the last.
    return [m.range(0, 1).pipe(createBlockingSink('sink')), m.merge(...totals).pipe(m.writeNdjson('output.ndjson'))];
  },
});
