/** `millrace run --console`. The server starts after the job loads and outlives the run, which may be very short. */
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { runFileOperation } from '../base/errors/file-error.ts';
import type { RunObserver } from '../client/remote-run.ts';
import type { LaunchedRun, LaunchOptions } from '../cluster/launch.ts';
import type { Coordinator } from '../coordinator/coordinator.ts';
import type { LoadedRun, RunRequest } from '../coordinator/request.ts';
import { TempDirectory } from '../files/temp-directory.ts';
import { createSignInUrl } from '../server/http/routes/console-route.ts';
import { addLocalApi } from '../server/local/local-api.ts';
import { LocalLog } from '../server/local/local-log.ts';
import { LocalRun } from '../server/local/local-run.ts';
import { RunServer } from './run-server.ts';

type LaunchRun = (watcher: RunObserver, hooks: Partial<LaunchOptions>) => LaunchedRun & { coordinator: Coordinator };

export class RunConsole {
  private readonly server = new RunServer((line) => this.terminal?.onNotice?.(line));
  /** Separate from the run's temporary directory, which is removed when the run ends. */
  private readonly tempDirectory = new TempDirectory();
  private terminal: RunObserver | undefined;
  private coordinator: Coordinator | undefined;
  private run: LocalRun | undefined;

  constructor(private readonly port: number | undefined) {}

  launchRun(terminal: RunObserver, launchRun: LaunchRun): LaunchedRun {
    this.terminal = terminal;
    const log = new LocalLog();
    const abortController = new AbortController();
    const watcher: RunObserver = {
      signal: AbortSignal.any([abortController.signal, terminal.signal ?? []].flat()),
      onLog(text) {
        terminal.onLog(text);
        log.write(text);
      },
      onNotice(line) {
        terminal.onNotice?.(line);
        log.write(`${line}\n`);
      },
      onProgress: (progress) => {
        terminal.onProgress?.(progress);
        this.run?.onProgress(progress);
      },
    };
    const onLoaded = async (loaded: LoadedRun) => {
      if (this.run) return;
      const { coordinator, outcome } = launched;
      const run = new LocalRun(loaded, { coordinator, outcome, log, abortController });
      await this.server.listen(this.port ?? 0, (app) => addLocalApi(app, run));
      this.run = run;
      terminal.onNotice?.(this.createSignInNotice(`/runs/${run.id}`));
    };
    const serveIngest: RunRequest['startIngestServer'] = async (logs, settings) =>
      logs.size > 0 ? this.server.startIngest(logs, settings) : async () => {};
    const launched = launchRun(watcher, {
      onLoaded,
      onSubtasks: (groups) => this.run?.onSubtasks(groups),
      retainsJournal: true,
      startIngestServer: this.port === undefined ? undefined : serveIngest,
    });
    this.coordinator = launched.coordinator;
    return launched;
  }

  async waitForInterrupt(): Promise<void> {
    const { signal, onNotice } = this.terminal ?? {};
    if (!this.run || !signal || signal.aborted) return;
    onNotice?.('The console stays open until you press Ctrl-C.');
    await once(signal, 'abort');
  }

  async close(): Promise<void> {
    this.tempDirectory.remove();
    await this.server.close();
    await this.coordinator?.close();
  }

  /** Prints the token only to a TTY, since redirected output may be stored. Otherwise writes the link to a file. */
  private createSignInNotice(pagePath: string): string {
    const { url, tokens } = this.server;
    const link = createSignInUrl(url, tokens.admin, pagePath);
    if (process.stderr.isTTY) return `The console is at ${link}`;
    const file = this.tempDirectory.resolvePath('console-link');
    runFileOperation(`write ${file}`, () => writeFileSync(file, `${link}\n`, { mode: 0o600 }));
    return `The console is at ${url}${pagePath}, and the sign-in link is in ${file}`;
  }
}
