/** The commands that call a server's API. With `--json`, standard output contains only the API response. */
import { pipeline } from 'node:stream/promises';
import { inspectValue, MillraceError, unpackError } from '../base/errors/errors.ts';
import { createIntegerType, parseValue, type ValueType } from '../base/settings/setting-types.ts';
import { formatBytes, formatDuration } from '../base/settings/units.ts';
import {
  formatVersionNotice,
  type Job,
  type Overrides,
  RUN_STATES,
  type Run,
  type RunState,
} from '../client/api-types.ts';
import { Client, getJobPath, getRunPath } from '../client/client.ts';
import { deployJob, RemoteRun, type StartedRun, startJob, watchRun } from '../client/remote-run.ts';
import type { WorkerInfo } from '../cluster/agent-registry.ts';
import { parseParams, parseSettingLayers, type SettingOptions } from './options.ts';
import { describeError } from './report-error.ts';
import { showRun } from './show-run.ts';
import { type Columns, formatTable } from './table.ts';

interface ClientCommandOptions extends SettingOptions {
  server?: string;
  insecure?: boolean;
  json?: boolean;
  param?: string[];
}

interface WaitOptions extends ClientCommandOptions {
  wait?: boolean;
  summary?: string;
}

const createClient = (options: ClientCommandOptions) => new Client({ ...options, layers: parseSettingLayers(options) });

function parseOverrides(options: ClientCommandOptions): Overrides {
  const { config, set } = parseSettingLayers(options);
  // `state.dir` only locates the client's token, so it is not sent to the server.
  const { 'state.dir': _, ...settings } = { ...config, ...set };
  return { params: parseParams(options), settings };
}

function printResponse({ json }: ClientCommandOptions, response: unknown, text: string): number {
  console.log(json ? JSON.stringify(response, null, 2) : text);
  return 0;
}

const printList = <Row>(options: ClientCommandOptions, rows: Row[], columns: Columns<Row>, emptyMessage: string) =>
  printResponse(options, rows, rows.length > 0 ? formatTable(rows, columns) : emptyMessage);

const formatTimestamp = (isoTimestamp: string | null) => isoTimestamp?.replace(/\.\d+Z$/, 'Z');

const formatSchedule = ({ schedule, timeZone }: Job) =>
  schedule && `${schedule}${timeZone === 'UTC' ? '' : ` (${timeZone})`}`;

function describeNextRun({ name, schedule, isPaused, nextRunAt }: Job): string {
  if (nextRunAt) return `Its next run is at ${formatTimestamp(nextRunAt)}.`;
  if (isPaused && schedule) return `Its schedule is paused. Resume it with: millrace unpause ${name}`;
  return `It has no next run. Start one with: millrace start ${name}`;
}

async function runDeployCommand(file: string, options: ClientCommandOptions): Promise<number> {
  const client = createClient(options);
  // Errors are ignored here: if the server is unreachable, `deployJob` reports the cause.
  const existingJobs = await client.requestJson<Job[]>('GET', '/v1/jobs').catch(() => []);
  const job = await deployJob(client, file, parseOverrides(options), console.error);
  const previousJob = existingJobs.find(({ name }) => name === job.name);
  if (previousJob?.schedule && formatSchedule(previousJob) !== formatSchedule(job)) {
    console.error(
      `The schedule was ${formatSchedule(previousJob)}, and ${job.schedule ? `is now ${formatSchedule(job)}` : 'is now removed'}. A deploy does not inherit -p or --set from the previous deploy.`,
    );
  }
  return printResponse(options, job, `Deployed ${job.name}, version ${job.version}. ${describeNextRun(job)}`);
}

async function setPaused(name: string, isPaused: boolean, options: ClientCommandOptions): Promise<number> {
  const job = await createClient(options).requestJson<Job>('PATCH', getJobPath(name), { isPaused });
  return printResponse(options, job, `${isPaused ? 'Paused' : 'Unpaused'} ${job.name}. ${describeNextRun(job)}`);
}

