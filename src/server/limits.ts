/** The server's resource limits. Each is documented in docs/schedules.md. */
import { KB, MB } from '../base/settings/units.ts';
import { MAX_LOG_BYTES } from '../store/stream-log.ts';

export const LIMITS = {
  /** Each active run uses one process on every worker. */
  activeRuns: 16,
  /** The maximum number of `activeRuns` with an unbounded source. The remainder is reserved for bounded runs. */
  unboundedRuns: 12,
  queuedRuns: 5000,
  queuedRunsPerJob: 1000,
  /** Each queued /pipe run holds a connection open. */
  queuedPipesPerJob: 100,
  queuedDeploys: 32,
  /** The maximum JSON size of the params and settings in a deploy or start request. */
  overridesBytes: 32 * KB,
  resultBytes: 256 * MB,
  streamBytes: MAX_LOG_BYTES,
  logBytes: 8 * MB,
  unsentAlerts: 1000,
};

export type Limits = typeof LIMITS;

/** How long a cancel request waits for the run to stop, so that the response can contain the terminal state. */
export const CANCEL_TIMEOUT_MS = 5000;
