/** The `millrace` command. Exit codes: 0 success, 1 run failure, 2 invalid usage or job, 130 interrupted. */
import { Command, CommanderError, Option } from 'commander';
import { readPackageVersion } from '../base/package-files.ts';
import { addClusterCommands } from './cluster-usage.ts';
import { FORMATTERS, runExplainCommand } from './explain-command.ts';
import { addJobOptions, addSettingOptions } from './options.ts';
import { describeError, getExitCode } from './report-error.ts';
import { runJobCommand } from './run-command.ts';
import { runSettingsCommand } from './settings-command.ts';

async function main(): Promise<number> {
  let exitCode = 0;
  const captureExitCode =
    <A extends unknown[]>(handler: (...args: A) => number | Promise<number>) =>
    async (...args: A) => {
      exitCode = await handler(...args);
    };
  const program = new Command('millrace')
    .description('Runs RxJS pipelines on every core.')
    .version(readPackageVersion())
    .exitOverride();
  program.showHelpAfterError('Add --help to see the usage.');

  addJobOptions(program.command('run').description('run a job and write its results to standard output as NDJSON'))
    .option('--summary <file>', "write the run's metrics as JSON")
    .option('--resume', 'continue the last unfinished run of this job and these params')
    .option('--console', 'serve the web console for this run until Ctrl-C')
    .option('--port <port>', 'the port for fromHttp ingest and --console; 0 selects a free port')
    .action(captureExitCode(runJobCommand));
  addJobOptions(program.command('explain').description("show a job's stages without running it"))
    .addOption(new Option('--format <format>', 'the output format').choices(Object.keys(FORMATTERS)).default('text'))
    .action(captureExitCode(runExplainCommand));
  addSettingOptions(program.command('settings').description('list every setting with its value'))
    .option('--server <urls>', "list a server's settings instead (default: MILLRACE_SERVER)")
    .option('--insecure', 'send the token over plain HTTP to another machine')
    .option('--json', 'print a JSON array')
    .option('--markdown', "print the manual's Markdown table")
    .action(captureExitCode(runSettingsCommand));
  addClusterCommands(program, captureExitCode);

  try {
    await program.parseAsync();
    return exitCode;
  } catch (error) {
    if (error instanceof CommanderError) return error.exitCode === 0 ? 0 : 2;
    console.error(describeError(error));
    return getExitCode(error);
  }
}

void main().then((exitCode) => {
  process.exitCode = exitCode;
  // Exits explicitly: a stalled reader of standard output would otherwise keep an interrupted process alive.
  if (exitCode === 130) process.stderr.write('', () => process.exit());
});
