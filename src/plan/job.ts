/** The engine's representation of a job, which the DSL creates from the user's definition. */
import type { SettingValues } from '../base/settings/settings.ts';
import type { PlanNode, Reader, Source } from './node.ts';

/** A registered symbol, so that jobs are recognised between two copies of the package. */
export const JOB: unique symbol = Symbol.for('millrace.job');

/** Placeholder URL of a deployed job's module. `DEPLOYED_URL_VARIABLE` locates each worker's local copy. */
export const DEPLOYED_URL = 'deployed:job';
export const DEPLOYED_URL_VARIABLE = 'MILLRACE_DEPLOYED_JOB';

export interface RunInfo {
  id: string;
  scheduledAt: Date;
}

/** The encoding of the results sent to the run's caller: unserialized values, pages or NDJSON. */
export type ResultFormat = 'values' | 'pages' | 'ndjson';

export interface ResultChunk {
  count: number;
  /** The records for `values`, and bytes for the other formats. */
  content: unknown[] | Uint8Array;
}

export interface ParamInfo {
  name: string;
  type: string;
  /** The default value as a string, or `undefined` for a required param. */
  default?: string;
}

export interface Program {
  name: string;
  settings: SettingValues;
  /** Validates `providedParams`, and describes all declared params. */
  inspectParams?(providedParams: Record<string, unknown>): ParamInfo[];
  /** Validates `params`, calls the user's `flow`, and returns the terminal node of each flow. */
  buildNodes(params: Record<string, unknown>, run: RunInfo, format: ResultFormat): PlanNode[];
  /** Readers that were opened before the run began. */
  earlyReaders?: Map<Source, Reader>;
}
