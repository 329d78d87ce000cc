/** A run's identity and its record in `RunStore`. Only runs that a later attempt could resume are stored. */

import { setTimeout as sleep } from 'node:timers/promises';
import { Mutex } from '../../base/async/mutex.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import type { Settings } from '../../base/settings/settings.ts';
import { formatDuration } from '../../base/settings/units.ts';
import { getFileSystem } from '../../files/file-systems.ts';
import { createRandomId } from '../../files/temp-directory.ts';
import type { RunInfo } from '../../plan/job.ts';
import type { ExecutionPlan } from '../../protocol/rpc.ts';
import { DATABASE_FILE, type Database, type DatabaseLocation } from '../../store/database.ts';
import type { Journal } from '../../store/journal.ts';
import { type RunIdentity, RunStore, type StoredRun } from '../../store/run-store.ts';
import { deserializeRecovery, type RecoveryState, serializeRecovery } from '../recovery/stored-recovery.ts';
import type { RunRequest } from '../request.ts';
import { LEASE_MARGIN_MS } from '../workers/cluster.ts';
import { getCheckpointDirectory, getSpoolDirectory } from './run-files.ts';

/** The size of each run generation's epoch range. Later generations have higher epochs. */
const EPOCHS_PER_GENERATION = 2 ** 36;

/** Params are stored as a hash because they may contain a password. */
function hashParams(params: RunRequest['params']): string {
  const entries = Object.entries(params).map(([name, value]) => [
    name,
    value instanceof Date ? value.toISOString() : String(value),
  ]);
  const text = JSON.stringify(entries.sort(([a], [b]) => (a < b ? -1 : 1)));
  return process.getBuiltinModule('node:crypto').hash('sha256', text);
}

export class RunRecord {
  recovery: RecoveryState = {};
  jobName = '';
  /** True if this is a server run whose previous coordinator exited without stopping its workers. */
  private wasAbandoned = false;
  private run: RunInfo;
  private settings!: Settings;
  private store: RunStore | undefined;
  private storedRun: StoredRun | undefined;
  private isOwner = false;
  private isStorePinned = false;
  private isJournalRetained = false;
  private epoch = 0;
  private isResumed = false;
  private openCount = 0;
  private readonly saveMutex = new Mutex();

  constructor(private readonly request: RunRequest) {
    this.run = request.serverRun?.run ?? { id: createRandomId(), scheduledAt: new Date() };
  }

  /** Allocates `count` consecutive epochs and returns the first. */
  readonly allocateEpochs = (count = 1): number => {
    const firstEpoch = this.epoch + 1;
    this.epoch += count;
    return firstEpoch;
  };

  get database(): Database | undefined {
    return this.store?.db;
  }

  /** True for a retry or a resumed run, where a previous attempt may already have made calls. */
  get isContinued(): boolean {
    return this.openCount > 1 || this.isResumed;
  }

  /** True if a previous coordinator decided to commit, so that only the commit remains. */
  get mustCommit(): boolean {
    return this.openCount === 0 && this.recovery.sinks?.prepared !== undefined;
  }

  async loadServerRun(): Promise<void> {
    const storedRun = await this.request.serverRun?.store.findRun(this.run.id);
    if (storedRun) this.restoreStoredRun(storedRun);
    this.wasAbandoned = storedRun !== undefined && storedRun.owner_pid !== 0;
  }

  /** Waits for `worker.lease` if the run was abandoned, since the previous coordinator's workers may be running. */
  async waitForLeaseExpiry(): Promise<void> {
    if (!this.wasAbandoned) return;
    this.request.onNotice?.(
      `The run waits for worker.lease (${formatDuration(this.settings['worker.lease'])}), until the previous coordinator's workers are guaranteed to have exited.`,
    );
    await sleep(this.settings['worker.lease'] + LEASE_MARGIN_MS, undefined, { ref: false });
    this.wasAbandoned = false;
  }

  async resolveRunInfo(jobName: string, settings: Settings): Promise<RunInfo> {
    this.jobName = jobName;
    this.settings = settings;
    if (this.storedRun || !this.request.shouldResume) return this.run;
    this.store ??= await RunStore.openIfExists(this.databaseLocation);
    const storedRun = await this.store?.findLastUnfinishedRun(this.identity);
    if (!storedRun) {
      throw new MillraceError(
        'BAD_USAGE',
        `There is nothing to resume: ${settings['state.dir']} has no unfinished run of ${jobName} with these params.`,
        {
          hint: 'Check the params and state.dir, or omit --resume to start a new run. Only a job with subtasks, a spool or checkpoints can be resumed.',
        },
      );
    }
    this.restoreStoredRun(storedRun);
    return this.run;
  }

  async open({ fingerprint, graph, plannerContext, tickets: writeHandles, policies }: ExecutionPlan): Promise<void> {
    this.openCount++;
    if (this.storedRun) {
      assertFingerprintMatches(this.storedRun, fingerprint);
      return this.acquireOwnership();
    }
    const hasSideEffects = this.request.serverRun && Object.keys({ ...writeHandles, ...policies }).length > 0;
    if (
      !hasSideEffects &&
      !plannerContext.hasSpool &&
      plannerContext.mode !== 'checkpointed' &&
      graph.stages.every(({ feeds }) => feeds === undefined)
    )
      return;
    const { id, scheduledAt } = this.run;
    const row = { id, ...this.identity, ...fingerprint, scheduled_at: scheduledAt.getTime(), generation: 0 };
    this.markOwned(await (await this.openStore()).createRun(row));
  }

