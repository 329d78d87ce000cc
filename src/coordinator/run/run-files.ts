/** Paths of the run data that is stored outside the database. */
import type { Settings } from '../../base/settings/settings.ts';
import { getStoragePath, joinPath, toAbsolutePath } from '../../files/file-systems.ts';

export const getRejectsFilePath = (settings: Settings, runId: string): string =>
  joinPath(getStoragePath(settings), 'rejects', `${runId}.ndjson`);

/** Returns the directory of a streaming run's rolled reject files, whose names sort in write order. */
export const getRejectPartsDirectory = (settings: Settings, runId: string): string =>
  joinPath(getStoragePath(settings), 'rejects', runId);

export const getCheckpointDirectory = (settings: Settings, runId: string): string =>
  joinPath(getStoragePath(settings), 'checkpoints', runId);

export function getSpoolDirectory(settings: Settings, runId: string): string | undefined {
  const spool = settings['exchange.spool'];
  return spool === null ? undefined : joinPath(toAbsolutePath(spool), `run-${runId}`);
}

/** Returns every file and directory that the run may have created. `settings` must be those of that run. */
export const listRunPaths = (settings: Settings, runId: string): string[] =>
  [
    getRejectsFilePath(settings, runId),
    getRejectPartsDirectory(settings, runId),
    getCheckpointDirectory(settings, runId),
    getSpoolDirectory(settings, runId) ?? [],
  ].flat();
