import * as fc from 'fast-check';
import {
  agg,
  aggregateBy,
  concatMap,
  distinct,
  eventTime,
  filter,
  flatMap,
  from,
  join,
  map,
  merge,
  mergeMap,
  range,
  repartition,
  scanBy,
  take,
  tap,
  tumbling,
} from 'millrace';
import { collect } from 'millrace/testing';
import * as rx from 'rxjs';
import { expect, test } from 'vitest';
import { createTempDirectory } from '../../../support/files.ts';
import { toMultiset } from '../../../support/records.ts';
import {
  AGGREGATORS,
  computeExpectedWindows,
  createWindow,
  type Event,
  summarizeGroup,
  type WindowShape,
} from '../../../support/window-model.ts';

const PROPERTY_OPTIONS = { seed: 8, numRuns: 30, endOnFailure: true };
const JITTER_MS = 30;
const STREAMING_SETTINGS = { 'execution.mode': 'streaming', 'checkpoint.interval': 'none' };

const events = fc
  .array(fc.tuple(fc.nat(3), fc.nat(9), fc.nat(JITTER_MS)), { maxLength: 80, size: 'max' })
  .map((steps) => {
    let clock = -40;
    return steps.map(([key, step, delay], id): Event => {
      clock += step;
      return { id, key, time: clock - delay };
    });
  });
const durations = fc.integer({ min: 1, max: 20 });
const fixedShapes = fc
  .tuple(durations, fc.oneof(fc.constant(0), durations))
  .map(([step, extraSize]) => ({ size: step + extraSize, step }));
const shapes = fc.oneof<fc.Arbitrary<WindowShape>[]>(
  fixedShapes,
  durations.map((gap) => ({ gap })),
);
const layouts = fc.record({
  partitions: fc.integer({ min: 1, max: 4 }),
  splitSize: fc.integer({ min: 1, max: 40 }),
  stateBytes: fc.constantFrom(undefined, 500),
  settings: fc.constantFrom({}, STREAMING_SETTINGS),
});

const assignEventTime = (lateness: number) => eventTime(({ time }: Event) => time, { lateness });
const aggregateWindows = (shape: WindowShape) =>
  aggregateBy(({ key }: Event) => key, AGGREGATORS, { window: createWindow(shape) });
const getExpectedSummaries = (...args: Parameters<typeof computeExpectedWindows>) =>
  toMultiset(computeExpectedWindows(...args).groups.map(summarizeGroup));

test('windows match the reference implementation in any layout', () =>
  fc.assert(
    fc.property(events, shapes, layouts, async (input, shape, layout) => {
      const actual = await collect(from(input).pipe(assignEventTime(JITTER_MS), aggregateWindows(shape)), layout);
      expect(toMultiset(actual)).toEqual(getExpectedSummaries(input, shape));
    }),
    PROPERTY_OPTIONS,
  ));

test('no record is late in a batch run', () =>
  fc.assert(
    fc.property(events, shapes, async (input, shape) => {
      expect(toMultiset(await collect(from(input).pipe(assignEventTime(0), aggregateWindows(shape))))).toEqual(
        getExpectedSummaries(input, shape),
      );
    }),
    { ...PROPERTY_OPTIONS, numRuns: 15 },
  ));

test('lateness is determined per record, regardless of batch boundaries', () =>
  fc.assert(
    fc.property(
      events,
      shapes,
      fc.nat(10),
      layouts,
      fc.boolean(),
      async (input, shape, lateness, layout, isUnbounded) => {
        let rejectCount = 0;
        const source = isUnbounded ? from(rx.from(input).pipe(rx.observeOn(rx.asapScheduler))) : from(input);
        const actual = await collect(source.pipe(assignEventTime(lateness), aggregateWindows(shape)), {
          ...layout,
          splitSize: 1000,
          settings: { ...STREAMING_SETTINGS, 'state.dir': createTempDirectory() },
          onSummary: (summary) => (rejectCount = summary.rejects),
        });
        expect(toMultiset(actual)).toEqual(getExpectedSummaries(input, shape, lateness));
        expect(rejectCount).toBe(computeExpectedWindows(input, shape, lateness).late.length);
      },
    ),
    PROPERTY_OPTIONS,
  ));

