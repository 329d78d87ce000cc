/** Test jobs that log their calls to a file, so that the log survives a killed process. */
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { type Flow, mergeMap, run, subtasks } from 'millrace';
import { expect } from 'vitest';
import { createJobSource, createProject } from './cli.ts';
import { createTempDirectory, parseNdjson, readText } from './files.ts';

const PRELUDE = `import * as fs from 'node:fs'; import { setTimeout as sleep } from 'node:timers/promises';
const logEntry = (entry) => fs.appendFileSync('log.ndjson', JSON.stringify(entry) + '\\n');
const isFirstCall = (name) => { try { fs.writeFileSync(name, '', { flag: 'wx' }); return true; } catch { return false; } };
const waitForFile = async (name) => { while (!fs.existsSync(name)) await sleep(5); };
const killWorker = () => { process.kill(process.pid, 'SIGKILL'); for (;;); };
const waitForever = () => new Promise(() => {});
const createSplitSource = (count, size) => m.source({
  splits: () => Array.from({ length: count }, (_, i) => i),
  read: (split) => Array.from({ length: size }, (_, i) => split * size + i),
});
`;

export const createCallJobSource = (flow: string, prelude = ''): string => createJobSource(flow, '', PRELUDE + prelude);

export const toSettingArgs = (...settings: string[]): string[] => settings.flatMap((setting) => ['--set', setting]);

export const toClusterArgs = (workerCount: number, threadCount = 1): string[] => [
  '--workers',
  String(workerCount),
  ...toSettingArgs(`worker.threads=${threadCount}`),
];

export function createLoggingProject(flow: string, prelude = '', files: Record<string, string> = {}) {
  const project = createProject({ 'job.ts': createCallJobSource(flow, prelude), ...files });
  const path = join(project.directory, 'log.ndjson');
  return {
    ...project,
    readLogEntries: <T = number>(): T[] => (existsSync(path) ? parseNdjson<T>(readText(path)) : []),
    /** Runs the job, asserts exit code 0, and returns its results. */
    async collectResults<T = number>(args = toClusterArgs(1)): Promise<T[]> {
      const { code, stdout, stderr } = await project.runJob(args);
      expect(code, stderr).toBe(0);
      return parseNdjson<T>(stdout);
    },
  };
}

/** These operators are interchangeable if the callback returns a promise. */
export const ASYNC_OPERATORS = { mergeMap: mergeMap as typeof subtasks, subtasks };

export const sortNumbers = (values: number[]): number[] => values.toSorted((a, b) => a - b);

/** Runs a flow in this thread. */
export async function runInThread<T>(flow: Flow<T>, settings: Record<string, unknown> = {}) {
  const { results, summary } = run(flow, { settings: { 'state.dir': createTempDirectory(), ...settings } });
  const records: T[] = [];
  try {
    for await (const record of results) records.push(record);
    return { records, summary: await summary, error: undefined };
  } catch (error) {
    return { records, summary: undefined, error: error as Error };
  }
}
