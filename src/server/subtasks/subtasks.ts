/** Lists, inspects, stops and reruns the subtasks of local and server runs. A subtask id is `node-position`. */

import { inspect } from 'node:util';
import { Mutex } from '../../base/async/mutex.ts';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { KB } from '../../base/settings/units.ts';
import {
  type RerunResult,
  SUBTASK_STATES,
  type SubtaskDetail,
  type SubtaskList,
  type SubtaskQuery,
  type TextPreview,
} from '../../client/api-types.ts';
import type { WorkerNames } from '../../coordinator/coordinator.ts';
import type { SubtaskGroup } from '../../coordinator/subtasks/subtask-group.ts';
import type { Database } from '../../store/database.ts';
import { Journal, NO_WORKER } from '../../store/journal.ts';
import { createConflictError } from '../conflict.ts';
import { SubtaskIndex } from './subtask-index.ts';

export interface SubtaskSource {
  /** The database that contains the run's journals, or `undefined` if the run has none. */
  db: Database | undefined;
  /** The groups passed to the run's `onSubtasks` callback. */
  groups: ReadonlyMap<number, SubtaskGroup> | undefined;
  isFinished: boolean;
  workerNames?: WorkerNames;
}

/** The failed subtasks of one operator, in ascending id order. */
export interface FailedSubtasks {
  node: number;
  ids: number[];
  /** The subset of `ids` that was rejected. The other subtasks failed the run. */
  rejectedIds: number[];
}

export interface SubtaskHost {
  /** Throws NOT_FOUND if there is no such run. */
  getSource(runId: string): Promise<SubtaskSource>;
  /** Reruns subtasks of a finished run. Returns the id of the run that executes them. */
  rerunFinishedRun(runId: string, failed: FailedSubtasks[]): Promise<string>;
}

interface SubtaskView extends SubtaskSource {
  indexes: SubtaskIndex[];
}

const DEFAULT_PAGE_SIZE = 100;
const MAX_PREVIEW_LENGTH = 16 * KB;
const MAX_LIST_LABEL_LENGTH = KB;
const MAX_INDEXED_RUNS = 8;
const UNLIMITED_INSPECT_OPTIONS = { depth: null, maxArrayLength: null, maxStringLength: null };

const formatSubtaskId = ({ journal }: SubtaskIndex, position: number) => `${journal.node}-${position}`;
const parseSubtaskId = (id: string) => (/^\d+-\d+$/.test(id) ? id.split('-').map(Number) : []);

function locateSubtask({ indexes }: SubtaskView, id: string): [SubtaskIndex, number] {
  const [node, position] = parseSubtaskId(id);
  const index = indexes.find(({ journal }) => journal.node === node);
  if (index && position < index.size && !index.isSuperseded(position)) return [index, position];
  throw new MillraceError('NOT_FOUND', `The run has no subtask ${inspectValue(id)}.`, {
    hint: 'GET /v1/runs/:id/subtasks lists the subtask ids.',
  });
}

function findFailedSubtasks(index: SubtaskIndex, onlyId?: number): FailedSubtasks {
  const ids: number[] = [];
  const endId = onlyId === undefined ? index.size : onlyId + 1;
  for (let id = onlyId ?? 0; id < endId; id++)
    if (index.getState(id) === 'failed' && !index.isSuperseded(id)) ids.push(id);
  return { node: index.journal.node, ids, rejectedIds: ids.filter((id) => index.isRejected(id)) };
}

export class Subtasks {
  /** LRU cache by run id. The most recently used entry is last. */
  private readonly indexCache = new Map<string, Map<number, SubtaskIndex>>();
  /** Prevents two concurrent requests from rerunning the same failed subtask. */
  private readonly mutex = new Mutex();

  constructor(private readonly host: SubtaskHost) {}

  listSubtasks(runId: string, { state, search, after, limit = DEFAULT_PAGE_SIZE }: SubtaskQuery): Promise<SubtaskList> {
    return this.withView(runId, async (view) => {
      const [afterIndex, afterId] = after === undefined ? [] : locateSubtask(view, after);
      const counts = { waiting: 0, running: 0, succeeded: 0, failed: 0 };
      const list: SubtaskList = { counts, matches: 0, subtasks: [], next: null };
      let isPastCursor = afterIndex === undefined;
      let hasMore = false;
      for (const index of view.indexes) {
        const indexCounts = index.counts;
        for (const subtaskState of SUBTASK_STATES) counts[subtaskState] += indexCounts[subtaskState];
        const matchFlags = search ? await index.searchLabels(search) : undefined;
        const startId = isPastCursor ? 0 : index === afterIndex ? (afterId as number) + 1 : index.size;
        isPastCursor ||= index === afterIndex;
        const ids: number[] = [];
        for (let id = 0; id < index.size; id++) {
          if ((matchFlags && !matchFlags[id]) || (state && index.getState(id) !== state) || index.isSuperseded(id))
            continue;
          list.matches++;
          if (id < startId) continue;
          if (list.subtasks.length + ids.length < limit) ids.push(id);
          else hasMore = true;
        }
        const labels = await index.readLabels(ids);
        for (const [i, id] of ids.entries()) {
          const label = labels[i]?.slice(0, MAX_LIST_LABEL_LENGTH) ?? null;
          list.subtasks.push({
            id: formatSubtaskId(index, id),
            label,
            state: index.getState(id),
            attempts: index.getAttemptCount(id),
          });
        }
      }
      return { ...list, next: hasMore ? list.subtasks[limit - 1].id : null };
    });
  }

