/**
 * The server's operations, independent of HTTP. Methods throw a usage error, `NOT_FOUND`, `CONFLICT`, `GONE` or
 * `TOO_MANY`. They throw `UNAVAILABLE` if this server is not the leader or cannot write to the database.
 */

import type { Logger } from 'pino';
import { type Observable, Subject } from 'rxjs';
import { waitWithTimeout } from '../base/async/timer.ts';
import { MillraceError } from '../base/errors/errors.ts';
import {
  readEnvironmentSettings,
  resolveSettings,
  type SettingLayers,
  type Settings,
} from '../base/settings/settings.ts';
import { formatBytes, formatCount } from '../base/settings/units.ts';
import type {
  Job,
  JobDetail,
  LineChunk,
  Overrides,
  Run,
  RunDetail,
  RunQuery,
  ServerEvent,
  SettingView,
  WorkerStatus,
} from '../client/api-types.ts';
import type { AgentRegistry } from '../cluster/agent-registry.ts';
import { computeBundleDigest } from '../cluster/deployment.ts';
import type { Charts } from '../coordinator/metrics/charts.ts';
import { Database } from '../store/database.ts';
import type { StreamLog } from '../store/stream-log.ts';
import { createConflictError } from './conflict.ts';
import { toJobDetail, toJobView } from './jobs/catalog.ts';
import { parseSchedule } from './jobs/schedule.ts';
import { toJson } from './jobs/version.ts';
import { createUnavailableError, Leadership } from './leadership/leadership.ts';
import { Term, type TermOptions } from './leadership/term.ts';
import { CANCEL_TIMEOUT_MS, LIMITS, type Limits } from './limits.ts';
import type { PipeRequest } from './runs/live-run.ts';
import { createAlreadyFinishedError, toRunDetail } from './runs/run-reader.ts';
import { assertNoSuccessor } from './subtasks/server-subtasks.ts';
import type { Subtasks } from './subtasks/subtasks.ts';
import { toRunView, toSettingViews } from './views.ts';

export type { PipeRequest };

export interface ServiceOptions {
  /** The layers from `--config` and `--set`. `Service.open` adds the environment layer. */
  layers: SettingLayers;
  workerCount: number;
  log: Logger;
  limits?: Partial<Limits>;
  /** Aborts the connection retries while the database is unavailable. */
  signal?: AbortSignal;
}

const CLOSE_TIMEOUT_MS = 2000;

export class Service {
  readonly settings: Settings;
  readonly events: Observable<ServerEvent>;
  private readonly eventSubject = new Subject<ServerEvent>();
  private readonly leadership: Leadership<Term>;

  private constructor(private readonly options: Omit<TermOptions, 'emit'>) {
    const emitEvent = (event: ServerEvent) => this.eventSubject.next(event);
    this.settings = options.settings;
    this.events = this.eventSubject.asObservable();
    this.leadership = new Leadership(options.db, {
      createSession: (fence) => new Term({ ...options, emit: emitEvent }, fence),
      onChange: () => emitEvent({ type: 'role', role: this.role }),
      log: options.log,
    });
  }

  /** Resolves when this server has become the leader or a standby. */
  static async open({ workerCount, log, signal, ...options }: ServiceOptions): Promise<Service> {
    const layers = { ...options.layers, environment: readEnvironmentSettings(process.env) };
    const settings = resolveSettings(layers);
    parseSchedule(settings['job.schedule'], settings['job.time-zone']);
    const db = await Database.openWithRetry(
      settings,
      (cause) => log.warn({ cause }, 'waiting for the database'),
      signal,
    );
    const service = new Service({ db, layers, settings, workerCount, log, limits: { ...LIMITS, ...options.limits } });
    await service.leadership.start();
    return service;
  }

  get role(): 'leader' | 'standby' {
    return this.leadership.session ? 'leader' : 'standby';
  }

  get agentRegistry(): AgentRegistry {
    return this.term.agentRegistry;
  }

