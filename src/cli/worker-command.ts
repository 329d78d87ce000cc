import { hostname } from 'node:os';
import { MillraceError } from '../base/errors/errors.ts';
import { readPackageVersion } from '../base/package-files.ts';
import { parseServerUrls } from '../base/server-address.ts';
import { readEnvironmentSettings, resolveSettings } from '../base/settings/settings.ts';
import { getTokenPath, readToken, TOKEN_VARIABLES } from '../base/tokens.ts';
import { computeCapacity } from '../cluster/agent.ts';
import { runRemoteAgent } from '../cluster/remote-agent.ts';
import { removeOrphanedTempDirectories } from '../files/temp-directory.ts';
import { parseSettingLayers, type SettingOptions } from './options.ts';

export interface WorkerCommandOptions extends SettingOptions {
  server?: string;
  name?: string;
  /** The address that other workers use to reach this worker. */
  host?: string;
  insecure?: boolean;
}

export async function runWorkerCommand(options: WorkerCommandOptions): Promise<number> {
  const settings = resolveSettings(
    { ...parseSettingLayers(options), environment: readEnvironmentSettings(process.env) },
    true,
  );
  const servers = parseServerUrls(options.server, options.insecure);
  const token = readToken('worker', settings['state.dir']);
  if (!token) {
    throw new MillraceError(
      'BAD_USAGE',
      `No worker token was found in ${TOKEN_VARIABLES.worker} or ${getTokenPath('worker', settings['state.dir'])}.`,
      {
        hint: `Set ${TOKEN_VARIABLES.worker} to the contents of the server's ${getTokenPath('worker', 'state.dir')}.`,
      },
    );
  }
  const logInfo = (msg: string) => console.log(JSON.stringify({ level: 'info', time: new Date(), msg }));
  const drainController = new AbortController();
  // With `once`, a repeated signal has no listener and terminates the process immediately.
  for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => drainController.abort());
  removeOrphanedTempDirectories();
  const handshake = {
    name: options.name ?? `${hostname()}-${process.pid}`,
    version: readPackageVersion(),
    capacity: computeCapacity(settings, 1),
    leaseMs: settings['worker.lease'],
    address: options.host,
  };
  await runRemoteAgent({ servers, token, handshake, drainSignal: drainController.signal, log: logInfo });
  return 0;
}
