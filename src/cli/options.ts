/** Command-line options shared by the commands that load a job. */
import { readFileSync } from 'node:fs';
import type { Command } from 'commander';
import { inspectValue, MillraceError } from '../base/errors/errors.ts';
import { createFileError } from '../base/errors/file-error.ts';
import { createIntegerType, parseValue } from '../base/settings/setting-types.ts';
import type { SettingLayers } from '../base/settings/settings.ts';
import { bundleJob } from '../cluster/bundle.ts';
import type { LaunchOptions } from '../cluster/launch.ts';
import { createProcessCluster, MAX_LOCAL_WORKERS } from '../cluster/processes.ts';

export interface SettingOptions {
  set?: string[];
  config?: string;
}

export interface JobOptions extends SettingOptions {
  param?: string[];
  workers: string;
}

export const appendValue = (value: string, previous: string[] = []) => [...previous, value];

export const addSettingOptions = (command: Command): Command =>
  command
    .option('--set <setting=value>', 'override a setting; repeatable', appendValue)
    .option('--config <file>', 'a file of setting=value lines');

export const addParamOption = (command: Command): Command =>
  command.option('-p, --param <name=value>', 'set a job param; repeatable', appendValue);

export const addJobOptions = (command: Command): Command =>
  addSettingOptions(addParamOption(command.argument('<job>', 'a .ts or .js file that exports a job'))).option(
    '--workers <count>',
    'the number of worker processes, which share the cores and exchange data over HTTP',
    '1',
  );

function parsePair(pair: string, location: string): [name: string, value: string] {
  const separatorIndex = pair.indexOf('=');
  if (separatorIndex > 0) return [pair.slice(0, separatorIndex).trim(), pair.slice(separatorIndex + 1)];
  // A URL may contain a password or a webhook's secret.
  const redactedPair = pair.replace(/:\/\/.*/s, '://***');
  throw new MillraceError('BAD_USAGE', `${location}: expected name=value, but got ${inspectValue(redactedPair)}.`, {
    hint: 'Separate the name and the value with "=".',
  });
}

function readConfig(path: string): Record<string, string> {
  let text: string;
  try {
    text = readFileSync(path, 'utf8');
  } catch (error) {
    const { message, hint } = createFileError(error, `read ${path} (--config)`);
    throw new MillraceError('BAD_USAGE', message, { hint });
  }
  const lines = [...text.split(/\r?\n|\r/).entries()].filter(([, line]) => !/^\s*(#|$)/.test(line));
  return Object.fromEntries(
    lines.map(([index, line]) => parsePair(line, `${path}:${index + 1}`).map((part) => part.trim())),
  );
}

export function parseSettingLayers({ set = [], config }: SettingOptions): SettingLayers {
  return {
    set: Object.fromEntries(set.map((pair) => parsePair(pair, '--set'))),
    config: config === undefined ? {} : readConfig(config),
  };
}

export const parseParams = ({ param = [] }: { param?: string[] }): Record<string, string> =>
  Object.fromEntries(param.map((pair) => parsePair(pair, '-p')));

export function createLaunchOptions(file: string, options: JobOptions, onLog: (text: string) => void): LaunchOptions {
  return {
    cluster: createProcessCluster(
      parseValue(createIntegerType(1, MAX_LOCAL_WORKERS), options.workers, '--workers', 'BAD_USAGE'),
      onLog,
    ),
    loadJob: (tempDirectory) => bundleJob(file, tempDirectory),
    params: parseParams(options),
    layers: parseSettingLayers(options),
    format: 'ndjson',
  };
}