const pauseJob = (name: string, options: ClientCommandOptions): Promise<number> => setPaused(name, true, options);
const unpauseJob = (name: string, options: ClientCommandOptions): Promise<number> => setPaused(name, false, options);

async function launchRun(options: WaitOptions, startRun: (client: Client) => Promise<StartedRun>): Promise<number> {
  const client = createClient(options);
  if (options.wait) return showRun(options.summary, (watcher) => watchRun(client, startRun(client), watcher));
  const run = await startRun(client);
  if (!options.json) console.error(run.note ?? `Follow it with: millrace logs --follow ${run.id}`);
  printResponse(options, run, run.id);
  return run.state === 'skipped' ? 1 : 0;
}

const runStartCommand = (name: string, options: WaitOptions): Promise<number> =>
  launchRun(options, (client) => startJob(client, name, parseOverrides(options)));

const resumeRun = (id: string, options: WaitOptions): Promise<number> =>
  launchRun(options, async (client) => {
    const requestResume = () => client.requestJson<Run>('POST', `${getRunPath(id)}/resume`);
    if (options.wait) {
      // Skips the log lines of earlier attempts, which would otherwise be printed as new output.
      const remoteRun = new RemoteRun(client, id, console.error);
      await remoteRun.readLogs(false, () => {});
      return { ...(await requestResume()), logOffset: remoteRun.logOffset };
    }
    const { version } = await client.requestJson<Run>('GET', getRunPath(id));
    const run = await requestResume();
    if (run.version !== version) console.error(formatVersionNotice(run, version));
    return run;
  });

async function cancelRun(id: string, options: ClientCommandOptions): Promise<number> {
  const run = await createClient(options).requestJson<Run>('POST', `${getRunPath(id)}/cancel`);
  return printResponse(options, run, `Run ${run.id} is ${run.finishedAt ? run.state : 'being cancelled'}.`);
}

async function printLogs(id: string, options: ClientCommandOptions & { follow?: boolean }): Promise<number> {
  const client = createClient(options);
  // Fails fast on a wrong address: `RemoteRun` then retries only against a server that has already responded.
  const initialRun = await client.requestJson<Run>('GET', getRunPath(id));
  const run = new RemoteRun(client, id, console.error);
  const lines: string[] = [];
  const onLine = (line: string) => (options.json ? lines.push(line) : console.log(line));
  const { state, failure } = await (options.follow
    ? run.followRun(onLine)
    : run.readLogs(false, onLine).then(() => initialRun));
  if (state === 'failed' && failure) console.error(describeError(unpackError(failure.packed)));
  return options.json ? printResponse(options, lines, '') : 0;
}

async function printLines(lines: AsyncIterable<unknown>): Promise<number> {
  try {
    await pipeline(lines, process.stdout, { end: false });
  } catch (error) {
    // EPIPE means that a reader such as `head` closed the pipe, which is not a failure.
    if ((error as NodeJS.ErrnoException).code !== 'EPIPE') throw error;
  }
  return 0;
}

async function printResults(id: string, options: ClientCommandOptions): Promise<number> {
  const client = createClient(options);
  await client.requestJson('GET', getRunPath(id));
  const abortController = new AbortController();
  async function* readResultLines() {
    for await (const { content } of new RemoteRun(client, id, console.error).readResults(abortController.signal))
      yield content;
  }
  return printLines(readResultLines()).finally(() => abortController.abort());
}

const printRejects = (id: string, options: ClientCommandOptions): Promise<number> =>
  printLines(createClient(options).streamLines(`${getRunPath(id)}/rejects`));

const JOB_COLUMNS: Columns<Job> = {
  NAME: (job) => job.name,
  VERSION: (job) => job.version,
  SCHEDULE: formatSchedule,
  'NEXT RUN': (job) => (job.isPaused ? 'paused' : formatTimestamp(job.nextRunAt)),
  RUNNING: (job) => job.running,
  QUEUED: (job) => job.queued,
};

