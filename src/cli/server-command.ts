import { readFileSync } from 'node:fs';
import { isIPv6 } from 'node:net';
import { createSecureContext } from 'node:tls';
import { pino } from 'pino';
import { getErrorMessage, MillraceError } from '../base/errors/errors.ts';
import { isLoopback } from '../base/server-address.ts';
import { createIntegerType, parseValue } from '../base/settings/setting-types.ts';
import { readEnvironmentSettings, resolveSettings } from '../base/settings/settings.ts';
import { ensureTokens } from '../base/tokens.ts';
import { MAX_LOCAL_WORKERS } from '../cluster/processes.ts';
import { type AppOptions, createApp, startListening } from '../server/http/app.ts';
import { createSignInUrl } from '../server/http/routes/console-route.ts';
import { addServerApi } from '../server/http/server-api.ts';
import { Service } from '../server/service.ts';
import { parseSettingLayers, type SettingOptions } from './options.ts';

interface ServerOptions extends SettingOptions {
  port: string;
  host: string;
  workers: string;
  tlsCert?: string;
  tlsKey?: string;
  insecure?: boolean;
  allowHost?: string[];
}

function loadTlsOptions({ tlsCert, tlsKey, host, insecure }: ServerOptions): AppOptions['tls'] {
  if (!tlsCert && !tlsKey) {
    if (insecure || isLoopback(host)) return undefined;
    throw new MillraceError(
      'BAD_USAGE',
      `With --host ${host} and no TLS, tokens and data would cross the network unencrypted.`,
      {
        hint: 'Set --tls-cert and --tls-key, or add --insecure on a network that you trust.',
      },
    );
  }
  try {
    if (!tlsCert || !tlsKey) throw new Error(`${tlsCert ? '--tls-key' : '--tls-cert'} is missing`);
    const tls = { cert: readFileSync(tlsCert), key: readFileSync(tlsKey) };
    createSecureContext(tls);
    return tls;
  } catch (error) {
    throw new MillraceError('BAD_USAGE', `Cannot set up TLS: ${getErrorMessage(error)}.`, {
      hint: 'Set --tls-cert to a PEM certificate, and --tls-key to its private key without a passphrase.',
    });
  }
}

export async function runServerCommand(options: ServerOptions): Promise<number> {
  const { host, allowHost: allowedHosts = [] } = options;
  const port = parseValue(createIntegerType(0, 65_535), options.port, '--port', 'BAD_USAGE');
  const workerCount = parseValue(createIntegerType(0, MAX_LOCAL_WORKERS), options.workers, '--workers', 'BAD_USAGE');
  const tls = loadTlsOptions(options);
  const layers = parseSettingLayers(options);
  const settings = resolveSettings({ ...layers, environment: readEnvironmentSettings(process.env) });
  const log = pino({ timestamp: pino.stdTimeFunctions.isoTime, formatters: { level: (level) => ({ level }) } });
  // With `once`, a repeated signal has no listener and terminates the process immediately.
  const stopSignal = new Promise((resolve) => {
    for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, resolve);
  });

  const tokens = ensureTokens(settings['state.dir']);
  const app = await createApp({ log, tls, host, allowedHosts, tokens });
  const startupController = new AbortController();
  void stopSignal.then(() => startupController.abort());
  const service = await Service.open({ layers, workerCount, log, signal: startupController.signal }).catch((error) => {
    if (error.name !== 'AbortError') throw error;
  });
  if (!service) return 0;
  try {
    addServerApi(app, service);
    await app.ready();
    const url = `${tls ? 'https' : 'http'}://${isIPv6(host) ? `[${host}]` : host}:${await startListening(app, host, port)}`;
    log.info({ url, stateDir: settings['state.dir'] }, 'listening');
    // Prints the token only to a TTY, since redirected output may be stored.
    if (process.stderr.isTTY) process.stderr.write(`The console is at ${createSignInUrl(url, tokens.admin)}\n`);
    log.info({ signal: await stopSignal }, 'stopping');
  } finally {
    // Closes the service first, so that each open request either receives its response or is aborted as incomplete.
    await service.close();
    app.server.close().closeAllConnections();
    await app.close();
  }
  log.info('stopped');
  return 0;
}
