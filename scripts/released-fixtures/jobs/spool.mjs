// Every kind of spooled edge. The first run fails in its commit, when all of the spool has been written.
import * as m from 'millrace';
import { isResumed, KEY_ENCODERS, logCall, SETTINGS, tagTypes } from './common.mjs';

const { agg } = m;

export default m.job({
  name: 'spool',
  settings: { ...SETTINGS, 'exchange.spool': 'spool', 'exchange.compression-codec': 'ZSTD' },
  flow() {
    const logReread = m.tap(() => isResumed() && logCall({ name: 'reread' }));
    const read = (path) => m.readNdjson(path, { onError: 'reject' }).pipe(logReread);
    // Two files of this size are two splits, so that each edge has several producers.
    const events = read('events').pipe(m.map(({ padding, ...event }) => event));
    const timed = events.pipe(m.eventTime((event) => event.time, { lateness: '10s' }));
    const getGroup = (event) => event.group;
    const getKey = (event) => Object.values(KEY_ENCODERS).map((encodeKey) => encodeKey(event.group));
    const aggregators = {
      count: agg.count(),
      bigintSum: agg.sum((event) => 2n ** 64n + BigInt(event.amount)),
      countDistinct: agg.countDistinct((event) => `value-${event.id % 7}`),
      top: agg.top(2, (event) => event.amount),
      median: agg.quantile(0.5, (event) => event.amount),
    };
    const joinTable = (strategy) => m.join(read('table.ndjson'), { on: [getGroup, getGroup], strategy });
    const branches = {
      aggregateBy: events.pipe(m.aggregateBy(getKey, aggregators)),
      tumbling: timed.pipe(m.aggregateBy(getGroup, aggregators, { window: m.tumbling('1m') })),
      session: timed.pipe(m.aggregateBy(getGroup, aggregators, { window: m.session('30s') })),
      distinct: events.pipe(m.distinct(getKey)),
      // After map, each record crosses the edge in an envelope with its event time.
      envelopes: timed.pipe(
        m.map(({ id, group }) => ({ id, group })),
        m.distinct(getGroup),
      ),
      partitioned: events.pipe(joinTable('partitioned')),
      broadcast: events.pipe(m.repartition(2), joinTable('broadcast')),
      sortBy: events.pipe(m.sortBy((event) => event.amount)),
    };
    const failingSink = m.sink({
      open() {},
      write() {},
      prepare: () => true,
      commit() {
        if (!isResumed()) throw new Error('The first run fails here.');
      },
    });
    return [
      m.range(0, 1).pipe(failingSink),
      ...Object.entries(branches).map(([name, flow]) => flow.pipe(m.map(tagTypes), m.writeNdjson(`${name}.ndjson`))),
      events.pipe(m.map(({ id }) => id)),
    ];
  },
});
