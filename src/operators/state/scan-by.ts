/** A running reduction per key. The stored state is a copy of the emitted state, so each can be mutated safely. */
import { MillraceError } from '../../base/errors/errors.ts';
import { estimateBytes } from '../../base/memory.ts';
import { MB } from '../../base/settings/units.ts';
import { findUnportable } from '../../page/portable.ts';
import type { OperatorNode, PlanNode } from '../../plan/node.ts';
import type { OperatorContext } from '../../plan/operator.ts';
import { createKeyExtractor, type KeyExtractor, type KeyFunction } from '../key-extractor.ts';
import type { EnvelopeAccessor } from '../window/event-time.ts';
import { createKeyedNode } from './keyed-node.ts';
import { KeyedOperator } from './keyed-state.ts';

const OPERATOR_NAME = 'scanBy';
const MAX_OUTPUT_BYTES = 2 * MB;
/** Deeper values may contain cycles and use `structuredClone`, which is 20 times slower for a small object. */
const MAX_FAST_COPY_DEPTH = 4;
/** A string of at least this length may be a V8 sliced string that retains an entire page of text. */
const MIN_SLICE_LENGTH = 13;

function cloneState(value: unknown, depth = 0): unknown {
  if (typeof value === 'string') return value.length < MIN_SLICE_LENGTH ? value : ` ${value}`.slice(1);
  if (value === null || (typeof value !== 'object' && typeof value !== 'function' && typeof value !== 'symbol'))
    return value;
  const prototype = depth < MAX_FAST_COPY_DEPTH && Object.getPrototypeOf(value);
  if (prototype === Array.prototype) return (value as unknown[]).map((item) => cloneState(item, depth + 1));
  if (prototype === Object.prototype || prototype === null) {
    const copy = prototype ? { ...(value as object) } : Object.assign(Object.create(null), value);
    for (const field in copy) copy[field] = cloneState(copy[field], depth + 1);
    return copy;
  }
  if (Buffer.isBuffer(value)) return Buffer.from(value);
  const violation = findUnportable(value);
  if (!violation) return structuredClone(value);
  throw new MillraceError(
    'BAD_VALUE',
    `The state of ${OPERATOR_NAME} contains a value that cannot be serialized: ${violation.description}.`,
    {
      hint: 'Use only plain data in the state: objects, arrays, strings, numbers, Date, Map, Set or typed arrays. The reducer is not awaited.',
    },
  );
}

/** Checkpointed state is compatible with a new job version whose `seed` has the same type and field names. */
function getSeedSignature(seed: unknown): string {
  const kind = Object.prototype.toString.call(seed).slice('[object '.length, -1).toLowerCase();
  return kind === 'object'
    ? `{ ${Object.keys(seed as object)
        .sort()
        .join(', ')} }`
    : kind;
}

export interface ScanOptions {
  key: KeyFunction;
  reduce(state: never, record: never): unknown;
  seed: unknown;
  ttlMs: number | undefined;
  timing?: EnvelopeAccessor;
}

class ScanByOperator extends KeyedOperator {
  private readonly extractKeys: KeyExtractor;

  constructor(
    private readonly options: ScanOptions,
    context: OperatorContext,
  ) {
    super(context, options.ttlMs);
    this.extractKeys = createKeyExtractor(OPERATOR_NAME, options.key, context.isPlain);
  }

  push(records: unknown[]): void {
    this.emit(this.scanRecords(records));
  }

  private *scanRecords(records: unknown[]): Generator<unknown[]> {
    const { reduce, seed, timing } = this.options;
    const keys = this.extractKeys(records);
    this.state.beginBatch(keys);
    for (let i = 0; i < records.length;) {
      const results: unknown[] = [];
      for (let bytes = 0; i < records.length && bytes < MAX_OUTPUT_BYTES; i++) {
        const previousState = this.state.has(i) ? this.state.get(i) : cloneState(seed);
        const time = timing ? timing.getTime(records[i] as never) : 0;
        const state = reduce(previousState as never, records[i] as never);
        this.state.set(i, cloneState(state));
        const result = { key: keys.getKey(i), state };
        results.push(timing ? timing.wrapRecord(time, result) : result);
        bytes += estimateBytes(state);
      }
      yield results;
    }
  }
}

export function createScanByNode(input: PlanNode, options: ScanOptions): OperatorNode {
  const seed = cloneState(options.seed);
  return createKeyedNode(input, {
    name: OPERATOR_NAME,
    key: options.key,
    signature: getSeedSignature(seed),
    createOperator: (context) => new ScanByOperator({ ...options, seed }, context),
  });
}
