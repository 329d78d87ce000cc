/**
 * On-disk entries with synchronous lookup by key. Entries are stored in hash-sorted runs, which are merged as they
 * accumulate. A lookup reads one small page from each run whose Bloom filter matches the hash.
 */
import { NO_CODEC } from '../../base/codecs.ts';
import { KB } from '../../base/settings/units.ts';
import { decodeFrameBody, type Frame, sealFrame } from '../../page/frame.ts';
import type { KeyList } from '../../page/key-list.ts';
import { Page } from '../../page/page.ts';
import { PageEncoder } from '../../page/page-encoder.ts';
import type { SpillFile } from '../../page/spill.ts';
import type { OperatorContext } from '../../plan/operator.ts';

export interface StateEntry {
  /** The hash that determines the key group. */
  hash: number;
  /** The result of `KeyList.getKeyText`. */
  key: string;
  writtenAtMs: number;
  value: unknown;
}

export const decodeEntries = (frame: Frame): StateEntry[] => new Page<StateEntry>(decodeFrameBody(frame)).decodeRows();

const MIN_PAGE_BYTES = 2 * KB;
const INDEX_BYTES_PER_PAGE = 32;
const FILTER_BYTES_PER_ENTRY = 2;
/** The fraction of operator memory for filters, and also for indexes. At the limit, false positives and pages grow. */
const LOOKUP_MEMORY_FRACTION = 1 / 16;
const MIN_LOOKUP_BYTES = 4 * KB;
/** A run is merged with all newer runs when their total size reaches this multiple of its size. */
const MERGE_RATIO = 3;

/** A blocked Bloom filter: all bits of a hash are in one word, so a lookup reads one cache line. */
class BloomFilter {
  private readonly words: Int32Array;

  constructor(bytes: number) {
    this.words = new Int32Array(Math.ceil(bytes / 4));
  }

  add(hash: number): void {
    this.words[this.getWordIndex(hash)] |= BloomFilter.getBitMask(hash);
  }

  mayContain(hash: number): boolean {
    return (~this.words[this.getWordIndex(hash)] & BloomFilter.getBitMask(hash)) === 0;
  }

  private getWordIndex(hash: number): number {
    // Remix the hash, because the hashes of one task's keys share their high bits.
    return Math.floor((Math.imul(hash, 0x9e3779b1) >>> 0) * 2 ** -32 * this.words.length);
  }

  private static getBitMask(hash: number): number {
    return (1 << hash) | (1 << (hash >> 5)) | (1 << (hash >> 10)) | (1 << (hash >> 15));
  }
}

class SortedRun {
  count = 0;
  bytes = 0;
  lastWrittenAtMs = -Infinity;
  private readonly pageEndOffsets: number[] = [];
  private readonly firstHashes: number[] = [];
  private readonly lastHashes: number[] = [];

  constructor(
    readonly file: SpillFile,
    readonly filter: BloomFilter,
  ) {}

  write(entries: Iterable<StateEntry>, pageBytes: number): void {
    const encoder = new PageEncoder(Infinity, pageBytes);
    const pendingEntries: StateEntry[] = [];
    for (const entry of entries) {
      this.filter.add(entry.hash);
      this.lastWrittenAtMs = Math.max(this.lastWrittenAtMs, entry.writtenAtMs);
      if (pendingEntries.push(entry) >= encoder.rowsPerPage) this.append(pendingEntries.splice(0), encoder);
    }
    this.append(pendingEntries, encoder);
  }

  *readFrames(): Generator<Frame, void> {
    for (let pageIndex = 0; pageIndex < this.pageEndOffsets.length; pageIndex++) yield this.readFrame(pageIndex);
  }

  *findEntries(hash: number, key: string): Generator<StateEntry, void> {
    let pageIndex = 0;
    for (let end = this.pageEndOffsets.length; pageIndex < end;) {
      const middle = (pageIndex + end) >> 1;
      if (this.lastHashes[middle] < hash) pageIndex = middle + 1;
      else end = middle;
    }
    for (; pageIndex < this.pageEndOffsets.length && this.firstHashes[pageIndex] <= hash; pageIndex++)
      for (const entry of decodeEntries(this.readFrame(pageIndex)))
        if (entry.hash === hash && entry.key === key) yield entry;
  }

  private readFrame(pageIndex: number): Frame {
    const offset = pageIndex === 0 ? 0 : this.pageEndOffsets[pageIndex - 1];
    return this.file.read({ offset, length: this.pageEndOffsets[pageIndex] - offset });
  }

  private append(entries: StateEntry[], encoder: PageEncoder): void {
    let nextIndex = 0;
    for (const frame of encoder.encode(entries)) {
      this.firstHashes.push(entries[nextIndex].hash);
      nextIndex += Page.readRowCount(decodeFrameBody(frame));
      this.lastHashes.push(entries[nextIndex - 1].hash);
      this.bytes += this.file.append(sealFrame(frame, NO_CODEC)).length;
      this.pageEndOffsets.push(this.bytes);
    }
    this.count += entries.length;
  }
}

