/**
 * A key-value store with bounded memory and synchronous lookups. Recent keys are in a `MemTable`, which spills to disk
 * when full. A key that has not been written for `ttlMs` is treated as absent, and a later sweep frees its space.
 */
import { ensureCapacity, estimateBytes } from '../../base/memory.ts';
import { KB } from '../../base/settings/units.ts';
import type { Frame } from '../../page/frame.ts';
import { KeyList } from '../../page/key-list.ts';
import { KeyTable } from '../../page/key-table.ts';
import { getKeyGroup, getOwnerPartition } from '../../page/key-words.ts';
import { PageEncoder } from '../../page/page-encoder.ts';
import type { OperatorContext } from '../../plan/operator.ts';
import { GeneratorOperator } from '../generator-operator.ts';
import { TABLE_MEMORY_FRACTION } from '../key-extractor.ts';
import { decodeEntries, KeyedRuns, type StateEntry, sortIndexesByHash } from './keyed-state-runs.ts';

/** The status of a `MemTable` entry. A new key is `unknown` until it has been looked up on disk. */
const EntryStatus = { unknown: 0, read: 1, written: 2 } as const;
/** The bytes per key in the `MemTable` arrays and in the arrays that sort the keys for a spill. */
const BYTES_PER_KEY = 40;
/** The garbage collector lets the heap grow to a multiple of the size of its live objects. */
const HEAP_OVERHEAD = 3;
/** The excess over `limitBytes` that triggers a spill within a batch, which repeats the batch's key lookups. */
const MIN_VALUE_BYTES = 64 * KB;
const SNAPSHOT_CHUNK_BYTES = 256 * KB;
const ENCODE_BATCH_SIZE = 1024;

const estimateHeapBytes = (value: unknown) => (value === undefined ? 0 : HEAP_OVERHEAD * estimateBytes(value));

class MemTable {
  readonly table = new KeyTable();
  readonly values: unknown[] = [];
  statuses: Uint8Array = new Uint8Array(0);
  writtenAtMs: Float64Array = new Float64Array(0);
  valueBytes = 0;
  /** Cached, because a value may have been mutated before it is replaced. */
  private valueSizes: Int32Array = new Int32Array(0);

  get retainedBytes(): number {
    return this.table.retainedBytes + BYTES_PER_KEY * this.table.size + this.valueBytes;
  }

  internKeys(keys: KeyList): Int32Array {
    const ids = this.table.internKeys(keys);
    const { size } = this.table;
    this.statuses = ensureCapacity(this.statuses, size);
    this.writtenAtMs = ensureCapacity(this.writtenAtMs, size);
    this.valueSizes = ensureCapacity(this.valueSizes, size);
    return ids;
  }

  putEntry(id: number, value: unknown, writtenAtMs: number, status: number): void {
    this.statuses[id] = status;
    this.writtenAtMs[id] = writtenAtMs;
    if (value === undefined && this.valueSizes[id] === 0) return;
    const bytes = estimateHeapBytes(value);
    this.valueBytes += bytes - this.valueSizes[id];
    this.valueSizes[id] = bytes;
    // V8 would convert a sparse array to dictionary mode.
    while (this.values.length < id) this.values.push(undefined);
    this.values[id] = value;
  }

  /** Returns the ids of the keys that were written after `timeMs` and have not been spilled. */
  findIdsWrittenAfter(timeMs: number): Uint32Array {
    const ids = new Uint32Array(this.table.size);
    let count = 0;
    for (let id = 0; id < ids.length; id++)
      if (this.statuses[id] === EntryStatus.written && this.writtenAtMs[id] > timeMs) ids[count++] = id;
    return ids.subarray(0, count);
  }

  *readEntries(ids: Uint32Array): Generator<StateEntry, void> {
    const { keys } = this.table;
    for (const id of ids)
      yield {
        hash: keys.hashKey(id) >>> 0,
        key: keys.getKeyText(id),
        writtenAtMs: this.writtenAtMs[id],
        value: this.values[id],
      };
  }

  copyEntries(ids: Uint32Array): MemTable {
    const copy = new MemTable();
    copy.internKeys(KeyList.unpackKeys(this.table.keys.selectKeys(ids)));
    for (let i = 0; i < ids.length; i++)
      copy.putEntry(i, this.values[ids[i]], this.writtenAtMs[ids[i]], EntryStatus.written);
    return copy;
  }
}

export class KeyedState {
  private memTable = new MemTable();
  private readonly runs: KeyedRuns;
  private readonly limitBytes: number;
  private keys = new KeyList();
  private ids: Int32Array = new Int32Array(0);
  /** Wall-clock time, which remains valid after a restore. Never decreases, so expired values cannot reappear. */
  private nowMs = Date.now();
  private sweptAtMs = this.nowMs;

  constructor(
    private readonly context: OperatorContext,
    private readonly ttlMs = Infinity,
  ) {
    this.limitBytes = context.memoryBytes * TABLE_MEMORY_FRACTION;
    this.runs = new KeyedRuns(context, (entries) => this.compactEntries(entries));
  }

