import { run } from 'millrace';
import type { Observable } from 'rxjs';
import { expect, onTestFinished } from 'vitest';
import { createTempDirectory } from './files.ts';

/** Runs an unbounded `flow` until the test ends. `failure` resolves to the error that terminates it. */
export function startStream<T>(flow: Observable<T>, settings = {}) {
  const abortController = new AbortController();
  const directory = createTempDirectory();
  const mergedSettings = { 'state.dir': directory, 'checkpoint.interval': '50ms', ...settings };
  const { results, progress$ } = run<T>(flow, { settings: mergedSettings, signal: abortController.signal });
  const records: T[] = [];
  const failure = (async () => {
    for await (const record of results) records.push(record);
  })().catch((error) => error);
  onTestFinished(async () => {
    abortController.abort();
    await failure;
  });
  const waitForRecords = (expected: T[]) => expect.poll(() => records).toEqual(expected);
  return { records, failure, waitForRecords, directory, progress$ };
}
