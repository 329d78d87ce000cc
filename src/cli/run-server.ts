/** The HTTP server of `millrace run`: the HTTP layer and access checks of `millrace server`, with one run's routes. */
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import { pino } from 'pino';
import { waitWithTimeout } from '../base/async/timer.ts';
import { inspectValue, MillraceError } from '../base/errors/errors.ts';
import { shortenPath } from '../base/errors/source-location.ts';
import { DEFAULT_HOST } from '../base/server-address.ts';
import type { Settings } from '../base/settings/settings.ts';
import { ensureTokens, generateToken, getTokenPath, TOKEN_VARIABLES, type Tokens } from '../base/tokens.ts';
import { type App, createApp, startListening } from '../server/http/app.ts';
import { addIngestRoute } from '../server/http/routes/ingest-route.ts';
import type { StreamLog } from '../store/stream-log.ts';

type StreamLogs = ReadonlyMap<string, StreamLog>;
type NoticeHandler = (line: string) => void;

const CLOSE_TIMEOUT_MS = 2000;

export class RunServer {
  url = '';
  /** Generated per process, so a token in a sign-in link is valid only for this server, until the command exits. */
  readonly tokens: Tokens = { admin: generateToken(), worker: generateToken(), ingest: generateToken() };
  private app: App | undefined;
  private logs: StreamLogs = new Map();

  constructor(private readonly onNotice: NoticeHandler) {}

  async listen(port: number, addRoutes?: (app: App) => void): Promise<void> {
    const log = pino({ level: 'error' }, { write: (line) => this.onNotice(line.trimEnd()) });
    const app = await createApp({ log, host: DEFAULT_HOST, allowedHosts: [], tokens: this.tokens });
    addIngestRoute(app, { getIngestLog: (name) => this.getStreamLog(name) });
    addRoutes?.(app);
    await app.ready();
    this.url = `http://${DEFAULT_HOST}:${await startListening(app, DEFAULT_HOST, port)}`;
    this.app = app;
  }

  /** Starts accepting ingest requests for `logs`. Returns a function that stops accepting them. */
  startIngest(logs: StreamLogs, { 'state.dir': stateDir }: Settings): () => Promise<void> {
    this.logs = logs;
    this.tokens.ingest = ensureTokens(stateDir).ingest;
    const variable = TOKEN_VARIABLES.ingest;
    const tokenLocation = process.env[variable] ? variable : shortenPath(getTokenPath('ingest', stateDir));
    // Prints the URL only after the first read: until then, checkpoint or sink validation may still fail the run.
    void Promise.race([...logs.values()].map(({ firstRead }) => firstRead.promise)).then(() => {
      for (const name of logs.keys())
        this.onNotice(`Post NDJSON to ${this.url}/v1/streams/${name} with the bearer token in ${tokenLocation}.`);
    });
    return async () => {
      this.logs = new Map();
      // Waits for pending writes so that in-flight ingest requests receive their responses.
      await waitWithTimeout(
        Promise.all([...logs.values()].map((streamLog) => streamLog.waitForWrites())),
        CLOSE_TIMEOUT_MS,
      );
      await yieldToEventLoop();
    };
  }

  async close(): Promise<void> {
    this.app?.server.close().closeAllConnections();
    await this.app?.close();
  }

  private getStreamLog(name: string): StreamLog {
    const streamLog = this.logs.get(name);
    if (streamLog) return streamLog;
    if (this.logs.size === 0)
      throw new MillraceError('UNAVAILABLE', `The run is not accepting records for the stream ${inspectValue(name)}.`, {
        hint: 'A run accepts records only while it is running, and only if its job uses fromHttp and --port is set.',
      });
    throw new MillraceError('NOT_FOUND', `The job reads no stream named ${inspectValue(name)}.`, {
      hint: `The job reads these streams: ${[...this.logs.keys()].join(', ')}.`,
    });
  }
}

/** Serves ingest for `--port` without `--console`. Resolves, once listening, to a function that stops the server. */
export async function startIngestServer(
  port: number,
  logs: StreamLogs,
  settings: Settings,
  onNotice: NoticeHandler,
): Promise<() => Promise<void>> {
  const server = new RunServer(onNotice);
  Object.assign(server.tokens, ensureTokens(settings['state.dir']));
  await server.listen(port);
  const stopIngest = server.startIngest(logs, settings);
  return async () => {
    await stopIngest();
    await server.close();
  };
}
