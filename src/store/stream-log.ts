/**
 * The log of one ingest stream, with group commit. A request is acknowledged and visible to the reader only after it
 * is durable. Records are deleted only when the reader calls `trimRecords`.
 */
import { createDeferred, type Deferred } from '../base/async/deferred.ts';
import { Mutex } from '../base/async/mutex.ts';
import { isMillraceError, MillraceError } from '../base/errors/errors.ts';
import { formatCount, MB } from '../base/settings/units.ts';
import type { Database } from './database.ts';
import {
  createStreamInUseError,
  type IngestRequest,
  type StreamChunk,
  type StreamRow,
  StreamStore,
} from './stream-store.ts';

export const MAX_LOG_BYTES = 1024 * MB;
/** Keeps each statement within the database's limit on bound parameters. */
const REQUESTS_PER_COMMIT = 500;
/** The size of the cache of recent chunks, which serves a reader with little lag from memory. */
const CACHE_BYTES = 1 * MB;

export class StreamLog {
  /** The id of the run that has claimed the log as its reader. */
  readerRunId: string | undefined;
  readonly firstRead = createDeferred();
  private readonly store: StreamStore;
  private readonly mutex = new Mutex();
  private readonly pendingRequests: { request: IngestRequest; response: Deferred<{ isRepeat: boolean }> }[] = [];
  private isCommitScheduled = false;
  private trimPosition = 0;
  /** The `streams` row as of the last commit. Always set after `claimReader`. */
  private row!: StreamRow;
  private cachedChunks: StreamChunk[] = [];
  private nextChange = createDeferred();
  /** Set when a process on another host has claimed the log. */
  private claimLostError: MillraceError | undefined;

  constructor(
    db: Database,
    readonly name: string,
    limitBytes = MAX_LOG_BYTES,
  ) {
    this.store = new StreamStore(db, name, limitBytes);
  }

  get endPosition(): number {
    return this.row.end_position;
  }

  /** Makes `runId` the exclusive reader. Returns the row as it was before the claim. */
  claimReader(job: string, runId: string): Promise<StreamRow> {
    return this.mutex.runExclusive(async () => {
      if (this.readerRunId !== undefined) throw createStreamInUseError(this.name, `the run ${this.readerRunId}`);
      this.row = await this.store.claimReader({ job, run_id: runId });
      this.readerRunId = runId;
      return this.row;
    });
  }

  /** Releases the claim after the queued writes complete. */
  releaseReader(): Promise<void> {
    return this.mutex.runExclusive(async () => {
      this.readerRunId = undefined;
      this.cachedChunks = [];
      // A failure is harmless, because the claim also ends when this process exits.
      await this.store.releaseReader().catch(() => {});
    });
  }

  waitForWrites(): Promise<void> {
    return this.mutex.runExclusive(async () => {});
  }

  append(request: IngestRequest): Promise<{ isRepeat: boolean }> {
    const response = createDeferred<{ isRepeat: boolean }>();
    this.pendingRequests.push({ request, response });
    this.scheduleCommit();
    return response.promise;
  }

  /** Schedules deletion of the records before `position`, which will not be read again. */
  trimRecords(position: number): void {
    if (position <= Math.max(this.trimPosition, this.row.start_position)) return;
    this.trimPosition = position;
    this.scheduleCommit();
  }

  /** Waits for and returns the chunks that start at `position`, which defaults to the oldest retained record. */
  async read(position = Math.max(this.trimPosition, this.row.start_position)): Promise<StreamChunk[]> {
    this.firstRead.resolve();
    while (position === this.endPosition && !this.claimLostError) await this.nextChange.promise;
    if (this.claimLostError) throw this.claimLostError;
    const cacheIndex = this.cachedChunks.findIndex((chunk) => chunk.position === position);
    const chunks =
      cacheIndex >= 0 ? this.cachedChunks.slice(cacheIndex) : await this.store.read(position, this.endPosition);
    if (chunks[0]?.position === position && position >= this.trimPosition) return chunks;
    const startPosition = Math.max(this.trimPosition, this.row.start_position);
    throw new MillraceError(
      'CANNOT_RECOVER',
      `Cannot read the stream ${this.name} from position ${formatCount(position)}: a later run has trimmed its log to position ${formatCount(startPosition)}.`,
      { hint: 'Resume the later run, or start a new one.' },
    );
  }

  private scheduleCommit(): void {
    if (this.isCommitScheduled) return;
    this.isCommitScheduled = true;
    void this.mutex.runExclusive(() => this.commitBatch());
  }

  private async commitBatch(): Promise<void> {
    const batch = this.pendingRequests.splice(0, REQUESTS_PER_COMMIT);
    this.isCommitScheduled = false;
    if (this.pendingRequests.length > 0) this.scheduleCommit();
    try {
      const { row, results, chunks } = await this.store.write(
        batch.map(({ request }) => request),
        this.trimPosition,
      );
      this.row = row;
      if (this.readerRunId !== undefined) this.cacheChunks(chunks);
      for (const [i, result] of results.entries()) {
        if (typeof result === 'string') batch[i].response.resolve({ isRepeat: result === 'repeat' });
        else batch[i].response.reject(result);
      }
    } catch (error) {
      if (isMillraceError(error, 'CONFLICT')) this.claimLostError = error;
      const unknownOutcomeError = new MillraceError(
        'UNAVAILABLE',
        `The records may not have been stored. ${(error as Error).message}`,
        {
          hint: 'Retry the request with the same Idempotency-Key.',
        },
      );
      for (const { response } of batch) response.reject(unknownOutcomeError);
    }
    this.nextChange.resolve();
    this.nextChange = createDeferred();
  }

  private cacheChunks(chunks: StreamChunk[]): void {
    const { start_position, end_byte } = this.row;
    // A commit that reported an error may still have been applied, which leaves a gap in the cache.
    const isContiguous = chunks.length === 0 || this.cachedChunks.at(-1)?.end_position === chunks[0].position;
    this.cachedChunks = [...(isContiguous ? this.cachedChunks : []), ...chunks].filter(
      (chunk) => chunk.position >= start_position && end_byte - chunk.end_byte + chunk.bytes.length <= CACHE_BYTES,
    );
  }
}
