import type { Settings } from '../../base/settings/settings.ts';
import type { RejectStore } from '../commit/reject-store.ts';
import type { RunMetrics } from '../metrics/run-metrics.ts';
import type { ResultGuard } from '../recovery/result-guard.ts';
import type { StreamResults } from '../recovery/stream-results.ts';
import type { RunRequest } from '../request.ts';
import type { RunInput } from './run-input.ts';
import type { RunRecord } from './run-record.ts';
import type { RunStreams } from './run-streams.ts';

/** The state shared by all attempts at a run. */
export interface RunState {
  request: RunRequest;
  metrics: RunMetrics;
  /** True if a streaming run has made progress since its last failed attempt. */
  hasAdvanced: boolean;
  record: RunRecord;
  resultGuard: ResultGuard;
  streamResults: StreamResults;
  rejects: RejectStore;
  input: RunInput;
  ingestStreams: RunStreams;
  cancellation: Promise<never>;
  onSettings(settings: Settings): void;
}
