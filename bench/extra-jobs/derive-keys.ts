import { pbkdf2Sync } from 'node:crypto';
import { agg, aggregate, aggregateBy, job, map, source } from 'millrace';

/** Runs many short CPU-bound tasks and shuffles their output. */
export default job({
  name: 'derive-keys',
  params: { splits: Number, perSplit: Number, iterations: Number },
  flow: ({ splits, perSplit, iterations }) =>
    source({
      splits: () => Array.from({ length: splits }, (_, split) => split),
      read: (split: number) => Array.from({ length: perSplit }, (_, i) => split * perSplit + i),
    }).pipe(
      map((n) => ({ n, key: pbkdf2Sync(String(n), 'salt', iterations, 2, 'sha256').readUInt16BE() })),
      aggregateBy(({ key }) => key, { count: agg.count(), total: agg.sum(({ n }) => n) }),
      aggregate({ count: agg.sum(({ count }) => count), total: agg.sum(({ total }) => total) }),
    ),
});
