import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { createLoggingProject, sortNumbers, toClusterArgs, toSettingArgs } from '../../support/call-jobs.ts';
import { listFileNames, parseNdjson, readPartFiles, readText } from '../../support/files.ts';
import { createRange } from '../../support/records.ts';

const WORKER_KILLED = { code: 1, stderr: expect.stringContaining('SIGKILL') };

function readRejects(directory: string) {
  const rejectsDirectory = join(directory, '.millrace', 'rejects');
  return parseNdjson(readText(rejectsDirectory, listFileNames(rejectsDirectory)[0]));
}

describe('a subtask that kills its worker', () => {
  const createCrashingJob = (options: string) =>
    createLoggingProject(`m.range(0, 101).pipe(m.subtasks(async (n) => {
      if (n === 40) { logEntry(n); killWorker(); }
      return n;
    }, ${options}))`);

  test('is the only subtask to fail, after it has killed task.max-crashes workers', async () => {
    const job = createCrashingJob("{ onFailure: 'reject' }");
    const results = await job.collectResults([...toClusterArgs(2), ...toSettingArgs('task.max-crashes=2')]);
    expect(sortNumbers(results)).toEqual(createRange(101).filter((n) => n !== 40));
    expect(readRejects(job.directory)).toMatchObject([
      { record: 40, error: expect.stringContaining('its worker 2 times') },
    ]);
    expect(job.readLogEntries()).toHaveLength(2);
  });

  test('is not run again with task.failover off', async () => {
    const job = createCrashingJob('{}');
    expect(await job.runJob([...toClusterArgs(1), ...toSettingArgs('task.failover=false')])).toMatchObject(
      WORKER_KILLED,
    );
    expect(job.readLogEntries()).toHaveLength(1);
  });
});

test('a stage that repeatedly kills its worker fails after task.max-crashes', async () => {
  const job = createLoggingProject('m.range(0, 1).pipe(m.map((n) => (logEntry(n), killWorker())))');
  expect(await job.runJob([...toClusterArgs(1), ...toSettingArgs('task.max-crashes=2')])).toMatchObject(WORKER_KILLED);
  expect(job.readLogEntries()).toHaveLength(2);
});

test.each([
  ['downstream of', 'm.range(0, 400).pipe(slowSubtasks, m.map(crashOnThree))'],
  ['upstream of', 'm.from(Array.from({ length: 3000 }, (_, n) => n - 2900)).pipe(m.map(crashOnThree), slowSubtasks)'],
])('a stage that kills its worker %s subtasks fails the run, and no subtask is rejected', async (_, flow) => {
  const job = createLoggingProject(
    flow,
    `const slowSubtasks = m.subtasks((n) => sleep(200, n), { onFailure: 'reject' });
    const crashOnThree = (n) => (n === 3 ? (logEntry(n), killWorker()) : n);`,
  );
  const { code, stderr } = await job.runJob([
    ...toClusterArgs(1),
    ...toSettingArgs('task.max-crashes=2', 'job.timeout=15s'),
  ]);
  expect(stderr).not.toMatch(/timed out|rejected/);
  expect({ code, stderr }).toEqual(WORKER_KILLED);
  expect(job.readLogEntries().length).toBeGreaterThanOrEqual(2);
  // The first crash is not counted, because a subtask could have caused it.
  expect(job.readLogEntries().length).toBeLessThanOrEqual(3);
});

test('a run recovers when its subtask backlog exceeds MAX_BACKLOG', async () => {
  const job = createLoggingProject(`m.range(0, 130000).pipe(
    m.tap((n) => n === 100000 && isFirstCall('backlog-full')),
    m.subtasks(async (n) => {
      if (n < 5 && !fs.existsSync('crashed')) { await waitForFile('backlog-full'); await sleep(200); isFirstCall('crashed'); killWorker(); }
      return n;
    }),
    m.aggregate({ count: m.agg.count(), sum: m.agg.sum((n) => n) }))`);
  expect(await job.collectResults()).toEqual([{ count: 130_000, sum: (130_000 * 129_999) / 2 }]);
});

