import type { Readable } from 'node:stream';
import { isObservable, type Observable } from 'rxjs';
import { MillraceError } from '../src/base/errors/errors.ts';
import { COLUMN_TYPES, type ColumnType } from '../src/connectors/csv/cells.ts';
import { parseDateOrder } from '../src/connectors/csv/dates.ts';
import { createCsvFormat } from '../src/connectors/csv/format.ts';
import type { CsvOptions } from '../src/connectors/csv/header.ts';
import { createFollowSource } from '../src/connectors/follow/source.ts';
import { createNdjsonFormat } from '../src/connectors/json/ndjson-format.ts';
import {
  createArraySource,
  createAsyncIterableSource,
  createIterableSource,
  createObservableSource,
  createRangeSource,
} from '../src/connectors/memory-sources.ts';
import type { InvalidRecordOptions } from '../src/connectors/text/invalid-line-handler.ts';
import { linesFormat } from '../src/connectors/text/lines-format.ts';
import {
  createTextSource,
  type LineOptions,
  type TextOptions,
  type TextSpec,
} from '../src/connectors/text/text-source.ts';
import { isS3 } from '../src/files/file-systems.ts';
import type { PlanNode, Source } from '../src/plan/node.ts';
import { checkArgument, checkOptions } from './checks.ts';
import { Flow, isFlow, NODE } from './flow.ts';
import { createTimedFlow, getTimedNode, toEnvelopeNode, toTimedNode } from './timing.ts';

export type FlowInput<T> = Observable<T> | Iterable<T> | AsyncIterable<T>;

export const createSourceFlow = <T>(name: string, source: Source<T, never> | Source<T>): Flow<T> =>
  new Flow({ kind: 'source', name, source: source as Source });

/** Emits the values of an array, an iterable, an async iterable, a `Readable` or an Observable. */
export function from<T>(input: FlowInput<T>): Flow<T> {
  if (isFlow<T>(input)) return input;
  if (Array.isArray(input)) return createSourceFlow('from', createArraySource<T>(input));
  if (isObservable(input)) return createSourceFlow('from', createObservableSource(input as Observable<T>));
  const boxed = Object(input);
  if (Symbol.asyncIterator in boxed)
    return createSourceFlow('from', createAsyncIterableSource(input as AsyncIterable<T>));
  checkArgument(
    Symbol.iterator in boxed,
    'The input of from',
    input,
    'an iterable, an async iterable, a Readable or an Observable',
  );
  return createSourceFlow('from', createIterableSource(input as Iterable<T>));
}

/** Emits `count` (may be Infinity) numbers from `start`. As in RxJS, `range(n)` equals `range(0, n)`. */
export function range(start: number, count?: number): Flow<number> {
  if (count === undefined) return range(0, start);
  checkArgument(Number.isFinite(start), 'The start of range', start, 'a finite number');
  checkArgument(Number.isInteger(count) || count === Infinity, 'The count of range', count, 'an integer');
  return createSourceFlow(`range(${start}, ${count})`, createRangeSource(start, Math.max(0, count)));
}

/** Emits the records of all `flows`, in unspecified order. */
export function merge<T extends unknown[]>(...flows: { [I in keyof T]: Observable<T[I]> }): Flow<T[number]> {
  if (flows.length === 0) return from([]);
  const createMergeNode = (inputs: PlanNode[]): PlanNode => ({ kind: 'merge', name: 'merge', inputs });
  const timedNodes = flows.flatMap((flow) => getTimedNode(flow) ?? []);
  if (timedNodes.length === flows.length)
    return createTimedFlow(toTimedNode(createMergeNode(timedNodes.map(toEnvelopeNode))));
  return new Flow(createMergeNode(flows.map((flow) => from(flow)[NODE])));
}

/** A file path, a directory, a glob, an `s3://` URL, `'-'` for standard input, a `Readable`, or an array of these. */
export type TextInput = string | Readable | readonly (string | Readable)[];

const TEXT_OPTIONS = ['encoding', 'onError', 'maxRejects'];

const isReadable = (input: unknown): input is Readable =>
  typeof (input as Readable | undefined)?.pipe === 'function' && typeof (input as Readable).on === 'function';

/** Returns the canonical encoding name for `label`, or `undefined` if it is unsupported. */
function resolveEncoding(label: string): string | undefined {
  try {
    return new TextDecoder(label).encoding;
  } catch {
    return undefined;
  }
}

export function checkInvalidRecordOptions(
  { onError = 'fail', maxRejects }: InvalidRecordOptions,
  operatorName: string,
): void {
  checkArgument(onError === 'fail' || onError === 'reject', `${operatorName}'s onError`, onError, "'fail' or 'reject'");
  if (maxRejects !== undefined) {
    const isCount = maxRejects === Infinity || (Number.isInteger(maxRejects) && maxRejects >= 0);
    const expected = "a non-negative integer, and requires onError: 'reject'";
    checkArgument(isCount && onError === 'reject', `${operatorName}'s maxRejects`, maxRejects, expected);
  }
}

