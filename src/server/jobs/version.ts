/** One deployed version of a job. Resolves the params and settings of its runs. */
import { resolve } from 'node:path';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { redactPasswords } from '../../base/errors/redact.ts';
import {
  getEffectiveSettings,
  resolveSettings,
  SETTING_NAMES,
  type SettingLayers,
  type SettingName,
  type Settings,
  type SettingValues,
} from '../../base/settings/settings.ts';
import { SETTINGS } from '../../base/settings/settings-table.ts';
import type { DeclaredParam, Overrides, SettingView } from '../../client/api-types.ts';
import { checkParams } from '../../connectors/params.ts';
import type { VersionRow } from '../../store/job-store.ts';

/** The JSON content of the `versions.definition` column. */
export interface JobDefinition {
  declaredParams: DeclaredParam[];
  /** The settings declared in the job's source. */
  settings: SettingValues;
  deploy: Overrides;
  /** The ingest streams that the job reads. Absent if building the flow requires a param that is set at start. */
  endpoints?: string[];
}

const SERVER_SETTING_PATTERN = /^(state|coordinator)\./;
const JOB_SETTING_PATTERN = /^(history\.|job\.(concurrency|schedule|time-zone|misfire)$)/;

/** Serializes `value`. Dates and bigints become strings that the param parsers accept. */
export const toJson = (value: unknown): string =>
  JSON.stringify(value, (_, item) => (typeof item === 'bigint' ? String(item) : item));

function assertSettingsUnchanged(
  provided: SettingValues | undefined,
  fixedLayers: SettingLayers,
  namePattern: RegExp,
  scope: 'server' | 'job',
): void {
  for (const name of Object.keys(provided ?? {}).filter(
    (key) => namePattern.test(key) && key in SETTINGS,
  ) as SettingName[]) {
    const pair = [SETTINGS[name].type.parse(provided?.[name]), getEffectiveSettings(fixedLayers)[name].value];
    const [value, fixedValue] = name === 'state.dir' ? pair.map((path) => resolve(String(path))) : pair;
    if (value === fixedValue) continue;
    const [actual, expected] = [{ set: { [name]: provided?.[name] } }, fixedLayers].map((layers) =>
      inspectValue(redactPasswords(getEffectiveSettings(layers)[name].displayValue)),
    );
    throw new MillraceError(
      'BAD_SETTING',
      `${name} is the same for every run of a ${scope}, and cannot be overridden: received ${actual}, expected ${expected}.`,
      {
        hint:
          scope === 'server'
            ? `Remove ${name}, or pass it to "millrace server".`
            : `Set ${name} in the job, or pass it to "millrace deploy".`,
      },
    );
  }
}

export class JobVersion {
  readonly definition: JobDefinition;
  private cachedSettings: Settings | undefined;

  constructor(
    readonly row: VersionRow,
    private readonly serverLayers: SettingLayers,
  ) {
    this.definition = JSON.parse(row.definition);
  }

  getLayers(startOverrides: Overrides = {}): SettingLayers {
    const { settings: job, deploy } = this.definition;
    return {
      ...this.serverLayers,
      job,
      set: { ...this.serverLayers.set, ...deploy.settings, ...startOverrides.settings },
    };
  }

  /** Skips cross-setting validation: a conflict with server settings changed since the deploy must fail only runs. */
  getSettings(startOverrides: Overrides = {}): Settings {
    if (Object.keys(startOverrides.settings ?? {}).length > 0)
      return resolveSettings(this.getLayers(startOverrides), true);
    this.cachedSettings ??= resolveSettings(this.getLayers(), true);
    return this.cachedSettings;
  }

  getParams(startOverrides: Overrides = {}): Record<string, unknown> {
    return { ...this.definition.deploy.params, ...startOverrides.params };
  }

  getSettingViews(startOverrides: Overrides = {}): SettingView[] {
    const effective = getEffectiveSettings(this.getLayers(startOverrides));
    const [startSettings, deploySettings] = [startOverrides, this.definition.deploy].map(({ settings }) =>
      getEffectiveSettings({ set: settings }),
    );
    return SETTING_NAMES.map((name) => ({
      name,
      value: effective[name].displayValue,
      origin:
        startSettings[name].origin === 'set'
          ? 'start'
          : deploySettings[name].origin === 'set'
            ? 'deploy'
            : effective[name].origin,
    }));
  }

  validateDeploy(): void {
    const { settings, deploy } = this.definition;
    for (const provided of [settings, deploy.settings])
      assertSettingsUnchanged(provided, this.serverLayers, SERVER_SETTING_PATTERN, 'server');
    if (resolveSettings(this.getLayers())['job.schedule'] !== null) this.validateStart({});
  }

  validateStart(startOverrides: Overrides): void {
    assertSettingsUnchanged(startOverrides.settings, this.getLayers(), SERVER_SETTING_PATTERN, 'server');
    assertSettingsUnchanged(startOverrides.settings, this.getLayers(), JOB_SETTING_PATTERN, 'job');
    if (startOverrides.settings) resolveSettings(this.getLayers(startOverrides));
    checkParams(this.definition.declaredParams, this.getParams(startOverrides));
  }
}
