/**
 * Delivers a checkpointed run's results immediately. Recovery replays the results since the last checkpoint, possibly
 * in a different order, so they are retained until the next checkpoint and deduplicated by content.
 */
import { computeDigest } from '../../base/digest.ts';
import { getErrorMessage, MillraceError } from '../../base/errors/errors.ts';
import { estimateBytes } from '../../base/memory.ts';
import { formatBytes, formatCount, MB } from '../../base/settings/units.ts';
import type { ResultChunk } from '../../plan/job.ts';
import type { RunRequest } from '../request.ts';
import { decodeResultContent } from './result-content.ts';

/** For a server's next coordinator: at least `offset` results are stored, and `owed` lists the expected duplicates. */
export interface ResultOffset {
  offset: number;
  owed: string[];
}

type ResultContent = ResultChunk['content'];

const MAX_RETAINED_BYTES = 256 * MB;
/** An expected duplicate expires once both this many checkpoints and `REPLAY_TIMEOUT_MS` have passed. */
const REPLAY_TIMEOUT_CHECKPOINTS = 10;
const REPLAY_TIMEOUT_MS = 60_000;

const splitLines = (bytes: Uint8Array) => Buffer.from(bytes).toString().split('\n').slice(0, -1);
const getResultKeys = (content: ResultContent) =>
  Array.isArray(content) ? content.map((record) => computeDigest(record).join()) : splitLines(content);

export class StreamResults {
  /** Keyed by checkpoint interval. Records are retained as digests, because the consumer may mutate them. */
  private readonly retainedResults = new Map<number, { parts: (string[] | Uint8Array)[]; bytes: number }>();
  /** Occurrence counts of the delivered results that the replay will repeat, by result key. */
  private readonly expectedDuplicates = new Map<string, number>();
  private checkpointsSinceRestart = 0;
  private restartedAtMs = 0;
  private expiredCount = 0;
  private offset = 0;
  private isInitialized = false;
  private failure: { error: unknown } | undefined;
  private readonly pendingDeliveries = new Set<Promise<void>>();

  constructor(private readonly request: RunRequest) {}

  async deliverResults(chunk: ResultChunk, interval: number): Promise<void> {
    let content = decodeResultContent(chunk, this.request.format);
    let resultCount = Array.isArray(content) ? content.length : chunk.count;
    const part = Array.isArray(content) ? getResultKeys(content) : content;
    const retained = this.retainedResults.getOrInsertComputed(interval, () => ({ parts: [], bytes: 0 }));
    retained.bytes += estimateBytes(part);
    if (retained.bytes <= MAX_RETAINED_BYTES) retained.parts.push(part);
    if (this.expectedDuplicates.size > 0) {
      const keys = Array.isArray(part) ? part : getResultKeys(part);
      const newResults = (Array.isArray(content) ? content : keys).filter((_, i) => !this.consumeDuplicate(keys[i]));
      resultCount = newResults.length;
      content = Array.isArray(content) ? newResults : Buffer.from(newResults.map((line) => `${line}\n`).join(''));
    }
    if (resultCount === 0) return;
    this.offset += resultCount;
    const delivery = this.request.onResults({ count: resultCount, content });
    this.pendingDeliveries.add(delivery);
    delivery.catch((error) => (this.failure = { error }));
    await delivery.finally(() => this.pendingDeliveries.delete(delivery));
  }

  /** Returns the result offset for checkpoint `id`, once every result before that offset has been delivered. */
  async captureOffset(id: number, isLast: boolean): Promise<ResultOffset> {
    if (
      isLast ||
      (++this.checkpointsSinceRestart > REPLAY_TIMEOUT_CHECKPOINTS &&
        performance.now() - this.restartedAtMs > REPLAY_TIMEOUT_MS)
    ) {
      this.expiredCount = this.expectedDuplicates.size;
      this.expectedDuplicates.clear();
    }
    const duplicateKeys = [...this.expectedDuplicates].flatMap(([key, count]) => new Array<string>(count).fill(key));
    const resultOffset = {
      offset: this.offset,
      owed: this.request.serverRun ? [...duplicateKeys, ...this.getUncheckpointedKeys(id)] : [],
    };
    await Promise.all(this.pendingDeliveries);
    this.assertDelivered();
    return resultOffset;
  }

  /** Call once the checkpoint is saved and committed, so that a resume does not fail for the same results. */
  onCheckpointComplete(id: number): void {
    const { expiredCount } = this;
    this.retainedResults.delete(id);
    this.expiredCount = 0;
    if (expiredCount === 0) return;
    throw new MillraceError(
      'CANNOT_RECOVER',
      `${formatCount(expiredCount)} results delivered before the last recovery were not reproduced by checkpoint ${id}. The output may contain duplicates.`,
      { hint: 'Write to a sink. Or remove timestamps, random values and arrays from batch() from the results.' },
    );
  }

  /** Prepares to deduplicate the results that are replayed from checkpoint `id`, whose offset is `resultOffset`. */
  async beginReplay(id: number, resultOffset: ResultOffset): Promise<void> {
    this.assertDelivered();
    this.checkpointsSinceRestart = 0;
    this.restartedAtMs = performance.now();
    this.addExpectedDuplicates(this.getUncheckpointedKeys(id));
    this.retainedResults.clear();
    if (this.isInitialized) return;
    const storedLines: string[][] = [];
    if (this.request.storedResults)
      for await (const bytes of this.request.readStoredResults?.(resultOffset.offset) ?? [])
        storedLines.push(splitLines(bytes));
    this.isInitialized = true;
    this.offset = resultOffset.offset + storedLines.flat().length;
    this.addExpectedDuplicates([...resultOffset.owed, ...storedLines.flat()]);
  }

  /** Throws if a delivery failed. The set of stored results is then unknown until a resumed run reads it. */
  private assertDelivered(): void {
    if (!this.failure) return;
    const { error } = this.failure;
    throw new MillraceError('CANNOT_RECOVER', `The run could not deliver its results: ${getErrorMessage(error)}`, {
      hint: 'Fix the cause, and resume the run.',
      cause: error,
    });
  }

  private getUncheckpointedKeys(id: number): string[] {
    return [...this.retainedResults].flatMap(([interval, { parts, bytes }]) => {
      if (interval <= id) return [];
      if (bytes <= MAX_RETAINED_BYTES)
        return parts.flatMap((part) => (Array.isArray(part) ? part : getResultKeys(part)));
      throw new MillraceError(
        'CANNOT_RECOVER',
        `The run cannot recover: ${formatBytes(bytes)} of results were delivered after checkpoint ${id}, which exceeds the deduplication limit of ${formatBytes(MAX_RETAINED_BYTES)}.`,
        { hint: 'Write to a sink, or shorten checkpoint.interval.' },
      );
    });
  }

  private addExpectedDuplicates(keys: string[]): void {
    for (const key of keys) this.expectedDuplicates.set(key, (this.expectedDuplicates.get(key) ?? 0) + 1);
  }

  private consumeDuplicate(key: string): boolean {
    const count = this.expectedDuplicates.get(key) ?? 0;
    if (count > 1) this.expectedDuplicates.set(key, count - 1);
    else this.expectedDuplicates.delete(key);
    return count > 0;
  }
}
