/** Validates settings from every origin against `SETTINGS`, and merges them by precedence. */
import { MillraceError } from '../errors/errors.ts';
import { findClosestName } from '../errors/suggest.ts';
import { parseValue } from './setting-types.ts';
import { ALIASES, SETTINGS, type Setting } from './settings-table.ts';
import { formatBytes } from './units.ts';

export type SettingName = keyof typeof SETTINGS;
export type Settings = { readonly [N in SettingName]: (typeof SETTINGS)[N] extends Setting<infer T> ? T : never };
/** Unparsed setting values. A numeric size is in bytes, and a numeric duration is in milliseconds. */
export type SettingValues = { [N in SettingName | keyof typeof ALIASES]?: string | number | boolean | null };

/** The origins of settings, in ascending order of precedence. */
const ORIGINS = ['config', 'job', 'environment', 'set'] as const;
export type SettingLayers = { [O in (typeof ORIGINS)[number]]?: SettingValues };

const ORIGIN_NAMES = {
  config: 'the --config file',
  job: "the job's settings",
  environment: 'the environment',
  set: "the run's settings",
};

export const SETTING_NAMES = Object.keys(SETTINGS) as SettingName[];

function resolveSettingName(name: string, origin: string): SettingName {
  if (Object.hasOwn(SETTINGS, name)) return name as SettingName;
  if (Object.hasOwn(ALIASES, name)) return ALIASES[name as keyof typeof ALIASES];
  throw new MillraceError('BAD_SETTING', `There is no setting named ${name} (in ${origin}).`, {
    hint: `Did you mean ${findClosestName(name, SETTING_NAMES)}? "millrace settings" lists all settings.`,
  });
}

export interface EffectiveSetting {
  value: unknown;
  /** The value with secrets redacted. */
  displayValue: string;
  origin: keyof SettingLayers | 'default';
}

/** Also redacts the path, because a webhook URL often contains its secret there. */
function redactUrl(url: string): string {
  return `${url.slice(0, url.indexOf(':'))}://${URL.parse(url)?.host ?? ''}/***`;
}

export function getEffectiveSettings(layers: SettingLayers): Record<SettingName, EffectiveSetting> {
  const effective = {} as Record<SettingName, EffectiveSetting>;
  for (const name of SETTING_NAMES) {
    const { type, default: defaultValue } = SETTINGS[name];
    effective[name] = { value: type.parse(defaultValue), displayValue: defaultValue, origin: 'default' };
  }
  for (const origin of ORIGINS) {
    for (const [providedName, rawValue] of Object.entries(layers[origin] ?? {})) {
      if (rawValue === undefined) continue;
      const name = resolveSettingName(providedName, ORIGIN_NAMES[origin]);
      const setting: Setting<unknown> = SETTINGS[name];
      const value = parseValue(setting.type, rawValue, `${name} (in ${ORIGIN_NAMES[origin]})`, 'BAD_SETTING');
      const isRedacted = setting.type.isSecret && value !== null;
      effective[name] = { value, displayValue: isRedacted ? redactUrl(String(rawValue)) : String(rawValue), origin };
    }
  }
  return effective;
}

/** These sizes must not exceed `worker.memory`. Only explicit values are checked: defaults are upper bounds. */
const MEMORY_BOUND_SETTINGS = [
  'sink.max-buffer-size',
  'sink.max-broadcast-buffer-size',
  'exchange.max-buffer-size',
  'record.max-size',
] as const;

/** Returns the names of the explicitly set settings, including those set to their default value. */
export function getExplicitSettingNames(layers: SettingLayers): SettingName[] {
  const effective = getEffectiveSettings(layers);
  return SETTING_NAMES.filter((name) => effective[name].origin !== 'default');
}

/** `isPartial` means that a layer is still missing, so the checks between settings are skipped. */
export function resolveSettings(layers: SettingLayers, isPartial = false): Settings {
  const effective = getEffectiveSettings(layers);
  const settings = Object.fromEntries(SETTING_NAMES.map((name) => [name, effective[name].value])) as Settings;
  if (isPartial) return settings;
  if (settings['state.url'] !== null && settings['state.storage'] === null) {
    throw new MillraceError(
      'BAD_SETTING',
      'state.url is a PostgreSQL URL, which requires state.storage, but state.storage is auto.',
      {
        hint: 'Set state.storage to a directory that every machine shares, or to an s3:// URL.',
      },
    );
  }
  if (settings['history.policy'] === 'max-age' && settings['history.max-age'] === null) {
    throw new MillraceError('BAD_SETTING', 'history.policy is max-age, but history.max-age is not set.', {
      hint: 'Set history.max-age to a duration such as 30d.',
    });
  }
  const [pullSize, queueCapacity] = [settings['task.pull-size'], settings['task.queue-capacity']];
  if (settings['task.distribution'] === 'pull' && pullSize > queueCapacity) {
    throw new MillraceError(
      'BAD_SETTING',
      `task.pull-size (${pullSize}) exceeds task.queue-capacity (${queueCapacity}).`,
      {
        hint: 'Lower task.pull-size, or raise task.queue-capacity.',
      },
    );
  }
  const memoryBytes = settings['worker.memory'] ?? Infinity;
  for (const name of MEMORY_BOUND_SETTINGS) {
    if (effective[name].origin === 'default' || settings[name] <= memoryBytes) continue;
    throw new MillraceError(
      'BAD_SETTING',
      `${name} (${formatBytes(settings[name])}) exceeds worker.memory (${formatBytes(memoryBytes)}).`,
      { hint: `Lower ${name}, or raise worker.memory.` },
    );
  }
  return settings;
}

export const toEnvironmentVariable = (name: string): string =>
  `MILLRACE_${name.toUpperCase().replaceAll(/[.-]/g, '_')}`;

export function readEnvironmentSettings(environment: NodeJS.ProcessEnv): SettingValues {
  const namesByVariable = new Map(
    [...SETTING_NAMES, ...Object.keys(ALIASES)].map((name) => [toEnvironmentVariable(name), name]),
  );
  const values: Record<string, string> = {};
  for (const [variable, value] of Object.entries(environment)) {
    if (!variable.startsWith('MILLRACE_') || !value) continue;
    const name = namesByVariable.get(variable);
    // Other software also sets MILLRACE_* (Kubernetes service variables), so only a likely typo is an error.
    const suggestion = name ? undefined : findClosestName(variable, [...namesByVariable.keys()], 3);
    if (name) values[name] = value;
    else if (suggestion) {
      throw new MillraceError('BAD_SETTING', `The environment variable ${variable} does not match any setting.`, {
        hint: `Did you mean ${suggestion}?`,
      });
    }
  }
  return values;
}
