/**
 * The aggregator interface and its code generation. A group's numeric state is stored in accumulators, which are
 * elements of a shared typed array. All other state is stored in a per-group object state.
 */
import { evaluateCode, generateObjectLiteral } from '../../base/codegen.ts';

export interface AccumulatorSpec {
  fold: 'sum' | 'min' | 'max';
  operand: 'value' | 'one';
}

export interface ObjectStateReducer<S = unknown> {
  /** `state` is `undefined` for the group's first value. */
  add(state: S | undefined, value: never, record: never): S;
  /** `next` covers the records that follow those of `state`. */
  merge(state: S, next: S): S;
}

export interface Aggregator<T = never, R = unknown> {
  /** Checkpointed state is restored only into an aggregator with the same `kind`. */
  kind?: string;
  /** Selects the value to aggregate; `null` and `undefined` are skipped. If omitted, the value is the record. */
  selectValue?: (record: T) => unknown;
  accumulators: AccumulatorSpec[];
  objectReducer?: ObjectStateReducer;
  /** Whether the single accumulator counts distinct values, which are stored as keys so that they can spill. */
  isDistinct?: boolean;
  /** Whether `objectReducer` reads the record itself in addition to the result of `selectValue`. */
  readsRecord?: boolean;
  /** Whether the result depends on the order of the records. */
  needsOrder?: boolean;
  getResult(accumulators: Float64Array, offset: number, state: never): R;
}

export type ObjectStates = unknown[][];

/** The generated loops that process rows of accumulators for one set of aggregators. */
export interface AggregatorKernels {
  aggregators: Aggregator[];
  /** The offset of each aggregator's first accumulator within a row. */
  offsets: number[];
  width: number;
  initializeRows(accumulators: Float64Array, from: number, to: number): void;
  add(records: readonly unknown[], ids: Int32Array, accumulators: Float64Array, objectStates: ObjectStates): void;
  merge(source: Float64Array, rowCount: number, ids: Int32Array, accumulators: Float64Array): void;
  buildResult(
    key: unknown,
    id: number,
    accumulators: Float64Array,
    objectStates: ObjectStates,
    start: number,
    end: number,
  ): unknown;
}

const INITIAL_VALUES = { sum: '0', min: 'Infinity', max: '-Infinity' };

function generateFoldCode(fold: AccumulatorSpec['fold'], offset: number, value: string): string {
  const accumulator = `accumulators[offset + ${offset}]`;
  return fold === 'sum' ? `${accumulator} += ${value};` : `${accumulator} = Math.${fold}(${accumulator}, ${value});`;
}

function generateAddCode(
  { selectValue, accumulators, objectReducer, isDistinct }: Aggregator,
  index: number,
  offset: number,
): string {
  if (isDistinct) return '';
  const accumulatorUpdate = accumulators
    .map(({ fold, operand }, i) => generateFoldCode(fold, offset + i, operand === 'one' ? '1' : 'value'))
    .join(' ');
  const objectStateUpdate = objectReducer
    ? `objectStates[${index}][id] = objectReducer${index}.add(objectStates[${index}][id], value, record);`
    : '';
  if (!selectValue) return `{ const value = record; ${accumulatorUpdate} ${objectStateUpdate} }`;
  // An infinite min or max accumulator means "no value yet", so infinite and NaN inputs use the object state.
  const finiteCondition = accumulators.some(({ fold }) => fold !== 'sum') ? '&& value - value === 0' : '';
  const numericCondition = accumulators.length > 0 ? `typeof value === 'number' ${finiteCondition}` : 'false';
  return `{ const value = selectValue${index}(record); if (${numericCondition}) { ${accumulatorUpdate} } else if (value != null) { ${objectStateUpdate} } }`;
}

/** `leadingFields` names the result fields that precede the aggregators' fields. */
export function compileKernels(
  aggregatorsByName: Record<string, Aggregator>,
  leadingFields: string[],
  isShared: boolean,
): AggregatorKernels {
  const aggregators = Object.values(aggregatorsByName);
  const allAccumulators = aggregators.flatMap(({ accumulators }) => accumulators);
  const offsets = aggregators.map((_, i) => aggregators.slice(0, i).flatMap(({ accumulators }) => accumulators).length);
  const scope = aggregators.flatMap(({ selectValue, objectReducer, getResult }, i) => [
    [`selectValue${i}`, selectValue],
    [`objectReducer${i}`, objectReducer],
    [`getResult${i}`, getResult],
  ]);
  const resultFields = Object.keys(aggregatorsByName).map(
    (name, i) => [name, `getResult${i}(accumulators, offset + ${offsets[i]}, objectStates[${i}][id])`] as const,
  );
  return evaluateCode<AggregatorKernels>(
    { aggregators, offsets, ...Object.fromEntries(scope) },
    `const width = ${allAccumulators.length};
    return {
      aggregators, offsets, width,
      initializeRows(accumulators, from, to) {
        for (let offset = from * width; offset < to * width; offset += width) {
          ${allAccumulators.map(({ fold }, i) => `accumulators[offset + ${i}] = ${INITIAL_VALUES[fold]};`).join(' ')}
        }
      },
      add(records, ids, accumulators, objectStates) {
        for (let i = 0; i < records.length; i++) {
          const record = records[i], id = ids[i], offset = id * width;
          ${aggregators.map((aggregator, i) => generateAddCode(aggregator, i, offsets[i])).join('\n')}
        }
      },
      merge(source, rowCount, ids, accumulators) {
        for (let i = 0; i < rowCount; i++) {
          const offset = ids[i] * width;
          ${allAccumulators.map(({ fold }, i) => generateFoldCode(fold, i, `source[i * width + ${i}]`)).join(' ')}
        }
      },
      buildResult(key, id, accumulators, objectStates, start, end) {
        const offset = id * width;
        return ${generateObjectLiteral([...leadingFields.map((name) => [name, name] as const), ...resultFields])};
      },
    };`,
    isShared,
  );
}
