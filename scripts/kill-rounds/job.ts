import {
  agg,
  aggregateBy,
  distinct,
  eventTime,
  type Flow,
  fromHttp,
  job,
  map,
  readNdjson,
  scanBy,
  tap,
  tumbling,
  writeNdjson,
} from 'millrace';

interface Event {
  id: number;
  key: number;
  visitor: number;
  ts: number;
}

console.log(`loaded in process ${process.pid}`);

const sleepBuffer = new Int32Array(new SharedArrayBuffer(4));
/** Slows the stream enough to span many checkpoints, without using CPU time. */
const throttleEvents = tap(({ id }: Event) => id % 40 === 0 && Atomics.wait(sleepBuffer, 0, 0, 2));

const PIPELINES: Record<string, (events: Flow<Event>) => Flow<unknown>> = {
  windows: (events) =>
    events.pipe(
      eventTime(({ ts }) => ts, { lateness: '100ms' }),
      aggregateBy(({ key }) => key, { count: agg.count(), total: agg.sum(({ id }) => id) }, { window: tumbling('1s') }),
      map(({ key, start, count, total }) => [start, key, count, total]),
    ),
  scanBy: (events) =>
    events.pipe(
      scanBy(
        ({ key }) => key,
        ({ total }, { id }) => ({ id, total: total + id }),
        { id: 0, total: 0 },
      ),
      map(({ state }) => [state.id, state.total]),
    ),
  distinct: (events) =>
    events.pipe(
      distinct(({ visitor }) => visitor),
      map(({ visitor, id }) => [visitor, id]),
    ),
};

export default job({
  name: 'kill-rounds',
  params: { pipeline: String, source: String, output: String },
  settings: { 'execution.mode': 'streaming' },
  flow: ({ pipeline, source, output }) => {
    const events = source === 'http' ? fromHttp<Event>('events') : readNdjson<Event>('input');
    return PIPELINES[pipeline](events.pipe(throttleEvents)).pipe(writeNdjson(output));
  },
});
