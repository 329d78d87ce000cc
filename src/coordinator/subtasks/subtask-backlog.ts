/** The subtasks in a journal that have not yet been loaded into the scheduler. */
import { ensureCapacity } from '../../base/memory.ts';
import type { SubtaskInput, SubtaskResult } from '../../plan/subtask.ts';
import type { Journal } from '../../store/journal.ts';

export class SubtaskBacklog {
  /** The mean size of a subtask in the last loaded page. */
  subtaskBytes = 0;
  /** One bit per subtask id, set if the subtask has been loaded or has finished. */
  private claimedBitmap: Uint8Array = new Uint8Array(0);
  /** By subtask id: the journal position before which its rejects have been retracted by a rerun. */
  private rerunPositions: Int32Array = new Int32Array(0);
  private nextId = 0;
  /** 1 for each subtask whose input is no longer part of the run. */
  private supersededFlags: Uint8Array = new Uint8Array(0);
  private supersededCounts = { total: 0, finished: 0 };

  constructor(readonly journal: Journal) {}

  get counts(): { total: number; finished: number } {
    const { inputs, results, reruns } = this.journal.lengths;
    const { total, finished } = this.supersededCounts;
    return { total: inputs - total, finished: results - reruns - finished };
  }

  get hasUnloadedInputs(): boolean {
    return this.nextId < this.journal.lengths.inputs;
  }

  async open(): Promise<void> {
    const { journal } = this;
    for await (const reruns of journal.readPages('reruns')) this.recordReruns(reruns);
    await journal.forEachIndexEntry('results', 0, journal.lengths.results, (indexEntry, position) => {
      const id = indexEntry < 0 ? ~indexEntry : indexEntry;
      if (!this.isResultRetracted(id, position)) this.claimSubtask(id);
    });
    await journal.forEachIndexEntry('superseded', 0, journal.lengths.superseded, (id) => this.markSuperseded(id));
  }

  isSuperseded(id: number): boolean {
    return this.supersededFlags[id] === 1;
  }

  /** Marks `inputs` as superseded. None of them may have been loaded since the journal was opened. */
  async supersedeInputs(inputs: { id: number; unique: string | undefined }[]): Promise<void> {
    await this.journal.append({ superseded: inputs });
    for (const { id } of inputs) this.markSuperseded(id);
  }

  /** Returns false if subtask `id` was already claimed. */
  claimSubtask(id: number): boolean {
    const byteIndex = Math.floor(id / 8);
    const bitMask = 1 << (id % 8);
    this.claimedBitmap = ensureCapacity(this.claimedBitmap, byteIndex + 1);
    if (this.claimedBitmap[byteIndex] & bitMask) return false;
    this.claimedBitmap[byteIndex] |= bitMask;
    return true;
  }

  /** Claims each unclaimed subtask in the next page, and passes it to `onSubtask`. */
  async loadNextPage(onSubtask: (id: number, input: SubtaskInput) => void): Promise<void> {
    const { nextId } = this;
    const { position, page } = await this.journal.findPage('inputs', nextId);
    this.subtaskBytes = page.retainedBytes / page.count;
    let id = position;
    for (const { record, label } of page.decodeRows()) {
      if (this.claimSubtask(id)) onSubtask(id, { record, label, unique: undefined });
      id++;
    }
    // Do not advance if `requeueSubtasks` rewound `nextId` during the read.
    if (this.nextId === nextId) this.nextId = id;
  }

  /** `ids` must be the ids of rejected subtasks, in ascending order. */
  async requeueSubtasks(ids: number[]): Promise<void> {
    // A reject can be visible to a reader before `journal.lengths` includes it.
    await this.journal.waitForWrites();
    const { results } = this.journal.lengths;
    const reruns = ids.map((id) => ({ id, results }));
    await this.journal.append({ reruns });
    this.recordReruns(reruns);
    for (const id of ids) this.claimedBitmap[Math.floor(id / 8)] &= ~(1 << (id % 8));
    this.nextId = Math.min(this.nextId, ids[0]);
  }

  /** Clears the value and reject of retracted or superseded `results`. `position` is the first one's journal index. */
  maskStaleResults(results: SubtaskResult[], position: number): SubtaskResult[] {
    if (this.rerunPositions.length + this.supersededFlags.length === 0) return results;
    return results.map((result, i) =>
      this.isResultRetracted(result.id, position + i) || this.isSuperseded(result.id)
        ? { ...result, value: undefined, reject: undefined }
        : result,
    );
  }

  private markSuperseded(id: number): void {
    this.supersededFlags = ensureCapacity(this.supersededFlags, id + 1);
    this.supersededFlags[id] = 1;
    this.supersededCounts.total++;
    if (!this.claimSubtask(id)) this.supersededCounts.finished++;
  }

  private isResultRetracted(id: number, position: number): boolean {
    return position < (this.rerunPositions[id] ?? 0);
  }

  private recordReruns(reruns: { id: number; results: number }[]): void {
    for (const { id, results } of reruns) {
      this.rerunPositions = ensureCapacity(this.rerunPositions, id + 1);
      this.rerunPositions[id] = results;
    }
  }
}
