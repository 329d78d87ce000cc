/** Interface between a file sink and a format. Tasks encode parts independently, and the driver assembles the files. */

import type { StoredFile } from '../../files/file-system.ts';
import type { ShapedColumns } from '../../page/shape-code.ts';

/** Encodes one part. Returned bytes are valid only until the next call to the encoder. */
export interface PartEncoder<Layout = unknown> {
  /** Estimated memory usage. A task with many partitions finishes its largest parts early. */
  readonly bufferedBytes: number;
  /** Returns the encoded bytes, or `undefined` while records are being buffered. */
  write(records: unknown[]): Uint8Array | undefined;
  writeColumns?(columns: ShapedColumns): Uint8Array | undefined;
  /** Returns the remaining bytes, and a serializable description of the part for `assembleParts`. */
  finish(): { bytes: Uint8Array; layout: Layout };
}

export interface StagedPart<Layout = unknown> {
  file: StoredFile;
  layout: Layout;
}

export interface SinkFormat<Layout = unknown> {
  name: string;
  /** File extension of the parts in an output directory. */
  extension: string;
  /** Awaited on each thread before that thread calls `createEncoder` or `assembleParts`. */
  loadDependencies?(): Promise<void>;
  createEncoder(): PartEncoder<Layout>;
  /**
   * Returns the bytes of a file that contains `parts` (possibly empty) in order, or `undefined` if a single part is
   * already that file. `layouts` covers all parts of the sink, so that all output files have the same columns.
   */
  assembleParts(parts: StagedPart<Layout>[], layouts: Layout[]): AsyncIterable<Uint8Array> | undefined;
  /** Returns a single layout that is equivalent to `layouts` when passed to `assembleParts`. */
  mergeLayouts(layouts: Layout[]): Layout;
  /** Returns the bytes to append to `path` for `parts`. `previousLayout` describes any existing content. */
  appendParts?(
    parts: StagedPart<Layout>[],
    previousLayout: Layout | undefined,
    path: string,
  ): AsyncIterable<Uint8Array>;
}
