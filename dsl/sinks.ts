import type { OperatorFunction } from 'rxjs';
import { getCompression } from '../src/connectors/compression/compress.ts';
import { CsvEncoder, encodeCsvHeader, LinesEncoder } from '../src/connectors/csv/cell-encoders.ts';
import { PARTITION_KEY } from '../src/connectors/file-sink/partition-directories.ts';
import { createFileSinkNode, type FileSinkOptions, isDirectoryPath } from '../src/connectors/file-sink/sink.ts';
import type { SinkFormat } from '../src/connectors/file-sink/sink-format.ts';
import { JsonEncoder } from '../src/connectors/json/encoder.ts';
import { createTextSinkFormat, type TextSyntax } from '../src/connectors/text/text-parts.ts';
import { isS3 } from '../src/files/file-systems.ts';
import { parseS3Url } from '../src/files/s3-client.ts';
import { checkArgument, checkFunction, checkOptions } from './checks.ts';
import { Flow, NODE } from './flow.ts';
import { from } from './sources.ts';

export interface CsvSinkOptions<T = never> extends FileSinkOptions<T> {
  /** Escapes string cells so that a spreadsheet does not interpret them as formulas, numbers or dates. */
  spreadsheet?: boolean;
}

const FILE_OPTIONS = ['overwrite', 'partitionBy'];

const checkBooleanOption = (value: unknown, name: string) =>
  checkArgument(typeof (value ?? false) === 'boolean', name, value, 'true or false');

function checkPartitionBy(partitionBy: object, path: string, sinkName: string): void {
  const entries = typeof partitionBy === 'object' && partitionBy !== null ? Object.entries(partitionBy) : [];
  checkArgument(
    entries.length > 0,
    `${sinkName}'s partitionBy`,
    partitionBy,
    'an object of functions, such as { day: (order) => order.day }',
  );
  for (const [name, getValue] of entries) {
    checkArgument(
      PARTITION_KEY.test(name),
      `A name in ${sinkName}'s partitionBy`,
      name,
      'a letter, then letters, digits, _ or -',
    );
    checkFunction(getValue, `${sinkName}'s partitionBy.${name}`);
  }
  checkArgument(
    isDirectoryPath(path),
    `With partitionBy, the path of ${sinkName}`,
    path,
    'a directory: omit the extension, or end it with /',
  );
}

function createValidatedSink<T>(
  format: SinkFormat,
  path: string,
  options: FileSinkOptions<T>,
): OperatorFunction<T, never> {
  const subject = `The path of ${format.name}`;
  const isPath = typeof path === 'string' && path !== '' && (isS3(path) || !/^\w+:\/\//.test(path));
  checkArgument(isPath, subject, path, 'the path of a file or directory, on a disk or under s3://');
  // Validate the URL before it appears in an error message or a plan, because it may contain credentials.
  if (isS3(path)) parseS3Url(path);
  checkArgument(
    !/\.zip$/i.test(path),
    subject,
    path,
    'a path without .zip: the supported compression extensions are .gz and .zst',
  );
  checkOptions(options, FILE_OPTIONS, format.name);
  checkBooleanOption(options.overwrite, `${format.name}'s overwrite`);
  if (options.partitionBy !== undefined) checkPartitionBy(options.partitionBy, path, format.name);
  // A commit requires a run, so a plain Observable is converted to a Flow.
  return (source) => new Flow(createFileSinkNode(from(source)[NODE], format, path, options));
}

/** Creates a sink for a `format` with built-in compression. Rejects a `.gz` or `.zst` path. */
export function createFileSink<T>(
  format: SinkFormat,
  path: string,
  options: FileSinkOptions<T> = {},
): OperatorFunction<T, never> {
  const sink = createValidatedSink(format, path, options);
  checkArgument(
    !getCompression(path),
    `The path of ${format.name}`,
    path,
    'a path without .gz or .zst: the format has built-in compression',
  );
  return sink;
}

const createTextSink = <T>(syntax: TextSyntax, path: string, options: FileSinkOptions<T> = {}) =>
  createValidatedSink(createTextSinkFormat(syntax, getCompression(path)), path, options);

/** Writes one file if `path` has an extension (`.gz` and `.zst` compress), otherwise a directory of part files. */
export const writeNdjson = <T>(path: string, options?: FileSinkOptions<T>): OperatorFunction<T, never> =>
  createTextSink({ name: 'writeNdjson', extension: 'ndjson', createEncoder: () => new JsonEncoder() }, path, options);

/** Writes one column per record field, in order of first occurrence. */
export function writeCsv<T extends object>(path: string, options: CsvSinkOptions<T> = {}): OperatorFunction<T, never> {
  checkOptions(options, [...FILE_OPTIONS, 'spreadsheet'], 'writeCsv');
  const { spreadsheet = false, ...fileOptions } = options;
  checkBooleanOption(spreadsheet, "writeCsv's spreadsheet");
  const syntax: TextSyntax = {
    name: 'writeCsv',
    extension: 'csv',
    createEncoder: () => new CsvEncoder(spreadsheet),
    encodeHeader: (columns) => encodeCsvHeader(columns, spreadsheet),
  };
  return createTextSink(syntax, path, fileOptions);
}

export const writeLines = <T>(path: string, options?: FileSinkOptions<T>): OperatorFunction<T, never> =>
  createTextSink({ name: 'writeLines', extension: 'txt', createEncoder: () => new LinesEncoder() }, path, options);
