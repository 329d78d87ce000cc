import type { OperatorFunction } from 'rxjs';
import type { FileSinkOptions } from '../src/connectors/file-sink/sink.ts';
import { parquetFormat } from '../src/connectors/parquet/sink.ts';
import { createParquetSource, type ParquetOptions } from '../src/connectors/parquet/source.ts';
import { READ_TYPES } from '../src/connectors/parquet/values.ts';
import type { FileInput } from '../src/files/find-files.ts';
import { checkArgument, checkOptions } from './checks.ts';
import type { Flow } from './flow.ts';
import { createFileSink } from './sinks.ts';
import { createSourceFlow } from './sources.ts';

/** Emits one record per row. A 64-bit integer is read as a `bigint` unless `types` specifies `'number'`. */
export function readParquet<T = Record<string, unknown>>(input: FileInput, options: ParquetOptions = {}): Flow<T> {
  checkOptions(options, ['columns', 'types'], 'readParquet');
  const paths = [input].flat();
  checkArgument(
    paths.length > 0 && paths.every((path) => typeof path === 'string' && path !== '' && path !== '-'),
    'The input of readParquet',
    input,
    'a path, a directory, a glob, or an array of those. Parquet requires random access, so write a stream to a file first',
  );
  const { columns = [], types = {} } = options;
  const isNameList = Array.isArray(columns) && columns.every((name) => typeof name === 'string');
  checkArgument(isNameList, "readParquet's columns", columns, 'an array of column names');
  checkArgument(typeof types === 'object' && types !== null, "readParquet's types", types, 'an object');
  for (const [name, type] of Object.entries(types))
    checkArgument(
      READ_TYPES.includes(type),
      `The type of the column ${name} in readParquet's types`,
      type,
      `one of ${READ_TYPES.join(', ')}`,
    );
  return createSourceFlow(
    `readParquet(${paths[0]}${paths.length > 1 ? ', …' : ''})`,
    createParquetSource<T>(input, options),
  );
}

/** Writes one column per record field. Column types are inferred from all values, not from a sample. */
export const writeParquet = <T extends object>(
  path: string,
  options?: FileSinkOptions<T>,
): OperatorFunction<T, never> => createFileSink(parquetFormat, path, options);
