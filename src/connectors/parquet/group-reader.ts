/** Converts the columns of one row group to batches of records. Errors name the file, the column and the row. */
import type { RowGroup, SchemaTree } from 'hyparquet';
import { evaluateCode, generateObjectLiteral, quoteString } from '../../base/codegen.ts';
import { isMillraceError, MillraceError } from '../../base/errors/errors.ts';
import { KB } from '../../base/settings/units.ts';
import type { OpenFile } from '../../files/file-system.ts';
import { toCorruptionError } from './footer.ts';
import { LeafCursor, throwMissingValue } from './leaf-cursor.ts';
import { createNestedReader, getLeafPaths, type OpenLeaf } from './nesting.ts';
import { PageReader } from './page-reader.ts';
import { ConversionError, getConversion, type ReadType } from './values.ts';

const BATCH_ROWS = 1024;
const BATCH_BYTES = 256 * KB;

export interface SelectedColumn {
  node: SchemaTree;
  type?: ReadType;
}

export interface RowGroupLocation {
  root: SchemaTree;
  group: RowGroup;
  /** Zero-based index in the file of the group's first row. */
  firstRow: number;
}

interface ColumnReader {
  name: string;
  leaves: LeafCursor[];
  values: unknown[];
  /** Writes the next `rowCount` values to `values`. After an exception, the first `undefined` marks the invalid row. */
  readValues(values: unknown[], rowCount: number): void;
}

/** Generates a separate loop per column type, so that each loop is monomorphic in its array type and conversion. */
function createFlatReader({ node, leaf, materialize }: OpenLeaf): ColumnReader['readValues'] {
  const { type, converted_type, logical_type, repetition_type } = node.element;
  const generateLoop = (valueExpression: string) => `
    for (let i = 0; i < count; i++) {
      ${repetition_type === 'REQUIRED' ? '' : 'if (definitions[level + i] === 0) { values[i] = null; continue; }'}
      const storedValue = ${valueExpression};
      if (storedValue === undefined) throwMissingValue();
      const decoded = decode ? decode(storedValue) : storedValue;
      values[i] = ${materialize ? 'materialize(decoded)' : 'decoded'};
    }`;
  return evaluateCode(
    { leaf, materialize, throwMissingValue },
    `${quoteString(`${type} ${converted_type} ${logical_type?.type}`)};
    return (values, count) => {
      const { definitions, stored, dictionary, decode } = leaf.page;
      let { level, value } = leaf;
      if (dictionary) ${generateLoop('dictionary[stored[value++]]')}
      else ${generateLoop('stored[value++]')}
      leaf.level += count;
      leaf.value = value;
    };`,
    true,
  );
}

export class GroupReader<T> {
  /** How many of the group's rows have been read. */
  rowIndex = 0;
  private readonly columns: ColumnReader[];
  private readonly buildRecords: (rowCount: number) => T[];

  constructor(
    private readonly file: OpenFile,
    private readonly location: RowGroupLocation,
    selectedColumns: SelectedColumn[],
  ) {
    const chunks = new Map(
      location.group.columns.map((chunk) => [JSON.stringify(chunk.meta_data?.path_in_schema), chunk]),
    );
    this.columns = selectedColumns.map((column) => {
      try {
        return this.openColumn(column, chunks);
      } catch (error) {
        throw this.createReadError(error, column.node.element.name);
      }
    });
    const recordLiteral = generateObjectLiteral(this.columns.map(({ name }, i) => [name, `values${i}[i]`]));
    this.buildRecords = evaluateCode(
      { columns: this.columns },
      `${this.columns.map((_, i) => `const values${i} = columns[${i}].values;`).join('')}
      return (count) => {
        const records = new Array(count);
        for (let i = 0; i < count; i++) records[i] = ${recordLiteral};
        return records;
      };`,
      true,
    );
  }

  get remainingRows(): number {
    return Number(this.location.group.num_rows) - this.rowIndex;
  }

