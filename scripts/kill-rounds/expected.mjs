/** The input and expected output of job.ts. Each row is an array of numbers, of which the first two are its key. */
const EVENT_COUNT = 24_000;
const KEY_COUNT = 61;
const WINDOW_MS = 1000;

export const EVENTS = Array.from({ length: EVENT_COUNT }, (_, id) => ({
  id,
  key: id % KEY_COUNT,
  // New visitors appear throughout the input, mixed with repeat visitors from every earlier checkpoint.
  visitor: id % 2 === 0 ? id : 2 * Math.floor(((id * 7919) % 10_007) * (id / 2 / 10_007)),
  ts: 1_700_000_000_000 + 10 * id - (id % 5) * 15,
}));

const getWindowStart = (ts) => ts - (ts % WINDOW_MS);

export const sortRows = (rows) => rows.sort((a, b) => a[0] - b[0] || a[1] - b[1]);

/** `hasEnd` is false for HTTP ingest, where the last window never closes. */
export const EXPECTED_ROWS = {
  windows(hasEnd) {
    const windows = new Map();
    for (const { id, key, ts } of EVENTS) {
      const windowKey = `${getWindowStart(ts)} ${key}`;
      const [, , count, total] = windows.get(windowKey) ?? [0, 0, 0, 0];
      windows.set(windowKey, [getWindowStart(ts), key, count + 1, total + id]);
    }
    return [...windows.values()].filter(([start]) => hasEnd || start < getWindowStart(EVENTS.at(-1).ts));
  },
  scanBy() {
    const totals = new Array(KEY_COUNT).fill(0);
    return EVENTS.map(({ id, key }) => {
      totals[key] += id;
      return [id, totals[key]];
    });
  },
  distinct: () => [...new Map(EVENTS.toReversed().map(({ visitor, id }) => [visitor, id]))],
};