  get subtasks(): Subtasks {
    return this.term.subtasks;
  }

  get settingViews(): SettingView[] {
    return toSettingViews(this.options.layers);
  }

  /** All counts are 0 on a standby. */
  get counts(): { jobs: number; running: number; queued: number } {
    const { catalog, queue } = this.leadership.session ?? {};
    return { jobs: catalog?.jobs.size ?? 0, running: queue?.running.size ?? 0, queued: queue?.queued.size ?? 0 };
  }

  /** If `keepsOverrides` is true, the new version inherits the params and settings of the previous version. */
  async deployJob(zip: Uint8Array, overrides: Overrides = {}, keepsOverrides = false): Promise<JobDetail> {
    const { inspector, catalog } = this.term;
    const { name, definition } = await inspector.inspectBundle(zip, this.validateOverrides(overrides));
    if (keepsOverrides)
      definition.deploy = catalog.jobs.get(name)?.currentVersion.definition.deploy ?? definition.deploy;
    return toJobDetail(await catalog.deployJob(name, definition, { digest: computeBundleDigest(zip), zip }));
  }

  async listJobs(): Promise<Job[]> {
    return [...this.term.catalog.jobs.values()].map(toJobView).sort((a, b) => (a.name < b.name ? -1 : 1));
  }

  async getJob(name: string): Promise<JobDetail> {
    return toJobDetail(this.term.catalog.getJob(name));
  }

  async setJobPaused(name: string, isPaused: boolean): Promise<Job> {
    return toJobView(await this.term.catalog.setJobPaused(name, isPaused));
  }

  /** Removes the job and its run history. */
  async removeJob(name: string): Promise<void> {
    const { catalog, retention, context } = this.term;
    const assertIdle = () => {
      const { running, queued } = catalog.getJob(name);
      if (running.size + queued.size > 0)
        throw createConflictError(
          `Cannot remove the job ${name}: it has unfinished runs (${running.size} running, ${queued.size} queued).`,
          'Pause the job, then cancel its runs or wait for them to finish.',
        );
    };
    const removeJobIfEmpty = async () => {
      assertIdle();
      if ((await context.history.listRuns({ job: name, limit: 1 })).length > 0) return false;
      await catalog.store.removeJob(name);
      return catalog.jobs.delete(name);
    };
    while (!(await context.mutex.runExclusive(removeJobIfEmpty)))
      await retention.removeExpiredRuns(name, { retainedCount: 0 });
    context.emitEvent({ type: 'job-removed', name });
  }

  /** With `job.overlap=skip`, the returned run may have the state `skipped`. */
  async startRun(name: string, overrides: Overrides = {}): Promise<Run> {
    const { row, version } = await this.term.queue.startRun(name, this.validateOverrides(overrides));
    return toRunView(row, version);
  }

  async listRuns(query: RunQuery = {}): Promise<Run[]> {
    return this.term.reader.listRuns(query);
  }

  async getRun(id: string): Promise<RunDetail> {
    return this.term.reader.getDetail(id);
  }

  async getCharts(id: string): Promise<Charts> {
    return this.term.reader.getCharts(id);
  }

  listWorkers(): WorkerStatus[] {
    const usage = [...this.term.queue.running].flatMap(({ coordinator }) => coordinator?.getWorkerUsage() ?? []);
    return this.agentRegistry.listWorkers().map((worker) => {
      const sumUsage = (field: 'usedBytes' | 'permits') =>
        usage.reduce((sum, entry) => sum + (entry.hostId === worker.id ? entry[field] : 0), 0);
      return { ...worker, usedBytes: sumUsage('usedBytes'), permits: sumUsage('permits') };
    });
  }