  read(maxRows = BATCH_ROWS): T[] | Promise<T[]> {
    let rowCount = Math.min(maxRows, BATCH_ROWS, this.remainingRows);
    let rowBytes = 0;
    for (const { name, leaves } of this.columns) {
      for (const leaf of leaves) {
        if (leaf.remainingRows === 0) return this.fillLeaf(leaf, name).then(() => this.read(maxRows));
        rowCount = Math.min(rowCount, leaf.remainingRows);
        rowBytes += leaf.rowBytes;
      }
    }
    rowCount = Math.min(rowCount, Math.ceil(BATCH_BYTES / rowBytes));
    for (const { name, leaves, values, readValues } of this.columns) {
      try {
        readValues(values.fill(undefined), rowCount);
      } catch (error) {
        throw this.createReadError(error, name, this.location.firstRow + this.rowIndex + values.indexOf(undefined) + 1);
      }
      for (const leaf of leaves) leaf.remainingRows -= rowCount;
    }
    this.rowIndex += rowCount;
    return this.buildRecords(rowCount);
  }

  private fillLeaf(leaf: LeafCursor, name: string): Promise<void> {
    return leaf.loadRows().catch((error) => {
      throw this.createReadError(error, name);
    });
  }

  private openColumn({ node, type }: SelectedColumn, chunks: Map<string, RowGroup['columns'][number]>): ColumnReader {
    const paths = getLeafPaths([this.location.root, node]);
    const requestedConversions = paths.map((path) => getConversion(path[path.length - 1].element, type));
    if (!requestedConversions.some(Boolean)) {
      const { logical_type, converted_type, type: physicalType = 'STRUCT' } = node.element;
      throw new ConversionError(
        `the Parquet type ${logical_type?.type ?? converted_type ?? physicalType} cannot be read as a ${type}`,
      );
    }
    const openLeaves = paths.map((path, i) => {
      const leafNode = path[path.length - 1];
      const chunk = chunks.get(JSON.stringify(leafNode.path));
      if (!chunk?.meta_data) throw new Error('the column is missing from a row group');
      if (chunk.file_path || chunk.crypto_metadata)
        throw new ConversionError(
          `the column chunk is ${chunk.crypto_metadata ? 'encrypted' : 'stored in another file'}`,
        );
      const conversion = requestedConversions[i] ?? getConversion(leafNode.element) ?? {};
      return {
        node: leafNode,
        leaf: new LeafCursor(new PageReader(this.file, chunk.meta_data, path, conversion)),
        materialize: conversion.materialize,
      };
    });
    const values = new Array(Math.min(BATCH_ROWS, this.remainingRows));
    const column = { name: node.element.name, leaves: openLeaves.map(({ leaf }) => leaf), values };
    if (node.children.length === 0 && node.element.repetition_type !== 'REPEATED')
      return { ...column, readValues: createFlatReader(openLeaves[0]) };
    const readValue = createNestedReader(node, openLeaves);
    return {
      ...column,
      readValues(output, rowCount) {
        for (let i = 0; i < rowCount; i++) output[i] = readValue();
      },
    };
  }

  private createReadError(error: unknown, name: string, rowNumber?: number): MillraceError {
    this.file.assertUnchanged();
    const firstRowNumber = this.location.firstRow + 1;
    const rowRange = rowNumber
      ? `row ${rowNumber}`
      : `rows ${firstRowNumber + this.rowIndex} to ${firstRowNumber + Number(this.location.group.num_rows) - 1}`;
    const errorLocation = `${this.file.path}: column ${quoteString(name)}, ${rowRange}`;
    if (isMillraceError(error) && !error.message.includes(this.file.path))
      return new MillraceError(error.code, `${errorLocation}: ${error.message}`, { hint: error.hint });
    if (!(error instanceof ConversionError)) return toCorruptionError(`${errorLocation},`, error);
    const suggestions = error.alternativeTypes
      .map((type) => `{ types: { ${quoteString(name)}: '${type}' } }`)
      .join(' or ');
    return new MillraceError('BAD_INPUT', `${errorLocation}: ${error.message}.`, {
      hint: suggestions
        ? `Specify the column type with ${suggestions}.`
        : "Check readParquet's types option, or exclude this column with its columns option.",
    });
  }
}
