/** Reads an HTTP ingest log. The log is trimmed after each checkpoint, or after reads if checkpoints are disabled. */
import { createDeferred, type Deferred } from '../../base/async/deferred.ts';
import type { IngestBatch } from '../../plan/ingest.ts';
import type { OpenContext, Reader, Source } from '../../plan/node.ts';
import type { Lag } from '../../plan/stats.ts';

const TRIM_DELAY_MS = 250;
const decoder = new TextDecoder();

class IngestReader<T> implements Reader<T> {
  private nextOffset: number | undefined;
  private endOffset = 0;
  /** Start offset of the latest read. The task has processed all records before this offset. */
  private processedOffset: number | undefined;
  private pendingRead: Deferred<T[] | 'end'> | undefined;
  private trimTimer: NodeJS.Timeout | undefined;

  constructor(
    private readonly name: string,
    private readonly context: OpenContext,
  ) {
    this.nextOffset = context.position as number | undefined;
  }

  read(): Promise<T[] | 'end'> {
    const { takesCheckpoints, run } = this.context;
    if (!takesCheckpoints) this.scheduleTrim();
    const pendingRead = createDeferred<T[] | 'end'>();
    this.pendingRead = pendingRead;
    run.ingest
      .read(this.name, this.nextOffset)
      .then((batch) => batch && pendingRead.resolve(this.decodeBatch(batch)))
      .catch(pendingRead.reject);
    return pendingRead.promise;
  }

  getPosition(): number | undefined {
    return this.nextOffset;
  }

  onCheckpointComplete(position: unknown): void {
    if (typeof position === 'number') this.context.run.ingest.trimLog(this.name, position);
  }

  /** Also requests the log's end offset for the next report, because a task under backpressure does not call `read`. */
  getLag(): Lag {
    this.context.run.ingest.getEndPosition(this.name).then(
      (endOffset = 0) => this.updateEndOffset(endOffset),
      () => {},
    );
    return { records: Math.max(0, this.endOffset - (this.nextOffset ?? this.endOffset)) };
  }

  close(): void {
    clearTimeout(this.trimTimer);
    this.pendingRead?.resolve('end');
  }

  private decodeBatch({ bytes, nextPosition, endPosition }: IngestBatch): T[] {
    this.nextOffset = nextPosition;
    this.updateEndOffset(endPosition);
    // Each line was validated as a single JSON value before it was stored.
    return JSON.parse(`[${decoder.decode(bytes.subarray(0, -1)).replaceAll('\n', ',')}]`);
  }

  private updateEndOffset(endOffset: number): void {
    this.endOffset = Math.max(this.endOffset, endOffset);
  }

  private scheduleTrim(): void {
    this.processedOffset = this.nextOffset;
    this.trimTimer ??= setTimeout(() => {
      this.trimTimer = undefined;
      this.onCheckpointComplete(this.processedOffset);
    }, TRIM_DELAY_MS);
  }
}

export const createHttpSource = <T>(name: string): Source<T> => ({
  isReplayable: true,
  isUnbounded: true,
  endpoint: name,
  listSplits: () => ({ splits: 1, details: undefined }),
  open: (_details, _split, context) => new IngestReader<T>(name, context),
});
