/** An unfinished run. Executes it on the registered agents with the same coordinator as `millrace run`. */

import type { Readable } from 'node:stream';
import { createDeferred } from '../../base/async/deferred.ts';
import { setLongTimeout } from '../../base/async/timer.ts';
import { MillraceError } from '../../base/errors/errors.ts';
import type { Settings } from '../../base/settings/settings.ts';
import { formatVersionNotice, type LineChunk, type Overrides } from '../../client/api-types.ts';
import { type AgentRegistry, createDeployedJobSource } from '../../cluster/agent-registry.ts';
import { createCoordinator } from '../../cluster/launch.ts';
import type { Coordinator, RunOutcome } from '../../coordinator/coordinator.ts';
import type { Progress } from '../../coordinator/metrics/run-metrics.ts';
import type { SubtaskGroup } from '../../coordinator/subtasks/subtask-group.ts';
import { countLines } from '../../store/chunk-store.ts';
import type { RunRow } from '../../store/history-store.ts';
import { RunStore } from '../../store/run-store.ts';
import type { SessionContext } from '../context.ts';
import type { IngestStreams } from '../jobs/ingest-streams.ts';
import type { Schedule } from '../jobs/schedule.ts';
import type { JobVersion } from '../jobs/version.ts';
import { toRunView } from '../views.ts';
import { RunLog } from './run-log.ts';
import { RunResults } from './run-results.ts';

export interface DeployedJob {
  readonly name: string;
  currentVersion: JobVersion;
  schedule: Schedule | undefined;
  isPaused: boolean;
  dueAt: number | null;
  /** `running` and `queued` contain the job's unfinished runs, oldest first. */
  readonly running: Set<LiveRun>;
  readonly queued: Set<LiveRun>;
}

export interface PipeRequest {
  params?: Record<string, unknown>;
  input: Readable;
  signal: AbortSignal;
  /** Called with the run's id before any result. */
  onStart?(id: string): void;
  /** Receives each chunk of results. The returned promise applies backpressure to the run. */
  onResults(lines: LineChunk): Promise<void>;
}

interface ExecutionOptions {
  agentRegistry: AgentRegistry;
  streams: IngestStreams;
  onNoWorker(): void;
  onUnboundedSource(): void;
}

/** These settings may contain passwords and workers do not need them, so they are cleared before being sent. */
const REDACTED_WORKER_SETTINGS = { 'state.url': null, 'job.alert-url': null };

function throwMissingInputError(job: string): never {
  throw new MillraceError('BAD_USAGE', `The job ${job} reads '-', but only a /pipe run has an input stream.`, {
    hint: `Send the input to POST /v1/jobs/${encodeURIComponent(job)}/pipe.`,
  });
}

export class LiveRun {
  readonly abortController = new AbortController();
  /** Resolves when the terminal state is stored. Rejects if the run is handed over to the next leader. */
  readonly finished = createDeferred();
  progress: Progress | null = null;
  coordinator: Coordinator | undefined;
  /** Whether a previous coordinator may have stored part of the run's output. */
  isResumed = false;
  isUnbounded = false;
  groups: ReadonlyMap<number, SubtaskGroup> | undefined;
  pipe: PipeRequest | undefined;
  /** The job version that the run used before it was resumed. */
  private readonly previousVersion: number;

  constructor(
    private readonly context: SessionContext,
    readonly row: RunRow,
    readonly job: DeployedJob,
    readonly version: JobVersion,
  ) {
    this.previousVersion = row.version;
  }

  get overrides(): Overrides {
    return JSON.parse(this.row.overrides);
  }

  get settings(): Settings {
    return this.version.getSettings(this.overrides);
  }

  emitRunEvent(summary?: RunOutcome['summary']): void {
    this.context.watchers.notifyWatchers(this.row.id);
    this.context.emitEvent({ type: 'run', run: toRunView(this.row, this.version), summary });
  }

  /** Returns the outcome, even if the run fails. Rejects only on a database failure. */
  async executeRun({ agentRegistry, streams, onNoWorker, onUnboundedSource }: ExecutionOptions): Promise<RunOutcome> {
    const { context, row, version, pipe, overrides, isResumed } = this;
    const { id, job } = row;
    const { signal } = this.abortController;
    const log = new RunLog(context, id, !isResumed);
    const results = new RunResults(context, {
      id,
      onNote: (note) => this.setNote(note) && note !== null && log.writeLine(note),
    });
    const previousResults = isResumed ? await results.loadStoredChecksum() : undefined;
    const layers = version.getLayers(overrides);
    let cancelAlert = () => {};
    let offset = 0;
    if (isResumed) log.writeLine('The run resumes from its stored state.');
    if (row.version !== this.previousVersion) log.writeLine(formatVersionNotice(row, this.previousVersion));
    pipe?.onStart?.(id);
    this.coordinator = createCoordinator(
      {
        cluster: agentRegistry.createCluster({
          bundle: version.row.bundle,
          onLog: log.write,
          keepsWarm: pipe !== undefined,
        }),
        loadJob: () => createDeployedJobSource(job),
        params: version.getParams(overrides),
        layers: { ...layers, set: { ...layers.set, ...REDACTED_WORKER_SETTINGS } },
        format: 'ndjson',
        serverRun: { run: { id, scheduledAt: new Date(row.scheduled_at) }, store: new RunStore(context.db) },
        signal,
        retryState: JSON.parse(row.spent ?? 'null') ?? undefined,
        saveRetryState: (retryState) => {
          const savePromise = context.history.updateRun(id, { spent: JSON.stringify(retryState) });
          context.runInBackground(savePromise);
          return savePromise;
        },
        storedResults: previousResults,
        readStoredResults: (startOffset) => results.readResults(startOffset),
        retractResults: pipe ? undefined : () => results.retractResults(),
        openInput: () => pipe?.input ?? throwMissingInputError(job),
        getStreamLog: (name) => streams.getReadableLog(name, job),
        onUnboundedSource,
        onSubtasks: (groups) => {
          this.groups = groups;
        },
        onNotice: log.writeLine,
        onProgress: (progress) => {
          this.progress = progress;
          context.emitEvent({ type: 'progress', id, job, progress });
        },
        onWaiting: (isWaiting) => {
          this.setNote(isWaiting ? 'The run waits for a worker.' : null);
          cancelAlert();
          // Delay the alert by `worker.lease`, because workers need time to reconnect to a new leader.
          if (isWaiting) cancelAlert = setLongTimeout(this.settings['worker.lease'], onNoWorker);
        },
      },
      async ({ content }) => {
        const bytes = content as Uint8Array;
        if (bytes.length === 0) return;
        if (!pipe) return results.append(bytes);
        const chunk = { offset, count: countLines(bytes), bytes };
        offset += chunk.count;
        await pipe.onResults(chunk);
      },
    );
    const outcome = await this.coordinator.run();
    cancelAlert();
    await Promise.all([results.flush(), log.close()]);
    return outcome;
  }

  private setNote(note: string | null): boolean {
    if (this.row.note === note || this.abortController.signal.aborted) return false;
    this.row.note = note;
    this.emitRunEvent();
    return true;
  }
}
