/**
 * Propagates event time from `eventTime` to a window. A timed Flow has a second, hidden plan node (`TimedNode`), to
 * which time-preserving operators attach. After a transformation, that node's records are wrapped in envelopes, and
 * the Flow's public node is a step that unwraps them. A Flow with two consumers therefore still runs once.
 */
import type { Observable, OperatorFunction } from 'rxjs';
import { createStepsNode, isIterable, type Step } from '../src/operators/steps/steps.ts';
import type { TimeAccessor } from '../src/operators/window/event-time.ts';
import type { PlanNode } from '../src/plan/node.ts';
import { Flow } from './flow.ts';

export interface TimedNode extends TimeAccessor {
  node: PlanNode;
}

interface Envelope {
  time: number;
  record: unknown;
}

type RecordCallback<R = unknown> = (record: never) => R;

/** A registered symbol, like `NODE`, so that it is shared between copies of the package. */
const TIMED = Symbol.for('millrace.timed');

export const wrapRecord = (time: number, record: unknown): Envelope => ({ time, record });
const ENVELOPE_TIMING = { getTime: ({ time }: Envelope) => time, unwrapRecord: ({ record }: Envelope) => record };

/** Returns the `TimedNode` for a `node` that emits envelopes. */
export const toTimedNode = (node: PlanNode): TimedNode => ({ node, ...ENVELOPE_TIMING });

/** Creates a map step that `explain` omits. */
const createHiddenMapNode = (node: PlanNode, apply: RecordCallback): PlanNode =>
  createStepsNode(node, [{ kind: 'map', apply, isHidden: true }]);

export const getTimedNode = (source: Observable<unknown>): TimedNode | undefined =>
  (source as { [TIMED]?: TimedNode })[TIMED];

export function createTimedFlow<T>(timedNode: TimedNode): Flow<T> {
  const { node, unwrapRecord } = timedNode;
  return Object.assign(new Flow<T>(unwrapRecord ? createHiddenMapNode(node, unwrapRecord) : node), {
    [TIMED]: timedNode,
  });
}

/** Adapts the user's `callback` to a `TimedNode`'s records, unwrapping envelopes if necessary. */
export const adaptRecordCallback = <R>(
  { unwrapRecord }: TimeAccessor,
  callback: RecordCallback<R>,
): RecordCallback<R> => (unwrapRecord ? (envelope) => callback(unwrapRecord(envelope) as never) : callback);

/** Returns a node that emits envelopes, adding a wrapping step if necessary. */
export const toEnvelopeNode = ({ node, getTime, unwrapRecord }: TimedNode): PlanNode =>
  unwrapRecord ? node : createHiddenMapNode(node, (record) => wrapRecord(getTime(record), record));

/** Returns an operator that applies `createTimedNode` to a timed Flow and `operator` to any other source. */
export function preserveEventTime<T, R>(
  operator: OperatorFunction<T, R>,
  createTimedNode: (input: TimedNode) => TimedNode,
): OperatorFunction<T, R> {
  return (source) => {
    const timedNode = getTimedNode(source);
    return timedNode ? createTimedFlow(createTimedNode(timedNode)) : operator(source);
  };
}

/** Adapts a `TimedNode` that emits `[left, right]` pairs. The event time is read from `left`. */
export function createTimedPairsNode({ node, getTime, unwrapRecord }: TimedNode): TimedNode {
  if (!unwrapRecord) return { node, getTime: ([left]: never[]) => getTime(left) };
  return toTimedNode(
    createHiddenMapNode(node, ([left, right]: never[]) => wrapRecord(getTime(left), [unwrapRecord(left), right])),
  );
}

function* iterateEnvelopes(time: number, records: Iterable<unknown>): Generator<Envelope> {
  for (const record of records) yield wrapRecord(time, record);
}

/** Returns a non-iterable `records` unchanged, so that `flatMap` reports the error. */
function createEnvelopes(time: number, records: unknown): unknown {
  if (Array.isArray(records)) return Array.from(records, (record) => wrapRecord(time, record));
  return isIterable(records) ? iterateEnvelopes(time, records) : records;
}

export function createTimedStepNode(input: TimedNode, { kind, apply }: Step): TimedNode {
  const applyToRecord = adaptRecordCallback(input, apply);
  if (kind === 'filter' || kind === 'tap')
    return { ...input, node: createStepsNode(input.node, [{ kind, apply: applyToRecord }]) };
  const wrapResult = kind === 'map' ? wrapRecord : createEnvelopes;
  return toTimedNode(
    createStepsNode(input.node, [
      { kind, apply: (record) => wrapResult(input.getTime(record), applyToRecord(record)) },
    ]),
  );
}