/** Yields the entries in hash order. For equal hashes, entries of the newest run are yielded first. */
function* mergeRuns(runs: SortedRun[]): Generator<StateEntry, void> {
  const cursors = runs.map((run) => ({ frames: run.readFrames(), entries: [] as StateEntry[], index: 0 }));
  for (;;) {
    let minCursor: (typeof cursors)[number] | undefined;
    for (const cursor of cursors) {
      if (cursor.index === cursor.entries.length) {
        const { value: frame } = cursor.frames.next();
        if (!frame) continue;
        cursor.entries = decodeEntries(frame);
        cursor.index = 0;
      }
      if (!minCursor || cursor.entries[cursor.index].hash <= minCursor.entries[minCursor.index].hash)
        minCursor = cursor;
    }
    if (!minCursor) return;
    yield minCursor.entries[minCursor.index++];
  }
}

const sumRunField = (runs: SortedRun[], field: 'bytes' | 'count') => runs.reduce((sum, run) => sum + run[field], 0);

/** Returns the indexes of `hashes` in ascending unsigned hash order, as `KeyedRuns.add` requires. */
export function sortIndexesByHash(hashes: ArrayLike<number>): Uint32Array {
  const pairs = new Uint32Array(2 * hashes.length);
  for (let i = 0; i < hashes.length; i++) {
    pairs[2 * i] = i;
    pairs[2 * i + 1] = hashes[i];
  }
  new BigUint64Array(pairs.buffer).sort();
  for (let i = 0; i < hashes.length; i++) pairs[i] = pairs[2 * i];
  return pairs.subarray(0, hashes.length);
}

export class KeyedRuns {
  /** Ordered from oldest to newest. */
  private runs: SortedRun[] = [];

  /** `compactEntries` selects the entries that a merge retains. It receives each key's entries newest first. */
  constructor(
    private readonly context: OperatorContext,
    private readonly compactEntries: (entries: Iterable<StateEntry>) => Iterable<StateEntry> = (entries) => entries,
  ) {}

  /** `entries` must be ordered by `sortIndexesByHash`. `entryCount` is an upper bound on their number. */
  add(entries: Iterable<StateEntry>, entryCount: number): void {
    const { runs } = this;
    this.write(entries, entryCount, 0);
    const from = runs.findIndex((run, i) => sumRunField(runs.slice(i + 1), 'bytes') >= MERGE_RATIO * run.bytes);
    if (from < 0) return;
    const mergedRuns = runs.splice(from);
    this.write(
      this.compactEntries(mergeRuns(mergedRuns)),
      sumRunField(mergedRuns, 'count'),
      sumRunField(mergedRuns, 'bytes'),
    );
    for (const run of mergedRuns) run.file.close();
  }

  /** Returns false if the Bloom filters show that `findEntries` would yield no entries. */
  mayContain(keys: KeyList, index: number): boolean {
    if (this.runs.length === 0) return false;
    const hash = keys.hashKey(index);
    for (const run of this.runs) if (run.filter.mayContain(hash)) return true;
    return false;
  }

  /** Yields the key's entries, from the newest run to the oldest. */
  *findEntries(keys: KeyList, index: number): Generator<StateEntry, void> {
    const hash = keys.hashKey(index) >>> 0;
    const key = keys.getKeyText(index);
    for (const run of this.runs.toReversed()) if (run.filter.mayContain(hash)) yield* run.findEntries(hash, key);
  }

  /** Yields every page frame, from the oldest run to the newest. */
  *readFrames(): Generator<Frame, void> {
    for (const run of this.runs) yield* run.readFrames();
  }

  /** Deletes the runs that contain no entry written after `cutoffMs`. */
  dropExpiredRuns(cutoffMs: number): void {
    for (const run of this.runs) if (run.lastWrittenAtMs <= cutoffMs) run.file.close();
    this.runs = this.runs.filter((run) => run.lastWrittenAtMs > cutoffMs);
  }

  private write(entries: Iterable<StateEntry>, entryCount: number, expectedBytes: number): void {
    const entryFraction = entryCount / (entryCount + sumRunField(this.runs, 'count'));
    const lookupBytes = Math.max(MIN_LOOKUP_BYTES, this.context.memoryBytes * LOOKUP_MEMORY_FRACTION * entryFraction);
    const run = new SortedRun(
      this.context.createSpillFile(),
      new BloomFilter(Math.min(lookupBytes, FILTER_BYTES_PER_ENTRY * entryCount)),
    );
    run.write(entries, Math.max(MIN_PAGE_BYTES, (expectedBytes * INDEX_BYTES_PER_PAGE) / lookupBytes));
    if (run.count > 0) this.runs.push(run);
  }
}
