/**
 * Prevents duplicate results when stages restart. Replayed output is discarded up to the length already delivered,
 * and its checksum must match that of the delivered output.
 */
import { crc32 } from 'node:zlib';
import { computeDigest } from '../../base/digest.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import type { ResultChunk } from '../../plan/job.ts';
import type { RunRequest } from '../request.ts';
import { decodeResultContent } from './result-content.ts';

/** For NDJSON, the byte length and CRC-32. For records, the record count and the sum of their digests. */
interface ResultChecksum {
  length: number;
  digest: [number, number];
}

const createEmptyChecksum = (): ResultChecksum => ({ length: 0, digest: [0, 0] });

export class ResultGuard {
  /** False if no stage can restart, to avoid the cost of computing digests. */
  isEnabled = true;
  private delivered = createEmptyChecksum();
  private replayed: ResultChecksum | undefined;

  constructor(private readonly request: RunRequest) {
    const { storedResults } = request;
    if (storedResults) this.delivered = { length: storedResults.length, digest: [storedResults.crc, 0] };
  }

  async beginReplay(): Promise<void> {
    if (this.delivered.length > 0 && (await this.request.retractResults?.())) this.delivered = createEmptyChecksum();
    this.replayed = this.delivered.length > 0 ? createEmptyChecksum() : undefined;
  }

  async deliverResults(chunk: ResultChunk): Promise<void> {
    let content = decodeResultContent(chunk, this.request.format);
    const { replayed, delivered } = this;
    if (replayed) {
      const length = Math.min(content.length, delivered.length - replayed.length);
      updateChecksum(replayed, content.slice(0, length));
      if (replayed.length < delivered.length) return;
      if (replayed.digest.some((word, i) => word !== delivered.digest[i]))
        throw createReplayMismatchError(replayed, delivered);
      this.replayed = undefined;
      content = content.slice(length);
    }
    if (this.isEnabled) updateChecksum(delivered, content);
    await this.request.onResults({ ...chunk, content });
  }

  assertReplayComplete(): void {
    if (this.replayed) throw createReplayMismatchError(this.replayed, this.delivered);
  }
}

function updateChecksum(checksum: ResultChecksum, content: ResultChunk['content']): void {
  const { digest } = checksum;
  checksum.length += content.length;
  if (!Array.isArray(content)) digest[0] = crc32(content, digest[0]);
  else {
    for (const record of content) {
      const [low, high] = computeDigest(record);
      digest[0] = (digest[0] + low) | 0;
      digest[1] = (digest[1] + high) | 0;
    }
  }
}

const formatChecksum = ({ length, digest }: ResultChecksum) => `length ${length} and checksum ${digest.join(':')}`;

const createReplayMismatchError = (actual: ResultChecksum, expected: ResultChecksum) =>
  new MillraceError(
    'CANNOT_RECOVER',
    `The run cannot recover: results had already been delivered, and the replayed output does not match them (${formatChecksum(actual)}, expected ${formatChecksum(expected)}). Continuing would deliver duplicates.`,
    {
      hint: 'Write to a sink, or use subtasks or sortBy, whose result order is deterministic.',
    },
  );
