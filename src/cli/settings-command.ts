import {
  getEffectiveSettings,
  readEnvironmentSettings,
  SETTING_NAMES,
  toEnvironmentVariable,
} from '../base/settings/settings.ts';
import { SETTINGS } from '../base/settings/settings-table.ts';
import type { SettingView } from '../client/api-types.ts';
import { parseSettingLayers, type SettingOptions } from './options.ts';

interface SettingsCommandOptions extends SettingOptions {
  server?: string;
  insecure?: boolean;
  json?: boolean;
  markdown?: boolean;
}

async function fetchServerSettings(options: SettingsCommandOptions): Promise<SettingView[]> {
  const { Client } = await import('../client/client.ts');
  return new Client({ ...options, layers: parseSettingLayers(options) }).requestJson('GET', '/v1/settings');
}

/** Returns one row per setting. Entries of `serverSettings` override the locally resolved values. */
function createSettingRows(options: SettingOptions, serverSettings: SettingView[]) {
  const effective = getEffectiveSettings({
    ...parseSettingLayers(options),
    environment: readEnvironmentSettings(process.env),
  });
  return SETTING_NAMES.map((name) => {
    const { type, default: defaultValue, description } = SETTINGS[name];
    const { displayValue: value, origin } = effective[name];
    return {
      name,
      value,
      origin,
      default: defaultValue,
      accepts: type.expected,
      variable: toEnvironmentVariable(name),
      description,
      ...serverSettings.find((setting) => setting.name === name),
    };
  });
}

type SettingRow = ReturnType<typeof createSettingRows>[number];

function formatTextRow({ name, value, origin, description }: SettingRow): string {
  const originSuffix = origin === 'default' ? '' : ` (from ${origin})`;
  return `${name.padEnd(40)} ${`${value}${originSuffix}`.padEnd(12)} ${description}`;
}

function formatMarkdownTable(rows: SettingRow[]): string {
  const lines = rows.map((row) => `| \`${row.name}\` | ${row.default} | ${row.accepts} | ${row.description} |`);
  return ['| Name | Default | Accepts | Meaning |', '| --- | --- | --- | --- |', ...lines].join('\n');
}

export async function runSettingsCommand(options: SettingsCommandOptions): Promise<number> {
  const usesServer = !options.markdown && (options.server || process.env.MILLRACE_SERVER);
  const rows = createSettingRows(options, usesServer ? await fetchServerSettings(options) : []);
  console.log(
    options.json
      ? JSON.stringify(rows, null, 2)
      : options.markdown
        ? formatMarkdownTable(rows)
        : rows.map(formatTextRow).join('\n'),
  );
  return 0;
}
