/** Divides Parquet files into splits at row group boundaries, and reads them. Small files and groups share a split. */
import type { SchemaTree } from 'hyparquet';
import { quoteString } from '../../base/codegen.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import { findClosestName } from '../../base/errors/suggest.ts';
import { KB, MB } from '../../base/settings/units.ts';
import type { OpenFile, StoredFile } from '../../files/file-system.ts';
import { openFile, withOpenFile } from '../../files/file-systems.ts';
import { type FileInput, findFiles, identifyFiles } from '../../files/find-files.ts';
import type { Reader, Source } from '../../plan/node.ts';
import { readFooter, toCorruptionError } from './footer.ts';
import { GroupReader, type RowGroupLocation, type SelectedColumn } from './group-reader.ts';
import { loadMetadataReader } from './library.ts';
import type { ReadType } from './values.ts';

export interface ParquetOptions {
  /** The columns to read. Other columns are not fetched. */
  columns?: readonly string[];
  /** Overrides the default JavaScript type of a column, keyed by column name. */
  types?: Record<string, ReadType>;
}

/** The row groups from index `from` to `to` (exclusive), or to the end of the file if `to` is undefined. */
interface RowGroupRange {
  file: StoredFile;
  from: number;
  to?: number;
}

interface Position {
  piece: number;
  group: number;
  row: number;
}

interface FileLayout {
  groups: RowGroupLocation[];
  columns: SelectedColumn[];
}

/** Files up to this size are not split, so listing them does not require reading the footer. */
const SPLIT_BYTES = 256 * KB;
const FILE_COST_BYTES = 4 * KB;
/** Estimated ratio of record size to compressed file size. Used when the footer has not been read. */
const EXPANSION_FACTOR = 4;

function selectColumns(path: string, root: SchemaTree, { columns, types = {} }: ParquetOptions): SelectedColumn[] {
  const names = root.children.map(({ element }) => element.name);
  const findColumn = (name: string) => {
    const index = names.indexOf(name);
    if (index >= 0 && names.lastIndexOf(name) === index) return root.children[index];
    const suggestion = index < 0 && findClosestName(name, names, 3);
    throw new MillraceError(
      'BAD_INPUT',
      `${path} has ${index < 0 ? 'no' : 'more than one'} column ${quoteString(name)}.`,
      {
        hint: suggestion
          ? `Did you mean ${quoteString(suggestion)}?`
          : `The file's columns are: ${names.slice(0, 50).join(', ')}.`,
      },
    );
  };
  Object.keys(types).forEach(findColumn);
  return (columns ?? names).map((name) => ({
    node: findColumn(name),
    type: Object.hasOwn(types, name) ? types[name] : undefined,
  }));
}

async function readFileLayout(file: OpenFile, options: ParquetOptions): Promise<FileLayout> {
  const footer = await readFooter(file);
  try {
    const root = loadMetadataReader().parquetSchema(footer);
    let rowCount = 0;
    const groups = footer.row_groups.map((group) => {
      const firstRow = rowCount;
      if (!(group.num_rows >= 0))
        throw new Error(`a row group has num_rows=${group.num_rows}, expected a non-negative integer`);
      rowCount += Number(group.num_rows);
      return { root, group, firstRow };
    });
    // A file written from zero records has no known columns, so the selection is not validated.
    return { groups, columns: rowCount === 0 ? [] : selectColumns(file.path, root, options) };
  } catch (error) {
    throw toCorruptionError(`${file.path}: the footer`, error);
  }
}

class ParquetReader<T> implements Reader<T> {
  private file: OpenFile | undefined;
  private groupReader: GroupReader<T> | undefined;

  constructor(
    private readonly ranges: RowGroupRange[],
    private readonly getFileLayout: (file: StoredFile, openedFile: OpenFile) => Promise<FileLayout>,
    private currentPosition: Position = { piece: 0, group: 0, row: 0 },
  ) {}

  read(): T[] | Promise<T[] | 'end'> {
    return this.groupReader?.remainingRows ? this.groupReader.read() : this.openNextGroup();
  }

  getPosition(): Position {
    return { ...this.currentPosition, row: this.groupReader?.rowIndex ?? this.currentPosition.row };
  }

  close(): void {
    this.file?.close();
    this.file = undefined;
  }

  private async openNextGroup(): Promise<T[] | 'end'> {
    this.file?.assertUnchanged();
    if (this.groupReader)
      this.currentPosition = { ...this.currentPosition, group: this.currentPosition.group + 1, row: 0 };
    this.groupReader = undefined;
    const range = this.ranges[this.currentPosition.piece];
    if (!range) return 'end';
    this.file ??= openFile(range.file);
    const { file } = this;
    const { groups, columns } = await this.getFileLayout(range.file, file);
    const index = range.from + this.currentPosition.group;
    if (index >= (range.to ?? groups.length)) {
      this.close();
      this.currentPosition = { piece: this.currentPosition.piece + 1, group: 0, row: 0 };
      return [];
    }
    const groupReader = new GroupReader<T>(file, groups[index], columns);
    while (groupReader.rowIndex < this.currentPosition.row)
      await groupReader.read(this.currentPosition.row - groupReader.rowIndex);
    this.groupReader = groupReader;
    return [];
  }
}

export function createParquetSource<T>(input: FileInput, options: ParquetOptions): Source<T, RowGroupRange[][]> {
  // Caches the last layout: a thread reads a file's groups in sequence, and a large footer parses slower than a group.
  let cached: { key: string; layout: FileLayout } | undefined;
  const getFileLayout = async (file: StoredFile, openedFile: OpenFile) => {
    const key = JSON.stringify(file);
    const entry = cached?.key === key ? cached : { key, layout: await readFileLayout(openedFile, options) };
    cached = entry;
    return entry.layout;
  };
  return {
    isReplayable: true,
    async listSplits({ tuning, parallelism }) {
      const files = await findFiles(input);
      const splitBytes = tuning.splitSize ?? SPLIT_BYTES;
      // With many files, splitting the smaller files would not improve load balancing.
      const totalBytes = files.reduce((sum, file) => sum + file.size, 0);
      const maxUnsplitBytes =
        tuning.splitSize ?? Math.max(SPLIT_BYTES, Math.min(4 * MB, totalBytes / (8 * parallelism)));
      const splits: RowGroupRange[][] = [];
      let remainingBytes = 0;
      let estimatedBytes = 0;
      const addRange = (range: RowGroupRange, size: number) => {
        if (remainingBytes <= 0) {
          splits.push([]);
          remainingBytes = splitBytes;
        }
        splits[splits.length - 1].push(range);
        remainingBytes -= size;
      };
      for (const file of files) {
        if (file.size <= maxUnsplitBytes) {
          addRange({ file, from: 0 }, file.size + FILE_COST_BYTES);
          estimatedBytes += file.size * EXPANSION_FACTOR;
          continue;
        }
        const { groups, columns } = await withOpenFile(file, (openedFile) => getFileLayout(file, openedFile));
        for (const [from, { group }] of groups.entries()) {
          const size = Math.max(Number(group.total_byte_size), Number(group.num_rows) * columns.length * 8);
          addRange({ file, from, to: from + 1 }, size);
          estimatedBytes += size;
        }
      }
      return { splits: splits.length, bytes: estimatedBytes, details: splits };
    },
    getFingerprint: (splits) => identifyFiles(splits.flat().map(({ file }) => file)),
    getPaths: (splits) => splits.flat().map(({ file }) => file.path),
    open: (splits, split, { position }) =>
      new ParquetReader<T>(splits[split], getFileLayout, position as Position | undefined),
  };
}
