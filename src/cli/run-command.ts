import { createIntegerType, parseValue } from '../base/settings/setting-types.ts';
import type { RunObserver } from '../client/remote-run.ts';
import { type LaunchOptions, launchRun } from '../cluster/launch.ts';
import type { RunRequest } from '../coordinator/request.ts';
import { createLaunchOptions, type JobOptions } from './options.ts';
import { showRun } from './show-run.ts';

interface RunOptions extends JobOptions {
  summary?: string;
  resume?: boolean;
  port?: string;
  console?: boolean;
}

function createIngestHook(port: number, onNotice: (line: string) => void = () => {}): RunRequest['startIngestServer'] {
  return async (logs, settings) => {
    if (logs.size > 0) return (await import('./run-server.ts')).startIngestServer(port, logs, settings, onNotice);
    onNotice(`The job has no fromHttp source, so --port ${port} is ignored.`);
    return async () => {};
  };
}

export async function runJobCommand(file: string, options: RunOptions): Promise<number> {
  const port =
    options.port === undefined
      ? undefined
      : parseValue(createIntegerType(0, 65_535), options.port, '--port', 'BAD_USAGE');
  const startLocalRun = ({ onLog, ...watcher }: RunObserver, hooks?: Partial<LaunchOptions>) =>
    launchRun({
      ...createLaunchOptions(file, options, onLog),
      ...watcher,
      shouldResume: options.resume,
      startIngestServer: port === undefined ? undefined : createIngestHook(port, watcher.onNotice),
      ...hooks,
    });
  if (!options.console) return showRun(options.summary, startLocalRun);

  const runConsole = new (await import('./run-console.ts')).RunConsole(port);
  try {
    const exitCode = await showRun(options.summary, (watcher) => runConsole.launchRun(watcher, startLocalRun));
    await runConsole.waitForInterrupt();
    return exitCode;
  } finally {
    await runConsole.close();
  }
}