function checkFollowPath(input: string | Readable, operatorName: string): string {
  if (typeof input === 'string' && input !== '-' && !isS3(input)) return input;
  const [description, hint] =
    typeof input === 'string' && isS3(input)
      ? [`${input}, because S3 objects are immutable`, 'Read it without follow, in a job that runs on a schedule.']
      : ['a stream', 'Omit follow: a stream is read as it arrives, until it ends.'];
  throw new MillraceError('BAD_JOB', `${operatorName} cannot follow ${description}.`, { hint });
}

function createTextFlow<T>(
  operatorName: string,
  input: TextInput,
  createFormat: TextSpec<T>['createFormat'],
  options: LineOptions,
): Flow<T> {
  const inputs = [input].flat();
  checkArgument(
    inputs.length > 0 &&
      inputs.every((textInput) => (typeof textInput === 'string' ? textInput !== '' : isReadable(textInput))),
    `The input of ${operatorName}`,
    input,
    "a path, a directory, a glob, '-', a Readable, or an array of those",
  );
  const { onError, maxRejects, follow = false } = options;
  const encoding = options.encoding === undefined ? 'utf-8' : resolveEncoding(options.encoding);
  checkArgument(
    encoding !== undefined,
    `${operatorName}'s encoding`,
    options.encoding,
    "a name such as 'windows-1252'",
  );
  checkInvalidRecordOptions(options, operatorName);
  checkArgument(typeof follow === 'boolean', `${operatorName}'s follow`, follow, 'true or false');
  // Prevents an unhandled 'error' event before the run starts. The stream retains the error for the first read.
  for (const stream of inputs.filter(isReadable)) stream.on('error', () => {});
  const name = `${operatorName}(${isReadable(inputs[0]) ? 'stream' : inputs[0]}${inputs.length > 1 ? ', …' : ''})`;
  const spec = { operator: operatorName, inputs, createFormat, encoding, onError, maxRejects };
  if (!follow) return createSourceFlow(name, createTextSource(spec));
  checkArgument(encoding === 'utf-8', `With follow, ${operatorName}'s encoding`, options.encoding, "'utf-8'");
  return createSourceFlow(
    name,
    createFollowSource({ ...spec, inputs: inputs.map((textInput) => checkFollowPath(textInput, operatorName)) }),
  );
}

/** Emits each line, without its line terminator. */
export function readLines(input: TextInput, options: LineOptions = {}): Flow<string> {
  checkOptions(options, [...TEXT_OPTIONS, 'follow'], 'readLines');
  return createTextFlow('readLines', input, () => linesFormat, options);
}

/** Emits each non-blank line as parsed JSON. */
export function readNdjson<T = unknown>(input: TextInput, options: LineOptions = {}): Flow<T> {
  checkOptions(options, [...TEXT_OPTIONS, 'follow'], 'readNdjson');
  return createTextFlow('readNdjson', input, createNdjsonFormat<T>, options);
}

interface CellValues {
  string: string;
  number: number;
  bigint: bigint;
  boolean: boolean;
  date: Date;
}

type CellValue<C extends ColumnType> = C extends `${infer Type extends keyof CellValues}?`
  ? CellValues[Type] | null
  : CellValues[C & keyof CellValues];

export function readCsv<const C extends Record<string, ColumnType>>(
  input: TextInput,
  options: CsvOptions & TextOptions & { columns: C },
): Flow<{ -readonly [Name in keyof C]: CellValue<C[Name]> }>;
export function readCsv(
  input: TextInput,
  options?: CsvOptions & TextOptions & { columns?: undefined },
): Flow<Record<string, string>>;
export function readCsv(input: TextInput, options: CsvOptions & TextOptions = {}): Flow<unknown> {
  checkOptions(options, ['columns', 'header', 'delimiter', 'decimal', 'dateFormat', ...TEXT_OPTIONS], 'readCsv');
  const { columns, header = true, delimiter = ',', decimal = '.', dateFormat = 'YMD' } = options;
  for (const [name, type] of Object.entries(columns ?? {}))
    checkArgument(
      COLUMN_TYPES.includes(type),
      `The type of the column ${name} in readCsv's columns`,
      type,
      `one of ${COLUMN_TYPES.join(', ')}`,
    );
  const isNameList = Array.isArray(header) && header.length > 0 && header.every((name) => typeof name === 'string');
  checkArgument(
    header === true || isNameList,
    "readCsv's header",
    header,
    'true, or the column names of a file that has no header',
  );
  checkArgument(
    /^[^"\r\n\d\u0080-\uffff-]$/.test(delimiter),
    "readCsv's delimiter",
    delimiter,
    'one ASCII character such as ";", other than a double quote, a line break, a digit or "-"',
  );
  checkArgument(decimal === '.' || decimal === ',', "readCsv's decimal", decimal, '"." or ","');
  checkArgument(
    typeof dateFormat === 'string' && parseDateOrder(dateFormat) !== undefined,
    "readCsv's dateFormat",
    dateFormat,
    "a pattern such as 'DD/MM/YYYY', 'MM/DD/YYYY' or 'YYYY-MM-DD'",
  );
  return createTextFlow('readCsv', input, (requiredFields) => createCsvFormat(options, requiredFields), options);
}
