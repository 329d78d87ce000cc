import { agg, aggregateBy, job, perPartition, writeNdjson } from 'millrace';
import { concatMap, map, timer } from 'rxjs';
import { createSlowSource } from './slow.ts';

export default job({
  name: 'shuffle',
  params: { count: Number, keys: Number, output: String },
  flow: ({ count, keys, output }) =>
    createSlowSource(count).pipe(
      aggregateBy((n) => n % keys, { count: agg.count(), total: agg.sum((n) => n) }),
      perPartition(concatMap((group) => timer(4).pipe(map(() => group)))),
      writeNdjson(output),
    ),
});