  async acquireOwnership(): Promise<void> {
    if (!this.isOwner) this.markOwned(await (await this.openStore()).claimRun(this.storedRun as StoredRun));
  }

  /** Merges `change` into `recovery`, and resolves once it is persisted. */
  async saveRecovery(change: RecoveryState): Promise<void> {
    const { store } = this;
    if (!store || !this.isOwner) return;
    Object.assign(this.recovery, change);
    await this.saveMutex.runExclusive(() => store.saveRecovery(this.run.id, serializeRecovery(this.recovery)));
    // Sink commits and log trimming depend on the checkpoint, so it must be durable across a power failure.
    if (change.stream) await store.db.sync();
  }

  getJournal(nodeId: number): Journal {
    return (this.store as RunStore).createJournal(this.run.id, nodeId);
  }

  /** `shouldDiscard` deletes a new streaming run that failed before any task started, so `--resume` cannot pick it. */
  async close(hasSucceeded: boolean, { shouldDiscard }: { shouldDiscard: boolean }): Promise<void> {
    const { store, storedRun, isOwner } = this;
    const { serverRun, cluster, onNotice, retainsJournal = false } = this.request;
    try {
      if (store && storedRun && isOwner && shouldDiscard && !serverRun && !this.isResumed) {
        await store.releaseRun(storedRun);
        await store.removeRuns([storedRun.id]);
        await this.removeRunDirectories([storedRun.id]);
        this.storedRun = undefined;
        this.recovery = {};
      } else if (store && storedRun && isOwner) {
        // A server run's record is retained, so clear its reference to the spool that is about to be deleted.
        if (hasSucceeded && serverRun && this.recovery.spool) await this.saveRecovery({ spool: undefined });
        const isFinished = hasSucceeded && !serverRun;
        const abandonedRunIds = isFinished ? await store.finishRun(storedRun.id, this.identity, retainsJournal) : [];
        this.isJournalRetained = isFinished && retainsJournal;
        if (!isFinished && !this.wasAbandoned) this.storedRun = await store.releaseRun(storedRun);
        if (hasSucceeded || cluster.isInThread) await this.removeRunDirectories([storedRun.id, ...abandonedRunIds]);
      }
    } catch (error) {
      // A cleanup error must not replace the run's outcome.
      onNotice?.((error as Error).message);
    }
    this.isOwner = false;
    if (!this.isStorePinned && !retainsJournal) await this.closeStore();
  }

  /** Keeps the database open until `closeStore`. A second SQLite connection could block the thread on a lock. */
  async pinDatabase(): Promise<Database> {
    this.isStorePinned = true;
    return (await this.openStore()).db;
  }

  async closeStore(): Promise<void> {
    const { store } = this;
    this.store = undefined;
    if (this.isJournalRetained) await store?.finishRun(this.run.id, this.identity);
    await store?.close();
  }

  private get identity(): RunIdentity {
    return { job: this.jobName, params: hashParams(this.request.params) };
  }

  /** An in-thread Flow has no job name to resume by, so its journal is in the temporary directory. */
  private get databaseLocation(): DatabaseLocation {
    return this.request.cluster.isInThread ? this.request.tempDirectory.resolvePath(DATABASE_FILE) : this.settings;
  }

  private async openStore(): Promise<RunStore> {
    this.store ??= this.request.serverRun?.store ?? (await RunStore.open(this.databaseLocation));
    return this.store;
  }

  private restoreStoredRun(storedRun: StoredRun): void {
    this.storedRun = storedRun;
    this.isResumed = true;
    this.recovery = deserializeRecovery(storedRun);
    this.run = { id: storedRun.id, scheduledAt: new Date(storedRun.scheduled_at) };
  }

  private markOwned(storedRun: StoredRun): void {
    this.storedRun = storedRun;
    this.isOwner = true;
    this.epoch = storedRun.generation * EPOCHS_PER_GENERATION;
  }

  /** A server run retains its last checkpoint, which is a later coordinator's only record that the stream ended. */
  private async removeRunDirectories(runIds: string[]): Promise<void> {
    const { settings, request, recovery } = this;
    const hasCheckpoints = recovery.stream !== undefined && !request.serverRun;
    this.recovery.spool = undefined;
    for (const id of new Set(runIds)) {
      for (const directory of [getSpoolDirectory(settings, id), hasCheckpoints && getCheckpointDirectory(settings, id)])
        if (directory) await getFileSystem(directory).remove(directory);
    }
  }
}

function assertFingerprintMatches(storedRun: StoredRun, fingerprint: ExecutionPlan['fingerprint']): void {
  for (const [field, description] of [
    ['plan', "job's plan"],
    ['inputs', 'input'],
  ] as const) {
    const [storedLines, currentLines] = [storedRun[field], fingerprint[field]].map((lines) => lines.split('\n'));
    const mismatchIndex = [...storedLines, ''].findIndex((line, i) => line !== (currentLines[i] ?? ''));
    if (mismatchIndex < 0) continue;
    throw new MillraceError(
      'CANNOT_RECOVER',
      `The ${description} no longer matches the journal of run ${storedRun.id}: entry ${mismatchIndex + 1} is ${currentLines[mismatchIndex] ?? 'absent'}, expected ${storedLines[mismatchIndex] ?? 'no entry'}.`,
      {
        hint: 'Undo the change, or omit --resume to start a new run.',
      },
    );
  }
}
