/** One key's open sessions in time order, stored as an aggregator's object state. Overlapping sessions are merged. */
import {
  type Aggregator,
  type AggregatorKernels,
  compileKernels,
  type ObjectStateReducer,
  type ObjectStates,
} from '../aggregate/aggregator.ts';
import { encodeKeyAsText } from '../calls/call.ts';
import { WINDOW_BOUNDS } from './windows.ts';

export interface Session {
  start: number;
  end: number;
  cells: number[];
  boxes: ObjectStates;
  /** The records, as long as all are too old to open a session. If still set on close, they are rejected as late. */
  stragglers: [time: number, record: unknown][] | undefined;
}

export interface SessionEvent {
  time: number;
  record: unknown;
  isTooOld: boolean;
}

/** Each session has its own accumulators and object states, so its group id is always 0. */
const SINGLE_GROUP_IDS = new Int32Array(1);

/** Stores distinct values in a per-session `Set`, because sessions can be merged. */
function createSetDistinctAggregator({ selectValue }: Aggregator): Aggregator {
  const objectReducer: ObjectStateReducer<Set<unknown>> = {
    add: (distinctValues = new Set(), value: unknown) =>
      distinctValues.add(typeof value === 'number' ? value : encodeKeyAsText(value, 'agg.countDistinct')),
    merge(distinctValues, next) {
      for (const value of next) distinctValues.add(value);
      return distinctValues;
    },
  };
  return {
    selectValue,
    accumulators: [],
    objectReducer,
    getResult: (_accumulators, _offset, distinctValues: Set<unknown> | undefined) => distinctValues?.size ?? 0,
  };
}

/** The generated code only indexes the accumulators, and a plain array is much cheaper to allocate than a typed one. */
const getAccumulators = ({ cells: accumulators }: Session) => accumulators as unknown as Float64Array;

export class SessionLists {
  private readonly kernels: AggregatorKernels;

  constructor(
    aggregators: Record<string, Aggregator>,
    private readonly gapMs: number,
  ) {
    const sessionAggregators = Object.entries(aggregators).map(([name, aggregator]) => [
      name,
      aggregator.isDistinct ? createSetDistinctAggregator(aggregator) : aggregator,
    ]);
    this.kernels = compileKernels(Object.fromEntries(sessionAggregators), ['key', ...WINDOW_BOUNDS], false);
  }

  add(sessions: Session[], { time, record, isTooOld }: SessionEvent): Session[] {
    const index = this.mergeOverlapping(sessions, time, time + this.gapMs) ?? this.insertSession(sessions, time);
    const session = sessions[index];
    this.kernels.add([record], SINGLE_GROUP_IDS, getAccumulators(session), session.boxes);
    if (isTooOld) session.stragglers?.push([time, record]);
    else session.stragglers = undefined;
    return sessions;
  }

  merge(sessions: Session[], next: Session[]): Session[] {
    for (const session of next) {
      const index = this.mergeOverlapping(sessions, session.start, session.end);
      if (index === undefined) sessions.splice(findFirstEndingAfter(sessions, session.start), 0, session);
      else this.mergeSession(sessions[index], session);
    }
    return sessions;
  }

  buildResult(key: unknown, session: Session): unknown {
    return this.kernels.buildResult(key, 0, getAccumulators(session), session.boxes, session.start, session.end);
  }

  /** Merges `[start, end)` with the sessions that it overlaps. Returns the merged session's index, or `undefined`. */
  private mergeOverlapping(sessions: Session[], start: number, end: number): number | undefined {
    const index = findFirstEndingAfter(sessions, start);
    const first = sessions[index];
    if (!first || first.start >= end) return undefined;
    first.start = Math.min(first.start, start);
    first.end = Math.max(first.end, end);
    while (index + 1 < sessions.length && sessions[index + 1].start < end)
      this.mergeSession(first, sessions.splice(index + 1, 1)[0]);
    return index;
  }

  private insertSession(sessions: Session[], start: number): number {
    const objectStates = this.kernels.aggregators.map(() => []);
    const session = { start, end: start + this.gapMs, cells: [], boxes: objectStates, stragglers: [] };
    this.kernels.initializeRows(getAccumulators(session), 0, 1);
    const index = findFirstEndingAfter(sessions, start);
    sessions.splice(index, 0, session);
    return index;
  }

  private mergeSession(session: Session, next: Session): void {
    session.end = Math.max(session.end, next.end);
    session.stragglers = next.stragglers && session.stragglers?.concat(next.stragglers);
    this.kernels.merge(getAccumulators(next), 1, SINGLE_GROUP_IDS, getAccumulators(session));
    for (const [index, { objectReducer }] of this.kernels.aggregators.entries()) {
      const [state] = session.boxes[index];
      const [nextState] = next.boxes[index];
      if (nextState !== undefined)
        session.boxes[index][0] = state === undefined ? nextState : objectReducer?.merge(state, nextState);
    }
  }
}

export function findFirstEndingAfter(sessions: readonly Session[], time: number): number {
  let low = 0;
  for (let high = sessions.length; low < high;) {
    const middle = (low + high) >>> 1;
    if (sessions[middle].end > time) high = middle;
    else low = middle + 1;
  }
  return low;
}