test.each(['', 'm.repartition(),'])(
  'a record rejected before %s subtasks is listed once after a recovery',
  async (intermediateOperator) => {
    const job = createLoggingProject(`createSplitSource(2, 5).pipe(
    m.mergeMap(async (n) => { if (n === 2) throw new Error('bad'); return n; }, { onFailure: 'reject' }),
    ${intermediateOperator}
    m.subtasks(async (n) => { if (isFirstCall('crashed')) { await sleep(300); killWorker(); } await sleep(100); return n; }))`);
    expect(await job.collectResults(toClusterArgs(2))).toHaveLength(9);
    expect(readRejects(job.directory)).toMatchObject([{ record: 2 }]);
  },
);

describe('a call that ignores its timeout', () => {
  const settings = [...toClusterArgs(1), ...toSettingArgs('task.timeout=200ms', 'worker.lease=1500ms')];

  test.each([
    ['waits', 'await waitForever()'],
    ['busy-loops', 'for (;;);'],
    ['busy-loops after an await', 'await sleep(20); for (;;);'],
  ])('and %s is killed, and the other subtasks finish', async (_, hangStatement) => {
    const job = createLoggingProject(`m.range(0, 4).pipe(m.subtasks(async (n) => {
      if (n === 1) { ${hangStatement} }
      await sleep(40);
      return n;
    }, { onFailure: 'reject' }))`);
    expect(sortNumbers(await job.collectResults(settings))).toEqual([0, 2, 3]);
    expect(readRejects(job.directory)).toMatchObject([{ record: 1, error: expect.stringContaining('timed out') }]);
  });

  test('holds its permit until its process is dead', async () => {
    const job = createLoggingProject(
      `m.range(0, 1).pipe(m.subtasks(async (n, ctx) => {
        if (ctx.attempt === 1) { logEntry(process.pid); await waitForever(); }
        try { return process.kill(Number(fs.readFileSync('log.ndjson', 'utf8')), 0) && 'alive'; } catch { return 'dead'; }
      }, { global: 1, retries: 1 }))`,
    );
    expect(await job.collectResults([...settings, '--workers', '2'])).toEqual(['dead']);
  });

  test('fails the run in mergeMap', async () => {
    const { code, stderr } = await createLoggingProject('m.range(7, 1).pipe(m.mergeMap(waitForever))').runJob(settings);
    expect(stderr).toContain('mergeMap on 7 timed out after 200ms, and ignored its signal');
    expect(code).toBe(1);
  });
});

describe('results that were delivered before a worker died', () => {
  async function runWithCrashAfterResults(flow: string) {
    const job = createLoggingProject(flow);
    const { child, exitResult } = job.startCli(['run', 'job.ts', ...toClusterArgs(2)]);
    child.stdout.once('data', () => writeFileSync(join(job.directory, 'unblocked'), ''));
    const { stdout, ...outcome } = await exitResult;
    return { results: parseNdjson<number>(stdout), ...outcome };
  }
  const createSourceCode = (record: string) => `m.source({ splits: () => [0], async *read(_, ctx) {
    for (let n = 0; n < 3000; n++) {
      if (n === 1500 && isFirstCall('crashed')) { await waitForFile('unblocked'); killWorker(); }
      yield ${record};
    }
  } })`;

  test('are not repeated', async () => {
    expect(await runWithCrashAfterResults(createSourceCode('n'))).toMatchObject({
      code: 0,
      results: createRange(3000),
    });
  });

  test('are not repeated after subtasks', async () => {
    const { code, results } = await runWithCrashAfterResults(`${createSourceCode('n')}.pipe(m.subtasks((n) => n))`);
    expect({ code, results: sortNumbers(results) }).toEqual({ code: 0, results: createRange(3000) });
  });

  test('fail the run if they are replayed in a different order', async () => {
    const { code, results, stderr } = await runWithCrashAfterResults(
      createSourceCode('ctx.attempt === 1 ? n : 2999 - n'),
    );
    expect(stderr).toContain('Continuing would deliver duplicates');
    expect({ code, results }).toEqual({ code: 1, results: createRange(results.length) });
  });
});

