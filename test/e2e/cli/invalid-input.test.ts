import { expect, test } from 'vitest';
import { createJobSource, createProject, isRunning, LOG_PID, parsePids } from '../../support/cli.ts';
import { listFileNames, readText } from '../../support/files.ts';
import { startServer } from '../../support/server.ts';

interface TestCase {
  job: string;
  args?: string[];
  shellSetup?: string;
  code: number;
  /** Expected fragments of stderr: the location, the cause and the hint. */
  expectedMessages: (string | RegExp)[];
}

const SINK = "m.writeNdjson('out.ndjson', { overwrite: true })";
const createWriterJob = (source: string, steps = '') =>
  createJobSource(`${source}.pipe(${steps}${SINK})`, 'params: { limit: 1 },', LOG_PID);
const VALID_JOB = createWriterJob('m.range(0, 9)');

const CASES: Record<string, TestCase> = {
  'a missing file': {
    job: createWriterJob("m.readCsv('missing.csv')"),
    code: 1,
    expectedMessages: ['missing.csv', 'no such file', 'Check the path'],
  },
  'a malformed line': {
    job: createWriterJob("m.readNdjson('in.ndjson')"),
    code: 1,
    expectedMessages: ['in.ndjson:2', 'not valid JSON', 'Fix or remove'],
  },
  'a param of the wrong type': {
    job: VALID_JOB,
    args: ['-p', 'limit='],
    code: 2,
    expectedMessages: ['param limit', 'must be a number'],
  },
  'an unknown param': {
    job: VALID_JOB,
    args: ['-p', 'limt=1'],
    code: 2,
    expectedMessages: ['limt', 'Did you mean limit?'],
  },
  'a missing param': {
    job: createJobSource('m.range(0, 1)', 'params: { input: String },'),
    code: 2,
    expectedMessages: ['-p input='],
  },
  'an unknown setting': {
    job: VALID_JOB,
    args: ['--set', 'worker.thread=1'],
    code: 2,
    expectedMessages: ['Did you mean worker.threads?'],
  },
  'an unknown setting in the job': {
    job: createJobSource('m.range(0, 1)', "settings: { 'worker.memry': '1GB' },"),
    code: 2,
    expectedMessages: ["the job's settings", 'Did you mean worker.memory?'],
  },
  'an unknown option': { job: VALID_JOB, args: ['--wrokers', '2'], code: 2, expectedMessages: ['--wrokers', '--help'] },
  'a job that does not compile': {
    job: createJobSource('m.range(0, 1) +* 2'),
    code: 2,
    expectedMessages: ['job.ts:5:', 'does not compile', 'Fix the job'],
  },
  'a file that exports no job': { job: 'export const x = 1;', code: 2, expectedMessages: ['job.ts', /export default/] },
  'a flow that throws': { job: createJobSource('params.a.b'), code: 2, expectedMessages: ['job.ts:5:', /reading 'b'/] },
  'a callback that throws': {
    job: createWriterJob('m.range(0, 9)', 'm.map((n) => n.a.b), '),
    args: ['--workers', '2'],
    code: 1,
    expectedMessages: ['job.ts:5:', 'TypeError', 'n.a.b', 'Fix the code'],
  },
  'a value that cannot cross threads': {
    job: createWriterJob('m.range(0, 9)', 'm.map(() => ({ user: { greet() {} } })), m.repartition(2), '),
    code: 1,
    expectedMessages: [/stage \d/, 'user.greet is a function', 'plain data'],
  },
  'a full disk': {
    job: createWriterJob('m.range(0, 1e6)'),
    shellSetup: 'ulimit -f 200',
    code: 1,
    expectedMessages: [/Cannot write \S*out.ndjson: /, 'Free disk space'],
  },
  'a summary that cannot be written': {
    job: VALID_JOB,
    args: ['--summary', '.'],
    code: 2,
    expectedMessages: ['Cannot write . (--summary)', 'is a directory'],
  },
};

test.each(Object.entries(CASES))(
  '%s is reported with its cause, and leaves no files or processes',
  async (_, { job, args, shellSetup, code, expectedMessages }) => {
    const { directory, tempDirectory, runJob } = createProject({
      'job.ts': job,
      'in.ndjson': '1\n{invalid\n',
      'out.ndjson': 'old',
    });
    const { stdout, stderr, code: actualCode } = await runJob(args, { shellSetup });
    for (const message of expectedMessages) expect(stderr).toMatch(message);
    expect(stderr).not.toMatch(/\.cjs:\d|job\.mjs/);
    expect({ code: actualCode, stdout }).toEqual({ code, stdout: '' });
    expect(listFileNames(directory)).toEqual(['in.ndjson', 'job.ts', 'out.ndjson']);
    expect(readText(directory, 'out.ndjson')).toBe('old');
    expect(listFileNames(tempDirectory)).toEqual([]);
    expect(parsePids(stderr).filter(isRunning)).toEqual([]);
  },
);

test('a missing job file is a usage error', async () => {
  expect(await createProject({}).runJob()).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('no job file at job.ts'),
  });
});

test.each([
  ['--state', 'done', 'one of queued, running, succeeded, failed, cancelled, skipped'],
  ['--state', 'FAILED', 'one of queued, running, succeeded, failed, cancelled, skipped'],
  ['--limit', '0', 'an integer, from 1 to 1000'],
  ['--limit', '1001', 'an integer, from 1 to 1000'],
])('runs %s %s is reported with the flag, the value and the expected values', async (flag, value, expected) => {
  const { runCli } = await startServer();
  expect(await runCli(['runs', flag, value])).toEqual({
    code: 2,
    stdout: '',
    stderr: `Error: ${flag} cannot be '${value}'.\nIt must be ${expected}.\n`,
  });
});

test.each([
  "m.readCsv('https://user:hunter2@example.invalid/in.csv')",
  "m.readCsv('https://user:hunter2@example.invalid/*.csv')",
  "m.range(0, 1).pipe(m.writeCsv('https://user:' + 'hunter2'.repeat(20) + '@example.invalid/out'))",
  "m.readParquet('https://user:hunter2@example.invalid/in.parquet')",
  "m.range(0, 1).pipe(m.writeNdjson('https://user:hunter2@example.invalid/out'))",
])('the error for %s redacts the password', async (flow) => {
  const { code, stderr } = await createProject({ 'job.ts': createJobSource(flow) }).runJob();
  expect(code).not.toBe(0);
  expect(stderr).toContain('https://user:***@example.invalid');
  // The quoted source line is the user's own code, so only the message is checked.
  expect(stderr.split('\n')[0]).not.toContain('hunter2');
});