async function listJobs(options: ClientCommandOptions): Promise<number> {
  const rows = await createClient(options).requestJson<Job[]>('GET', '/v1/jobs');
  return printList(options, rows, JOB_COLUMNS, 'No job is deployed. Add one with: millrace deploy JOB.ts');
}

const RUN_COLUMNS: Columns<Run> = {
  ID: (run) => run.id,
  JOB: (run) => run.job,
  STATE: (run) => run.state,
  TRIGGER: (run) => run.trigger,
  STARTED: (run) => formatTimestamp(run.startedAt),
  TOOK: ({ startedAt, finishedAt }) =>
    startedAt && finishedAt && formatDuration(Date.parse(finishedAt) - Date.parse(startedAt)),
  NOTE: (run) => run.failure?.message ?? run.note ?? '',
};

/** These types accept the same values as `GET /v1/runs`, whose errors name query parameters instead of flags. */
const runStateType: ValueType<RunState> = {
  expected: `one of ${RUN_STATES.join(', ')}`,
  parse: (value) => RUN_STATES.find((state) => state === value),
};
const runLimitType = createIntegerType(1, 1000);

async function listRuns(
  job: string | undefined,
  options: ClientCommandOptions & { state?: string; before?: string; limit?: string },
): Promise<number> {
  const { state, before, limit } = options;
  if (state !== undefined) parseValue(runStateType, state, '--state', 'BAD_USAGE');
  if (limit !== undefined) parseValue(runLimitType, limit, '--limit', 'BAD_USAGE');
  const query = Object.entries({ job, state, before, limit }).filter(([, value]) => value !== undefined);
  const rows = await createClient(options).requestJson<Run[]>(
    'GET',
    `/v1/runs?${new URLSearchParams(query as [string, string][])}`,
  );
  return printList(options, rows, RUN_COLUMNS, 'No runs match. Start one with: millrace start NAME');
}

const WORKER_COLUMNS: Columns<WorkerInfo> = {
  ID: (worker) => worker.id,
  NAME: (worker) => worker.name,
  ADDRESS: (worker) => (worker.isLocal ? 'in the server' : worker.address),
  STATE: (worker) => worker.state,
  THREADS: (worker) => worker.threads,
  MEMORY: (worker) => formatBytes(worker.memoryBytes),
  RUNS: (worker) => worker.runs,
};

async function listWorkers(options: ClientCommandOptions): Promise<number> {
  const rows = await createClient(options).requestJson<WorkerInfo[]>('GET', '/v1/workers');
  return printList(options, rows, WORKER_COLUMNS, 'No worker has joined. Start one with: millrace worker --server URL');
}

async function drainWorker(worker: string, options: ClientCommandOptions): Promise<number> {
  const client = createClient(options);
  const allWorkers = await client.requestJson<WorkerInfo[]>('GET', '/v1/workers');
  const matches = allWorkers.filter(({ id, name }) => id === worker || name === worker);
  if (matches.length > 1) {
    throw new MillraceError('BAD_USAGE', `${matches.length} workers are named ${inspectValue(worker)}.`, {
      hint: `Specify one of these worker ids: ${matches.map(({ id }) => id).join(', ')}.`,
    });
  }
  const response = await client.requestJson(
    'POST',
    `/v1/workers/${encodeURIComponent(matches[0]?.id ?? worker)}/drain`,
  );
  const suffix = matches[0]?.isLocal
    ? ' until the server restarts'
    : ', and exits when its work is finished or reassigned';
  return printResponse(options, response, `The worker ${worker} accepts no new work${suffix}.`);
}

/** Command handlers, keyed by command name. */
export const CLIENT_COMMANDS = {
  deploy: runDeployCommand,
  start: runStartCommand,
  pause: pauseJob,
  unpause: unpauseJob,
  jobs: listJobs,
  runs: listRuns,
  results: printResults,
  rejects: printRejects,
  logs: printLogs,
  cancel: cancelRun,
  resume: resumeRun,
  workers: listWorkers,
  drain: drainWorker,
};