test.each([
  ['its own key', 'n % 50'],
  ['a random key', 'Math.floor(Math.random() * 50)'],
])(
  'each record, shuffled by %s and repartitioned, is written once if a worker dies after another ends',
  async (_, key) => {
    const job = createLoggingProject(`createSplitSource(4, 2000).pipe(
    m.perKey((n) => ${key}, (records) => records),
    m.repartition(),
    m.perPartition((records) => rx.concat(records, rx.defer(async () => {
      if (isFirstCall('first-task-ended') || !isFirstCall('second-task-ended')) return;
      await sleep(100);
      killWorker();
    }).pipe(rx.ignoreElements()))),
    m.writeNdjson('out'),
  )`);
    const { code, stderr } = await job.runJob(toClusterArgs(2));
    expect(code, stderr).toBe(0);
    expect(stderr).toContain('is reassigned to a new worker');
    expect(sortNumbers(parseNdjson(readPartFiles(join(job.directory, 'out')).join('')))).toEqual(createRange(8000));
  },
);

test('only the second attempt is committed when the first is suspended until its lease expires', async () => {
  const job = createLoggingProject(`m.source({ splits: () => [0, 1], async *read(split, ctx) {
    for (let n = 0; n < 3000; n++) {
      if (n === 2500 && isFirstCall('suspended')) { await sleep(50); logEntry(process.pid); process.kill(process.pid, 'SIGSTOP'); }
      yield ctx.attempt;
    }
  } }).pipe(m.writeNdjson('out'))`);
  await job.collectResults([...toClusterArgs(2), ...toSettingArgs('worker.lease=1500ms')]);
  expect(() => process.kill(job.readLogEntries()[0], 'SIGCONT')).toThrow('ESRCH');
  expect(readPartFiles(join(job.directory, 'out')).join('')).toBe('2\n'.repeat(6000));
  expect(listFileNames(job.directory)).toEqual(['job.ts', 'log.ndjson', 'out', 'suspended']);
});

test('a run that is interrupted during its second attempt leaves no output', async () => {
  const job = createLoggingProject(`m.source({ splits: () => [0], async *read(_, ctx) {
    yield* Array(3000).keys();
    await sleep(50);
    if (ctx.attempt === 1) killWorker();
    logEntry(0);
    await waitForever();
  } }).pipe(m.writeNdjson('out'))`);
  const { child, exitResult } = job.startCli(['run', 'job.ts', ...toClusterArgs(1)]);
  await expect.poll(() => job.readLogEntries().length).toBeGreaterThan(0);
  child.kill('SIGINT');
  expect((await exitResult).code).toBe(130);
  expect(listFileNames(job.directory)).toEqual(['job.ts', 'log.ndjson']);
});

test('an unhandled rejection from a finished subtask is not attributed to other subtasks', async () => {
  const job = createLoggingProject(`m.range(0, 12).pipe(m.subtasks(async (n) => {
    if (n % 4 === 0) sleep(70).then(() => { throw new Error('audit failed'); });
    await sleep(50);
    return n;
  }, { onFailure: 'reject', global: 2 }))`);
  const { code, stdout, stderr } = await job.runJob(toClusterArgs(1));
  expect(stderr).toMatch(/uncaught exception or unhandled rejection terminated a worker: audit failed \(job\.ts:\d+/);
  expect(code, stderr).toBe(0);
  const results = stdout.trim().split('\n').map(Number);
  expect(sortNumbers(results.filter((n) => n % 4 !== 0))).toEqual([1, 2, 3, 5, 6, 7, 9, 10, 11]);
});