test('order-sensitive aggregators receive each window in source order', () =>
  fc.assert(
    fc.property(events, fixedShapes, layouts, async (input, shape, layout) => {
      const collectEvents = agg.custom({
        seed: (): Event[] => [],
        add: (list, event: Event) => [...list, event],
        merge: (list, next) => [...list, ...next],
      });
      const listOperator = aggregateBy(
        ({ key }: Event) => key,
        { events: collectEvents },
        { window: createWindow(shape) },
      );
      expect(toMultiset(await collect(from(input).pipe(assignEventTime(JITTER_MS), listOperator), layout))).toEqual(
        toMultiset(computeExpectedWindows(input, shape).groups),
      );
    }),
    PROPERTY_OPTIONS,
  ));

type UntimedEvent = Omit<Event, 'time'>;
const TIME_PRESERVING_OPERATORS: Record<string, rx.MonoTypeOperatorFunction<UntimedEvent>> = {
  filter: filter(() => true),
  tap: tap(() => {}),
  flatMap: flatMap((event) => new Set([event])),
  mergeMap: mergeMap(async (event) => {
    for (let tick = 0; tick < event.id % 4; tick++) await new Promise(setImmediate);
    return event;
  }),
  concatMap: concatMap(async (event) => event),
  repartition: repartition(),
  take: take(1000),
  distinct: distinct(({ id }) => id),
  scanBy: (flow) =>
    flow.pipe(
      scanBy(
        ({ key }) => key,
        (_, { id }) => id,
        0,
      ),
      map(({ key, state }) => ({ key, id: state })),
    ),
  join: (flow) =>
    flow.pipe(
      join(range(4), { on: [({ key }) => key, (key) => key] }),
      map(([left]) => left),
    ),
  merge: (flow) => merge(flow.pipe(filter(({ id }) => id % 2 === 0)), flow.pipe(filter(({ id }) => id % 2 === 1))),
};

test('event time is preserved through intermediate operators', () =>
  fc.assert(
    fc.property(
      events,
      shapes,
      layouts,
      fc.shuffledSubarray(Object.keys(TIME_PRESERVING_OPERATORS)),
      async (input, shape, layout, names) => {
        const untimed: rx.Observable<UntimedEvent> = from(input).pipe(
          assignEventTime(JITTER_MS),
          map(({ id, key }) => ({ id, key })),
        );
        const transformed = names.reduce(
          (flow, name) => flow.pipe(TIME_PRESERVING_OPERATORS[name]),
          untimed,
        ) as rx.Observable<Event>;
        expect(toMultiset(await collect(transformed.pipe(aggregateWindows(shape)), layout))).toEqual(
          getExpectedSummaries(input, shape),
        );
      },
    ),
    PROPERTY_OPTIONS,
  ));

test("a window's results have the time just before its end", () =>
  fc.assert(
    fc.property(events, shapes, durations, layouts, async (input, shape, size, layout) => {
      const flow = from(input).pipe(
        assignEventTime(JITTER_MS),
        aggregateWindows(shape),
        map(({ count }) => count),
        aggregateBy(() => 0, { total: agg.sum((count) => count) }, { window: tumbling(size) }),
      );
      const firstWindowEvents = computeExpectedWindows(input, shape).groups.map(({ end, events }) => ({
        id: events.length,
        key: 0,
        time: end - 1,
      }));
      const expected = computeExpectedWindows(firstWindowEvents, { size, step: size }).groups.map(summarizeGroup);
      expect(toMultiset(await collect(flow, layout))).toEqual(
        toMultiset(expected.map(({ key, start, end, sum }) => ({ key, start, end, total: sum }))),
      );
    }),
    PROPERTY_OPTIONS,
  ));