  /** Starts a batch. The `index` parameter of `has`, `get` and `set` is an index into `keys`. */
  beginBatch(keys: KeyList): void {
    this.advanceClock();
    if (this.memTable.retainedBytes > this.limitBytes) this.spill();
    this.keys = keys;
    this.ids = this.memTable.internKeys(keys);
  }

  has(index: number): boolean {
    if (this.memTable.valueBytes > this.limitBytes + MIN_VALUE_BYTES) this.beginBatch(this.keys);
    const { memTable, runs, keys } = this;
    const id = this.ids[index];
    if (memTable.statuses[id] === EntryStatus.unknown) {
      const entry = runs.mayContain(keys, index) ? runs.findEntries(keys, index).next().value : undefined;
      memTable.putEntry(id, entry?.value, entry?.writtenAtMs ?? -Infinity, EntryStatus.read);
    }
    return memTable.writtenAtMs[id] > this.expiryCutoffMs;
  }

  /** Valid only directly after `has(index)` returns true. A caller that mutates the value must call `set`. */
  get(index: number): unknown {
    return this.memTable.values[this.ids[index]];
  }

  set(index: number, value: unknown): void {
    this.memTable.putEntry(this.ids[index], value, this.nowMs, EntryStatus.written);
  }

  /** Yields pages of entries. If a key occurs more than once, its last entry takes precedence. */
  *snapshot(): Generator<Frame[], void> {
    this.advanceClock();
    const chunk: Frame[] = [];
    let bytes = 0;
    for (const frame of this.readFrames()) {
      chunk.push(frame);
      bytes += frame.length;
      if (bytes < SNAPSHOT_CHUNK_BYTES) continue;
      yield chunk.splice(0);
      bytes = 0;
    }
    if (chunk.length > 0) yield chunk;
  }

  restore(chunk: Frame[]): void {
    const { taskIndex, taskCount } = this.context;
    const entries = chunk
      .flatMap(decodeEntries)
      .filter(({ hash }) => getOwnerPartition(getKeyGroup(hash), taskCount) === taskIndex);
    const keys = new KeyList();
    for (const { key } of entries) keys.addKeyText(key);
    this.beginBatch(keys);
    for (const [i, { value, writtenAtMs }] of entries.entries())
      this.memTable.putEntry(this.ids[i], value, Math.min(writtenAtMs, this.nowMs), EntryStatus.written);
  }

  close(): void {
    this.runs.dropExpiredRuns(Infinity);
    this.memTable = new MemTable();
  }

  private get expiryCutoffMs(): number {
    return this.nowMs - this.ttlMs;
  }

  private advanceClock(): void {
    this.nowMs = Math.max(this.nowMs, Date.now());
    if (this.nowMs - this.sweptAtMs < this.ttlMs) return;
    this.sweptAtMs = this.nowMs;
    this.runs.dropExpiredRuns(this.expiryCutoffMs);
    this.memTable = this.memTable.copyEntries(this.memTable.findIdsWrittenAfter(this.expiryCutoffMs));
  }

  private spill(): void {
    const { memTable } = this;
    const ids = memTable.findIdsWrittenAfter(this.expiryCutoffMs);
    const order = sortIndexesByHash(ids.map((id) => memTable.table.keys.hashKey(id)));
    this.memTable = new MemTable();
    if (ids.length > 0) this.runs.add(memTable.readEntries(order.map((i) => ids[i])), ids.length);
  }

  private *readFrames(): Generator<Frame, void> {
    yield* this.runs.readFrames();
    const encoder = new PageEncoder();
    const ids = this.memTable.findIdsWrittenAfter(this.expiryCutoffMs);
    for (let from = 0; from < ids.length; from += ENCODE_BATCH_SIZE)
      yield* encoder.encode([...this.memTable.readEntries(ids.subarray(from, from + ENCODE_BATCH_SIZE))]);
  }

  private *compactEntries(entries: Iterable<StateEntry>): Generator<StateEntry, void> {
    let hash = -1;
    let seenKeys: string[] = [];
    for (const entry of entries) {
      if (entry.hash !== hash) seenKeys = [entry.key];
      else if (seenKeys.includes(entry.key)) continue;
      else seenKeys.push(entry.key);
      hash = entry.hash;
      if (entry.writtenAtMs > this.expiryCutoffMs) yield entry;
    }
  }
}

/** The base of an operator whose only state is a `KeyedState`. */
export abstract class KeyedOperator extends GeneratorOperator<unknown, unknown> {
  protected readonly state: KeyedState;

  constructor(context: OperatorContext, ttlMs: number | undefined) {
    super();
    this.state = new KeyedState(context, ttlMs);
  }

  snapshot(): Iterable<Frame[]> {
    return this.state.snapshot();
  }

  restore(chunk: Frame[]): void {
    this.state.restore(chunk);
  }

  close(): void {
    this.state.close();
  }
}
