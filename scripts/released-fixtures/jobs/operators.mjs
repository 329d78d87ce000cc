// Every operator that has a snapshot, and every aggregator, on a followed file.
import * as m from 'millrace';
import { isResumed, KEY_ENCODERS, logCall, SETTINGS, tagTypes } from './common.mjs';

const { agg } = m;

const createAggregators = () => ({
  count: agg.count(),
  sum: agg.sum((event) => event.amount),
  bigintSum: agg.sum((event) => 2n ** 64n + BigInt(event.amount)),
  mean: agg.mean((event) => event.amount),
  bigintMean: agg.mean((event) => BigInt(event.amount)),
  min: agg.min((event) => event.amount),
  max: agg.max((event) => event.amount),
  minText: agg.min((event) => `text-${event.amount}`),
  maxDate: agg.max((event) => new Date(event.time)),
  countDistinct: agg.countDistinct((event) => `value-${event.id % 7}`),
  approxDistinct: agg.approxDistinct((event) => event.id % 5),
  top: agg.top(2, (event) => event.amount),
  median: agg.quantile(0.5, (event) => event.amount),
  custom: agg.custom({
    seed: () => [],
    add: (ids, event) => [...ids, event.id],
    merge: (ids, laterIds) => [...ids, ...laterIds],
  }),
});

function createBranches(events) {
  const timed = events.pipe(m.eventTime((event) => event.time, { lateness: '10s' }));
  const getGroup = (event) => event.group;
  const windows = { tumbling: m.tumbling('1m'), sliding: m.sliding('2m', '1m'), session: m.session('30s') };
  const values = events.pipe(
    m.flatMap(({ id }) => Array.from({ length: 100 }, (_, index) => (id * 100 + index) % 7000)),
  );
  const branches = {
    aggregate: events.pipe(m.aggregate(createAggregators())),
    // It ends before the checkpoint, so its snapshot is only a marker.
    ended: m.range(0, 10).pipe(m.aggregate({ count: agg.count() })),
    // Without an aggregator that depends on order, sliding windows share their panes.
    panes: timed.pipe(m.aggregateBy(getGroup, { count: agg.count() }, { window: windows.sliding })),
    // Above 64KB, state is in a file of its own. Above 1,024 values, approxDistinct has registers.
    large: values.pipe(
      m.distinct((value) => value),
      m.aggregate({ count: agg.count() }),
    ),
    registers: values.pipe(m.aggregate({ estimate: agg.approxDistinct((value) => value) })),
    join: events.pipe(
      m.join(m.readNdjson('table.ndjson', { onError: 'reject' }), { on: [getGroup, getGroup] }),
      m.mergeMap(async ([event, row]) => ({ id: event.id, label: row.label })),
      m.batch(7),
      m.flatMap((rows) => rows.values()),
    ),
    // Over 8MB of rejects, which roll into a part.
    rejects: events.pipe(
      m.filter(({ id }) => id < 9),
      m.mergeMap(() => Promise.reject(new Error('x'.repeat(2 ** 20))), { onFailure: 'reject' }),
    ),
  };
  for (const [type, encodeKey] of Object.entries(KEY_ENCODERS)) {
    const getKey = (event) => encodeKey(event.group);
    const addEvent = ({ count, sum }, event) => ({ count: count + 1, sum: sum + BigInt(event.amount) });
    branches[`aggregateBy ${type}`] = events.pipe(m.aggregateBy(getKey, createAggregators()));
    branches[`scanBy ${type}`] = events.pipe(m.scanBy(getKey, addEvent, { count: 0, sum: 0n }));
    branches[`distinct ${type}`] = events.pipe(m.distinct(getKey, type === 'string' ? { ttl: '36500d' } : {}));
    for (const [name, window] of Object.entries(windows))
      branches[`${name} ${type}`] = timed.pipe(m.aggregateBy(getKey, createAggregators(), { window }));
  }
  return branches;
}

export default m.job({
  name: 'operators',
  settings: { ...SETTINGS, 'checkpoint.interval': '200ms' },
  flow() {
    const events = m.readNdjson('events.ndjson', { follow: true }).pipe(
      m.take(120),
      m.tap(({ id }) => isResumed() && logCall({ id })),
    );
    const outputs = Object.entries(createBranches(events)).map(([branch, flow]) =>
      flow.pipe(m.map((result) => ({ branch, result: tagTypes(result) }))),
    );
    return m.merge(...outputs).pipe(m.writeNdjson('output.ndjson'));
  },
});