  getDetail(runId: string, subtaskId: string, isUntruncated = false): Promise<SubtaskDetail> {
    const maxLength = isUntruncated ? Infinity : MAX_PREVIEW_LENGTH;
    const createPreview = (text: string): TextPreview => ({
      text: text.slice(0, maxLength),
      isCut: text.length > maxLength,
    });
    const truncateText = (text: string | null) =>
      text !== null && text.length > maxLength ? `${text.slice(0, maxLength)}…` : text;
    return this.withView(runId, async (view) => {
      const [index, id] = locateSubtask(view, subtaskId);
      const { record, label = null } = await index.journal.readEntry('inputs', id);
      const { attempts, result } = await index.readHistory(id);
      return {
        id: formatSubtaskId(index, id),
        label: truncateText(label),
        state: index.getState(id),
        input: createPreview(inspect(record, UNLIMITED_INSPECT_OPTIONS)),
        result: result ? createPreview(inspect(result.value, UNLIMITED_INSPECT_OPTIONS)) : null,
        attempts: attempts.map(({ worker, error, log }, i) => ({
          attempt: i + 1,
          worker: worker === NO_WORKER ? null : String(worker),
          workerName: view.workerNames?.[worker] ?? null,
          error: truncateText(error),
          log: createPreview(log),
        })),
      };
    });
  }

  stopSubtask(runId: string, subtaskId: string): Promise<void> {
    return this.withView(runId, async (view) => {
      const [index, id] = locateSubtask(view, subtaskId);
      const state = index.getState(id);
      const group = view.groups?.get(index.journal.node);
      if (state === 'succeeded' || state === 'failed')
        throw createConflictError(
          `The subtask ${subtaskId} has already ${state}.`,
          'Only a waiting or running subtask can be stopped.',
        );
      if (!group?.isOpen)
        throw createConflictError(
          `Cannot stop the subtask ${subtaskId}: its operator is not active in the run ${runId}.`,
          'A subtask can be stopped only while its operator is running.',
        );
      await group.requests.stop(id);
    });
  }

  /** Reruns `subtaskId`, or all failed subtasks if it is omitted. */
  rerunSubtasks(runId: string, subtaskId?: string): Promise<RerunResult> {
    return this.withView(runId, async (view) => {
      const selected =
        subtaskId === undefined
          ? view.indexes.map((index) => findFailedSubtasks(index))
          : [findFailedSubtasks(...locateSubtask(view, subtaskId))];
      const failed = selected.filter(({ ids }) => ids.length > 0);
      const count = failed.reduce((sum, { ids }) => sum + ids.length, 0);
      if (count === 0) {
        const messagePrefix =
          subtaskId === undefined ? `No subtask of the run ${runId} has` : `The subtask ${subtaskId} has not`;
        throw createConflictError(
          `${messagePrefix} failed.`,
          'Only a failed subtask can be rerun. To repeat all subtasks, start a new run.',
        );
      }
      if (view.isFinished) return { run: await this.host.rerunFinishedRun(runId, failed), count };
      if (
        !failed.every(
          ({ node, ids, rejectedIds }) => view.groups?.get(node)?.isOpen && rejectedIds.length === ids.length,
        )
      )
        throw createConflictError(
          `The run ${runId} cannot accept rerun results: the subtasks' operator is not active, or a subtask has failed the run.`,
          'Rerun the subtasks after the run has finished.',
        );
      await Promise.all(failed.map(({ node, ids }) => view.groups?.get(node)?.requests.rerunSubtasks(ids)));
      return { run: runId, count };
    });
  }

  private withView<T>(runId: string, callback: (view: SubtaskView) => Promise<T>): Promise<T> {
    return this.mutex.runExclusive(async () => {
      const source = await this.host.getSource(runId);
      const cachedIndexes = this.indexCache.get(runId);
      const indexes = new Map<number, SubtaskIndex>();
      for (const journal of source.db ? await Journal.listJournals(source.db, runId) : []) {
        const cachedIndex = cachedIndexes?.get(journal.node);
        const index = cachedIndex?.journal.db === journal.db ? cachedIndex : new SubtaskIndex(journal);
        await index.refreshIndex(source.groups?.get(journal.node)?.attempts.inProgress);
        indexes.set(journal.node, index);
      }
      this.indexCache.delete(runId);
      if (indexes.size > 0) this.indexCache.set(runId, indexes);
      for (const evictedRunId of [...this.indexCache.keys()].slice(0, -MAX_INDEXED_RUNS))
        this.indexCache.delete(evictedRunId);
      return callback({ ...source, indexes: [...indexes.values()] });
    });
  }
}
