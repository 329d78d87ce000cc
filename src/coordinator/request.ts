import type { Readable } from 'node:stream';
import type { SettingLayers, Settings } from '../base/settings/settings.ts';
import type { TempDirectory } from '../files/temp-directory.ts';
import type { ParamInfo, ResultChunk, ResultFormat, RunInfo } from '../plan/job.ts';
import type { Tuning } from '../plan/operator.ts';
import type { JobSource, RunSpec } from '../protocol/rpc.ts';
import type { RunStore } from '../store/run-store.ts';
import type { StreamLog } from '../store/stream-log.ts';
import type { Progress } from './metrics/run-metrics.ts';
import type { SubtaskGroup } from './subtasks/subtask-group.ts';
import type { Cluster } from './workers/cluster.ts';

/** The abort reason that stops a run so that another coordinator can take it over. */
export const HANDOVER = Symbol('handover');

/** The run metadata that is available once the job has loaded. */
export interface LoadedRun {
  name: string;
  spec: RunSpec;
  layers: SettingLayers;
  declaredParams: ParamInfo[];
}

/** How much of `job.retries` and `job.timeout` a run has used. Times are epoch ms. */
export interface RetryState {
  retries: number;
  /** The earliest start time of the next attempt. */
  retryAt?: number;
  timeout?: { lengthMs: number; endsAt: number };
}

export interface RunRequest {
  cluster: Cluster;
  tempDirectory: TempDirectory;
  /** Called after the workers begin to start, so that loading overlaps with worker startup. */
  loadJob(): JobSource | Promise<JobSource>;
  params: Record<string, unknown>;
  layers: SettingLayers;
  format: ResultFormat;
  /** Continues the last unfinished run of this job and these params. */
  shouldResume?: boolean;
  /** Keeps the journal open for reading after the run ends, until `Coordinator.close` is called. */
  retainsJournal?: boolean;
  /** Set for a server run. The run resumes from its record in `store`, if any. The record is retained afterwards. */
  serverRun?: { run: RunInfo; store: RunStore };
  /** The retry count and deadline from previous coordinators. */
  retryState?: RetryState;
  /** Persists `retryState` so that a coordinator that takes over keeps the retry count and the deadline. */
  saveRetryState?(retryState: RetryState): Promise<void>;
  /** The byte length and CRC-32 of the NDJSON results that a previous coordinator stored. */
  storedResults?: { length: number; crc: number };
  /** Reads the stored NDJSON results, starting at line index `offset`. */
  readStoredResults?(offset: number): AsyncIterable<Uint8Array>;
  /** Deletes the stored results if no client has read any. Returns whether they were deleted. */
  retractResults?(): Promise<boolean>;
  /** Slots per worker, which determines the tasks per stage. Defaults to the thread count. */
  partitions?: number;
  tuning?: Tuning;
  /** Opens the input stream for the path '-'. Called only if the job reads that path. */
  openInput(): Readable;
  /** Returns the server's log for the ingest stream `name`. */
  getStreamLog?(name: string): StreamLog;
  /** Starts an HTTP ingest server for the `logs` of a local run. Returns a function that stops the server. */
  startIngestServer?(logs: ReadonlyMap<string, StreamLog>, settings: Settings): Promise<() => Promise<void>>;
  /** Called for each attempt, before any input is read. Throw to reject the run. */
  onLoaded?(loadedRun: LoadedRun): Promise<void>;
  /** Called if the job has an unbounded source. Throw to reject the run. */
  onUnboundedSource?(): void;
  signal?: AbortSignal;
  /** Receives a chunk of results. The returned promise applies backpressure to the run. */
  onResults(chunk: ResultChunk): Promise<void>;
  /** Called when an attempt has opened its subtask groups. `groups` is keyed by node id. */
  onSubtasks?(groups: ReadonlyMap<number, SubtaskGroup>): void;
  /** Called when the run starts or stops waiting for a worker. */
  onWaiting?(isWaiting: boolean): void;
  onProgress?(progress: Progress): void;
  /** Reports a non-fatal event, such as a lost worker. */
  onNotice?(line: string): void;
}
