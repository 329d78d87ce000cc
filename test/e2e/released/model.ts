/** The expected results of the fixtures' jobs, in plain JavaScript. The field names are stored in the fixtures. */
export interface FixtureEvent {
  id: number;
  time: number;
  group: number;
  amount: number;
  isLate?: true;
}

export const KEY_ENCODERS: Record<string, (group: number) => unknown> = {
  number: (group) => group * 1.5,
  bigint: (group) => 2n ** 70n + BigInt(group),
  string: (group) => `größe-${group}-€`,
  date: (group) => new Date(Date.UTC(2020, 0, 1 + group)),
  array: (group) => [group, `part-${group}`, BigInt(group)],
};

/** Restores the bigints and dates that a job has tagged for JSON. */
export const untagTypes = (tagged: unknown) =>
  JSON.parse(JSON.stringify(tagged), (_, value) =>
    value?.bigint !== undefined ? BigInt(value.bigint) : value?.date !== undefined ? new Date(value.date) : value,
  );

export const createIntegers = (start: number, end: number): number[] =>
  Array.from({ length: end - start }, (_, index) => start + index);

export const sumNumbers = (values: number[]): number => values.reduce((sum, value) => sum + value, 0);

export const groupEvents = (events: FixtureEvent[]) => [...Map.groupBy(events, ({ group }) => group)];

export function aggregateEvents(events: FixtureEvent[]) {
  const amounts = events.map(({ amount }) => amount).sort((a, b) => a - b);
  const count = events.length;
  const sum = sumNumbers(amounts);
  return {
    count,
    sum,
    bigintSum: 2n ** 64n * BigInt(count) + BigInt(sum),
    mean: sum / count,
    bigintMean: sum / count,
    min: amounts[0],
    max: amounts[count - 1],
    minText: amounts.map((amount) => `text-${amount}`).sort()[0],
    maxDate: new Date(Math.max(...events.map(({ time }) => time))),
    countDistinct: new Set(events.map(({ id }) => id % 7)).size,
    approxDistinct: new Set(events.map(({ id }) => id % 5)).size,
    top: events.toSorted((a, b) => b.amount - a.amount).slice(0, 2),
    median: amounts[Math.ceil(count / 2) - 1],
    custom: events.map(({ id }) => id),
  };
}

type Window = { start: number; end: number; events: FixtureEvent[] };

function findFixedWindows(events: FixtureEvent[], sizeMs: number, stepMs: number): Window[] {
  const starts = events.flatMap(({ time }) =>
    createIntegers(0, sizeMs / stepMs).map((index) => (Math.floor(time / stepMs) - index) * stepMs),
  );
  return [...new Set(starts)].map((start) => ({
    start,
    end: start + sizeMs,
    events: events.filter(({ time }) => time >= start && time < start + sizeMs),
  }));
}

function findSessions(events: FixtureEvent[], gapMs: number): Window[] {
  const spans: { start: number; end: number }[] = [];
  for (const { time } of events.toSorted((a, b) => a.time - b.time)) {
    const lastSpan = spans.at(-1);
    if (lastSpan && time < lastSpan.end) lastSpan.end = time + gapMs;
    else spans.push({ start: time, end: time + gapMs });
  }
  return spans.map(({ start, end }) => ({
    start,
    end,
    events: events.filter(({ time }) => time >= start && time < end),
  }));
}

export const WINDOW_FINDERS: Record<string, (events: FixtureEvent[]) => Window[]> = {
  tumbling: (events) => findFixedWindows(events, 60_000, 60_000),
  sliding: (events) => findFixedWindows(events, 120_000, 60_000),
  session: (events) => findSessions(events, 30_000),
};

/** Returns one result per group and window, excluding late events. */
export const aggregateWindows = (
  events: FixtureEvent[],
  windowName: string,
  encodeKey: (group: number) => unknown,
  computeAggregates: (groupedEvents: FixtureEvent[]) => object,
) =>
  groupEvents(events.filter(({ isLate }) => !isLate)).flatMap(([group, groupedEvents]) =>
    WINDOW_FINDERS[windowName](groupedEvents).map(({ start, end, events }) => ({
      key: encodeKey(group),
      start,
      end,
      ...computeAggregates(events),
    })),
  );
