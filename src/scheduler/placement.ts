import { EXTERNAL_SLOT, type Graph, type Placement, type Slot, type TaskId } from '../plan/graph.ts';

/** Adjacent slots are on different workers, so that a stage with few tasks is still spread across the workers. */
export function createSlots(workers: number[], threadCount: number): Slot[] {
  return Array.from({ length: workers.length * threadCount }, (_, index) => ({
    worker: workers[index % workers.length],
    thread: Math.floor(index / workers.length),
  }));
}

/**
 * Assigns a slot to each of `tasks`. Tasks run concurrently and share threads cooperatively, so none waits for a slot
 * and every producer has a running consumer. Both ends of a forward edge share a slot. `slots[0]` is the driver's.
 */
export function assignSlots({ stages, edges }: Graph, tasks: TaskId[], slots: Slot[]): Placement {
  const placement: Placement = stages.map((stage) => new Array(stage.tasks).fill(EXTERNAL_SLOT));
  let nextSlotIndex = 0;
  for (const { stage, task } of tasks.toSorted((a, b) => a.stage - b.stage)) {
    const forwardEdge = edges.find(({ to, route }) => to === stage && route === 'forward');
    const producerSlot = forwardEdge ? placement[forwardEdge.from][task] : EXTERNAL_SLOT;
    if (stages[stage].isOnLead) placement[stage][task] = slots[0];
    else placement[stage][task] = producerSlot === EXTERNAL_SLOT ? slots[nextSlotIndex++ % slots.length] : producerSlot;
  }
  return placement;
}
