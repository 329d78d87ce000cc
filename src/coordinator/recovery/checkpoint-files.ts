/** The checkpoint file format. The run's SQL record identifies the current checkpoint by file path and checksum. */
import { deserialize, serialize } from 'node:v8';
import { crc32 } from 'node:zlib';
import { MillraceError } from '../../base/errors/errors.ts';
import { readWholeFile, writeWholeFile } from '../../files/file-systems.ts';
import { createCorruptCheckpointError, type OperatorState, type SourceState } from '../../plan/checkpoint.ts';
import type { SplitSet } from '../../plan/node.ts';
import { NO_ROLLED_REJECTS, type RolledRejects } from '../commit/reject-store.ts';
import type { StreamCommitterState } from '../commit/stream-committer.ts';
import type { ResultOffset } from './stream-results.ts';

export interface ChecksummedFile {
  path: string;
  checksum: number;
}

export interface StreamRecord {
  /** The file that stores each source's `SplitSet`, keyed by source name. */
  listings: ChecksummedFile;
  manifest?: ChecksummedFile;
  sinks: StreamCommitterState;
}

export interface CheckpointManifest {
  id: number;
  /** `signatures` and `sources` are keyed by node name. */
  signatures: Record<string, string>;
  sources: Record<string, SourceState>;
  states: OperatorState[];
  /** The line count of the rejects file, excluding lines from join table stages. */
  rejects: number;
  rolledRejects: RolledRejects;
  results: ResultOffset;
}

export const NO_CHECKPOINT: CheckpointManifest = {
  id: 0,
  signatures: {},
  sources: {},
  states: [],
  rejects: 0,
  rolledRejects: NO_ROLLED_REJECTS,
  results: { offset: 0, owed: [] },
};

/** The format of the first release. Format 1 was never released. */
const FORMAT_VERSION = 2;

export async function writeChecksummedFile(path: string, content: object): Promise<ChecksummedFile> {
  const bytes = serialize({ version: FORMAT_VERSION, content });
  await writeWholeFile(path, [bytes], { isDurable: true });
  return { path, checksum: crc32(bytes) };
}

async function readChecksummedFile<T>({ path, checksum }: ChecksummedFile): Promise<T> {
  const bytes = await readWholeFile(path);
  if (!bytes || crc32(bytes) !== checksum)
    throw createCorruptCheckpointError(path, bytes && `checksum ${crc32(bytes)}, expected ${checksum}`);
  const { version, content } = deserialize(bytes);
  if (version === FORMAT_VERSION) return content;
  if (version < FORMAT_VERSION) {
    throw new MillraceError(
      'CANNOT_RECOVER',
      `The checkpoint file ${path} is in format ${version}, which was never released. Expected format ${FORMAT_VERSION}.`,
      { hint: 'Start a new run.' },
    );
  }
  throw new MillraceError(
    'CANNOT_RECOVER',
    `${path} was written by a newer Millrace version, in format ${version}. Expected format ${FORMAT_VERSION}.`,
    {
      hint: 'Upgrade Millrace, or start a new run.',
    },
  );
}

export const readManifest = (file: ChecksummedFile): Promise<CheckpointManifest> => readChecksummedFile(file);

export async function readStoredSplitSets(
  stream: StreamRecord | undefined,
): Promise<Record<string, SplitSet> | undefined> {
  return stream?.manifest && readChecksummedFile(stream.listings);
}

export const listStateFiles = ({ states }: CheckpointManifest): string[] =>
  states.flatMap(({ frames }) => (Array.isArray(frames) ? [] : [frames.file.path]));

export const getStateBytes = ({ states }: CheckpointManifest): number =>
  states.reduce(
    (sum, { frames }) =>
      sum +
      (Array.isArray(frames) ? frames.reduce((inlineBytes, { length }) => inlineBytes + length, 0) : frames.file.size),
    0,
  );
