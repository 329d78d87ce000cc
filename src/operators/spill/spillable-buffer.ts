/** Buffers batches for repeated reading. Pages are stored in memory up to `limitBytes`, and then on disk. */
import { NO_CODEC } from '../../base/codecs.ts';
import { decodeFrameBody, type Frame, sealFrame } from '../../page/frame.ts';
import { Page } from '../../page/page.ts';
import { PageEncoder } from '../../page/page-encoder.ts';
import type { Extent, SpillFile } from '../../page/spill.ts';
import type { OperatorContext, Segment } from '../../plan/operator.ts';

export class SpillableBuffer {
  private readonly encoder = new PageEncoder();
  private readonly entries: (Frame | Extent | Segment)[] = [];
  private totalBytes = 0;
  private file: SpillFile | undefined;

  constructor(
    private readonly context: OperatorContext,
    private readonly limitBytes: number,
  ) {}

  add(records: readonly unknown[]): void {
    for (const frame of this.encoder.encode(records)) {
      this.totalBytes += frame.length;
      if (this.totalBytes > this.limitBytes) this.file ??= this.context.createSpillFile();
      this.entries.push(this.file ? this.file.append(sealFrame(frame, NO_CODEC)) : frame);
    }
  }

  addSegment(segment: Segment): void {
    this.entries.push(segment);
  }

  *read(): Generator<unknown[] | Segment, void> {
    for (const entry of this.entries) {
      if ('kind' in entry) yield entry;
      else
        yield new Page(
          decodeFrameBody(entry instanceof Uint8Array ? entry : (this.file as SpillFile).read(entry)),
        ).decodeRows();
    }
  }

  close(): void {
    this.entries.length = 0;
    this.file?.close();
  }
}
