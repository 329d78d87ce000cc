/**
 * Session windows: a hash aggregation whose per-key state is a list of sessions, which reuses combining, spilling and
 * restoring. `closeWindows` scans all keys and retains those that still have an open session.
 */
import type { OperatorContext } from '../../plan/operator.ts';
import type { Aggregator, ObjectStateReducer } from '../aggregate/aggregator.ts';
import {
  type CompiledAggregation,
  compileAggregation,
  HashAggregationState,
  type PartialAggregateBatch,
  selectOwnedGroups,
} from '../aggregate/hash-aggregation-state.ts';
import { findFirstEndingAfter, type Session, type SessionEvent, SessionLists } from './session-list.ts';
import { type OpenWindows, rejectLateRecord, type SessionWindow, type WindowAggregation } from './windows.ts';

type KeySessions = { key: unknown; sessions: Session[] };
type SessionInput = KeySessions | ({ key: unknown } & SessionEvent);

/** The maximum number of keys for which a sweep is fast enough to run at every watermark. */
const MAX_FAST_SWEEP_KEYS = 1024;

export class SessionWindows implements OpenWindows {
  closedTime = -Infinity;
  private readonly lists: SessionLists;
  private readonly compiled: CompiledAggregation;
  private state: HashAggregationState;
  /** A lower bound on the `end` of all sessions. */
  private earliestEnd = Infinity;
  private retainedKeyCount = 0;

  constructor(
    private readonly aggregation: WindowAggregation<SessionWindow>,
    private readonly context: OperatorContext,
  ) {
    const lists = new SessionLists(aggregation.aggregators, aggregation.window.gapMs);
    const objectReducer: ObjectStateReducer<Session[]> = {
      add: (sessions, entry: SessionInput) => ('sessions' in entry ? entry.sessions : lists.add(sessions ?? [], entry)),
      merge: (sessions, next) => lists.merge(sessions, next),
    };
    const sessions: Aggregator = {
      accumulators: [],
      objectReducer,
      getResult: (_accumulators, _offset, state) => state,
    };
    this.lists = lists;
    this.compiled = compileAggregation(
      { ...aggregation, key: ({ key }: SessionInput) => key, aggregators: { sessions } },
      context,
    );
    this.state = new HashAggregationState(this.compiled);
  }

  get retainedBytes(): number {
    return this.state.retainedBytes;
  }

  get isSlowToClose(): boolean {
    return this.retainedKeyCount > MAX_FAST_SWEEP_KEYS;
  }

  isDue(time: number): boolean {
    return this.earliestEnd <= time;
  }

  /** Stops after a possibly late record: only the task that owns its key knows whether an open session includes it. */
  add(records: readonly unknown[], from: number): number {
    const { key, timing, window } = this.aggregation;
    const entries: SessionInput[] = [];
    let index = from;
    for (let isTooOld = false; index < records.length && !isTooOld; index++) {
      const time = timing.getTime(records[index] as never);
      const record = timing.unwrapRecord ? timing.unwrapRecord(records[index] as never) : records[index];
      if (Number.isNaN(time)) {
        rejectLateRecord(this.context, record, time);
        continue;
      }
      isTooOld = time + window.gapMs <= this.closedTime;
      this.earliestEnd = Math.min(this.earliestEnd, time + window.gapMs);
      entries.push({ key: key(record as never), time, record, isTooOld });
    }
    if (entries.length > 0) this.state.add(entries);
    return index;
  }

  merge(partials: PartialAggregateBatch): void {
    for (const [first] of partials.boxes[0] as Session[][]) this.earliestEnd = Math.min(this.earliestEnd, first.end);
    this.state.merge(partials);
  }

  spillIfOverBudget(): void {
    this.state.spillIfOverBudget();
  }

  /** Drains all state regardless of time, because any record may extend a session that its owner is about to close. */
  drainPartials(_time: number, partitionCount: number): Iterable<[number, PartialAggregateBatch]> {
    return this.detachState().partitionByOwner(partitionCount);
  }

  *closeWindows(time: number): Generator<unknown[]> {
    this.closedTime = time;
    if (!this.isDue(time)) return;
    for (const rows of this.detachState().finish()) yield this.sweepSessions(rows as KeySessions[], time);
  }

  snapshot(): Iterable<PartialAggregateBatch> {
    return this.state.readPartials();
  }

  restore(partials: PartialAggregateBatch): void {
    for (const ownedPartials of selectOwnedGroups(partials, this.compiled)) this.merge(ownedPartials);
  }

  private detachState(): HashAggregationState {
    const { state } = this;
    this.state = new HashAggregationState(this.compiled);
    this.earliestEnd = Infinity;
    this.retainedKeyCount = 0;
    return state;
  }

  private sweepSessions(rows: KeySessions[], time: number): unknown[] {
    const results: unknown[] = [];
    const retained: KeySessions[] = [];
    for (const row of rows) {
      const { key, sessions } = row;
      for (const session of sessions.splice(0, findFirstEndingAfter(sessions, time))) {
        if (!session.stragglers) results.push(this.lists.buildResult(key, session));
        else for (const [lateTime, record] of session.stragglers) rejectLateRecord(this.context, record, lateTime);
      }
      if (sessions.length === 0) continue;
      this.earliestEnd = Math.min(this.earliestEnd, sessions[0].end);
      retained.push(row);
    }
    this.retainedKeyCount += retained.length;
    if (retained.length > 0) this.state.add(retained);
    this.spillIfOverBudget();
    return results;
  }
}
