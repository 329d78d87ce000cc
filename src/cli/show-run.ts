/** Displays a local or remote run: results on standard output, the rest on standard error. Ctrl-C cancels the run. */
import { accessSync, constants, statSync, writeFileSync } from 'node:fs';
import { dirname } from 'node:path';
import { isMillraceError, MillraceError } from '../base/errors/errors.ts';
import { createFileError, runFileOperation } from '../base/errors/file-error.ts';
import { shortenPath } from '../base/errors/source-location.ts';
import { formatCount, formatDuration } from '../base/settings/units.ts';
import type { RunObserver } from '../client/remote-run.ts';
import type { LaunchedRun } from '../cluster/launch.ts';
import { ProgressDisplay } from './progress.ts';
import { describeError, getExitCode } from './report-error.ts';

/** Writes the results to standard output. Returns the write error or the result stream's error, if either occurs. */
async function printResults(
  { chunks }: LaunchedRun,
  display: ProgressDisplay,
): Promise<{ outputError?: NodeJS.ErrnoException; resultsFailure?: { error: unknown } }> {
  // Ignores the event because the `write` callback receives the same error.
  process.stdout.on('error', () => {});
  try {
    for await (const { content } of chunks) {
      if (process.stdout.isTTY) display.clear();
      const error = await new Promise<Error | null | undefined>((resolve) =>
        process.stdout.write(content as Uint8Array, resolve),
      );
      if (error) return { outputError: error };
    }
  } catch (error) {
    return { resultsFailure: { error } };
  }
  return {};
}

/** Called before the run starts: a later failure to write `path` would report a committed run as failed. */
function assertWritable(path: string): void {
  try {
    const stats = statSync(path, { throwIfNoEntry: false });
    if (stats?.isDirectory()) throw Object.assign(new Error(), { code: 'EISDIR' });
    accessSync(stats ? path : dirname(path), constants.W_OK);
  } catch (error) {
    const { message, hint } = createFileError(error, `write ${path} (--summary)`);
    throw new MillraceError('BAD_USAGE', message, { hint });
  }
}

export async function showRun(
  summaryFile: string | undefined,
  launchRun: (watcher: RunObserver) => LaunchedRun,
): Promise<number> {
  if (summaryFile) assertWritable(summaryFile);
  const display = new ProgressDisplay(process.stderr);
  const interruptController = new AbortController();
  // With `once`, a repeated signal has no listener and terminates the process immediately.
  for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.once(signal, () => interruptController.abort());

  const launched = launchRun({
    onLog: display.log,
    signal: interruptController.signal,
    onProgress: display.renderProgress,
    onNotice: (line) => display.printLine(line),
  });
  const printResult = printResults(launched, display);
  const { summary, failure: runFailure } = await launched.outcome;
  const interruption = new Promise<undefined>((resolve) =>
    interruptController.signal.aborted
      ? resolve(undefined)
      : interruptController.signal.addEventListener('abort', () => resolve(undefined)),
  );
  const { outputError, resultsFailure } = (await Promise.race([printResult, interruption])) ?? {};
  // A server run can succeed even though fetching its results fails.
  const failure = resultsFailure ?? runFailure;
  if (summaryFile)
    runFileOperation(`write ${summaryFile}`, () => writeFileSync(summaryFile, `${JSON.stringify(summary, null, 2)}\n`));

  if (summary.rejectsFile)
    display.printLine(`${formatCount(summary.rejects)} rejected: see ${shortenPath(summary.rejectsFile)}.`);
  // EPIPE means that a reader such as `head` closed the pipe, which is not a failure.
  if (outputError?.code === 'EPIPE') return failure ? getExitCode(failure.error) : 0;
  if (outputError) throw createFileError(outputError, 'write the results to standard output');
  const isCancelled =
    summary.state === 'cancelled' && (!resultsFailure || isMillraceError(resultsFailure.error, 'CANCELLED'));
  if (isCancelled || (interruptController.signal.aborted && !isMillraceError(runFailure?.error, 'NO_ANSWER'))) {
    display.printLine(
      runFailure
        ? summary.checkpoint
          ? `Interrupted. Output is committed up to checkpoint ${summary.checkpoint.id}, and a resume continues from that checkpoint.`
          : 'Interrupted. No output was committed.'
        : 'Interrupted after the run had succeeded. Some results may be missing.',
    );
    return 130;
  }
  display.printLine(
    failure
      ? describeError(failure.error)
      : `Succeeded in ${formatDuration(summary.durationMs)}. ${summary.bottleneck}`,
  );
  return failure ? getExitCode(failure.error) : 0;
}
