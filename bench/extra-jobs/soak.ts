import {
  agg,
  aggregateBy,
  distinct,
  eventTime,
  filter,
  fromHttp,
  job,
  map,
  merge,
  scanBy,
  tumbling,
  writeNdjson,
} from 'millrace';

console.log(`loaded in process ${process.pid}`);

/** New keys arrive continuously, so all state must expire. Each branch emits one row per pair of events. */
export default job({
  name: 'soak',
  flow: () => {
    const events = fromHttp<{ group: number; ts: number }>('events');
    const getGroup = ({ group }: { group: number }) => group;
    return merge(
      events.pipe(
        eventTime(({ ts }) => ts, { lateness: '1s' }),
        aggregateBy(getGroup, { count: agg.count() }, { window: tumbling('1s') }),
        map(({ key, count }) => ({ branch: 'window', group: key, count })),
      ),
      events.pipe(
        scanBy(getGroup, (count) => count + 1, 0, { ttl: '10s' }),
        filter(({ state }) => state >= 2),
        map(({ key, state }) => ({ branch: 'scanBy', group: key, count: state })),
      ),
      events.pipe(
        distinct(getGroup, { ttl: '10s' }),
        map(({ group }) => ({ branch: 'distinct', group, count: 2 })),
      ),
    ).pipe(writeNdjson('out'));
  },
});
