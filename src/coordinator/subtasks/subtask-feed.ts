/**
 * Writes a stage's records to a journal, for one attempt. A restarted stage replays journaled records in any order,
 * so they are matched by digest. New records are deferred until all journaled ones are matched, which verifies that
 * the input is unchanged. With `allowsChangedInput`, unmatched journaled records are superseded at the end.
 */
import { computeDigest } from '../../base/digest.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import { ensureCapacity } from '../../base/memory.ts';
import { formatCount } from '../../base/settings/units.ts';
import { KeyList } from '../../page/key-list.ts';
import { ABSENT, KeyTable } from '../../page/key-table.ts';
import type { SubtaskInput } from '../../plan/subtask.ts';
import type { Journal, StoredInput } from '../../store/journal.ts';
import type { SubtaskBacklog } from './subtask-backlog.ts';

interface SubtaskFeedOptions {
  taskCount: number;
  previousFeed: SubtaskFeed | undefined;
  allowsChangedInput: boolean;
}

function computeDigests(inputs: SubtaskInput[]): KeyList {
  const digests = new KeyList();
  for (const { record } of inputs) {
    // The leading 0 avoids a collision with the tag values that `KeyTable` reserves for the first word.
    digests.addWords(Int32Array.of(0, ...computeDigest(record)), 0, 3);
    digests.finishKey();
  }
  return digests;
}

export class SubtaskFeed {
  private knownDigests = new KeyTable();
  /** The number of journaled inputs that have not been replayed yet, by digest id. */
  private expectedCounts: Int32Array = new Int32Array(0);
  private missingCount = 0;
  private isIndexed = false;
  private lastOperation: Promise<unknown>;
  private hasChildren = false;
  private openTaskCount: number;
  private readonly allowsChangedInput: boolean;
  private readonly journal: Journal;

  constructor(
    private readonly backlog: SubtaskBacklog,
    { taskCount, previousFeed, allowsChangedInput }: SubtaskFeedOptions,
  ) {
    this.journal = backlog.journal;
    this.openTaskCount = taskCount;
    this.allowsChangedInput = allowsChangedInput;
    this.lastOperation = Promise.resolve(previousFeed?.lastOperation).then(async () => {
      await this.indexJournaledInputs();
      this.isIndexed = true;
    });
    this.lastOperation.catch(() => {});
  }

  /** True while some journaled inputs have not been replayed. */
  get isReplaying(): boolean {
    return !this.isIndexed || this.missingCount > 0;
  }

  /** Resolves once pending journal operations have completed, so that the journal's sealed state is current. */
  waitUntilReady(): Promise<void> {
    return this.enqueueOperation(async () => {});
  }

  addInputs(inputs: SubtaskInput[]): Promise<void> {
    return this.enqueueOperation(async () => {
      if (this.missingCount === 0) return this.appendInputs(inputs);
      const digestIds = this.knownDigests.findIds(computeDigests(inputs));
      const deferredInputs = inputs.filter(
        (_, i) => digestIds[i] === ABSENT || this.expectedCounts[digestIds[i]]-- <= 0,
      );
      this.missingCount -= inputs.length - deferredInputs.length;
      if (deferredInputs.length > 0) await this.journal.append({ held: deferredInputs });
      if (this.missingCount === 0) await this.appendDeferredInputs();
    });
  }

  finishTask(): Promise<void> {
    return this.enqueueOperation(async () => {
      if (--this.openTaskCount > 0) return;
      if (this.missingCount > 0 && this.allowsChangedInput) await this.supersedeMissingInputs();
      if (this.missingCount === 0) return this.journal.append({ sealed: [true] });
      throw new MillraceError(
        'CANNOT_RECOVER',
        `The input of subtasks no longer matches its journal: ${formatCount(this.missingCount)} journaled records were not replayed.`,
        {
          hint: 'Make the input deterministic, with no timestamps or random values, or start a new run.',
        },
      );
    });
  }

  private async supersedeMissingInputs(): Promise<void> {
    if (this.hasChildren) {
      throw new MillraceError(
        'CANNOT_RECOVER',
        `The rerun changed ${formatCount(this.missingCount)} input records of downstream subtasks that have spawned child subtasks. The journal does not record which children belong to the previous input.`,
        { hint: 'Start a new run.' },
      );
    }
    for await (const journaledInputs of this.readInputPages()) {
      const digestIds = this.knownDigests.findIds(computeDigests(journaledInputs));
      const missingInputs = journaledInputs.filter((_, i) => this.expectedCounts[digestIds[i]]-- > 0);
      if (missingInputs.length > 0)
        await this.backlog.supersedeInputs(missingInputs.map(({ id, unique }) => ({ id, unique })));
    }
    this.missingCount = 0;
    await this.appendDeferredInputs();
  }

  private async appendDeferredInputs(): Promise<void> {
    this.knownDigests = new KeyTable();
    for await (const page of this.journal.readPages('held')) await this.appendInputs(page);
    await this.journal.clearList('held');
  }

  /** Yields the journaled inputs that the stage is expected to replay. */
  private async *readInputPages(): AsyncGenerator<(StoredInput & { id: number })[]> {
    let nextId = 0;
    for await (const page of this.journal.readPages('inputs')) {
      this.hasChildren ||= page.some(({ isChild }) => isChild);
      yield page
        .map((input) => ({ ...input, id: nextId++ }))
        .filter(({ id, isChild }) => !isChild && !this.backlog.isSuperseded(id));
    }
  }

  private appendInputs(inputs: SubtaskInput[]): Promise<void> {
    return this.journal.append({
      inputs: inputs.map(({ record, label, unique }) => ({ record, label, unique, isChild: false })),
    });
  }

  private async indexJournaledInputs(): Promise<void> {
    if (this.journal.lengths.sealed > 0) return;
    if (this.journal.lengths.held > 0) await this.journal.clearList('held');
    for await (const journaledInputs of this.readInputPages()) {
      const digestIds = this.knownDigests.internKeys(computeDigests(journaledInputs));
      this.expectedCounts = ensureCapacity(this.expectedCounts, this.knownDigests.size);
      for (let i = 0; i < journaledInputs.length; i++) this.expectedCounts[digestIds[i]]++;
      this.missingCount += journaledInputs.length;
    }
  }

  private enqueueOperation(operation: () => Promise<void>): Promise<void> {
    const completion = this.lastOperation.then(operation);
    this.lastOperation = completion;
    return completion;
  }
}
