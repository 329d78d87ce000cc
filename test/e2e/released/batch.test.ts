/** Resumes the batch runs that failed under a release. restore.ts describes how a fixture is relocated. */
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { parseNdjson, readText } from '../../support/files.ts';
import { toMultiset } from '../../support/records.ts';
import {
  aggregateEvents,
  aggregateWindows,
  type FixtureEvent,
  groupEvents,
  KEY_ENCODERS,
  untagTypes,
} from './model.ts';
import { restoreFixture } from './restore.ts';

const createTasks = (group: number) =>
  Object.entries(KEY_ENCODERS).map(([type, encodeKey]) => ({ name: `${type} ${group}`, key: encodeKey(group) }));

test('a journal resumes without repeating a finished subtask or a unique key', async () => {
  const { readRecords, resumeRun } = restoreFixture('journal');
  const { summary } = await resumeRun(['-p', 'label=first', '-p', 'since=2020-01-01']);

  expect(toMultiset(readRecords('output.ndjson').map(untagTypes))).toEqual(
    toMultiset([
      ...['parent', 'fatal', 'late'].map((name) => ({ name })),
      ...[0, 1, 2].flatMap(createTasks),
      { name: 'long', key: 'k'.repeat(300) },
      { name: 'one', key: 3n },
      { name: 'three', key: 5n },
    ]),
  );
  const calls = readRecords('calls.ndjson');
  const newNames = ['fatal', 'late', ...createTasks(2).map(({ name }) => name)];
  expect(toMultiset(calls.filter(({ isResumed }) => isResumed).map(({ name }) => name))).toEqual(
    toMultiset(newNames.flatMap((name) => [name, `second ${name}`])),
  );
  const [failedCall, resumedCall] = calls.filter(({ name }) => name === 'fatal');
  expect(resumedCall).toEqual({ ...failedCall, isResumed: true });
  expect(parseNdjson(readText(summary.rejectsFile))).toEqual([
    {
      stage: expect.any(Number),
      operator: 'subtasks',
      label: 'line bad',
      record: 'bad',
      attempts: 2,
      error: 'The line is bad.',
    },
  ]);
});

test('a spool resumes without reading its sources again', async () => {
  const { directory, readRecords, resumeRun } = restoreFixture('spool');
  const { stdout, summary } = await resumeRun();

  expect(existsSync(join(directory, 'calls.ndjson')), 'a source was read again').toBe(false);
  const input = (readText(directory, 'events/1.ndjson') + readText(directory, 'events/2.ndjson')).replace(
    'not JSON\n',
    '',
  );
  const events = parseNdjson<FixtureEvent & { padding: string }>(input).map(({ padding, ...event }) => event);
  const groups = groupEvents(events);
  function computeAggregates(groupedEvents: FixtureEvent[]) {
    const { count, bigintSum, countDistinct, top, median } = aggregateEvents(groupedEvents);
    return { count, bigintSum, countDistinct, top, median };
  }
  const pairs = events
    .filter(({ group }) => group < 4)
    .map((event) => [event, { group: event.group, label: `label ${event.group}` }]);
  const expected = {
    aggregateBy: groups.map(([group, groupedEvents]) => ({
      key: Object.values(KEY_ENCODERS).map((encodeKey) => encodeKey(group)),
      ...computeAggregates(groupedEvents),
    })),
    tumbling: aggregateWindows(events, 'tumbling', Number, computeAggregates),
    session: aggregateWindows(events, 'session', Number, computeAggregates),
    distinct: groups.map(([, groupedEvents]) => groupedEvents[0]),
    envelopes: groups.map(([group, [{ id }]]) => ({ id, group })),
    partitioned: pairs,
    broadcast: pairs,
  };
  for (const [name, results] of Object.entries(expected))
    expect(toMultiset(readRecords(`${name}.ndjson`).map(untagTypes)), name).toEqual(toMultiset(results));
  expect(readRecords('sortBy.ndjson')).toEqual(events.toSorted((a, b) => a.amount - b.amount));
  expect(parseNdjson(stdout)).toEqual(events.map(({ id }) => id));
  expect(parseNdjson(readText(summary.rejectsFile))).toMatchObject([
    { operator: 'readNdjson', line: 61, text: 'not JSON' },
  ]);
});
