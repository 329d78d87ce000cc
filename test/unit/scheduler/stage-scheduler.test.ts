import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import type { Graph } from '../../../src/plan/graph.ts';
import { type StageEvent, StageScheduler } from '../../../src/scheduler/stage-scheduler.ts';

fc.configureGlobal({ seed: 1 });

const TASKS = [0, 1, 2];
const NODE_ID = 9;

const createScheduler = () =>
  new StageScheduler({ stages: [{ id: 0, tasks: TASKS.length }], edges: [] } as unknown as Graph);
const createOperatorState = (task: number, nodeId: number) => ({ nodeId, task, tasks: TASKS.length, frames: [] });

const createFinishedEvent = (task: number): StageEvent => ({
  type: 'finished',
  task: { stage: 0, task },
  commitMessages: [{ nodeId: NODE_ID, task, commitMessage: task }],
  snapshot: { states: [] },
});
const createOfferedEvent = (task: number): StageEvent => ({
  type: 'offered',
  task: { stage: 0, task },
  nodeId: NODE_ID,
  value: task,
  isUrgent: false,
});
const createSnapshotEvent = (task: number, barrier: number): StageEvent => ({
  type: 'snapshot',
  task: { stage: 0, task },
  barrier,
  snapshot: { states: [createOperatorState(task, barrier)] },
});

/** Every task, in any order and up to three times. */
const arrivalOrders = fc
  .subarray([...TASKS, ...TASKS])
  .chain((repeats) => fc.shuffledSubarray([...TASKS, ...repeats], { minLength: TASKS.length + repeats.length }));

/** Returns the only command that the reports produce, which must follow the first report of the last task. */
function expectSingleCommand(scheduler: StageScheduler, order: number[], createEvent: (task: number) => StageEvent) {
  const commandLists = order.map((task) => scheduler.handleEvent(createEvent(task)));
  const lastIndex = Math.max(...TASKS.map((task) => order.indexOf(task)));
  expect(commandLists.map(({ length }) => length)).toEqual(order.map((_, i) => (i === lastIndex ? 1 : 0)));
  return commandLists[lastIndex][0];
}

test('duplicated and reordered finished events commit once, with each commit message once', () =>
  fc.assert(
    fc.property(arrivalOrders, (order) => {
      const commitMessages = [...new Set(order)].map((task) => ({ nodeId: NODE_ID, task, commitMessage: task }));
      expect(expectSingleCommand(createScheduler(), order, createFinishedEvent)).toEqual({
        type: 'commit',
        commitMessages,
      });
    }),
  ));

test('duplicated and reordered offers are shared once', () =>
  fc.assert(
    fc.property(arrivalOrders, (order) => {
      const values = [...new Set(order)];
      expect(expectSingleCommand(createScheduler(), order, createOfferedEvent)).toEqual({
        type: 'share',
        nodeId: NODE_ID,
        values,
      });
    }),
  ));

test('duplicated and reordered snapshots save one checkpoint, and never count for the next', () =>
  fc.assert(
    fc.property(arrivalOrders, (order) => {
      const scheduler = createScheduler();
      for (const id of [1, 2]) {
        expect(scheduler.handleEvent({ type: 'checkpointDue' })).toEqual([{ type: 'barrier', id }]);
        expect(order.flatMap((task) => scheduler.handleEvent(createSnapshotEvent(task, id - 1)))).toEqual([]);
        expect(expectSingleCommand(scheduler, order, (task) => createSnapshotEvent(task, id))).toEqual({
          type: 'saveCheckpoint',
          checkpoint: { id, sources: {}, states: TASKS.map((task) => createOperatorState(task, id)) },
          commitMessages: [],
          isLast: false,
        });
      }
    }),
  ));

test('events from a finished task are ignored', () => {
  const scheduler = createScheduler();
  scheduler.handleEvent({ type: 'checkpointDue' });
  for (const event of [
    createFinishedEvent(0),
    createOfferedEvent(0),
    createSnapshotEvent(0, 1),
    createOfferedEvent(1),
    createSnapshotEvent(1, 1),
  ])
    expect(scheduler.handleEvent(event)).toEqual([]);
  expect(scheduler.handleEvent(createOfferedEvent(2))).toEqual([{ type: 'share', nodeId: NODE_ID, values: [1, 2] }]);
  expect(scheduler.handleEvent(createSnapshotEvent(2, 1))).toMatchObject([
    { checkpoint: { states: [createOperatorState(1, 1), createOperatorState(2, 1)] } },
  ]);
});
