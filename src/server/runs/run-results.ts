/** Stores a run's results. Only results already sent are trimmed, so at the size limit the run waits for a reader. */
import { formatBytes, KB } from '../../base/settings/units.ts';
import { ChunkStore, EMPTY_TAIL } from '../../store/chunk-store.ts';
import type { SessionContext } from '../context.ts';

/** The fraction of `limits.resultBytes` retained after sending, so that a reader can reconnect and resume. */
const REPLAY_BUFFER_RATIO = 1 / 8;
/** Results that arrive during a write are batched, up to the smaller of this size and the replay buffer size. */
const MAX_BATCH_BYTES = 64 * KB;

export class RunResults {
  private readonly store: ChunkStore;
  private tail = EMPTY_TAIL;
  private sentBytes = 0;
  private activeFlushCount = 0;
  /** Writes are chained, so a failed write rejects all later writes and the stored results have no gap. */
  private lastWrite = Promise.resolve();
  /** The batch of the most recently queued write. Cleared when that write starts. */
  private pendingBatch: { chunks: Uint8Array[]; length: number } | undefined;

  constructor(
    private readonly context: SessionContext,
    private readonly run: { id: string; onNote(note: string | null): void },
  ) {
    this.store = new ChunkStore(context.db, run.id, 'results');
  }

  /** Returns the byte length and CRC-32 of the results that previous coordinators stored. */
  async loadStoredChecksum(): Promise<{ length: number; crc: number }> {
    this.tail = await this.store.readTail();
    return { length: this.tail.end_byte, crc: this.tail.crc };
  }

  /** Reads from line `offset`. The newest results are never trimmed, so those since a checkpoint are available. */
  async *readResults(offset: number): AsyncGenerator<Uint8Array> {
    for (
      let chunks = await this.store.read(offset);
      chunks.length > 0;
      chunks = await this.store.read(chunks[chunks.length - 1].end_position)
    )
      for (const { bytes } of chunks) yield bytes;
  }

  append(lines: Uint8Array): Promise<void> {
    const { limits, watchers } = this.context;
    const maxBatchBytes = Math.min(MAX_BATCH_BYTES, limits.resultBytes * REPLAY_BUFFER_RATIO);
    if (this.pendingBatch && this.pendingBatch.length + lines.length <= maxBatchBytes) {
      this.pendingBatch.chunks.push(lines);
      this.pendingBatch.length += lines.length;
      return this.lastWrite;
    }
    const batch = { chunks: [lines], length: lines.length };
    this.pendingBatch = batch;
    this.lastWrite = this.lastWrite.then(async () => {
      if (this.pendingBatch === batch) this.pendingBatch = undefined;
      const bytes = Buffer.concat(batch.chunks);
      if (!this.hasCapacity(bytes.length)) await this.waitForCapacity(bytes.length);
      const unsentBytes = this.tail.end_byte + bytes.length - this.sentBytes;
      this.tail = await this.store.append(this.tail, bytes, Math.max(limits.resultBytes, unsentBytes));
      watchers.notifyWatchers(this.run.id);
    });
    return this.lastWrite;
  }

  async retractResults(): Promise<boolean> {
    await this.flush();
    const isRetracted = await this.store.retractResults();
    if (isRetracted) this.tail = EMPTY_TAIL;
    return isRetracted;
  }

  /** Stores the few chunks that stopped tasks had already sent, without waiting for a reader. */
  async flush(): Promise<void> {
    this.activeFlushCount++;
    this.context.watchers.notifyWatchers(this.run.id);
    // `append` has already reported any write failure to the run.
    await this.lastWrite.catch(() => {});
    this.activeFlushCount--;
  }

  private hasCapacity(byteCount: number): boolean {
    const { resultBytes } = this.context.limits;
    const trimmableBytes = Math.max(0, this.sentBytes - resultBytes * REPLAY_BUFFER_RATIO);
    return this.tail.end_byte + byteCount - trimmableBytes <= resultBytes || this.sentBytes === this.tail.end_byte;
  }

  private async waitForCapacity(byteCount: number): Promise<void> {
    const { id, onNote } = this.run;
    const { limits, watchers, signal } = this.context;
    for await (const _ of watchers.watchChanges(id, signal)) {
      this.sentBytes = await this.store.getSentBytes();
      if (this.hasCapacity(byteCount) || this.activeFlushCount > 0) break;
      // Set the note only if no reader is active. With a slow reader it would be logged for every chunk.
      if (this.sentBytes === 0 || watchers.countWatchers(id) === 1)
        onNote(
          `The run waits for its results to be read: a server retains at most ${formatBytes(limits.resultBytes)} of results per run.`,
        );
    }
    onNote(null);
  }
}