  async cancelRun(id: string): Promise<Run> {
    const { queue, reader } = this.term;
    const run = queue.liveRuns.get(id);
    if (!run) {
      const { settings, progress, summary, ...finishedRun } = await reader.getDetail(id);
      if (finishedRun.state === 'cancelled') return finishedRun;
      throw createAlreadyFinishedError(finishedRun);
    }
    await queue.cancelRun(run);
    await waitWithTimeout(run.finished.promise, CANCEL_TIMEOUT_MS);
    return toRunView(run.row, run.version);
  }

  /** Resumes a failed or cancelled run with the same id. A checkpointed run uses the job's latest version. */
  async resumeRun(id: string): Promise<Run> {
    const { queue, reader, retention, context } = this.term;
    const { row, version } = await queue.resumeRun(async () => {
      const runRow = await reader.getRow(id);
      const hint = 'Only a failed or cancelled run can be resumed. Start a new run instead.';
      if (runRow.state !== 'failed' && runRow.state !== 'cancelled')
        throw createConflictError(
          `Cannot resume the run ${id}: its state is ${runRow.state}, expected failed or cancelled.`,
          hint,
        );
      if (runRow.trigger === 'pipe')
        throw createConflictError(`The input of the /pipe run ${id} is not replayable.`, 'Repeat the /pipe request.');
      if (retention.removingRunIds.has(id))
        throw createConflictError(`The run ${id} is being removed from the history.`, 'Start a new run.');
      await assertNoSuccessor(context, id);
      return runRow;
    });
    return toRunView(row, version);
  }

  /** Yields results until the run finishes. Throws the run's error if it failed, and throws if `signal` aborts. */
  async *readResults(id: string, offset: number, signal: AbortSignal): AsyncIterable<LineChunk> {
    yield* this.term.reader.readResults(id, offset, signal);
  }

  /** Yields plain-text log lines. A chunk with a `count` of 0 is a notice that older lines were trimmed. */
  async *readLogs(
    id: string,
    offset: number,
    { follow }: { follow: boolean },
    signal: AbortSignal,
  ): AsyncIterable<LineChunk> {
    yield* this.term.reader.readLogs(id, offset, follow, signal);
  }

  async *readRejects(id: string): AsyncIterable<Uint8Array> {
    yield* this.term.reader.readRejects(id);
  }

  /** Returns the finished run, with `failure` set if it failed. Throws only if its start or end was not stored. */
  async runPipe(name: string, request: PipeRequest): Promise<RunDetail> {
    const { queue, context } = this.term;
    const { params, signal } = request;
    const run = await queue.startRun(name, this.validateOverrides({ params }), request);
    const cancelRun = () => context.runInBackground(queue.cancelRun(run));
    signal.addEventListener('abort', cancelRun);
    if (signal.aborted) cancelRun();
    await run.finished.promise.finally(() => signal.removeEventListener('abort', cancelRun));
    return toRunDetail(run.row, run.version);
  }

  getIngestLog(name: string): Pick<StreamLog, 'append'> {
    return this.term.streams.getWritableLog(name);
  }

  /** Hands over the active runs and releases the lease, so that a standby can take over immediately. */
  async close(): Promise<void> {
    await this.leadership.close();
    await waitWithTimeout(this.options.db.close(), CLOSE_TIMEOUT_MS);
    this.eventSubject.complete();
  }

  private get term(): Term {
    const { session } = this.leadership;
    if (!session)
      throw createUnavailableError(
        'This server is not the leader: another server holds the lease, or the database is unreachable.',
      );
    return session;
  }

  private validateOverrides({ params, settings }: Overrides): Overrides {
    const { overridesBytes } = this.options.limits;
    const sizeBytes = Buffer.byteLength(toJson({ params, settings }));
    if (sizeBytes <= overridesBytes) return { params, settings };
    throw new MillraceError(
      'BAD_PARAM',
      `The params and settings are ${formatCount(sizeBytes)} bytes of JSON, which exceeds the limit of ${formatBytes(overridesBytes)}.`,
      {
        hint: 'Put large input in a file, or send it to /pipe.',
      },
    );
  }
}
