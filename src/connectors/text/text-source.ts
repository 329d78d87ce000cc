/** Divides text input into splits at record boundaries. Small files share a split. */
import type { Readable } from 'node:stream';
import type { Fields } from '../../base/fields.ts';
import { KB, MB } from '../../base/settings/units.ts';
import type { OpenFile, StoredFile } from '../../files/file-system.ts';
import { withOpenFile } from '../../files/file-systems.ts';
import { findFiles, identifyFiles } from '../../files/find-files.ts';
import type { ListContext, Source } from '../../plan/node.ts';
import { UNKNOWN_BYTES } from '../user/source.ts';
import { InvalidLineHandler, type InvalidRecordOptions } from './invalid-line-handler.ts';
import { readLayout, type TextFormat } from './text-format.ts';
import { getArchiveType, openFileTexts } from './text-input.ts';
import { type FileRange, type TextPosition, TextReader } from './text-reader.ts';
import { LineFinder } from './text-scan.ts';

export interface TextOptions extends InvalidRecordOptions {
  /** A `TextDecoder` encoding label, such as `'windows-1252'`. A byte-order mark overrides it. */
  encoding?: string;
}

export interface LineOptions extends TextOptions {
  /** Keeps reading as the files grow and rotate, which makes the run a stream. */
  follow?: boolean;
}

export interface TextSpec<T> extends TextOptions {
  operator: string;
  inputs: (string | Readable)[];
  createFormat(requiredFields: Fields): TextFormat<T>;
}

const MIN_SPLIT_BYTES = 256 * KB;
/** Half the default output buffer, so a task can finish a split while an ordered consumer reads the previous split. */
const MAX_SPLIT_BYTES = 16 * MB;
/** The cost of opening a file, expressed as an equivalent number of bytes read. */
const FILE_COST_BYTES = 4 * KB;
const ESTIMATED_COMPRESSION_RATIO = 6;

const isStream = (input: string | Readable): input is Readable | '-' => input === '-' || typeof input !== 'string';
const estimateTextBytes = ({ path, size }: StoredFile) =>
  getArchiveType(path) ? size * ESTIMATED_COMPRESSION_RATIO : size;
const estimateRangeBytes = (range: FileRange) =>
  'file' in range ? estimateTextBytes(range.file) + FILE_COST_BYTES : 0;

/** Returns undefined if the input is not seekable, because it is compressed or transcoded. */
async function readSeekableLayout<T>(
  file: OpenFile,
  { createFormat, encoding }: TextSpec<T>,
  { settings }: ListContext,
) {
  // Exiting the loop closes the input, so `readLayout` is awaited inside the loop.
  for await (const text of openFileTexts(file, encoding))
    return text.file && (await readLayout(text, createFormat('all'), settings['record.max-size']));
}

async function createSplits<T>(
  inputRanges: FileRange[],
  spec: TextSpec<T>,
  context: ListContext,
): Promise<FileRange[][]> {
  const { parallelism, tuning } = context;
  const splits: FileRange[][] = [];
  let remainingBytes = inputRanges.reduce((sum, inputRange) => sum + estimateRangeBytes(inputRange), 0);
  let capacityBytes = 0;
  // Splits shrink towards the end, so that the tasks finish together.
  const getNextSplitSize = () =>
    tuning.splitSize ??
    Math.max(MIN_SPLIT_BYTES, Math.min(MAX_SPLIT_BYTES, Math.ceil(remainingBytes / (2 * parallelism))));
  const addRange = (range: FileRange, bytes: number) => {
    if (capacityBytes <= 0) {
      capacityBytes = getNextSplitSize();
      splits.push([]);
    }
    splits[splits.length - 1].push(range);
    capacityBytes -= bytes;
    remainingBytes -= bytes;
  };
  const addSingleRangeSplit = (range: FileRange, bytes: number) => {
    capacityBytes = 0;
    addRange(range, bytes);
    capacityBytes = 0;
  };
  const splitFile = async (file: StoredFile, handle: OpenFile) => {
    const seekable = await readSeekableLayout(handle, spec, context);
    if (!seekable) return addSingleRangeSplit({ file }, file.size);
    let from = seekable.start;
    do {
      const end = from + getNextSplitSize();
      const to = end >= file.size ? file.size : await seekable.layout.findNextRecord(handle, end, from);
      addSingleRangeSplit({ file, from, to }, to - from);
      from = to;
    } while (from < file.size);
  };
  for (const inputRange of inputRanges) {
    if (!('file' in inputRange)) addSingleRangeSplit(inputRange, 0);
    else if (estimateTextBytes(inputRange.file) <= getNextSplitSize() || (parallelism === 1 && !tuning.splitSize))
      addRange(inputRange, estimateRangeBytes(inputRange));
    else if (getArchiveType(inputRange.file.path)) addSingleRangeSplit(inputRange, estimateRangeBytes(inputRange));
    else await withOpenFile(inputRange.file, (handle) => splitFile(inputRange.file, handle));
  }
  return splits;
}

const getFiles = (ranges: FileRange[]) => ranges.flatMap((range) => ('file' in range ? [range.file] : []));

export function createTextSource<T>(spec: TextSpec<T>): Source<T, FileRange[][]> {
  const { inputs, encoding, onError } = spec;
  const streams = inputs.filter(isStream);
  const lineFinders = new WeakMap<FileRange[][], LineFinder>();
  // Reused across splits, because a format caches parser state and its generated code needs JIT warm-up.
  let cachedFormat: { requiredFields: Fields; format: TextFormat<T> } | undefined;
  return {
    isReplayable: streams.length === 0,
    rejectsInvalidRecords: onError === 'reject',
    async listSplits(context) {
      const rangesByInput: FileRange[][] = [];
      for (const input of inputs) {
        if (isStream(input)) rangesByInput.push([{ stream: streams.indexOf(input) }]);
        else rangesByInput.push((await findFiles(input)).map((file) => ({ file })));
      }
      const inputRanges = rangesByInput.flat();
      const details = await createSplits(inputRanges, spec, context);
      const bytes =
        streams.length > 0
          ? UNKNOWN_BYTES
          : getFiles(inputRanges).reduce((sum, file) => sum + estimateTextBytes(file), 0);
      return { splits: details.length, bytes, details };
    },
    getFingerprint: (splits) => identifyFiles(getFiles(splits.flat())),
    getPaths: (splits) => getFiles(splits.flat()).map(({ path }) => path),
    open(splits, split, { settings, position, run, getRequiredFields }) {
      const requiredFields = getRequiredFields();
      if (cachedFormat?.requiredFields !== requiredFields)
        cachedFormat = { requiredFields, format: spec.createFormat(requiredFields) };
      const { format } = cachedFormat;
      const lineFinder = lineFinders.getOrInsertComputed(splits, () => new LineFinder());
      const limits = { maxRecordBytes: settings['record.max-size'], rejectsInvalidRecords: onError === 'reject' };
      const options = {
        invalidLineHandler: new InvalidLineHandler(spec, run),
        format,
        encoding,
        streams,
        lineFinder,
        run,
        ...limits,
      };
      return new TextReader(splits[split], options, position as TextPosition | undefined);
    },
  };
}
