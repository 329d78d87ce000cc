/** Converts stored rows to API response types. */

import { getErrorMessage, inspectValue, isMillraceError, type PackedError, packError } from '../base/errors/errors.ts';
import { redactPasswords } from '../base/errors/redact.ts';
import { formatLocation, parseUserLocations } from '../base/errors/source-location.ts';
import { getEffectiveSettings, type SettingLayers } from '../base/settings/settings.ts';
import type { DeclaredParam, Run, RunFailure, RunState, RunTrigger, SettingView } from '../client/api-types.ts';
import type { RunRow } from '../store/history-store.ts';
import type { JobVersion } from './jobs/version.ts';

const MAX_TEXT_LENGTH = 8000;
const MAX_ERROR_FIELDS = 16;

export const formatTimestamp = (timestampMs: number | null): string | null =>
  timestampMs === null ? null : new Date(timestampMs).toISOString();

const redactValue = (value: unknown): unknown => (typeof value === 'string' ? redactPasswords(value) : value);

export const redactParams = (params: Record<string, unknown>): Record<string, unknown> =>
  Object.fromEntries(Object.entries(params).map(([name, value]) => [name, redactValue(value)]));

export const redactDeclaredParam = (param: DeclaredParam): DeclaredParam =>
  param.default === undefined ? param : { ...param, default: redactPasswords(param.default) };

export const toSettingViews = (layers: SettingLayers): SettingView[] =>
  Object.entries(getEffectiveSettings(layers)).map(([name, { displayValue, origin }]) => ({
    name,
    value: displayValue,
    origin,
  }));

const sanitizeText = (text: string) => redactPasswords(String(text).slice(0, MAX_TEXT_LENGTH));

/** Returns a truncated, redacted copy of the error that survives a JSON round trip. */
function sanitizePackedError({ value, error, callNote }: PackedError): PackedError {
  const commonFields = { id: '', callNote: callNote && sanitizeText(callNote) };
  if (!error) {
    const isJsonPrimitive =
      value === undefined || value === null || typeof value === 'boolean' || Number.isFinite(value);
    return {
      ...commonFields,
      value: isJsonPrimitive ? value : sanitizeText(typeof value === 'string' ? value : inspectValue(value)),
    };
  }
  const fields = Object.entries(error.fields)
    .slice(-MAX_ERROR_FIELDS)
    .map(([name, field]) => [name, sanitizePackedError(field)]);
  const { name, message, stack } = error;
  return {
    ...commonFields,
    error: {
      name,
      message: sanitizeText(message),
      stack: stack && sanitizeText(stack),
      fields: Object.fromEntries(fields),
    },
  };
}

export function toRunFailure(error: unknown): RunFailure {
  const millraceError = isMillraceError(error) ? error : undefined;
  const [location] = [millraceError?.cause, error].flatMap((candidate) =>
    candidate instanceof Error ? parseUserLocations(candidate.stack) : [],
  );
  return {
    code: millraceError?.code ?? 'JOB_ERROR',
    message: sanitizeText(getErrorMessage(error)),
    hint: millraceError?.hint,
    place: location && formatLocation(location),
    packed: sanitizePackedError(packError(error)),
  };
}

export const toRunView = (row: RunRow, version: JobVersion): Run => ({
  id: row.id,
  job: row.job,
  version: row.version,
  state: row.state as RunState,
  trigger: row.trigger as RunTrigger,
  params: redactParams(version.getParams(JSON.parse(row.overrides))),
  scheduledAt: formatTimestamp(row.scheduled_at) as string,
  startedAt: formatTimestamp(row.started_at),
  finishedAt: formatTimestamp(row.finished_at),
  note: row.note,
  failure: JSON.parse(row.failure ?? 'null'),
});
