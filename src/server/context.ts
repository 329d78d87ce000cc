import type { Logger } from 'pino';
import type { Mutex } from '../base/async/mutex.ts';
import type { SettingLayers } from '../base/settings/settings.ts';
import type { ServerEvent } from '../client/api-types.ts';
import type { Database } from '../store/database.ts';
import type { HistoryStore } from '../store/history-store.ts';
import type { Limits } from './limits.ts';
import type { Watchers } from './runs/watchers.ts';

/** Dependencies shared by the components of one leadership term. They are discarded when the term ends. */
export interface SessionContext {
  db: Database;
  history: HistoryStore;
  layers: SettingLayers;
  limits: Limits;
  log: Logger;
  /** Aborted when this term can no longer write to the database. */
  signal: AbortSignal;
  /** Serializes all changes to jobs and runs. Each change updates the database before the in-memory state. */
  mutex: Mutex;
  watchers: Watchers;
  emitEvent(event: ServerEvent): void;
  /** Tracks a promise that is not awaited. A rejection ends the term, and the next term reloads the stored state. */
  runInBackground(promise: Promise<unknown>): void;
}
