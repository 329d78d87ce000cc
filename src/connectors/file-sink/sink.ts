/** File sink. Tasks stage parts in a hidden directory on the target's file system, and the driver publishes them. */
import { extname, resolve } from 'node:path';
import { isS3 } from '../../files/file-systems.ts';
import type { CommitContext, OperatorNode, PlanNode, Sink } from '../../plan/node.ts';
import { createDiskTarget } from './disk-target.ts';
import { type FileCommittable, IncrementalCommitter, isStreamWriteHandle } from './incremental-commit.ts';
import { assembleDirectory, assembleFile, listStagedParts } from './output-files.ts';
import { type Part, PartWriter } from './part-writer.ts';
import type { PartitionBy } from './partition-directories.ts';
import { createS3Target } from './s3-target.ts';
import type { SinkFormat } from './sink-format.ts';
import type { FileWriteHandle, SinkTarget } from './sink-target.ts';

export interface FileSinkOptions<T = never> {
  /** Replaces existing output after the run succeeds. A streaming run replaces the output at its first commit. */
  overwrite?: boolean;
  /** Writes each record to the directory `name=value/`, with one directory level per key. */
  partitionBy?: PartitionBy<T>;
}

/** Returns true if `path` has no extension or ends with a slash. A dot in an S3 bucket name is ignored. */
export const isDirectoryPath = (path: string): boolean =>
  extname(path.replace(/^s3:\/\/[^/]*/, '')) === '' || /[\\/]$/.test(path);

function createFileSink(format: SinkFormat, path: string, overwrite: boolean): Sink<FileWriteHandle, Part[]> {
  const isDirectory = isDirectoryPath(path);
  const target: SinkTarget = (isS3(path) ? createS3Target : createDiskTarget)(path, { isDirectory, overwrite });
  const incrementalCommitter = new IncrementalCommitter(format, target, isDirectory);
  return {
    target: isS3(path) ? path.replace(/\/+$/, '') : resolve(path),
    supportsTaskRetry: true,
    getPaths: ({ staging }) => [staging],
    open: (tempDirectory, commitSequence) =>
      commitSequence ? incrementalCommitter.open(commitSequence) : target.open(tempDirectory),
    async prepare(writeHandle, commitMessages, commitContext) {
      await format.loadDependencies?.();
      const parts = await listStagedParts(writeHandle, commitMessages);
      if (isStreamWriteHandle(writeHandle))
        return incrementalCommitter.prepare(writeHandle, parts, commitContext as CommitContext<FileCommittable>);
      return isDirectory
        ? target.prepareDirectory(writeHandle, await assembleDirectory(format, parts, writeHandle))
        : target.prepareFile(writeHandle, assembleFile(format, parts));
    },
    commit: (writeHandle, committable) =>
      isStreamWriteHandle(writeHandle)
        ? incrementalCommitter.commit(writeHandle, committable as FileCommittable)
        : target.commit(writeHandle, committable),
    abort: (writeHandle) =>
      isStreamWriteHandle(writeHandle) ? incrementalCommitter.abort(writeHandle) : target.abort(writeHandle),
  };
}

export function createFileSinkNode(
  input: PlanNode,
  format: SinkFormat,
  path: string,
  { overwrite = false, partitionBy }: FileSinkOptions,
): OperatorNode {
  return {
    kind: 'operator',
    name: `${format.name}(${path})`,
    input,
    order: 'unspecified',
    sink: createFileSink(format, path, overwrite),
    createOperator: (context) => new PartWriter(format, partitionBy, context),
  };
}
