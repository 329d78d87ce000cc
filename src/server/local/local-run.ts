/** Exposes the run, job and workers of `millrace run` as the server's API types. */
import { loadavg } from 'node:os';
import { Subject } from 'rxjs';
import type { Job, JobDetail, Run, RunDetail, ServerEvent, WorkerStatus } from '../../client/api-types.ts';
import type { Coordinator, RunOutcome } from '../../coordinator/coordinator.ts';
import type { Progress, Summary } from '../../coordinator/metrics/run-metrics.ts';
import type { LoadedRun } from '../../coordinator/request.ts';
import type { SubtaskSource } from '../subtasks/subtasks.ts';
import { redactDeclaredParam, redactParams, toRunFailure, toSettingViews } from '../views.ts';
import type { LocalLog } from './local-log.ts';

export interface LocalRunHandle {
  coordinator: Coordinator;
  outcome: Promise<RunOutcome>;
  log: LocalLog;
  abortController: AbortController;
}

export class LocalRun {
  readonly id: string;
  readonly events = new Subject<ServerEvent>();
  readonly run: Run;
  private readonly startedAt = new Date().toISOString();
  private groups: SubtaskSource['groups'];
  private progress: Progress | null = null;
  private summary: Summary | null = null;

  constructor(
    readonly loadedRun: LoadedRun,
    readonly handle: LocalRunHandle,
  ) {
    const { run, params } = loadedRun.spec;
    this.id = run.id;
    this.run = {
      id: run.id,
      job: loadedRun.name,
      version: 1,
      state: 'running',
      trigger: 'request',
      params: redactParams(params),
      scheduledAt: run.scheduledAt.toISOString(),
      startedAt: this.startedAt,
      finishedAt: null,
      note: null,
      failure: null,
    };
    void handle.outcome.then((outcome) => this.handleOutcome(outcome));
  }

  get detail(): RunDetail {
    const { run, progress, summary } = this;
    return { ...run, settings: toSettingViews(this.loadedRun.layers), progress, summary };
  }

  /** `schedule` is always `null`, regardless of the settings, because only a server executes schedules. */
  get job(): Job {
    return {
      name: this.run.job,
      version: 1,
      deployedAt: this.startedAt,
      schedule: null,
      timeZone: this.loadedRun.spec.settings['job.time-zone'],
      isPaused: false,
      nextRunAt: null,
      running: this.summary ? 0 : 1,
      queued: 0,
    };
  }

  get jobDetail(): JobDetail {
    const { params, settings } = this.detail;
    return { ...this.job, declaredParams: this.loadedRun.declaredParams.map(redactDeclaredParam), params, settings };
  }

  /** Empty after the run finishes, because its workers exit. */
  get workers(): WorkerStatus[] {
    const { budget } = this.loadedRun.spec;
    return this.handle.coordinator.getWorkerUsage().map(({ worker, usedBytes, permits }, index) => ({
      id: String(index),
      name: worker,
      address: '127.0.0.1',
      isLocal: true,
      state: 'ready',
      threads: budget.threadCount,
      memoryBytes: Math.floor(budget.memoryBytes),
      runs: 1,
      joinedAt: this.startedAt,
      load: loadavg()[0],
      usedBytes,
      permits,
    }));
  }

  get subtaskSource(): SubtaskSource {
    return { db: this.handle.coordinator.database, groups: this.groups, isFinished: this.summary !== null };
  }

  onSubtasks(groups: SubtaskSource['groups']): void {
    this.groups = groups;
  }

  onProgress(progress: Progress): void {
    this.progress = progress;
    this.events.next({ type: 'progress', id: this.id, job: this.run.job, progress });
  }

  private handleOutcome({ summary, failure }: RunOutcome): void {
    const { run, events } = this;
    this.progress = null;
    this.groups = undefined;
    this.summary = summary;
    run.state = summary.state as Run['state'];
    run.finishedAt = new Date().toISOString();
    run.failure = failure ? toRunFailure(failure.error) : null;
    this.handle.log.close();
    events.next({ type: 'run', run, summary });
    events.next({ type: 'job', job: this.job });
    events.next({ type: 'workers' });
  }
}
