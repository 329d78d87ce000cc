/** Declares the server, worker and client commands. Their handlers are imported lazily to keep `run` start-up fast. */
import type { Command } from 'commander';
import { DEFAULT_HOST, DEFAULT_PORT } from '../base/server-address.ts';
import type { CLIENT_COMMANDS } from './client-commands.ts';
import { addParamOption, addSettingOptions, appendValue } from './options.ts';

export type ActionWrapper = (handler: (...args: never[]) => number | Promise<number>) => () => Promise<void>;

const addServerOptions = (command: Command) =>
  addSettingOptions(command)
    .option('--server <urls>', `comma-separated URLs (default: MILLRACE_SERVER, or local port ${DEFAULT_PORT})`)
    .option('--insecure', 'send the token over plain HTTP to another machine');

const addWaitOptions = (command: Command) =>
  command
    .option('--wait', 'show its results, logs and progress as "run" does')
    .option('--summary <file>', "with --wait, write the run's metrics as JSON");

export function addClusterCommands(program: Command, wrapAction: ActionWrapper): void {
  addSettingOptions(program.command('server').description('store, schedule and run jobs behind an HTTP API'))
    .option('--port <port>', 'the port to listen on; 0 selects a free port', String(DEFAULT_PORT))
    .option('--host <address>', 'the listen address; a non-loopback address requires TLS or --insecure', DEFAULT_HOST)
    .option('--workers <count>', 'the number of local workers', '1')
    .option('--tls-cert <file>', 'the TLS certificate, in PEM format')
    .option('--tls-key <file>', "the certificate's private key")
    .option('--insecure', 'serve plain HTTP to other machines')
    .option('--allow-host <name>', 'a host name that clients use to reach the server; repeatable', appendValue)
    .action(wrapAction(async (options) => (await import('./server-command.ts')).runServerCommand(options)));
  addServerOptions(program.command('worker').description("run a server's jobs on this machine"))
    .option('--name <name>', "the worker's display name (default: HOSTNAME-PID)")
    .option('--host <address>', 'the address that other workers use to reach this worker')
    .action(wrapAction(async (options) => (await import('./worker-command.ts')).runWorkerCommand(options)));

  function addClientCommand(name: keyof typeof CLIENT_COMMANDS, description: string): Command {
    return addServerOptions(program.command(name).description(description))
      .option('--json', 'print the response as JSON')
      .action(
        wrapAction(async (...args) =>
          Reflect.apply((await import('./client-commands.ts')).CLIENT_COMMANDS[name], null, args),
        ),
      );
  }
  addParamOption(addClientCommand('deploy', 'deploy a job to a server')).argument(
    '<job>',
    'a .ts or .js file that exports a job',
  );
  addWaitOptions(addParamOption(addClientCommand('start', 'start a run of a deployed job'))).argument(
    '<name>',
    "the job's name",
  );
  addClientCommand('pause', "pause a job's schedule").argument('<name>', "the job's name");
  addClientCommand('unpause', 'resume a paused schedule').argument('<name>', "the job's name");
  addClientCommand('jobs', 'list the deployed jobs');
  addClientCommand('runs', 'list runs, newest first')
    .argument('[name]', 'only runs of this job')
    .option('--state <state>', 'only runs in this state')
    .option('--before <run>', 'only runs older than this run')
    .option('--limit <count>', 'the maximum number of runs');
  addClientCommand('results', "print a run's results as NDJSON, until it ends").argument('<run>', "the run's id");
  addClientCommand('rejects', "print a run's rejected records as NDJSON").argument('<run>', "the run's id");
  addClientCommand('logs', "print a run's log, and its error if it failed")
    .argument('<run>', "the run's id")
    .option('-f, --follow', 'follow the log until the run ends');
  addClientCommand('cancel', 'cancel a run').argument('<run>', "the run's id");
  addWaitOptions(addClientCommand('resume', 'continue a failed or cancelled run')).argument('<run>', "the run's id");
  addClientCommand('workers', 'list the workers');
  addClientCommand('drain', 'stop a worker after its current work').argument('<worker>', "the worker's id or name");
}
