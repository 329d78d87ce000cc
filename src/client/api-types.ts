/** JSON types of the server's jobs, runs and events. Timestamps are ISO 8601 strings. Passwords are redacted. */
import type { PackedError } from '../base/errors/errors.ts';
import type { SettingValues } from '../base/settings/settings.ts';
import type { WorkerInfo } from '../cluster/agent-registry.ts';
import type { Progress, Summary } from '../coordinator/metrics/run-metrics.ts';

export const FINISHED_STATES = ['succeeded', 'failed', 'cancelled', 'skipped'] as const;
export const RUN_STATES = ['queued', 'running', ...FINISHED_STATES] as const;
export type RunState = (typeof RUN_STATES)[number];
export type RunTrigger = 'schedule' | 'request' | 'pipe';

/** Params and settings that a deploy or start request overrides. */
export interface Overrides {
  params?: Record<string, unknown>;
  settings?: SettingValues;
}

export interface SettingView {
  name: string;
  value: string;
  /** In ascending precedence. `config`, `environment` and `set` come from the server's configuration. */
  origin: 'default' | 'config' | 'job' | 'environment' | 'set' | 'deploy' | 'start';
}

export interface DeclaredParam {
  name: string;
  type: string;
  /** The default value as a string. Absent for a required param. */
  default?: string;
}

export interface Job {
  name: string;
  version: number;
  deployedAt: string;
  schedule: string | null;
  timeZone: string;
  isPaused: boolean;
  nextRunAt: string | null;
  running: number;
  queued: number;
}

export interface JobDetail extends Job {
  declaredParams: DeclaredParam[];
  /** The params passed in the deploy request. */
  params: Record<string, unknown>;
  settings: SettingView[];
}

export interface RunFailure {
  /** The `MillraceError` code, or `JOB_ERROR` for an error thrown by job code. */
  code: string;
  message: string;
  hint?: string;
  /** The source location in user code, as file:line:column. */
  place?: string;
  /** The serialized error. `unpackError` restores it with its stack and causes. */
  packed: PackedError;
}

export interface Run {
  id: string;
  job: string;
  version: number;
  state: RunState;
  trigger: RunTrigger;
  params: Record<string, unknown>;
  scheduledAt: string;
  startedAt: string | null;
  finishedAt: string | null;
  /** The reason why the run is waiting or was skipped. */
  note: string | null;
  failure: RunFailure | null;
}

export const formatVersionNotice = ({ job, version }: Pick<Run, 'job' | 'version'>, previousVersion: number): string =>
  `The run now uses version ${version} of ${job}, the latest, instead of version ${previousVersion}.`;

export interface RunDetail extends Run {
  settings: SettingView[];
  /** Set only while the run is running. */
  progress: Progress | null;
  /** Set only after the run has finished. */
  summary: Summary | null;
}

export interface WorkerStatus extends WorkerInfo {
  /** Total resident memory of the worker's run processes. */
  usedBytes: number;
  /** The number of call and subtask permits that the worker holds across all runs. */
  permits: number;
}

/** Filters and pagination for listing runs, which are sorted newest first. */
export interface RunQuery {
  job?: string;
  state?: RunState;
  /** Pagination cursor: the id of the last run on the previous page. */
  before?: string;
  /** The page size. Defaults to 50, with a maximum of 1,000. */
  limit?: number;
}

/** `count` complete lines, starting at the zero-based line number `offset`. */
export interface LineChunk {
  offset: number;
  count: number;
  bytes: Uint8Array;
}

export type ServerEvent =
  | { type: 'role'; role: 'leader' | 'standby'; isSingleRun?: true }
  | { type: 'job'; job: Job }
  | { type: 'job-removed'; name: string }
  /** The run's `state` or `note` changed. A terminal state is emitted once each time the run finishes. */
  | { type: 'run'; run: Run; summary?: Summary }
  | { type: 'progress'; id: string; job: string; progress: Progress }
  | { type: 'workers' };

export const SUBTASK_STATES = ['waiting', 'running', 'succeeded', 'failed'] as const;
/** A rejected or stopped subtask has the state `failed`. */
export type SubtaskState = (typeof SUBTASK_STATES)[number];

export interface SubtaskQuery {
  state?: SubtaskState;
  /** A case-insensitive substring of the label. */
  search?: string;
  after?: string;
  limit?: number;
}

export interface SubtaskList {
  /** Counts for the entire run, regardless of the query's filters. */
  counts: Record<SubtaskState, number>;
  matches: number;
  subtasks: { id: string; label: string | null; state: SubtaskState; attempts: number }[];
  next: string | null;
}

export interface TextPreview {
  text: string;
  isCut: boolean;
}

export interface SubtaskDetail {
  id: string;
  label: string | null;
  state: SubtaskState;
  input: TextPreview;
  result: TextPreview | null;
  attempts: {
    attempt: number;
    worker: string | null;
    workerName: string | null;
    error: string | null;
    log: TextPreview;
  }[];
}

export interface RerunResult {
  /** The id of the run that re-executes the subtasks. */
  run: string;
  count: number;
}
