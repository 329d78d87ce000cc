/** Response types of the HTTP API. */

export type {
  Job,
  JobDetail,
  RerunResult,
  Run,
  RunDetail,
  RunFailure,
  ServerEvent,
  SettingView,
  SubtaskDetail,
  SubtaskList,
  TextPreview,
  WorkerStatus,
} from '../client/api-types.ts';
export type { Charts } from '../coordinator/metrics/charts.ts';
export type { Progress } from '../coordinator/metrics/run-metrics.ts';
export type { StageSummary } from '../plan/stats.ts';
