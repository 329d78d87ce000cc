/** Assembles output files from staged parts, without publishing the files or modifying the parts. */
import { MB } from '../../base/settings/units.ts';
import type { StoredFile } from '../../files/file-system.ts';
import { forEachFile, getFileSystem, joinPath, readBlocks, writeWholeFile } from '../../files/file-systems.ts';
import type { Part } from './part-writer.ts';
import { checkPartitionCount, createDisambiguator, groupBy } from './partition-directories.ts';
import type { SinkFormat, StagedPart } from './sink-format.ts';
import { createMissingStagingError, type FileContent, type FileWriteHandle, type OutputFile } from './sink-target.ts';

export type PartitionedPart = StagedPart & { directory: string };

/** Adjacent parts of a partition that are below this size are merged into files of up to `MAX_MERGED_BYTES`. */
const SMALL_PART_BYTES = 4 * MB;
const MAX_MERGED_BYTES = 64 * MB;

/** Returns the parts listed in `commitMessages`, sorted by segment index. */
export async function listStagedParts(
  writeHandle: FileWriteHandle,
  commitMessages: Part[][],
): Promise<PartitionedPart[]> {
  const files = new Map(
    (await getFileSystem(writeHandle.staging).list(writeHandle.staging)).map((file) => [file.path, file]),
  );
  return commitMessages
    .flat()
    .sort((a, b) => a.segmentIndex - b.segmentIndex)
    .map(({ name, directory, layout, range }) => {
      const file = files.get(joinPath(writeHandle.staging, name));
      if (!file) throw createMissingStagingError(writeHandle);
      return { file: { ...file, ...range }, directory, layout };
    });
}

export const assembleFile = (
  format: SinkFormat,
  parts: StagedPart[],
  layouts = parts.map(({ layout }) => layout),
): FileContent => format.assembleParts(parts, layouts) ?? parts[0].file;

function groupSmallParts(parts: StagedPart[]): StagedPart[][] {
  const groups: StagedPart[][] = [];
  let remainingBytes = -1;
  for (const part of parts) {
    const { size } = part.file;
    const isSmall = size < SMALL_PART_BYTES;
    if (!isSmall || size > remainingBytes) {
      groups.push([]);
      remainingBytes = isSmall ? MAX_MERGED_BYTES : -1;
    }
    groups[groups.length - 1].push(part);
    remainingBytes -= size;
  }
  return groups;
}

/** Returns at least one file, so that a run with no records still produces readable output. */
export async function assembleDirectory(
  format: SinkFormat,
  parts: PartitionedPart[],
  writeHandle: FileWriteHandle,
  streamCommit?: { commitLabel: string; layouts: unknown[] },
): Promise<OutputFile[]> {
  const partitions = groupBy(parts, ({ directory }) => directory);
  checkPartitionCount(partitions.size, writeHandle.target);
  const disambiguateDirectory = createDisambiguator([...partitions.keys()]);
  const plannedFiles = [...partitions].flatMap(([directory, partitionParts]) => {
    const groups =
      directory === '' && !streamCommit ? partitionParts.map((part) => [part]) : groupSmallParts(partitionParts);
    const digitCount = Math.max(5, String(groups.length).length);
    return groups.map((group, index) => ({
      directory: disambiguateDirectory(directory),
      fileNumber: String(index).padStart(digitCount, '0'),
      group,
    }));
  });
  if (plannedFiles.length === 0) plannedFiles.push({ directory: '', fileNumber: '00000', group: [] });

  const layouts = streamCommit?.layouts ?? parts.map(({ layout }) => layout);
  const prefix = streamCommit ? `part-${streamCommit.commitLabel}` : 'part';
  const files: OutputFile[] = [];
  await forEachFile([...plannedFiles.entries()], async ([index, { directory, fileNumber, group }]) => {
    const file = await stageContent(
      assembleFile(format, group, layouts),
      joinPath(writeHandle.staging, `joined-${index}`),
    );
    if (!file) throw createMissingStagingError(writeHandle);
    files[index] = { name: `${directory}${prefix}-${fileNumber}.${format.extension}`, file };
  });
  return files;
}

async function stageContent(content: FileContent, path: string): Promise<StoredFile | undefined> {
  if ('path' in content && content.offset === undefined) return content;
  await writeWholeFile(path, 'path' in content ? readBlocks(content) : content);
  return getFileSystem(path).stat(path);
}
