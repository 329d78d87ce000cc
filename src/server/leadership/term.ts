/** One leadership term. Its in-memory state is loaded from the database at the start and discarded at the end. */
import { once } from 'node:events';
import type { Logger } from 'pino';
import { Mutex } from '../../base/async/mutex.ts';
import { getErrorMessage, isMillraceError } from '../../base/errors/errors.ts';
import type { SettingLayers, Settings } from '../../base/settings/settings.ts';
import type { ServerEvent } from '../../client/api-types.ts';
import { AgentRegistry } from '../../cluster/agent-registry.ts';
import type { Database, Fence } from '../../store/database.ts';
import { HistoryStore } from '../../store/history-store.ts';
import type { SessionContext } from '../context.ts';
import { Catalog, toJobView } from '../jobs/catalog.ts';
import { IngestStreams } from '../jobs/ingest-streams.ts';
import { Inspector } from '../jobs/inspector.ts';
import { TriggerScheduler } from '../jobs/trigger-scheduler.ts';
import type { Limits } from '../limits.ts';
import { AlertSender } from '../runs/alerts.ts';
import type { DeployedJob } from '../runs/live-run.ts';
import { RetentionCleaner } from '../runs/retention.ts';
import { RunQueue } from '../runs/run-queue.ts';
import { RunReader } from '../runs/run-reader.ts';
import { Watchers } from '../runs/watchers.ts';
import { ServerSubtasks } from '../subtasks/server-subtasks.ts';
import { Subtasks } from '../subtasks/subtasks.ts';
import type { LeaderSession } from './leadership.ts';

export interface TermOptions {
  db: Database;
  layers: SettingLayers;
  settings: Settings;
  workerCount: number;
  limits: Limits;
  log: Logger;
  emit(event: ServerEvent): void;
}

export class Term implements LeaderSession {
  readonly context: SessionContext;
  readonly catalog: Catalog;
  readonly agentRegistry: AgentRegistry;
  readonly queue: RunQueue;
  readonly streams: IngestStreams;
  readonly reader: RunReader;
  readonly subtasks: Subtasks;
  readonly inspector: Inspector;
  readonly retention: RetentionCleaner;
  private readonly alerts: AlertSender;
  private readonly triggerScheduler: TriggerScheduler;

  constructor(
    private readonly options: TermOptions,
    fence: Fence,
  ) {
    const { layers, limits, log, emit: emitEvent } = options;
    const { signal } = fence;
    const db = options.db.withFence(fence);
    const watchers = new Watchers(signal);
    const runInBackground = (promise: Promise<unknown>) =>
      void promise.catch((error) => {
        if (isMillraceError(error, 'UNAVAILABLE')) return;
        log.error({ err: error }, 'unexpected error');
        fence.onFailure(getErrorMessage(error));
      });
    const context = {
      db,
      history: new HistoryStore(db),
      layers,
      limits,
      log,
      signal,
      mutex: new Mutex(),
      watchers,
      emitEvent,
      runInBackground,
    };
    const onJobChanged = (job: DeployedJob) => {
      this.triggerScheduler.onJobChanged(job);
      this.retention.scheduleCheck(job);
    };
    const catalog = new Catalog(context, (job) => {
      onJobChanged(job);
      emitEvent({ type: 'job', job: toJobView(job) });
      runInBackground(this.queue.rescheduleQueuedRuns());
    });
    const agentRegistry = new AgentRegistry({
      loadBundle: (digest) => catalog.store.readBundle(digest),
      onChange: () => emitEvent({ type: 'workers' }),
      log: (line) => log.info(line),
    });
    const alerts = new AlertSender(context, catalog);
    this.context = context;
    this.catalog = catalog;
    this.agentRegistry = agentRegistry;
    this.alerts = alerts;
    this.streams = new IngestStreams(context, catalog.jobs);
    this.queue = new RunQueue(context, {
      catalog,
      agentRegistry,
      streams: this.streams,
      alerts,
      onFinished: onJobChanged,
    });
    this.reader = new RunReader(context, catalog, this.queue.liveRuns);
    this.inspector = new Inspector(context);
    this.triggerScheduler = new TriggerScheduler(context, catalog, this.queue);
    this.retention = new RetentionCleaner(
      context,
      catalog,
      (id) => watchers.countWatchers(id) > 0 || alerts.isSending(id),
    );
    this.subtasks = new Subtasks(new ServerSubtasks(this));
    // Interrupt synchronously, so that runs observe the handover before they observe a database error.
    signal.addEventListener('abort', () => this.queue.interruptRuns());
  }

  async start(): Promise<void> {
    const { settings, workerCount } = this.options;
    await this.context.history.removeOrphanedRuns();
    await this.catalog.loadJobs();
    await this.streams.loadLastReaders();
    if (settings['coordinator.executes'] && workerCount > 0) this.agentRegistry.addLocalAgents(workerCount, settings);
    await this.alerts.sendUnsentAlerts();
    await this.queue.recoverRuns();
    this.triggerScheduler.start();
    this.retention.start();
  }

  async stop(): Promise<void> {
    this.triggerScheduler.stop();
    this.retention.stop();
    // If the fence is aborted, skip the graceful stop: the workers must exit before the lease expires.
    const { signal } = this.context;
    const handover = Promise.all([this.queue.stopForHandover(), this.alerts.stop()]);
    if (!signal.aborted) await Promise.race([handover, once(signal, 'abort')]);
    await Promise.all([this.agentRegistry.close(), handover]);
  }
}
