/**
 * The state of each subtask in one journal, in about 10 bytes per subtask. Built lazily from the journal's index
 * entries and refreshed incrementally, so it adds no cost to a run until the first query.
 */
import { ensureCapacity } from '../../base/memory.ts';
import type { SubtaskState } from '../../client/api-types.ts';
import type { Journal, StoredAttempt } from '../../store/journal.ts';

export class SubtaskIndex {
  size = 0;
  private readonly readCounts = { results: 0, attempts: 0, reruns: 0, superseded: 0 };
  /** By subtask id: the position of its successful result in the `results` list plus 1, or 0 if there is none. */
  private successPositions: Int32Array = new Int32Array(0);
  /** By subtask id: 1 if the subtask was rejected and has not been rerun since. */
  private rejectFlags: Uint8Array = new Uint8Array(0);
  private failedAttemptCounts: Int32Array = new Int32Array(0);
  private supersededFlags: Uint8Array = new Uint8Array(0);
  private failedIds = new Set<number>();
  private succeededCount = 0;
  private rejectedCount = 0;
  private runningAttempts = new Map<number, StoredAttempt>();
  private lastSearch = { text: '', readCount: 0, matchFlags: new Uint8Array(0) as Uint8Array };

  constructor(readonly journal: Journal) {}

  get counts(): Record<SubtaskState, number> {
    const { size, succeededCount } = this;
    const [running, failed] = [this.runningAttempts.size, this.rejectedCount + this.failedIds.size];
    const counts = { waiting: size - running - succeededCount - failed, running, succeeded: succeededCount, failed };
    for (let id = 0; id < this.supersededFlags.length; id++) if (this.isSuperseded(id)) counts[this.getState(id)]--;
    return counts;
  }

  async refreshIndex(activeAttempts: ReadonlyMap<number, StoredAttempt> | undefined): Promise<void> {
    const { journal, readCounts } = this;
    const running = [...(activeAttempts ?? [])];
    // The run may write concurrently. This read order ensures that entries refer only to positions within `lengths`.
    const lengths = { failures: 0, reruns: 0, results: 0, attempts: 0, superseded: 0, inputs: 0 };
    const readRerunCount = () => journal.readStoredLength('reruns');
    do {
      lengths.reruns = await readRerunCount();
      lengths.results = await journal.readStoredLength('results');
    } while (lengths.reruns !== (await readRerunCount()));
    for (const kind of ['failures', 'attempts', 'superseded', 'inputs'] as const)
      lengths[kind] = await journal.readStoredLength(kind);
    this.size = lengths.inputs;
    this.successPositions = ensureCapacity(this.successPositions, this.size);
    this.rejectFlags = ensureCapacity(this.rejectFlags, this.size);
    this.failedAttemptCounts = ensureCapacity(this.failedAttemptCounts, this.size);
    await journal.forEachIndexEntry('results', readCounts.results, lengths.results, (indexEntry, position) => {
      readCounts.results++;
      if (indexEntry < 0) return this.adjustRejectCount(~indexEntry, 1);
      this.successPositions[indexEntry] = position + 1;
      this.succeededCount++;
    });
    await journal.forEachIndexEntry('reruns', readCounts.reruns, lengths.reruns, (id) => {
      readCounts.reruns++;
      this.adjustRejectCount(id, -1);
    });
    await journal.forEachIndexEntry('attempts', readCounts.attempts, lengths.attempts, (indexEntry) => {
      readCounts.attempts++;
      if (indexEntry < 0) this.failedAttemptCounts[~indexEntry]++;
    });
    await journal.forEachIndexEntry('superseded', readCounts.superseded, lengths.superseded, (id) => {
      readCounts.superseded++;
      this.supersededFlags = ensureCapacity(this.supersededFlags, id + 1);
      this.supersededFlags[id] = 1;
    });
    this.failedIds = new Set();
    await journal.forEachIndexEntry('failures', 0, lengths.failures, (id) => this.failedIds.add(id));
    this.runningAttempts = new Map();
    for (const [id, attempt] of running) if (this.getState(id) === 'waiting') this.runningAttempts.set(id, attempt);
  }

  getState(id: number): SubtaskState {
    if (this.successPositions[id] > 0) return 'succeeded';
    if (this.isRejected(id) || this.failedIds.has(id)) return 'failed';
    return this.runningAttempts.has(id) ? 'running' : 'waiting';
  }

  /** A superseded subtask is no longer part of the run, and is neither counted nor listed. */
  isSuperseded(id: number): boolean {
    return this.supersededFlags[id] === 1;
  }

  isRejected(id: number): boolean {
    return this.rejectFlags[id] > 0;
  }

  getAttemptCount(id: number): number {
    return this.failedAttemptCounts[id] + Number(this.successPositions[id] > 0 || this.runningAttempts.has(id));
  }

  /** Returns a flag per subtask: 1 if its label contains `text`. Caches the last search, which the console polls. */
  async searchLabels(text: string): Promise<Uint8Array> {
    // Compare in upper case, because lower-casing is context-sensitive (Greek final sigma).
    const query = text.toUpperCase();
    if (this.lastSearch.text !== query) this.lastSearch = { text: query, readCount: 0, matchFlags: new Uint8Array(0) };
    const { lastSearch } = this;
    lastSearch.matchFlags = ensureCapacity(lastSearch.matchFlags, this.size);
    await this.journal.forEachIndexEntry('inputs', lastSearch.readCount, this.size, (label, id) => {
      lastSearch.readCount++;
      if (label?.toUpperCase().includes(query)) lastSearch.matchFlags[id] = 1;
    });
    return lastSearch.matchFlags;
  }

  /** `ids` must be in ascending order. */
  async readLabels(ids: number[]): Promise<(string | null)[]> {
    const labels: (string | null)[] = [];
    let page = { position: 0, labels: labels.slice() };
    for (const id of ids) {
      if (id >= page.position + page.labels.length) page = await this.journal.readPageLabels(id);
      labels.push(page.labels[id - page.position]);
    }
    return labels;
  }

  async readHistory(id: number): Promise<{ attempts: StoredAttempt[]; result: { value: unknown } | undefined }> {
    const { journal } = this;
    const positions: number[] = [];
    await journal.forEachIndexEntry('attempts', 0, this.readCounts.attempts, (indexEntry, position) => {
      if (indexEntry === id || indexEntry === ~id) positions.push(position);
    });
    const result =
      this.successPositions[id] > 0 ? await journal.readEntry('results', this.successPositions[id] - 1) : undefined;
    const attempts = await Promise.all(positions.map((position) => journal.readEntry('attempts', position)));
    const lastAttempt = result ? { id, worker: result.worker, error: null, log: '' } : this.runningAttempts.get(id);
    if (lastAttempt && attempts.at(-1)?.error !== null) attempts.push(lastAttempt);
    return { attempts, result };
  }

  private adjustRejectCount(id: number, delta: number): void {
    this.rejectFlags[id] += delta;
    this.rejectedCount += delta;
  }
}
